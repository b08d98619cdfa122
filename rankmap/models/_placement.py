"""Placing a model on the fewest GPUs that hold it."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from rankmap._core.errors import DoesNotFitError
from rankmap._core.records import Assignment, PolicyPosition
from rankmap._core.text import count, host_name, size
from rankmap._job.signals import collective, let_through
from rankmap._job.teams import Comm
from rankmap._memory.caller import Caller
from rankmap._memory.claiming import choose_and_claim
from rankmap._memory.entries import MODEL, Entry
from rankmap._memory.ledger import Ledger, count_ranks
from rankmap._memory.members import Members
from rankmap._memory.reading import give_back_caches, read_ledger
from rankmap._placement import policies
from rankmap._placement.device import Device, assignment_of, torch_name
from rankmap._placement.own import own_assignment
from rankmap._placement.process import PROCESS
from rankmap._placement.sharers import Outsiders, shares_of
from rankmap.models import _packing
from rankmap.models._demand import Demand, check_workload, layers_of, workload_of
from rankmap.models._devices import entries, parse_devices
from rankmap.models._packing import Load
from rankmap.models._size import Sized, measure
from rankmap.models._source import need

_CPU = Assignment(reason="the GPUs can't hold the model")


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Placement:
    """Where a model goes. Pass `**placement.kwargs` to `from_pretrained`.

    Attributes:
        devices: The devices that get layers, freest first.
        device_map: Each module's ordinal, or "cpu".
        max_memory: This rank's room on each of `devices`, in bytes.
        reason: Why the model goes there, in one line.
    """

    __module__ = "rankmap.models"

    devices: tuple[Device, ...]
    device_map: dict[str, int | str]
    max_memory: dict[int | str, int]
    reason: str
    _loads: tuple[int, ...]
    _dtype: Any
    _bits: int | None

    def __init__(
        self,
        _loads: Mapping[Device, tuple[int, int]],
        _homes: Mapping[str, Device],
        _sized: Sized,
        _reason: str,
    ) -> None:
        homes = _homes if len(_loads) > 1 else {"": next(iter(_loads))}
        vars(self).update(
            devices=tuple(_loads),
            device_map={name: _key(device) for name, device in homes.items()},
            max_memory={_key(device): room for device, (_, room) in _loads.items()},
            reason=_reason,
            _loads=tuple(load for load, _ in _loads.values()),
            _dtype=_sized.dtype,
            _bits=_sized.bits,
        )

    @property
    def kwargs(self) -> dict[str, Any]:
        """The device map, with the dtype and the quantisation that the size was worked out for."""
        kwargs = {"device_map": dict(self.device_map), "max_memory": dict(self.max_memory)}
        if self._dtype:
            kwargs["dtype"] = self._dtype
        if self._bits:
            kwargs["quantization_config"] = need("transformers").BitsAndBytesConfig(
                **{f"load_in_{self._bits}bit": True}, bnb_4bit_compute_dtype=self._dtype
            )
        return kwargs

    def __repr__(self) -> str:
        return f"<Placement: {self.reason}>"


@collective
def plan_placement(
    model: Any,
    comm: Comm = None,
    *,
    devices: Any = "auto",
    dtype: Any = None,
    bits: int | None = None,
    model_class: Any = None,
    overhead: float = 1.5,
    cpu_fallback: bool = False,
    context: int | None = None,
    batch: int = 1,
    claim: bool = False,
) -> Placement:
    """Place a model on the fewest of `devices` that hold it. Collective.

    It needs its size times `overhead`, or with `context` its weights, cache and working memory.
    Other processes' claims are taken off, and a GPU that is full or broken is skipped. It opens no
    context.

    Args:
        model: A module, a folder or a Hugging Face id. No weights are downloaded.
        comm: The ranks that each place a model. Those of a node divide its GPUs.
        devices: The devices to choose from, as `parse_devices` reads them.
        dtype: As in `size_of`.
        bits: As in `size_of`.
        model_class: As in `size_of`.
        overhead: The room that the model needs, as a multiple of its size.
        cpu_fallback: If some rank's model fits no GPU, warn and use the CPU on every rank.
        context: The tokens in a sequence, prompt and output together. It replaces `overhead`.
        batch: The sequences at once, with `context`.
        claim: Claim the room that is planned, so that other processes leave it alone.

    Returns:
        The placement, whose `kwargs` are for `from_pretrained`.

    Raises:
        DoesNotFitError: Some rank's model doesn't fit.
        ValueError: The model can't be found, read or built.
        RankFailedError: Another rank failed.

    Example:
        >>> rankmap.models.plan_placement(torch.nn.Linear(10, 10), comm).device_map
        {'': 0}
    """
    team = PROCESS.teams.of(comm)
    with ExitStack() as undo:
        with team.call("plan_placement"):
            check_overhead(overhead)
            context, batch = check_workload(context, batch)
            entries(devices)  # a typing slip shouldn't wait for the model
            with let_through():  # it may download
                sized = measure(model, dtype, bits, model_class)
                demand = demand_of(sized, overhead, context, batch)

            place = partial(place_model, demand, comm, devices, cpu_fallback, bool(claim))
            if team.on_any_rank(bool(claim))[0]:
                caller = PROCESS.state().caller(team)
                placement = choose_and_claim(caller, place, MODEL, False, undo)
            else:
                placement, _ = place()
            if not demand.holds_in_one_pass(list(placement.max_memory.values())):
                warnings.warn(f"To fit, {demand.chunking}.", RuntimeWarning, stacklevel=3)
        undo.pop_all()
    return placement


def check_overhead(overhead: Any) -> None:
    if isinstance(overhead, bool) or not isinstance(overhead, Real):
        raise TypeError(f"overhead is {overhead!r}; it must be a number such as 1.5.")
    if not 1 <= float(overhead) <= 1e6:
        raise ValueError(
            f"overhead is {overhead}; it multiplies the model's size, so it must be at least 1 "
            "(and at most a million). For 20% more, pass 1.2."
        )


def demand_of(sized: Sized, overhead: float, context: int | None, batch: int) -> Demand:
    layers = layers_of(sized)
    workload = workload_of(sized, layers) if context else None
    return Demand(sized, layers, float(overhead), workload, context or 0, batch)


def place_model(
    demand: Demand, comm: Comm, spec: Any, cpu_fallback: bool, claims: bool = False
) -> tuple[Placement, Mapping[str, int]]:
    """Collective. The placement and, for a rank that `claims`, its level on each GPU.

    Every rank takes the same steps, wherever it ends up.
    """
    team = PROCESS.teams.of(comm)
    caller = PROCESS.state().caller(team)
    named = parse_devices(spec, comm)
    cpu = next((device for device in named if device.kind == "cpu"), None)
    wants_gpu = named != (cpu,)
    where = f"rank {team.rank} on {host_name()}" if team.has_comm else host_name()
    if not wants_gpu:
        demand = demand.on_cpu()
    needs = "; ".join([f"{demand.arithmetic} ({demand.nbytes:,} bytes)", *demand.remarks[:1]])
    misfit = f"The model doesn't fit {where}: it needs {needs}."

    auto = "auto" in entries(spec)
    homes, rooms, levels, skipped = divide_gpus(caller, named, demand.load, auto, claims)
    host = shares_of(caller, _CPU).nbytes["host"]
    shortage = refusal = ""
    if wants_gpu and homes is None:
        others = "With the node's other ranks counted, " if caller.launch.local_size > 1 else ""
        shortage = f"{misfit} {others}{_why(rooms, skipped, demand)}"
    if shortage := team.first_complaint(shortage):
        demand = demand.on_cpu()
    if shortage and wants_gpu and not (cpu_fallback or cpu):
        refusal = f"{shortage}\n{demand.cures}, more GPUs, or cpu_fallback=True."
    elif (shortage or not wants_gpu) and host < demand.nbytes:
        refusal = (
            f"{shortage or misfit} The host's share for {where} is only {size(host)}.\n"
            f"{demand.cures}, or more memory."
        )
    if refusal := team.first_complaint(refusal):
        raise DoesNotFitError(refusal)

    if homes and not shortage:
        return _on_gpus(demand, homes, rooms, skipped), levels if claims else {}
    if wants_gpu:
        warnings.warn(f"{shortage} Using the CPU instead.", RuntimeWarning, stacklevel=4)
    if wants_gpu or cpu is None:
        cpu = Device(_CPU, caller.machine.simulated)
    fits = f"{demand.arithmetic} fits in the host's {size(host)}"
    reason = "; ".join([f"on the CPU, because {cpu.reason}: {fits}", *demand.remarks])
    return Placement({cpu: (demand.sized.total, host)}, {}, demand.sized, reason), {}


def _on_gpus(
    demand: Demand, homes: Sequence[Device], rooms: Mapping[Device, int], skipped: Sequence[str]
) -> Placement:
    layers = demand.layers
    loads = _packing.load_of([layer.nbytes for layer in layers], homes)
    gpus = ", ".join(f"{torch_name(device)} has {size(rooms[device])}" for device in rooms)
    fits = f"{demand.arithmetic} fits on {count(len(rooms), 'GPU')}: {gpus}"
    return Placement(
        {device: (loads[device], room) for device, room in rooms.items()},
        {name: home for layer, home in zip(layers, homes, strict=True) for name in layer.names},
        demand.sized,
        "; ".join([fits, *demand.remarks, *skipped]),
    )


def _why(rooms: Mapping[Device, int], skipped: Sequence[str], demand: Demand) -> str:
    """Why these rooms don't hold the model."""
    offers = [f"{device} has room for {size(room)}" for device, room in rooms.items()]
    text, working = f"{'; '.join([*offers, *skipped])}.", demand.load.working
    largest = max(demand.load.layers)
    layer = demand.layers[demand.load.layers.index(largest)]
    name = f"{layer.names[0] or 'the whole model'} ({size(largest)})"
    if rooms and largest > max(rooms.values()):
        return f"{text} No GPU can hold the layer {name}."
    if sum(rooms.values()) >= demand.nbytes:
        also = f"each GPU needs {size(working)} of the working memory, " if working else ""
        return (
            f"{text} That is enough in sum, but {also}layers stay whole, and the largest is {name}."
        )
    return text


def _key(device: Device) -> int | str:
    return "cpu" if device.kind == "cpu" else device.ordinal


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
            levels[gpu.uuid] = seat.holding + load.room_for(planned[gpu.uuid])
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
