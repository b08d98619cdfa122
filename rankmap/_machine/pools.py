"""Reading the pools that a rank draws on."""

import os

from rankmap import _vendors
from rankmap._core.records import Gpu, Pool, Reading
from rankmap._machine.machine import Machine
from rankmap._rules.sharing import CONTEXT, MARGIN


def is_unified(gpu: Gpu | None) -> bool:
    return gpu is None or gpu.unified


def memory_pools(machine: Machine, gpu: Gpu | None) -> tuple[list[Pool], list[str]]:
    """The device's and the host's pools, and the limits that couldn't be read."""
    pools, charge = [], 0
    skipped: list[str] = []
    if gpu:
        # Asked first: a context that opens after this is counted twice, never missed.
        has_context = machine.has_context(gpu)
        charge = MARGIN if has_context else CONTEXT
        stripes = len(machine.parts(gpu))
        for each in machine.device_readings(gpu):
            source = f"GPU {gpu.number} ({each.source})"
            pool = Pool(
                "device", each.key, each.free, charge, source, "gpu", True, each.kind, each.spans
            )
            pools.append(pool._replace(stripes=stripes) if stripes else pool)
        pools += _capped(machine, gpu, has_context, charge, skipped)
    host = machine.host()
    pools += [_host_pool(each, charge if gpu and gpu.unified else 0) for each in host.readings]
    return pools, [*skipped, *host.skipped]


def further_pools(machine: Machine, gpu: Gpu) -> list[Pool]:
    """What a rank's second or later GPU draws on."""
    return [pool for pool in memory_pools(machine, gpu)[0] if pool.tier == "device" or gpu.unified]


def disk_pool(reading: Reading) -> Pool:
    scope = "job" if reading.kind == "network" else "node"
    return Pool("disk", reading.key, reading.free, 0, reading.source, scope, kind=reading.kind)


def _host_pool(reading: Reading, charge: int) -> Pool:
    key, total, free, used, source, kind, _, _ = reading
    if kind == "rlimit":  # the kernel refuses the very next page, and Python itself takes some
        return Pool("host", key, free, charge + MARGIN, source, "rank", bool(charge), kind)
    if kind == "grant":  # each rank knows only its own use of it
        return Pool(
            "host", key, total, charge + used, source, "node", bool(charge), kind, held=used
        )
    return Pool("host", key, free, charge, source, "node", bool(charge), kind)


def _capped(
    machine: Machine, gpu: Gpu, has_context: bool, charge: int, skipped: list[str]
) -> list[Pool]:
    """The room under a cap that the vendor's sharing daemon puts on this process."""
    vendor = _vendors.of(gpu.kind)
    value = vendor.cap_variable and machine.env.get(vendor.cap_variable)
    if not value or (ordinal := machine.ordinal(gpu)) is None:
        return []
    cap, unread = vendor.read_cap(value, gpu, ordinal)
    skipped += (f"{entry[:40]!r} in {vendor.cap_variable}, which is no cap" for entry in unread)
    if cap is None:
        return []
    held = 0
    if has_context:
        own = [each.nbytes for each in machine.status(gpu).processes if each.pid == os.getpid()]
        # A client's memory may be charged to the daemon. All that is in use is then a safe guess.
        reading = machine.memory(gpu)
        held = sum(own) or (reading.used if reading else 0)
    # Most of a context is the daemon's, so a small cap isn't charged the whole estimate.
    room, overhead = max(0, cap - held), min(charge, cap // 4)
    return [Pool("device", "cap", room, overhead, vendor.cap_variable, "rank", kind="cap")]
