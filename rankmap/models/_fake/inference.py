"""The tracer of a model's pass over a prompt, in which every tensor is on the one device.

It tells the sites of blocks apart, so that passes over short prompts can be extended to a long one.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Set
from typing import Any

import torch

from rankmap._frameworks.traces import Site
from rankmap.models._fake import frames
from rankmap.models._fake.tracer import Tracer


class LongLoopError(Exception):
    """One site has allocated more often than the pass allows."""


class Pass(Tracer):
    knows_lengths = False  # a prompt is some part of the context

    def __init__(self, on_cpu: bool, most_turns: int | None) -> None:
        super().__init__()
        self.on_cpu, self._most_turns = on_cpu, most_turns
        self._turns: Counter[Site] = Counter()

    def run(self, step: Callable[[], Any]) -> Any:
        with torch.device("meta"):
            return super().run(step)

    def levels(self, without: Set[int]) -> Iterator[tuple[int, int]]:
        """A hash of each block's site, with all that is held once it is made, but for some."""
        held, blocks = 0, self.trace.blocks
        for event in self.trace.events:
            if event >= 0:
                held += 0 if event in without else blocks[event].nbytes
                yield hash(blocks[event].site), held
            elif ~event not in without:
                held -= blocks[~event].nbytes

    def site(self, what: str) -> Site:
        """The instructions that led here, which are the same at any size."""
        calls = hash(tuple(frame.f_lasti for frame in frames.callers()))
        site = ((f"{self.module()} {what}", calls),)
        self._turns[site] += 1
        if self._most_turns and self._turns[site] > self._most_turns:
            raise LongLoopError
        return site

    def operate(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function is not torch.ops.aten._local_scalar_dense.default or not args[0].is_meta:
            return super().operate(function, args, kwargs)
        if args[0].dtype != torch.bool:
            raise ValueError("it reads a number from a tensor")
        return False  # models ask whether a mask is all ones, or whether a rare case has come up
