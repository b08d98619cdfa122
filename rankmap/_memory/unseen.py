"""How much this process may hold of a GPU whose driver doesn't list it, as in many containers.

It can't hold more than is in use. What was in use before it had a context is others', so it usually
holds no more than the growth since. But others may have freed some meanwhile. So it may also hold
what its frameworks say, or without any, the most that it has been promised.
"""

import os

from rankmap import _frameworks
from rankmap._core.records import Gpu
from rankmap._memory.caller import Caller, PastUse
from rankmap._memory.snapshot import Snapshot


def note_use(caller: Caller, gpu: Gpu) -> None:
    """Call it just before this process opens a context."""
    machine = caller.machine
    if not _may_be_open(caller, gpu):
        reading = machine.host().readings[0] if gpu.unified else machine.occupancy(gpu).reading
        if reading:
            _note(caller, gpu, reading.used)


def note_promise(caller: Caller, gpu: Gpu, share: int) -> None:
    past = caller.past.get(gpu.uuid, PastUse())
    caller.past[gpu.uuid] = past._replace(promised=max(past.promised, share))


def bound(caller: Caller, gpu: Gpu, now: Snapshot) -> int:
    """It is 0 where the driver can tell."""
    used = now.used * now.ways
    if not _may_be_open(caller, gpu):
        _note(caller, gpu, used)
        return 0
    if now.looks[gpu.uuid].held_by(lambda pid: pid == os.getpid()) is not None:
        return 0
    past = caller.past.get(gpu.uuid, PastUse())
    known = past.promised
    if allocators := _frameworks.allocators_on(caller.machine, gpu):
        known = sum(each.usage(ordinal).held for each, ordinal in allocators)
    known += caller.machine.context_estimate(gpu)
    return min(used, max(used - past.before, known)) // now.ways


def uncounted(caller: Caller, gpu: Gpu, now: Snapshot) -> int:
    """What this process's frameworks hold, where not even `free` shows it, as under i915."""
    look = now.looks[gpu.uuid]
    if not (look.reading and look.reading.doubt) or os.getpid() in look.holders:
        return 0
    allocators = _frameworks.allocators_on(caller.machine, gpu)
    return sum(each.usage(ordinal).held for each, ordinal in allocators) // now.ways


def _note(caller: Caller, gpu: Gpu, used: int) -> None:
    caller.past[gpu.uuid] = caller.past.get(gpu.uuid, PastUse())._replace(before=used)


def _may_be_open(caller: Caller, gpu: Gpu) -> bool:
    machine = caller.machine
    ordinal = machine.ordinal(gpu) if machine.has_started(gpu) else None
    return ordinal is not None and machine.may_be_open(gpu, ordinal)
