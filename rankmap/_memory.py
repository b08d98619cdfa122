"""How much memory a device has."""

import sys

from rankmap import _machine
from rankmap._device import Device, choice_of, physical_device
from rankmap._probe.machine import Machine
from rankmap._records import Frozen, Gpu, Reading
from rankmap._text import size


class Memory(Frozen):
    """A device's memory at one moment, in bytes."""

    total: int
    free: int
    used: int
    cached: int
    """What this process's torch and cupy pools hold unused. It is not part of `free`."""
    source: str

    def __init__(self, _reading: Reading, _cached: int) -> None:
        fields = self.__dict__
        _, fields["total"], fields["free"], fields["used"], fields["source"], _ = _reading
        fields["cached"] = _cached

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if isinstance(other, Memory) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __str__(self) -> str:
        return f"{size(self.free)} free of {size(self.total)} ({self.source})"

    def __repr__(self) -> str:
        return f"Memory({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def memory(device: Device | None = None) -> Memory:
    """Return the memory of a device, by default this rank's, without opening a context.

    For the CPU and for a unified GPU it is the host's, under the tightest cgroup limit.
    """
    machine = _machine.current()
    gpu = choice_of(physical_device() if device is None else device, machine).gpu
    in_use = "torch" in sys.modules or "cupy" in sys.modules
    return Memory(read(machine, gpu), _cached(machine, gpu) if gpu and in_use else 0)


def read(machine: Machine, gpu: Gpu | None) -> Reading:
    own = machine.memory(gpu) if gpu else None
    if own and gpu and not gpu.unified:
        return own
    readings = [*machine.host(), *filter(None, [own])]
    tightest = min(readings, key=lambda reading: reading.free)
    return tightest._replace(source=f"{tightest.source} (unified)") if gpu else tightest


def _cached(machine: Machine, gpu: Gpu) -> int:
    from rankmap import _frameworks
    from rankmap._probe import amd

    if machine.simulated or not (amd.started() if gpu.kind == "rocm" else machine.has_context(gpu)):
        return 0
    ordinal = machine.ordinal(gpu)
    if ordinal is None:
        return 0
    return sum(each.cached(ordinal) for each in _frameworks.imported() if each.kind() == gpu.kind)
