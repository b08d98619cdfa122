"""What is free on a GPU and who holds the rest, as of one moment.

The driver gives those in two calls. If a neighbour frees 60 GiB between them, the look is torn: its
bytes show as both held and free, and its claim seems spent. Two looks that agree prove little,
since it may have allocated again. So there are two guards:

- No process is credited with more than is in use. A claim then bounds the room under any timing.
- The bytes in use that no listed process holds change slowly. They are found from many looks, in
  ways that don't pair one call with the next, and no process is credited with those either.
"""

import os
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rankmap import _vendors
from rankmap._core.records import MIB, Gpu, Host, Reading
from rankmap._node.machine import Machine, Occupancy

_LOOKS_IF_QUIET, _LOOKS_IF_BUSY = 7, 61
_NOISE = 4 * MIB


class Snapshot(NamedTuple):
    readings: Sequence[Reading]  # each pool of device memory that the GPU draws on
    host: Host | None  # if it is unified
    looks: Mapping[str, Occupancy]  # by UUID, for it and for those that may share its memory
    ways: int  # the number of parts that it is made of, or 1
    capacity: int  # the total as its runtime gives it, which may lack what the driver reserves

    @property
    def used(self) -> int:
        """In the pool that is most nearly the GPU's own."""
        return (self.host.readings if self.host else self.readings)[0].used

    @property
    def listed(self) -> int:
        """What the listed processes hold of that pool."""
        looks = (look for uuid, look in self.looks.items() if self.draws_on_it(uuid))
        return sum(nbytes for look in looks for _, nbytes in look.largest_first())

    def draws_on_it(self, uuid: str) -> bool:
        return bool(self.host) or uuid in (self.readings[0].key, *self.readings[0].spans)


def take(machine: Machine, gpu: Gpu, others: Sequence[Gpu]) -> Snapshot:
    """`others` may have memory in common with the GPU."""
    first = _look(machine, gpu, others)
    earlier = first.looks[gpu.uuid].reading
    # Without the driver's quiet reading, each look could take a child process. And where its list
    # has other GPUs' bytes too, that can't be held against what is in use here.
    if not (earlier or gpu.unified) or first.ways > 1 or _is_listed_with_others(machine, gpu):
        return first
    if spans := {uuid for each in first.readings for uuid in each.spans} - first.looks.keys():
        others = [*others, *(each for each in machine.node().gpus if each.uuid in spans)]
        first = _look(machine, gpu, others)
    holders = {pid for look in first.looks.values() for pid, _ in look.largest_first()}
    has_moved = earlier and earlier.used != first.readings[0].used
    if holders <= {os.getpid()} and not has_moved:
        return first

    snapshots = [first]
    while len(snapshots) < (_LOOKS_IF_QUIET if _is_quiet(snapshots) else _LOOKS_IF_BUSY):
        # For a random time, or the looks could fall in step with a neighbour's loop.
        time.sleep(os.urandom(1)[0] / 2e6)
        snapshots.append(_look(machine, gpu, others))
    unlisted = max(0, _unlisted(snapshots))
    # A look that credits too much can be put right, so that is better than one that lacks bytes.
    best = min(snapshots, key=lambda each: _distance(each.used - each.listed, unlisted))
    return _crediting_less(best, best.listed + unlisted - best.used)


def _is_listed_with_others(machine: Machine, gpu: Gpu) -> bool:
    return bool(machine.vendor().counted_with(machine.node(), gpu))


def _look(machine: Machine, gpu: Gpu, others: Sequence[Gpu]) -> Snapshot:
    looks = {each.uuid: machine.occupancy(each) for each in dict.fromkeys([*others, gpu])}
    host = machine.host() if gpu.unified else None
    readings, ways = machine.device_readings(gpu), len(machine.parts(gpu)) or 1
    if host and not readings:
        return Snapshot(readings, host, looks, ways, host.readings[0].total)
    capacity = _vendors.of(gpu.kind).runtime_total(readings[0]) * ways
    return Snapshot(readings, host, looks, ways, capacity)


def _is_quiet(snapshots: Sequence[Snapshot]) -> bool:
    series = [each.used for each in snapshots], [each.listed for each in snapshots]
    return all(max(figures) - min(figures) <= _NOISE for figures in series)


def _unlisted(snapshots: Sequence[Snapshot]) -> int:
    """The middle one of three estimates.

    Both calls see a busy neighbour at its fullest and at its emptiest, though not in the same look.
    And a torn look misses as often above as below, so the median look is right.
    """
    used, listed = [each.used for each in snapshots], [each.listed for each in snapshots]
    by_look = sorted(each.used - each.listed for each in snapshots)
    estimates = max(used) - max(listed), min(used) - min(listed), by_look[len(by_look) // 2]
    return sorted(estimates)[1]


def _distance(seen: int, unlisted: int) -> tuple[bool, int]:
    return seen > unlisted + _NOISE, abs(seen - unlisted)


def _crediting_less(snapshot: Snapshot, excess: int) -> Snapshot:
    """Any other process may be the one that has freed those bytes."""
    if excess <= 0:
        return snapshot
    looks = dict(snapshot.looks)
    for uuid, look in snapshot.looks.items():
        if snapshot.draws_on_it(uuid):
            others = ((pid, n) for pid, n in look.largest_first() if pid != os.getpid())
            lowered = {pid: max(0, nbytes - excess) for pid, nbytes in others}
            looks[uuid] = look._replace(holders={**look.holders, **lowered})
    return snapshot._replace(looks=looks)
