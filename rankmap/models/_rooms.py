"""Dividing a node's GPUs among the models of its ranks."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from rankmap._core.records import Assignment, PolicyPosition
from rankmap._memory.caller import Caller
from rankmap._memory.entries import MODEL, Entry
from rankmap._memory.ledger import Ledger, count_ranks
from rankmap._memory.members import Members
from rankmap._memory.reading import give_back_caches, read_ledger
from rankmap._placement import policies
from rankmap._placement.device import Device, assignment_of
from rankmap._placement.own import own_assignment
from rankmap._placement.process import PROCESS
from rankmap._placement.sharers import Outsiders
from rankmap.models import _packing
from rankmap.models._packing import Load


class Rooms(NamedTuple):
    """This rank's part of the node's GPUs."""

    homes: list[Device] | None  # each layer's, if they fit
    rooms: dict[Device, int]  # freest first
    levels: dict[str, int]  # by UUID, what a claim for the model would have to cover
    remarks: list[str]  # on others' claims, and on the GPUs that were skipped


def divide_gpus(
    caller: Caller, named: Sequence[Device], load: Load, auto: bool, claims: bool
) -> Rooms:
    """Collective. A rank that `claims` plans on top of the models that it has claimed before."""
    team, machine = caller.team, caller.machine
    devices = {device.uuid: device for device in named if device.kind != "cpu"}
    assignments = [assignment_of(device, machine) for device in devices.values()]
    candidates = _candidates(caller, assignments, team.neighbours(caller.local_rank), auto)
    gpus = [each.gpu for each in candidates]
    give_back_caches(caller, gpus)
    ledger = read_ledger(caller, gpus, skips_unreadable=True)

    loads, outside = {}, dict[str, list[Entry]]()
    bid = team.rank, load, claims, _outside(caller, ledger, candidates)
    for rank, theirs, on_top, assumed in team.neighbours(bid):
        loads[rank] = theirs
        if on_top:
            ledger = ledger.setting_aside(MODEL, rank)
        for pool, theirs_outside in assumed.items():
            outside[pool] = max(outside.get(pool, []), theirs_outside, key=count_ranks)
    ledger = ledger.adding(entry for each in outside.values() for entry in each)
    homes, rooms = _packing.allot(loads, ledger)[team.rank]

    planned = _packing.load_of(load.layers, homes) if homes else {}
    levels, remarks = {}, list[str]()
    for mine, seat in zip(candidates, ledger.seats[team.rank], strict=True):
        (gpu,) = mine.gpus
        remarks += (f"GPU {gpu.number} has {each}" for each in ledger.other_claimants(seat)[:2])
        if seat.obstacle:
            device = Device(mine, machine.simulated)
            remarks.append(f"{device} was skipped, because {seat.obstacle}")
        if gpu.uuid in planned:
            levels[gpu.uuid] = seat.holding + load.more_on(gpu.uuid, planned[gpu.uuid])
    freest = {devices[uuid]: rooms[uuid] for uuid in sorted(rooms, key=lambda uuid: -rooms[uuid])}
    return Rooms([devices[uuid] for uuid in homes] if homes else None, freest, levels, remarks)


def _outside(
    caller: Caller, ledger: Ledger, candidates: Sequence[Assignment]
) -> dict[str, list[Entry]]:
    """By pool, the ranks that aren't in the call, and may be on these GPUs."""
    ledger = ledger.taken(seats[0] for seats in ledger.seats.values() if seats)
    may_use_the_host = any(gpu.unified for each in candidates for gpu in each.gpus)
    has_cards = may_use_the_host and not all(gpu.unified for gpu in caller.machine.node().gpus)
    # The ranks that end up on cards draw on the host too, so there they count as if outside.
    members, outside = Members(caller), dict[str, list[Entry]]()
    beside_cards = replace(ledger, present=(members.own.number,), pids=(os.getpid(),))
    for seat, mine in zip(ledger.seats[caller.team.rank], candidates, strict=True):
        view = beside_cards if has_cards and mine.gpus[0].unified else ledger
        outside |= Outsiders(caller, view, members).beside(seat, mine)
    return outside


def _candidates(
    caller: Caller, named: Sequence[Assignment], present: Sequence[int], auto: bool
) -> list[Assignment]:
    """The GPUs that this rank may take, its own first. A position says who else may be there."""
    launch = caller.launch
    if not named or launch.local_rank is None:
        return list(named)
    own = own_assignment(PROCESS.state(), launch)
    by_gpu = {each.gpu: each for each in own.one_by_one()}
    ordered = sorted(named, key=lambda each: each.gpu not in by_gpu)
    if not (auto and own.gpu and policies.absent_on_node(launch, present)):
        return ordered
    if len(own.gpus) > 1 or not own.position or own.position.policy not in policies.BY_NUMBER:
        return own.one_by_one()
    # Ranks that can't talk would all take the freest GPU, so the GPUs are dealt out.
    policy, _, gpus = own.position
    ranks_at = policies.BY_NUMBER[policy].ranks_at
    cards = caller.machine.visible_gpus().for_policies().gpus
    spare = [gpu for n, gpu in enumerate(cards) if not ranks_at(n, launch.local_size, gpus)]
    spare += (gpu for each in named for gpu in each.gpus if gpu not in cards)  # integrated ones
    mine = spare[launch.local_rank :: launch.local_size]
    # A spare GPU goes to just one rank, as if the node had a GPU for each.
    alone = PolicyPosition("cyclic", launch.local_rank, launch.local_size)
    return [own, *(each._replace(position=alone) for each in ordered[1:] if each.gpu in mine)]
