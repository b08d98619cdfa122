"""How much memory a device has."""

from rankmap import _frameworks, _machine
from rankmap._core.errors import public
from rankmap._core.records import Frozen, Gpu, Reading
from rankmap._core.text import size
from rankmap._device import Device, assignment_of, physical_device
from rankmap._machine.machine import Machine


@public
class Memory(Frozen):
    """A device's memory at one moment, as `memory` returns it.

    Attributes:
        total: The bytes that it has.
        free: The bytes that no process holds.
        used: The bytes that processes hold. The driver may keep some that are neither.
        cached: The bytes that this process's frameworks hold unused. They are not part of `free`.
        source: Where the figures came from.
    """

    total: int
    free: int
    used: int
    cached: int
    source: str

    def __init__(self, _reading: Reading, _cached: int) -> None:
        fields = self.__dict__
        fields["total"], fields["free"], fields["used"], fields["source"] = _reading[1:5]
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
    """Return the memory of a device, without opening a context or sending a message.

    For the CPU and for a unified GPU it is the host's, under the tightest limit.

    Args:
        device: The device to ask about. The default is this rank's.

    Returns:
        Its total, free, used and cached bytes. None of them is ever None.

    Raises:
        MemoryQueryError: Nothing could say how much is free.
        NoDeviceError: The mask hides every GPU by mistake, or the driver is unusable.
        LauncherError: This rank's place on its node is unknown.

    Example:
        >>> print(rankmap.memory())
        80.0 GiB free of 80.0 GiB (simulated)
    """
    machine = _machine.current()
    gpu = assignment_of(physical_device() if device is None else device, machine).gpu
    return Memory(machine.tightest_memory(gpu), _cached(machine, gpu) if gpu else 0)


def _cached(machine: Machine, gpu: Gpu) -> int:
    frameworks = _frameworks.imported()
    if not frameworks or not machine.has_started(gpu):
        return 0
    ordinal = machine.ordinal(gpu)
    if ordinal is None or not machine.may_be_open(gpu, ordinal):
        return 0
    return sum(each.cached(ordinal) for each in frameworks if each.kind() == gpu.kind)
