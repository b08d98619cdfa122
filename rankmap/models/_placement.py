"""Placing a model on the fewest GPUs that hold it."""

import math
import warnings
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

from rankmap import _budget, _job, _machine, _mpi
from rankmap._device import Device
from rankmap._errors import DoesNotFitError
from rankmap._records import Choice, Frozen
from rankmap._rules import packing
from rankmap._text import count, host_name, size
from rankmap.models import _offers
from rankmap.models._devices import entries, parse_devices
from rankmap.models._extra import need
from rankmap.models._layers import Layer, layers_of
from rankmap.models._size import Sized, measure

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_CPU = Choice(None, 0, "the GPUs can't hold the model")
_SMALLER = "Use a narrower dtype, fewer bits, a lower overhead"


class Placement(Frozen):
    """Where a model goes. Pass `**placement.kwargs` to `from_pretrained`."""

    devices: tuple[Device, ...]
    """The devices that get layers, freest first."""
    device_map: dict[str, int | str]
    """Each module's ordinal, or `"cpu"`."""
    max_memory: dict[int | str, int]
    """This rank's room on each of `devices`, in bytes."""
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
        homes = _homes if len(_loads) > 1 else dict.fromkeys([""], next(iter(_loads)))
        self.__dict__.update(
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
        more = {"dtype": self._dtype} if self._dtype else {}
        if self._bits:
            more["quantization_config"] = need("transformers").BitsAndBytesConfig(
                **{f"load_in_{self._bits}bit": True}, bnb_4bit_compute_dtype=self._dtype
            )
        return {**kwargs, **more}

    def __repr__(self) -> str:
        return f"<Placement: {self.reason}>"


def plan_placement(
    model: Any,
    comm: "Intracomm | None" = None,
    *,
    devices: Any = "auto",
    dtype: Any = None,
    bits: int | None = None,
    model_class: Any = None,
    overhead: float = 1.5,
    cpu_fallback: bool = False,
) -> Placement:
    """Place a model on the fewest of `devices` that hold its size times `overhead`. Collective.

    A GPU that is full or broken is skipped. If nothing fits this raises DoesNotFitError, or with
    `cpu_fallback` warns and uses the CPU; every rank then does the same. It opens no context.
    """
    team = _mpi.team_of(comm)
    with team.call("plan_placement"):
        check_overhead(overhead)
        entries(devices)  # a typing slip shouldn't wait for the model
        sized = measure(model, dtype, bits, model_class)
        return place(sized, comm, devices, float(overhead), cpu_fallback)


def check_overhead(overhead: Any) -> None:
    if isinstance(overhead, bool) or not isinstance(overhead, Real):
        raise TypeError(f"overhead is {overhead!r}; it must be a number such as 1.5.")
    if not 1 <= float(overhead) <= 1e6:
        raise ValueError(
            f"overhead is {overhead}; it multiplies the model's size, so it must be at least 1 "
            "(and at most a million). For 20% more, pass 1.2."
        )


def place(
    sized: Sized, comm: "Intracomm | None", spec: Any, overhead: float, cpu_fallback: bool
) -> Placement:
    """Use inside `team.call`. Every rank takes the same collective steps, wherever it ends up."""
    team, machine = _mpi.team_of(comm), _machine.current()
    named, layers = parse_devices(spec, comm), layers_of(sized)
    cpu = next((device for device in named if device.kind == "cpu"), None)
    wants_gpu = named != (cpu,)
    needed = math.ceil(sized.total * overhead)
    demand = f"{size(sized.total)} x {overhead:g} = {size(needed)}"
    demand = f"an estimated {demand}" if sized.is_estimate else demand
    where = f"rank {team.rank} on {host_name()}" if team.has_comm else host_name()
    misfit = f"The model doesn't fit {where}: it needs {demand} ({needed:,} bytes)."

    request = packing.Request(tuple(layer.nbytes for layer in layers), overhead, ())
    homes, rooms, skipped = _offers.ask(team, named, request, "auto" in entries(spec))
    launch = _job.locate(team)
    host = _budget.share_out(team, machine, launch, _CPU).nbytes["host"]
    shortage = ""
    if wants_gpu and homes is None:
        others = "With the node's other ranks counted, " if launch.local_size > 1 else ""
        shortage = f"{misfit} {others}{_why(rooms, skipped, layers, overhead)}"
    shortage = team.first_complaint(shortage)
    refusal = ""
    if shortage and wants_gpu and not (cpu_fallback or cpu):
        refusal = f"{shortage}\n{_SMALLER}, more GPUs, or cpu_fallback=True."
    elif (shortage or not wants_gpu) and host < needed:
        refusal = (
            f"{shortage or misfit} The host's share for {where} is only {size(host)}.\n"
            f"{_SMALLER}, or more memory."
        )
    if refusal := team.first_complaint(refusal):
        raise DoesNotFitError(refusal)

    if homes and not shortage:
        loads = packing.load_of(request.layers, homes)
        gpus = ", ".join(f"cuda:{device.ordinal} has {size(rooms[device])}" for device in rooms)
        return Placement(
            {device: (loads[device], room) for device, room in rooms.items()},
            {name: home for layer, home in zip(layers, homes, strict=True) for name in layer.names},
            sized,
            "; ".join([f"{demand} fits on {count(len(rooms), 'GPU')}: {gpus}", *skipped]),
        )
    if wants_gpu:
        warnings.warn(f"{shortage} Using the CPU instead.", RuntimeWarning, stacklevel=3)
    if wants_gpu or cpu is None:
        cpu = Device(_CPU, machine.simulated)
    reason = f"on the CPU, because {cpu.reason}: {demand} fits in the host's {size(host)}"
    return Placement({cpu: (sized.total, host)}, {}, sized, reason)


def _why(
    rooms: Mapping[Device, int], skipped: Sequence[str], layers: Sequence[Layer], overhead: float
) -> str:
    each = [f"{device} has room for {size(room)}" for device, room in rooms.items()]
    text = f"{'; '.join([*each, *skipped])}."
    largest = max(layers, key=lambda layer: layer.nbytes)
    name = f"{largest.names[0] or 'the whole model'} ({size(largest.nbytes)})"
    if rooms and largest.nbytes > max(rooms.values()):
        return f"{text} No GPU can hold the layer {name}."
    if sum(rooms.values()) >= sum(layer.nbytes for layer in layers) * overhead:
        return f"{text} That is enough in sum, but layers stay whole, and the largest is {name}."
    return text


def _key(device: Device) -> int | str:
    return "cpu" if device.kind == "cpu" else device.ordinal
