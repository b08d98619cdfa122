"""Placing a model on the fewest GPUs that hold it."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from rankmap._core.errors import DoesNotFitError
from rankmap._core.records import Assignment
from rankmap._core.text import count, host_name, size
from rankmap._job.signals import collective, let_through
from rankmap._job.teams import Comm
from rankmap._memory.caller import Caller
from rankmap._memory.claiming import choose_and_claim
from rankmap._memory.entries import MODEL
from rankmap._placement.device import Device, torch_name
from rankmap._placement.process import PROCESS
from rankmap._placement.sharers import shares_of
from rankmap.models import _packing, _resident
from rankmap.models._demand import Demand, check_overhead, check_workload, demand_of
from rankmap.models._devices import entries, parse_devices
from rankmap.models._rooms import Rooms, divide_gpus
from rankmap.models._size import measure
from rankmap.models._source import need
from rankmap.models._training import Training
from rankmap.models._training_demand import TrainingDemand, check_training, training_demand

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
    _is_for_training: bool = False

    def __init__(
        self,
        _loads: Mapping[Device, tuple[int, int]],
        _homes: Mapping[str, Device],
        _demand: Demand,
        _reason: str,
    ) -> None:
        homes = _homes if len(_loads) > 1 else {"": next(iter(_loads))}
        vars(self).update(
            devices=tuple(_loads),
            device_map={name: _key(device) for name, device in homes.items()},
            max_memory={_key(device): room for device, (_, room) in _loads.items()},
            reason=_reason,
            _loads=tuple(load for load, _ in _loads.values()),
            _dtype=_demand.sized.dtype,
            _bits=_demand.sized.bits,
            _is_for_training=isinstance(_demand, TrainingDemand),
        )

    @property
    def kwargs(self) -> dict[str, Any]:
        """The device map, with the dtype and the quantisation that the size was worked out for."""
        kwargs = {"device_map": dict(self.device_map), "max_memory": dict(self.max_memory)}
        if self._dtype:
            kwargs["dtype"] = self._dtype
        if self._bits:
            kwargs["quantization_config"] = need("transformers").BitsAndBytesConfig(
                **{f"load_in_{self._bits}bit": True},
                bnb_4bit_compute_dtype=self._dtype,
                bnb_4bit_quant_type="nf4",  # the default, FP4, is as large and less exact
                bnb_4bit_use_double_quant=self._is_for_training,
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
    training: Training | None = None,
    claim: bool = False,
) -> Placement:
    """Place a model on the fewest of `devices` that hold it. Collective.

    It needs its size times `overhead`, which covers loading and short prompts only. With `context`
    it needs its weights, cache and working memory, and with `training` too, a step's peak.
    Other processes' claims are taken off, and a GPU that is full or broken is skipped. It opens no
    context. A module that is on GPUs already stays there if it has room.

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
            Beyond the model's own limit it gives a RuntimeWarning.
        batch: The sequences at once, with `context`. More than one are taken to be padded.
        training: How the model is to be trained, on `batch` packed sequences of `context` tokens.
        claim: Claim the room that is planned, so that other processes leave it alone.

    Returns:
        The placement, whose `kwargs` are for `from_pretrained`.

    Raises:
        DoesNotFitError: Some rank's model doesn't fit.
        ValueError: The model can't be found, read or built, or with `context` can't be traced.
        CannotPredictError: A training step of the model depends on its tensors' values.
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
            check_training(training, context, bits)
            entries(devices)  # a typing slip shouldn't wait for the model
            with let_through():  # it may download
                sized = measure(model, dtype, bits, model_class, to_train=bool(training))
                if training and context:
                    machine = PROCESS.state().machine
                    demand: Demand = training_demand(machine, sized, training, context, batch)
                else:
                    demand = demand_of(sized, overhead, context, batch)
            if demand.overreach:
                warning = f"The model may fail or answer badly: {demand.overreach}."
                warnings.warn(warning, RuntimeWarning, stacklevel=3)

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
    demand, found = divide(caller, named, demand, "auto" in entries(spec), claims)
    homes, rooms, levels, skipped = found
    needs = f"{demand.arithmetic} ({demand.nbytes:,} bytes)"
    needs = "; ".join([needs, *(each for each in demand.remarks[:1] if each != demand.scope)])
    misfit = f"The model doesn't fit {where}: it needs {needs}."
    host = shares_of(caller, _CPU).nbytes["host"] + _resident.on_host(demand.sized, caller.machine)
    shortage = refusal = ""
    if wants_gpu and homes is None:
        others = "With the node's other ranks counted, " if caller.launch.local_size > 1 else ""
        shortage = f"{misfit} {others}{_why(rooms, skipped, demand)}"
    shortage = team.first_complaint(shortage)
    must_have_gpu = wants_gpu and not (cpu_fallback or cpu)
    if shortage and not must_have_gpu:
        demand = demand.on_cpu()
    if shortage and must_have_gpu:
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
    return Placement({cpu: (demand.sized.total, host)}, {}, demand, reason), {}


def divide(
    caller: Caller, named: Sequence[Device], demand: Demand, auto: bool, claims: bool = False
) -> tuple[Demand, Rooms]:
    """Collective. Divide the GPUs until each rank's part has held what is tried on it."""
    while True:
        load = _resident.load_on(named, demand, caller.machine)
        found = divide_gpus(caller, named, load, auto, claims)
        before, demand = demand, demand.tried(caller.machine, found.homes, found.rooms)
        if not caller.team.on_any_rank(demand.load != before.load)[0]:
            break
    for uuid, more in demand.beyond_the_load(found.homes or ()).items():
        found.levels[uuid] += more
    return demand, found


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
        demand,
        "; ".join([fits, *demand.remarks, *skipped]),
    )


def _why(rooms: Mapping[Device, int], skipped: Sequence[str], demand: Demand) -> str:
    """Why these rooms don't hold the model."""
    offers = [f"{device} has room for {size(room)}" for device, room in rooms.items()]
    text, working = f"{'; '.join([*offers, *skipped])}.", demand.load.working
    largest = max(demand.load.layers)
    layer = demand.layers[demand.load.layers.index(largest)]
    counted = ", with what it holds in a step" if isinstance(demand, TrainingDemand) else ""
    name = f"{layer.names[0] or 'the whole model'} ({size(largest)}{counted})"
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
