"""Putting back the modules and optimizers from outside a dry run that its step has used.

Their tensors are safe, since the step gets twins. But `module.to` replaces buffers, `train` sets
flags, and an optimizer fills its state with fake tensors, which would spoil the real run after it.
"""

import copy
import gc
from collections import defaultdict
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


def _containers(value: Any, depth: int) -> Iterator[Any]:
    if depth and issubclass(type(value), dict | list | set):
        yield value
        for item in _items(value):
            yield from _containers(item, depth - 1)


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)
