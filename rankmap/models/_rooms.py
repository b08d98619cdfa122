"""Reading the GPUs that a placement may use, and dividing them with the node's other ranks."""

import os
from collections.abc import Callable, Sequence
from functools import partial

from rankmap import _binding, _budget, _machine
from rankmap._binding.tenants import Tenant, Tenants
from rankmap._core.errors import MemoryQueryError
from rankmap._core.records import Assignment, Gpu, Launch
from rankmap._device import Device, assignment_of
from rankmap._machine.machine import Machine
from rankmap._machine.pools import memory_pools
from rankmap._ranks import job
from rankmap._ranks.team import Team
from rankmap._rules import packing, policies
from rankmap._rules.packing import GpuRoom
from rankmap._rules.sharing import CONTEXT, MARGIN


def divide_gpus(
    team: Team,
    named: Sequence[Device],
    request: packing.Request,
    auto: bool,
    claiming: Tenants | None,
) -> tuple[list[Device] | None, dict[Device, int], list[str]]:
    """Collective. Each layer's GPU if they fit, this rank's room on each, and the GPUs skipped.

    `claiming` has the node's claims if this call is to make one.
    """
    machine, launch = _machine.current(), job.locate(team)
    tenants = claiming or Tenants(machine, machine.claims(), launch)
    me = -1 if launch.local_rank is None else launch.local_rank
    present, tokens = zip(*team.neighbour_objects((me, tenants.own_tokens)), strict=True)
    callers = set().union(*tokens)

    def is_rival(tenant: Tenant) -> bool:
        """The callers divide their own claims anew, except those of models claimed before."""
        return tenant.claim.token not in callers or bool(claiming and tenant.has_models)

    devices = {device.uuid: device for device in named if device.kind != "cpu"}
    assignments = [assignment_of(device, machine) for device in devices.values()]
    usable: list[GpuRoom] = []
    skipped: list[str] = []
    any_absent = policies.absent_on_node(launch, present) > 0
    for assignment, absent in _candidates(machine, launch, assignments, present, auto):
        assert assignment.gpu
        look = partial(_room_on, machine, launch, assignment.gpu, absent, any_absent)
        room = tenants.steadily([assignment.gpu], partial(look, tenants, is_rival))
        rivals = [each for each in tenants.on([assignment.gpu.uuid]) if is_rival(each)]
        skipped += (f"GPU {assignment.gpu.number} has {each}" for each in rivals[:2])
        if isinstance(room, str):
            skipped.append(f"{Device(assignment, machine.simulated)} was skipped, because {room}")
        elif not any(_has_all_the_memory_of(earlier, room) for earlier in usable):
            usable.append(room)
    requests = dict(team.neighbour_objects((team.rank, request._replace(gpus=tuple(usable)))))
    homes, rooms = packing.allot(list(requests.values()))[list(requests).index(team.rank)]
    freest = sorted(rooms, key=lambda uuid: -rooms[uuid])
    return (
        None if homes is None else [devices[uuid] for uuid in homes],
        {devices[uuid]: rooms[uuid] for uuid in freest},
        skipped,
    )


def _has_all_the_memory_of(one: GpuRoom, other: GpuRoom) -> bool:
    keys = {key for key, _, _ in other.shared}
    return any(key in keys and one.free >= free for key, free, _ in one.shared)


def _candidates(
    machine: Machine,
    launch: Launch,
    named: Sequence[Assignment],
    present: Sequence[int],
    auto: bool,
) -> list[tuple[Assignment, int]]:
    """The GPUs that this rank may take, its own first, and the absent ranks that may be on each."""
    if not named:
        return []
    own = None if launch.local_rank is None else _binding.own_assignment(machine, launch)
    ordered = sorted(named, key=lambda assignment: own is None or assignment.gpu not in own.gpus)
    if not policies.absent_on_node(launch, present):
        return [(assignment, 0) for assignment in ordered]
    if not (auto and own and own.gpu):
        return [(c, _budget.unseen_sharers(machine, launch, c, present, 1)) for c in ordered]
    if own.further:
        return [
            (c, _budget.unseen_sharers(machine, launch, c, present, 1)) for c in own.one_by_one()
        ]
    # Ranks that can't talk would all take the freest GPU, so the spare ones are dealt out.
    dealt = own.position is not None and own.position.policy in policies.BY_NUMBER
    cards = [each for each in named if each.gpu and not each.gpu.integrated]
    if dealt and 0 < len(cards) < len(named) and launch.local_rank is not None:
        # All the ranks are dealt over the cards, and one keeps an integrated GPU to fall back on.
        place = launch.local_rank % len(cards)
        sharers = set(range(place, launch.local_size, len(cards)))
        absent = _budget.unseen_sharers(machine, launch, own, present, 1)
        fallback = [(own, absent)] if own.gpu.integrated else []
        return [(cards[place], len(sharers - set(present))), *fallback]
    spare = [
        (assignment, 0)
        for assignment in ordered[1:]
        if dealt and assignment.ordinal % launch.local_size == launch.local_rank
    ]
    return [(own, _budget.unseen_sharers(machine, launch, own, present, 1)), *spare]


def _room_on(
    machine: Machine,
    launch: Launch,
    gpu: Gpu,
    absent: int,
    any_absent: bool,
    tenants: Tenants,
    is_rival: Callable[[Tenant], bool],
) -> GpuRoom | str:
    """The room on a GPU, or why it has none."""
    try:
        pools, _ = memory_pools(machine, gpu)
    except MemoryQueryError:
        return "its memory can't be read"
    status, has_context = machine.status(gpu), machine.has_context(gpu)
    exclusive = status.exclusive and not machine.has_sharing_daemon()
    rivals = [each for each in tenants.on([gpu.uuid]) if is_rival(each)]
    others = [*(p.pid for p in status.processes), *(each.claim.pid for each in rivals)]
    if exclusive and not has_context and any(pid != os.getpid() for pid in others):
        return "it is in exclusive mode, and taken"
    pools = [pool for pool in pools if pool.tier == "device" or gpu.unified]
    for place, pool in enumerate(pools):
        every = tenants.in_pool(gpu, pool)
        ours, theirs = [t for t in every if not is_rival(t)], [t for t in every if is_rival(t)]
        rest = pool.free - sum(each.unspent for each in every)
        # As in a budget. This process's own earlier models take no part of the rest.
        sharers = sum(
            not tenants.is_own(t) and (t.is_open or bool(ours) or tenants.is_of_job(t))
            for t in theirs
        )
        part = min(rest, rest * (len(ours) or 1) // ((len(ours) or 1) + sharers))
        pools[place] = pool._replace(free=max(0, sum(each.unspent for each in ours) + part))
    # A rank whose claim is counted is no longer an unknown sharer.
    absent = max(0, absent - sum(tenants.is_of_job(t) and not tenants.is_own(t) for t in rivals))
    # Every unified GPU of the node draws on the one host, and so do the ranks on other GPUs.
    kinds = [other.unified for other in machine.node().gpus]
    on_host = max(1, sum(kinds), 1 if all(kinds) else launch.local_size)
    free = min(
        (pool.free - pool.held) // (on_host if pool.tier == "host" else 1)
        for pool in pools
        if pool.scope != "rank"
    )
    cap = min((pool.free - pool.overhead for pool in pools if pool.scope == "rank"), default=free)
    shared = tuple((p.key, p.free, len(p.spans) * any_absent) for p in pools if p.spans)
    context = MARGIN if has_context else CONTEXT
    return GpuRoom(gpu.uuid, free, context, cap, absent, exclusive, gpu.integrated, shared)
