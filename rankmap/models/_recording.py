"""What a dry run allocated, and the peak that torch's allocator makes of it."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rankmap._core.records import PAGE
from rankmap._frameworks.pools import Pool, TorchRules
from rankmap._frameworks.traces import Trace

SET_UP, FORWARD, BACKWARD, OPTIMIZER = "set-up", "forward pass", "backward pass", "optimizer's step"
WEIGHTS, GRADIENTS, STATE = "weights", "gradients", "optimizer state"
ACTIVATIONS, WORKSPACES, SLACK = "activations", "cuBLAS workspaces", "allocator's slack"
PARTS = WEIGHTS, GRADIENTS, STATE, ACTIVATIONS, WORKSPACES, SLACK
RETURNED = "<returned>"  # the module of the outputs, once they are sent back to the inputs' GPU


@dataclass
class Origin:
    """What a block is for."""

    module: str
    phase: str
    part: str = ""  # known only once something has used it
    readers: set[str] = field(default_factory=set)  # the modules that have
    copy_of: str | None = None  # the module of its original. A GPU that has that needs no copy

    @property
    def counts_as(self) -> str:
        return self.part or (STATE if self.phase == OPTIMIZER else ACTIVATIONS)


class Figures(NamedTuple):
    """One GPU's peak."""

    allocated: int
    reserved: int
    parts: Mapping[str, int]  # of `reserved`, when the most is allocated
    phase: str
    by_module: Mapping[str, int]  # of `allocated`


@dataclass(frozen=True)
class Recording:
    trace: Trace
    origins: Sequence[Origin]  # of each block
    rules: TorchRules
    notes: tuple[str, ...]  # on what was assumed

    def figures(
        self,
        limit: float = math.inf,
        is_here: Callable[[Origin], bool] = lambda origin: origin.copy_of is None,
    ) -> Figures:
        """The allocator gives back its cache at `limit`, and goes past that only if it must."""
        pool = Pool(self.rules, limit, PAGE)
        places, workspaces = set[int](), dict[str, int]()
        for place, origin in enumerate(self.origins):
            if is_here(origin) and origin.part == WORKSPACES:
                workspaces.setdefault(origin.phase, place)  # the first serves all later modules
            elif is_here(origin):
                places.add(place)
        places.update(workspaces.values())
        fullest = self.trace.play(pool, places)
        parts, by_module = Counter(dict.fromkeys(PARTS, 0)), Counter[str]()
        for place, nbytes in fullest.items():
            parts[self.origins[place].counts_as] += nbytes
            by_module[self.origins[place].module] += nbytes
        allocated = sum(fullest.values())
        parts[SLACK] = pool.peak - allocated
        phase = self.origins[max(fullest)].phase if fullest else SET_UP
        return Figures(allocated, pool.peak, dict(parts), phase, by_module)

    def accumulating(self) -> "Recording":
        """Of a run of two steps, as if the second added its gradients to those of the first."""
        gradients = [place for place, each in enumerate(self.origins) if each.part == GRADIENTS]
        added = set(gradients[len(gradients) // 2 :])
        frees = {~place for place in gradients}
        trace, latest = copy.copy(self.trace), list[int]()
        trace.events = []
        for event in self.trace.events:
            if event in added:  # each is dropped once it has been added, before the next is made
                trace.events += latest
                latest = [~event]
            if event not in frees:
                trace.events.append(event)
        return replace(self, trace=trace)

    def extended(self, other: "Recording", weight: float) -> "Recording | None":
        """With each block's size on the line through this run's, at 0, and the other's, at 1.

        None unless the two runs made the same blocks in the same order.
        """
        if self.trace.events != other.trace.events:
            return None
        pairs = zip(self.trace.blocks, other.trace.blocks, strict=True)
        sizes = (max(0, round(a.nbytes + weight * (b.nbytes - a.nbytes))) for a, b in pairs)
        return replace(self, trace=self.trace.with_sizes(sizes))
