"""Noting what torch code allocates, as it runs on the meta device, where tensors have no memory.

It knows nothing of models: `_passes` runs those under it.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Set
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rankmap.models import _kernels


class Block(NamedTuple):
    nbytes: int
    module: str  # the one that was running
    site: int  # a hash of the calls that led to it, which are the same at any size


class LongLoopError(Exception):
    """One site has allocated more often than the trace allows."""


class Trace(TorchDispatchMode):
    """Each block that an operation makes, and when it is freed."""

    def __init__(self, on_cpu: bool, most_turns: int | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.blocks: list[Block] = []
        self.events: list[tuple[int, int]] = []  # a block's place, and 1 or -1
        self.module = ""  # for the caller's hooks to set
        self._on_cpu, self._most_turns = on_cpu, most_turns
        self._places: dict[int, int] = {}  # of the live blocks, by their storage's id
        self._turns: Counter[int] = Counter()
        self._layouts: dict[Hashable, tuple[Any, Any, Any]] = {}

    def run(self, step: Callable[[], Any]) -> Any:
        with torch.device("meta"), _kernels.Fused(self._on_cpu), self:
            return step()

    def place_of(self, tensor: Any) -> int | None:
        """Where its block is in `blocks`, unless it was made outside the trace."""
        return self._places.get(id(tensor.untyped_storage()))

    def levels(self, without: Set[int]) -> Iterator[tuple[Block, int]]:
        """Each block in turn, with all that is held once it is made, but for some places."""
        held = 0
        for place, sign in self.events:
            if place not in without:
                held += sign * self.blocks[place].nbytes
            if sign > 0:
                yield self.blocks[place], held

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return _value_of(args[0])
        if function.is_view:
            return function(*args, **kwargs)
        result = self._call(function, args, kwargs)
        given = {id(tensor.untyped_storage()) for tensor in _tensors([*args, *kwargs.values()])}
        for number, storage in enumerate(each.untyped_storage() for each in _tensors([result])):
            if id(storage) not in given and id(storage) not in self._places:
                self._places[id(storage)] = self._allocate(storage.nbytes(), (function, number))
                weakref.finalize(storage, self._free, id(storage))
        if scratch := _kernels.scratch(function, args, result, self._on_cpu):
            self.events.append((self._allocate(scratch, (function, "scratch")), -1))
        return result

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Most meta kernels are slow Python, and layers repeat, so their answers are kept."""
        if function._schema.is_mutable:
            return function(*args, **kwargs)
        key = function, _signature(args), _signature(list(kwargs.items()))
        if layout := self._layouts.get(key):
            return torch.empty_strided(*layout[:2], dtype=layout[2], device="meta")
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.is_meta:
            given = (tensor.untyped_storage() for tensor in _tensors(args))
            storage = result.untyped_storage()
            if storage.nbytes() == result.nbytes and all(each is not storage for each in given):
                self._layouts[key] = result.shape, result.stride(), result.dtype
        return result

    def _allocate(self, nbytes: int, what: Hashable) -> int:
        site = hash((self.module, what, *_calls(sys._getframe())))
        self._turns[site] += 1
        if self._most_turns and self._turns[site] > self._most_turns:
            raise LongLoopError
        self.events.append((len(self.blocks), 1))
        self.blocks.append(Block(nbytes, self.module, site))
        return len(self.blocks) - 1

    def _free(self, storage: int) -> None:
        self.events.append((self._places.pop(storage), -1))


def _value_of(tensor: Any) -> bool:
    """Models ask whether a mask is all ones, or whether some rare case has come up."""
    if tensor.dtype != torch.bool:
        raise ValueError("it reads a number from a tensor")
    return False


def _calls(frame: FrameType | None) -> Iterator[int]:
    """The instruction of each call in progress, back to `Trace.run`."""
    while frame and frame.f_code is not Trace.run.__code__:
        yield frame.f_lasti
        frame = frame.f_back


def _tensors(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _signature(value: Any) -> Any:
    """All of an argument that can change the layout of a result."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value  # 1 and 1.0 are equal, but give different dtypes
