"""Playing the largest trial again at another size, with each block grown by its own law."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from rankmap._frameworks import LARGEST, Pool, Rules, Taken, Trace
from rankmap._sizing.heap import Heap
from rankmap._sizing.sites import Group


class Part(NamedTuple):
    """What one group holds at the peak."""

    group: Group
    blocks: int | None  # how many, unless a loop keeps more as the size grows
    nbytes: int


class _Kind(NamedTuple):
    """Blocks that are alike at every size."""

    group: int
    nbytes: int | None  # in the trial. None stands for those that a longer loop keeps besides
    stream: int


class Replay:
    """`rules` are those of a framework's pool. Without them the allocator is malloc.

    A loop that keeps more blocks at a larger size isn't unrolled. The blocks that it would add are
    one more block, which lives for as long as any of the loop's own do.
    """

    def __init__(
        self, trace: Trace, groups: Sequence[Group], rules: Rules | None, grain: int = 1
    ) -> None:
        self._groups = [group for group in groups if group.places]
        self._rules, self._grain = rules, grain
        group_of = {place: n for n, group in enumerate(self._groups) for place in group.places}
        blocks = [
            _Kind(group_of[n], each.nbytes, each.stream) for n, each in enumerate(trace.blocks)
        ]
        for number, group in enumerate(self._groups):
            for place in group.places if group.is_filled_out else ():
                blocks[place] = _Kind(number, group.largest, blocks[place].stream)
        self._give_backs = trace.give_backs - {len(blocks)}
        self._fullest: dict[int, int] = {}  # the block that fills a growing group, and that group
        self._events = self._with_growing_loops(trace.events, blocks)
        numbers = {kind: number for number, kind in enumerate(dict.fromkeys(blocks))}
        self._kinds, self._kind_of = list(numbers), [numbers[kind] for kind in blocks]
        self._steps = [
            self._kind_of[event] if event >= 0 else ~self._kind_of[~event] for event in self._events
        ]

    def _with_growing_loops(self, events: list[int], blocks: list[_Kind]) -> list[int]:
        """The events, with a block for each stretch in which a growing group has many blocks."""
        before: dict[int, int] = {}
        after: dict[int, int] = {}
        for group, first, last in list(self._stretches(events, blocks)):
            before[first], after[last] = len(blocks), ~len(blocks)
            blocks.append(_Kind(group, None, 0))
        return [
            each
            for time, event in enumerate(events)
            for each in (before.get(time), event, after.get(time))
            if each is not None
        ]

    def _stretches(self, events: list[int], blocks: list[_Kind]) -> Iterator[tuple[int, int, int]]:
        """A group, and the times of its first block and of the freeing of its last."""
        live = {number: 0 for number, group in enumerate(self._groups) if _may_grow(group)}
        start: dict[int, int] = {}
        most: Counter[int] = Counter()
        for time, event in enumerate(events):
            group, nbytes, _ = blocks[max(event, ~event)]
            if group not in live or not nbytes:
                continue
            start.setdefault(group, time)
            live[group] += nbytes if event >= 0 else -nbytes
            full = self._groups[group].most_live[-1]
            if most[group] < live[group] == full:
                self._fullest[event] = group
            most[group] = max(most[group], live[group])
            if not live[group]:
                first = start.pop(group)
                if 2 * most.pop(group) >= full:
                    yield group, first, time
        yield from ((group, first, len(events)) for group, first in start.items())

    def _sizes(self, n: int) -> list[int]:
        """Of each kind."""
        scales, extras = [], []
        for group in self._groups:
            size, total, live = group.size.at(n), group.total(n), group.most_live[-1]
            extras.append(max(0, total - -(-live * size // group.largest)))
            # At a smaller size than the trial's, a loop keeps fewer.
            scales.append(min(size, -(-total * group.largest // live)))
        return [
            extras[group]
            if nbytes is None
            else -(-nbytes * scales[group] // self._groups[group].largest)
            for group, nbytes, _ in self._kinds
        ]

    def _levels(self, sizes: list[int]) -> Iterator[int]:
        signed = [*sizes, *(-size for size in reversed(sizes))]  # so that ~kind gives its negative
        return accumulate(map(signed.__getitem__, self._steps))

    def live(self, n: int) -> int:
        """The most bytes that are in use at once."""
        return max(self._levels(self._sizes(n)), default=0)

    def taken(self, n: int, limit: float = math.inf) -> int:
        """The most that the allocator holds. It gives back its cache rather than pass `limit`."""
        sizes = self._sizes(n)
        live = max(self._levels(sizes), default=0)
        if live > LARGEST:
            return live
        markups = self._play(self._allocator(limit), sizes, None)[1] if self._fullest else {}
        return self._play(self._allocator(limit), sizes, markups)[0]

    def _allocator(self, limit: float) -> Pool | Heap:
        return Pool(self._rules, limit, self._grain) if self._rules else Heap()

    def _play(
        self, pool: Pool | Heap, sizes: list[int], markups: dict[int, float] | None
    ) -> tuple[int, dict[int, float]]:
        """The peak, and what a byte of each growing group costs. That is first found without."""
        found: dict[int, float] = {}
        taken: dict[int, Taken] = {}
        for event in self._events:
            if event < 0:
                if block := taken.pop(~event, None):
                    pool.free(block)
                continue
            group, nbytes, stream = self._kinds[self._kind_of[event]]
            size = sizes[self._kind_of[event]]
            if event in self._give_backs:
                pool.give_back()
            if nbytes is not None:
                taken[event] = pool.take(size, stream)
            elif markups is not None and size:
                taken[event] = pool.take(math.ceil(size * markups.get(group, 1)), ("loop", group))
            if markups is None and event in self._fullest and group not in found:
                own = (taken[place] for place in self._groups[group].places if place in taken)
                found[group] = pool.cost_of_each(size, own) / max(1, size)
        return pool.peak, found

    def parts(self, n: int) -> list[Part]:
        """What is live at the peak."""
        sizes = self._sizes(n)
        levels = list(self._levels(sizes))
        counts: Counter[int] = Counter()
        for step in self._steps[: levels.index(max(levels)) + 1] if levels else ():
            counts[max(step, ~step)] += 1 if step >= 0 else -1
        nbytes: Counter[int] = Counter()
        blocks: Counter[int] = Counter()
        for kind, count in counts.items():
            nbytes[self._kinds[kind].group] += count * sizes[kind]
            blocks[self._kinds[kind].group] += count
        groups = ((number, self._groups[number]) for number in +nbytes)
        return [
            Part(group, None if _may_grow(group) else blocks[number], nbytes[number])
            for number, group in groups
        ]


def _may_grow(group: Group) -> bool:
    """Whether more of its blocks may be live at once at a larger size."""
    return group.number is None or not group.number.text.isdigit()
