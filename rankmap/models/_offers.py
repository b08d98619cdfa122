"""Reading the GPUs that a placement may use, and dividing them with the node's other ranks."""

import os
from collections.abc import Sequence

from rankmap import _budget, _job, _machine, _mpi
from rankmap._device import Device, choice_of, own_choice
from rankmap._errors import MemoryQueryError
from rankmap._probe.machine import Machine
from rankmap._records import Choice, Launch
from rankmap._rules import packing, policies
from rankmap._rules.packing import Offer
from rankmap._rules.shares import CONTEXT


def ask(
    team: _mpi.Team, named: Sequence[Device], request: packing.Request, auto: bool
) -> tuple[list[Device] | None, dict[Device, int], list[str]]:
    """Collective. Each layer's GPU if they fit, this rank's room on each, and the GPUs skipped."""
    machine, launch = _machine.current(), _job.locate(team)
    present = team.neighbour_objects(-1 if launch.local_rank is None else launch.local_rank)
    devices = {device.uuid: device for device in named if device.kind != "cpu"}
    choices = [choice_of(device, machine) for device in devices.values()]
    offers, skipped = [], []
    for choice, absent in _candidates(machine, launch, choices, present, auto):
        if isinstance(offer := _offer(machine, choice, absent), str):
            skipped.append(f"{Device(choice, machine.simulated)} was skipped, because {offer}")
        else:
            offers.append(offer)
    requests = dict(team.neighbour_objects((team.rank, request._replace(offers=tuple(offers)))))
    homes, rooms = packing.allot(list(requests.values()))[list(requests).index(team.rank)]
    freest = sorted(rooms, key=lambda uuid: -rooms[uuid])
    return (
        None if homes is None else [devices[uuid] for uuid in homes],
        {devices[uuid]: rooms[uuid] for uuid in freest},
        skipped,
    )


def _candidates(
    machine: Machine, launch: Launch, named: Sequence[Choice], present: Sequence[int], auto: bool
) -> list[tuple[Choice, int]]:
    """The GPUs that this rank may take, its own first, and the absent ranks that may be on each."""
    if not named:
        return []
    own = None if launch.local_rank is None else own_choice(machine, launch)
    ordered = sorted(named, key=lambda choice: own is None or choice.gpu != own.gpu)
    if not policies.absent_on_node(launch, present):
        return [(choice, 0) for choice in ordered]
    if not (auto and own and own.gpu):
        return [(c, _budget.absent_on_gpu(machine, launch, c, present, 1)) for c in ordered]
    # Ranks that can't talk would all take the freest GPU, so the spare ones are dealt out.
    dealt = own.spread is not None and own.spread.policy != "nearest"
    spare = [
        (choice, 0)
        for choice in ordered[1:]
        if dealt and choice.ordinal % launch.local_size == launch.local_rank
    ]
    return [(own, _budget.absent_on_gpu(machine, launch, own, present, 1)), *spare]


def _offer(machine: Machine, choice: Choice, absent: int) -> Offer | str:
    """A GPU's offer, or why it has none."""
    gpu = choice.gpu
    assert gpu
    try:
        pools = _budget.memory_pools(machine, choice)
    except MemoryQueryError:
        return "its memory can't be read"
    activity = machine.activity(gpu)
    exclusive = activity.exclusive and not machine.uses_mps()
    context = 0 if machine.has_context(gpu) else CONTEXT
    if exclusive and context and any(holder.pid != os.getpid() for holder in activity.holders):
        return "it is in exclusive mode, and taken"
    # Every unified GPU of the node draws on the one host.
    on_host = max(1, sum(other.unified for other in machine.node().gpus))
    free = min(
        pool.free // (on_host if pool.tier == "host" else 1) for pool in pools if pool.contexts
    )
    cap = min((pool.free - pool.overhead for pool in pools if pool.scope == "rank"), default=free)
    return Offer(gpu.uuid, free, context, cap, absent, exclusive)
