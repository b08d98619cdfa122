"""The memory that a loaded module holds already, which a plan for it mustn't ask for again."""

import os
from collections import Counter
from collections.abc import Sequence

from rankmap._node.machine import Machine
from rankmap._placement.device import Device, torch_name
from rankmap.models._demand import Demand
from rankmap.models._packing import Load
from rankmap.models._size import Sized
from rankmap.models._source import need


def load_on(devices: Sequence[Device], demand: Demand, machine: Machine) -> Load:
    """The demand's load, with what of it lies on each of these GPUs."""
    if machine.simulated:
        return demand.load
    torch, held = need("torch"), _held(demand.sized)
    uuids = {torch_name(each): each.uuid for each in devices if torch_name(each) in held}
    uuids.pop("cpu", None)
    # Fake tensors name a GPU too, and parameters may overlap, so the allocator has the last word.
    resident = {
        uuid: min(held[name], torch.get_device_module(name).memory_allocated(name))
        for name, uuid in uuids.items()
    }
    places = {id(each): str(each.device) for each in demand.sized.module.parameters()}
    spreads = [{places[key] for key in layer.parameters} for layer in demand.layers]
    homes: tuple[str, ...] = ()
    if all(len(names) == 1 and names <= uuids.keys() for names in spreads):
        homes = tuple(uuids[name] for (name,) in spreads)
    return demand.load._replace(resident=resident, homes=homes)


def on_host(sized: Sized, machine: Machine) -> int:
    """Weights that are mapped from a file, or were never touched, count as free memory already."""
    held = _held(sized)["cpu"]
    return held and min(held, machine.resident(os.getpid()))


def _held(sized: Sized) -> Counter[str]:
    """By torch's name for the device. With `bits` the model is loaded anew, beside this one."""
    held = Counter[str]()
    if not sized.bits:
        for parameter in sized.module.parameters():
            held[str(parameter.device)] += parameter.numel() * parameter.element_size()
    return held
