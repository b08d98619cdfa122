"""What is free on a GPU and who holds the rest, as of one moment.

The driver gives those in two calls. If a neighbour frees 60 GiB between them, its bytes show as
both held and free, and its claim seems spent. Two looks that agree prove little, since it may have
allocated again. So there are two guards:

- No process is credited with more than is in use. A claim then bounds the room under any timing.
- The bytes in use that no listed process holds change slowly, and a torn look misses that figure
  as often above as below. So the look that counts is the median of several, leaving out those
  that are plainly torn.
"""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rankmap._core.records import MARGIN, Gpu, Host, Reading
from rankmap._node.machine import Machine, Occupancy

_LOOKS_IF_QUIET, _LOOKS_IF_BUSY = 7, 61


class Snapshot(NamedTuple):
    readings: Sequence[Reading]  # each pool of device memory that the GPU draws on
    host: Host | None  # if it is unified
    looks: Mapping[str, Occupancy]  # by UUID, for it and for those that were asked for besides
    ways: int  # the number of parts that it is made of, or 1

    @property
    def used(self) -> int:
        """In the widest of its pools."""
        readings = self.host.readings[:1] if self.host else self.readings
        return max(each.used for each in readings)

    @property
    def own_used(self) -> int:
        """In the pool that is most nearly the GPU's own."""
        return (self.host.readings if self.host else self.readings)[0].used

    @property
    def capacity(self) -> int:
        """The total as the GPU's runtime gives it, which lacks what the driver reserves."""
        if not self.readings and self.host:
            return self.host.readings[0].total
        return (self.readings[0].free + self.readings[0].used) * self.ways

    @property
    def unlisted(self) -> int:
        return self.used - sum(n for look in self.looks.values() for _, n in look.largest_first())


def take(machine: Machine, gpu: Gpu, others: Sequence[Gpu]) -> Snapshot:
    """`others` may have memory in common with the GPU."""
    first = _look(machine, gpu, others)
    spans = {uuid for each in first.readings for uuid in each.spans} - first.looks.keys()
    if spans and not machine.vendor().counted_with(machine.node(), gpu):
        others = [*others, *(each for each in machine.node().gpus if each.uuid in spans)]
        first = _look(machine, gpu, others)
    holders = {pid for look in first.looks.values() for pid, _ in look.largest_first()}
    # Without the driver's quiet reading, each look could take a child process.
    is_cheap = gpu.unified or first.looks[gpu.uuid].reading
    if not is_cheap or (holders <= {os.getpid()} and not _has_moved(first, gpu)):
        return first
    snapshots = [first, *(_look(machine, gpu, others) for _ in range(_LOOKS_IF_QUIET - 1))]
    if any(abs(each.unlisted - first.unlisted) > MARGIN // 8 for each in snapshots):
        snapshots += (_look(machine, gpu, others) for _ in range(_LOOKS_IF_BUSY - _LOOKS_IF_QUIET))
    snapshots = [each for each in snapshots if not _has_moved(each, gpu)] or snapshots
    median = sorted(snapshots, key=lambda each: each.unlisted)[len(snapshots) // 2]
    if median.ways > 1 or machine.vendor().counted_with(machine.node(), gpu):
        return median  # its list has other GPUs' bytes too
    return _without_excess(median)


def _has_moved(snapshot: Snapshot, gpu: Gpu) -> bool:
    """Whether the bytes in use differ before and after the list of processes was read."""
    before = snapshot.looks[gpu.uuid].reading
    return bool(before and snapshot.ways == 1 and before.used != snapshot.readings[0].used)


def _look(machine: Machine, gpu: Gpu, others: Sequence[Gpu]) -> Snapshot:
    looks = {each.uuid: _trusted(machine.occupancy(each)) for each in dict.fromkeys([*others, gpu])}
    host = machine.host() if gpu.unified else None
    return Snapshot(machine.device_readings(gpu), host, looks, len(machine.parts(gpu)) or 1)


def _trusted(look: Occupancy) -> Occupancy:
    """Where `free` may not show what processes hold, their bytes mustn't count as spent."""
    if look.reading and look.reading.doubt:
        return Occupancy(look.reading, dict.fromkeys(look.holders))
    return look


def _without_excess(snapshot: Snapshot) -> Snapshot:
    """If more is listed than is in use, any other process may be the one that has freed it."""
    looks = {}
    for uuid, look in snapshot.looks.items():
        listed = look.largest_first()
        # A slice with memory of its own isn't held against this GPU's.
        is_here = snapshot.host or any(uuid in (r.key, *r.spans) for r in snapshot.readings)
        excess = sum(nbytes for _, nbytes in listed) - snapshot.used if is_here else 0
        lowered = {
            pid: max(0, n - excess) for pid, n in listed if excess > 0 and pid != os.getpid()
        }
        looks[uuid] = look._replace(holders={**look.holders, **lowered})
    return snapshot._replace(looks=looks)
