"""Reading the GPUs that a placement may use, and dividing them with the node's other ranks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from rankmap._core.records import Assignment, PolicyPosition
from rankmap._memory.ledger import MODEL, Entry, Ledger
from rankmap._memory.reading import Caller, read_ledger
from rankmap._placement import policies
from rankmap._placement.device import Device, assignment_of
from rankmap._placement.own import own_assignment
from rankmap._placement.process import PROCESS
from rankmap._placement.sharers import ranks_outside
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
    ledger = read_ledger(caller, [each.gpu for each in candidates], skips_unreadable=True)

    loads, outside = {}, dict[str, Entry]()
    bid = team.rank, load, claims, _outside(caller, ledger, candidates)
    for rank, theirs, on_top, assumed in team.neighbours(bid):
        loads[rank] = theirs
        if on_top:
            ledger = ledger.setting_aside(MODEL, rank)
        for entry in assumed:
            if entry.alike > outside.setdefault(entry.pool, entry).alike:
                outside[entry.pool] = entry
    homes, rooms = _packing.allot(loads, ledger.adding(outside.values()))[team.rank]

    planned = _packing.load_of(load.layers, homes) if homes else {}
    levels, remarks = {}, list[str]()
    for mine, seat in zip(candidates, ledger.seats[team.rank], strict=True):
        (gpu,) = mine.gpus
        remarks += (f"GPU {gpu.number} has {each}" for each in ledger.other_claimants(seat)[:2])
        if seat.obstacle:
            remarks.append(
                f"{Device(mine, machine.simulated)} was skipped, because {seat.obstacle}"
            )
        if gpu.uuid in planned:
            levels[gpu.uuid] = seat.holding + load.room_for(planned[gpu.uuid])
    freest = {devices[uuid]: rooms[uuid] for uuid in sorted(rooms, key=lambda uuid: -rooms[uuid])}
    return Rooms([devices[uuid] for uuid in homes] if homes else None, freest, levels, remarks)


def _outside(caller: Caller, ledger: Ledger, candidates: Sequence[Assignment]) -> list[Entry]:
    """The ranks that aren't in the call, and may be on these GPUs."""
    ledger = ledger.taken(seats[0] for seats in ledger.seats.values() if seats)
    may_use_the_host = any(gpu.unified for each in candidates for gpu in each.gpus)
    has_cards = may_use_the_host and not all(gpu.unified for gpu in caller.machine.node().gpus)
    # The ranks that end up on cards draw on the host too, so there they count as if outside.
    beside_cards = replace(ledger, present=(caller.local_rank,))
    outside: list[Entry] = []
    for seat, mine in zip(ledger.seats[caller.team.rank], candidates, strict=True):
        view = beside_cards if has_cards and mine.gpus[0].unified else ledger
        outside += ranks_outside(caller, view, seat, mine)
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
    cards = [each for each in named if each.gpu and not each.gpu.integrated]
    if 0 < len(cards) < len(named):
        # All the ranks go on the cards, and one keeps an integrated GPU to fall back on.
        place = launch.local_rank % len(cards)
        card = cards[place]._replace(position=PolicyPosition("cyclic", place, len(cards)))
        return [card, own] if own.gpu.integrated else [card]
    policy, _, gpus = own.position
    ranks_at = policies.BY_NUMBER[policy].ranks_at
    spare = [place for place in range(gpus) if not ranks_at(place, launch.local_size, gpus)]
    mine = spare[launch.local_rank :: launch.local_size]
    # A spare GPU goes to just one rank, as if the node had a GPU for each.
    alone = PolicyPosition("cyclic", launch.local_rank, launch.local_size)
    return [own, *(each._replace(position=alone) for each in ordered[1:] if each.ordinal in mine)]
