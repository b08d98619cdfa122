"""Which GPU is this rank's."""

from typing import TYPE_CHECKING, Any

from rankmap import _job, _machine, _mpi
from rankmap._errors import NoDeviceError, whole_number
from rankmap._probe.machine import Machine
from rankmap._records import Choice, Frozen, Launch
from rankmap._rules import policies
from rankmap._text import count, host_name

if TYPE_CHECKING:
    import torch
    from mpi4py.MPI import Intracomm


class Device(Frozen):
    """A GPU or the CPU. Two devices are equal when they are the same hardware.

    It is not an integer, because a GPU has two numbers: `physical_index` and `ordinal`.
    """

    kind: str
    """`"cuda"`, `"rocm"` or `"cpu"`."""
    uuid: str
    """The identity. Only this tells whether two ranks share a GPU."""
    name: str
    pci_bus_id: str
    reason: str
    """Why this device was chosen, in one line."""
    simulated: bool
    _choice: Choice

    def __init__(self, _choice: Choice, _simulated: bool) -> None:
        gpu = _choice.gpu
        self.__dict__.update(
            kind=gpu.kind if gpu else "cpu",
            uuid=gpu.uuid if gpu else f"CPU-{host_name()}",
            name=gpu.name if gpu else "CPU",
            pci_bus_id=gpu.pci_bus_id if gpu else "",
            reason=_choice.reason,
            simulated=_simulated,
            _choice=_choice,
        )

    @property
    def physical_index(self) -> int:
        """The number that nvidia-smi shows here; for a MIG slice, its card's."""
        if self._choice.gpu is None:
            raise self._no_gpu("physical_index")
        return self._choice.gpu.physical_index

    @property
    def ordinal(self) -> int:
        """The number that torch, cupy and cudaSetDevice take in this process."""
        if self._choice.gpu is None:
            raise self._no_gpu("ordinal")
        return self._choice.ordinal

    def to_torch(self) -> "torch.device":
        """torch's device. For the CPU and for a simulated GPU it is `cpu`."""
        import torch

        if self._choice.gpu is None or self.simulated:
            return torch.device("cpu")
        return torch.device("cuda", visible_ordinal(_machine.current(), self._choice))

    def to_cupy(self) -> Any:
        """cupy's device. The CPU and a simulated GPU have none."""
        if self._choice.gpu is None:
            raise self._no_gpu("cupy device")
        if self.simulated:
            raise NoDeviceError(f"{self} has no cupy device.\nUse numpy where `simulated` is true.")
        import cupy

        return cupy.cuda.Device(visible_ordinal(_machine.current(), self._choice))

    def _no_gpu(self, what: str) -> NoDeviceError:
        return NoDeviceError(
            f"The CPU device has no {what}, and this rank is on the CPU because {self.reason}.\n"
            'Test `device.kind == "cpu"` first.'
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Device):
            return NotImplemented
        return (self.uuid, self.simulated) == (other.uuid, other.simulated)

    def __hash__(self) -> int:
        return hash(self.uuid)

    def __str__(self) -> str:
        note = ", simulated" if self.simulated else ""
        if self._choice.gpu is None:
            return f"CPU ({self.reason}{note})"
        return f"GPU {self.physical_index} ({self.name}, cuda:{self.ordinal}{note})"

    def __repr__(self) -> str:
        return f"<Device {self}>"


def physical_device(
    comm: "Intracomm | None" = None, *, local_rank: int | None = None, require_gpu: bool = False
) -> Device:
    """Return this rank's device: `visible[local_rank % len(visible)]`, or the one it is bound to.

    Under a known launcher this sends no message. Otherwise the first call must pass a
    communicator that spans the world, on every rank. With no GPU the answer is the CPU device,
    unless `require_gpu` makes that a NoDeviceError.
    """
    team = _mpi.team_of(comm)
    if local_rank is None and team.spans_world and _job.locate(team).local_rank is None:
        with team.call("physical_device"):
            return _device(_job.locate(team), require_gpu)
    if local_rank is None:
        return _device(_job.locate(team), require_gpu)
    number = whole_number("local_rank", local_rank, 0)
    return _device(Launch(number, number + 1, False, number + 1, "local_rank="), require_gpu)


def visible_devices() -> tuple[Device, ...]:
    """Return the GPUs that this process sees, by ordinal. There may be none."""
    machine = _machine.current()
    view = machine.view()
    among = f"{count(len(view.gpus), 'GPU')} {view.origin}"
    return tuple(
        Device(Choice(gpu, ordinal, f"ordinal {ordinal} of {among}"), machine.simulated)
        for ordinal, gpu in enumerate(view.gpus)
    )


def own_choice(machine: Machine, launch: Launch) -> Choice:
    return machine.bound or policies.choose(machine.view(), launch)


def choice_of(device: Device, machine: Machine) -> Choice:
    """Check a `device` argument."""
    if not isinstance(device, Device):
        raise TypeError(
            f"device is {device!r}; it must be a rankmap.Device. A bare number could be an "
            "ordinal or a physical index: for an ordinal, pass visible_devices()[number]."
        )
    if device.simulated != machine.simulated and device._choice.gpu:
        now = "simulated" if machine.simulated else "real"
        raise ValueError(f"device is {device}, but the machine is now {now}.\nAsk for it again.")
    return device._choice


def visible_ordinal(machine: Machine, choice: Choice) -> int:
    """Find a GPU again by UUID: its ordinal changes with the mask, and between processes."""
    assert choice.gpu
    ordinal = machine.ordinal(choice.gpu)
    if ordinal is None:
        view = machine.view()
        raise NoDeviceError(
            f"GPU {choice.gpu.physical_index} ({choice.gpu.uuid}) is not among this process's "
            f"{count(len(view.gpus), 'GPU')} ({view.origin}).\nPick one of visible_devices()."
        )
    return ordinal


def insist_on_gpu(choice: Choice) -> None:
    if choice.gpu is None:
        raise NoDeviceError(
            f"A GPU is required, but {choice.reason}.\nAsk the scheduler for a GPU and check "
            "the mask, or allow the CPU."
        )


def _device(launch: Launch, require_gpu: bool) -> Device:
    machine = _machine.current()
    choice = own_choice(machine, launch)
    if require_gpu:
        insist_on_gpu(choice)
    return Device(choice, machine.simulated)
