"""Putting back the modules, optimizers and other state from outside that a dry run has used.

Their tensors are safe, since the step gets twins. But `module.to` replaces buffers, `train` sets
flags, and an optimizer fills its state with fake tensors, which would spoil the real run after it.
"""

import copy
import gc
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_KINDS = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
)
_DEPTH = 4  # an optimizer's attributes, its groups, one group, and that group's parameters


@contextmanager
def put_back(is_of_the_run: Callable[[Any], bool]) -> Iterator[None]:
    """`is_of_the_run` says whether a tensor is one of the run's, or has a twin in it."""
    owners = {id(each): each for each in gc.get_objects() if issubclass(type(each), _KINDS)}
    saved = {
        key: [(each, copy.copy(each)) for each in _containers(vars(owner), _DEPTH)]
        for key, owner in owners.items()
    }
    try:
        yield
    finally:
        # Others are left alone, since another thread may be using them.
        used, neighbours = [], defaultdict[int, list[int]](list)
        for key, pairs in saved.items():
            for item in (item for pair in pairs for each in pair for item in _items(each)):
                if id(item) in owners:
                    neighbours[key].append(id(item))
                    neighbours[id(item)].append(key)
                elif issubclass(type(item), torch.Tensor) and is_of_the_run(item):
                    used.append(key)
        while used:
            key = used.pop()
            used += neighbours.pop(key, [])
            for container, before in saved.pop(key, []):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(before)


@contextmanager
def tensors_put_back(is_fake: Callable[[Any], bool]) -> Iterator[None]:
    """Any dict or list gets back a real tensor that a fake one has replaced, as in an average."""
    kinds = {torch.Tensor, torch.nn.Parameter}
    saved = [
        (each, each.copy() if isinstance(each, dict) else dict(enumerate(each)))
        for each in gc.get_objects()
        if type(each) in (dict, OrderedDict, list) and not kinds.isdisjoint(map(type, _items(each)))
    ]
    try:
        yield
    finally:
        for container, before in saved:
            now = container.items() if isinstance(container, dict) else enumerate(container)
            for key, value in list(now):
                if type(value) in kinds and key in before and is_fake(value):
                    container[key] = before[key]


@contextmanager
def accelerate_put_back() -> Iterator[None]:
    """It keeps the first device and precision that it meets, for the rest of the process."""

    def states() -> dict[str, dict[str, Any]]:
        module = sys.modules.get("accelerate.state")
        names = ("PartialState", "AcceleratorState", "GradientState") if module else ()
        return {name: getattr(module, name)._shared_state for name in names}

    before = {name: dict(state) for name, state in states().items()}
    try:
        yield
    finally:
        for name, state in states().items():
            state.clear()
            state.update(before.get(name, {}))


def _containers(value: Any, depth: int) -> Iterator[Any]:
    if depth and issubclass(type(value), dict | list | set):
        yield value
        for item in _items(value):
            yield from _containers(item, depth - 1)


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)
