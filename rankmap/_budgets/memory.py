"""How much memory a device has."""

from dataclasses import dataclass

from rankmap import _frameworks
from rankmap._core.errors import public
from rankmap._core.records import Gpu
from rankmap._core.text import size
from rankmap._node.machine import Machine
from rankmap._placement.device import Device, assignment_of, physical_device
from rankmap._placement.process import PROCESS


@public
@dataclass(frozen=True)
class Memory:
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

    def __str__(self) -> str:
        return f"{size(self.free)} free of {size(self.total)} ({self.source})"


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
    machine = PROCESS.state().machine
    gpu = assignment_of(physical_device() if device is None else device, machine).gpu
    reading, cached = machine.tightest_memory(gpu), _cached(machine, gpu) if gpu else 0
    return Memory(reading.total, reading.free, reading.used, cached, reading.source)


def _cached(machine: Machine, gpu: Gpu) -> int:
    if not _frameworks.imported() or not machine.has_started(gpu):
        return 0
    ordinal = machine.ordinal(gpu)
    if ordinal is None or not machine.may_be_open(gpu, ordinal):
        return 0
    return sum(each.cached(ordinal) for each in _frameworks.built_for(gpu.kind))
