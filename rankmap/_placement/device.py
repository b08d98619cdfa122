"""Which GPU is this rank's."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rankmap import _frameworks, _vendors
from rankmap._core.errors import NoDeviceError, RankmapError, import_extra, public, whole_number
from rankmap._core.records import Assignment, Gpu, Launch, PolicyPosition
from rankmap._core.text import count, host_name, node_name, plain, seen_gpus
from rankmap._job.signals import collective
from rankmap._job.team import ALONE, GRACE_SECONDS, TIMEOUT, Team
from rankmap._job.teams import Comm
from rankmap._node.machine import Machine
from rankmap._placement.own import by_default, own_assignment
from rankmap._placement.process import PROCESS, State

if TYPE_CHECKING:
    import torch

_SECONDS_IN_DOUBT = 30


@public
@dataclass(frozen=True, init=False, repr=False, eq=False)
class Device:
    """A GPU or the CPU. Two devices are equal when they are the same hardware.

    It is not an integer, because a GPU has two numbers: `physical_index` and `ordinal`. Get one
    from `physical_device`, `visible_devices` or `bind`.

    Attributes:
        kind: "cuda", "rocm", "xpu" or "cpu".
        uuid: The identity. Only this tells whether two ranks share a GPU. Intel's may repeat on
            other nodes, so across nodes compare the devices themselves.
        name: The model.
        pci_bus_id: The address on the PCI bus, or "" for the CPU.
        reason: Why this device was chosen, in one line.
        simulated: Whether it belongs to a simulated machine.
    """

    kind: str
    uuid: str
    name: str
    pci_bus_id: str
    reason: str
    simulated: bool
    _assignment: Assignment
    _node = ""  # where the UUID alone doesn't tell the hardware

    def __init__(self, _assignment: Assignment, _simulated: bool) -> None:
        gpu = _assignment.gpu
        vars(self).update(
            kind=gpu.kind if gpu else "cpu",
            uuid=gpu.uuid if gpu else f"CPU-{host_name()}",
            name=gpu.name if gpu else "CPU",
            pci_bus_id=gpu.pci_bus_id if gpu else "",
            reason=_assignment.reason,
            simulated=_simulated,
            _assignment=_assignment.one_by_one()[0] if gpu else _assignment,
        )
        if gpu and _vendors.of(gpu.kind).uuids_repeat:
            vars(self)["_node"] = node_name()

    def __getstate__(self) -> dict[str, Any]:
        gpu, position = self._assignment.gpu, self._assignment.position
        ordinal, reason = self._assignment.ordinal, self._assignment.reason
        stored = gpu and tuple(gpu), ordinal, reason, position and tuple(position)
        return {**vars(self), "_assignment": stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        # Release 0.1.0 stored the same four values as _choice.
        gpu, ordinal, reason, position = fields.pop("_choice", None) or fields["_assignment"]
        mine = Assignment(reason=reason, position=position and PolicyPosition(*position))
        if gpu:
            gpu = _vendors.of(fields["kind"]).completed(Gpu(*gpu))
            mine = mine._replace(gpus=(gpu,), ordinals=(ordinal,))
        vars(self).update(fields, _assignment=mine)

    @property
    def physical_index(self) -> int:
        """The number that nvidia-smi shows here; for a MIG slice or a tile, its card's."""
        if self._assignment.gpu is None:
            raise self._no_gpu("physical_index")
        return self._assignment.gpu.physical_index

    @property
    def ordinal(self) -> int:
        """The number that torch, cupy and cudaSetDevice take in this process."""
        if self._assignment.gpu is None:
            raise self._no_gpu("ordinal")
        return self._assignment.ordinal

    def to_torch(self) -> "torch.device":
        """Find this GPU in torch, by its UUID.

        Returns:
            torch's device. It is `cpu` for the CPU, for a simulated GPU, and for an Intel GPU
            that this torch can't use and no mask names.

        Raises:
            NoDeviceError: This process doesn't see the GPU.

        Example:
            >>> rankmap.physical_device().to_torch()
            device(type='cpu')
        """
        if not TYPE_CHECKING:
            torch = import_extra("torch", "torch", "to_torch")
        if self._assignment.gpu is None or self.simulated:
            return torch.device("cpu")
        vendor, machine = _vendors.of(self.kind), PROCESS.state().machine
        if vendor.why_passed_over(machine.env):  # torch was imported after this device was chosen
            return torch.device("cpu")
        return torch.device(vendor.labels.device_prefix, visible_ordinal(machine, self._assignment))

    def to_cupy(self) -> Any:
        """Find this GPU in cupy, by its UUID.

        Returns:
            A `cupy.cuda.Device`.

        Raises:
            NoDeviceError: This is the CPU or a simulated GPU, or this process doesn't see it.

        Example:
            >>> rankmap.physical_device().to_cupy().use()  # doctest: +SKIP
        """
        if self._assignment.gpu is None:
            raise self._no_gpu("cupy device")
        if self.simulated:
            raise NoDeviceError(f"{self} has no cupy device.\nUse numpy where `simulated` is true.")
        cupy = import_extra("cupy", "cupy", "to_cupy")
        return cupy.cuda.Device(visible_ordinal(PROCESS.state().machine, self._assignment))

    def to_jax(self) -> Any:
        """Find this GPU in JAX. That starts JAX's back end, so call `bind` first.

        Returns:
            A `jax.Device`. For the CPU and for a simulated GPU it is JAX's CPU.

        Raises:
            NoDeviceError: This process, or JAX in it, doesn't have the GPU.

        Example:
            >>> rankmap.physical_device().to_jax().platform
            'cpu'
        """
        jax = import_extra("jax", "jax", "to_jax")
        if self._assignment.gpu is None or self.simulated:
            return jax.local_devices(backend="cpu")[0]
        ordinal = visible_ordinal(PROCESS.state().machine, self._assignment)
        gpus = _frameworks.adapter("jax", jax).gpus(self.kind)
        if ordinal not in gpus:
            cause = "it has no such back end.\nInstall JAX's plugin, and check JAX_PLATFORMS"
            if gpus:
                cause = f"it has only the ordinals {sorted(gpus)}.\n"
                cause += "Bind to this device before JAX starts"
            raise NoDeviceError(f"JAX doesn't have {self}: {cause}.")
        return gpus[ordinal]

    def _no_gpu(self, what: str) -> NoDeviceError:
        return NoDeviceError(
            f"The CPU device has no {what}, and this rank is on the CPU because {self.reason}.\n"
            'Test `device.kind == "cpu"` first.'
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Device):
            return NotImplemented
        return (self.uuid, self.simulated, self._node) == (other.uuid, other.simulated, other._node)

    def __hash__(self) -> int:
        return hash(self.uuid)

    def __str__(self) -> str:
        note = ", simulated" if self.simulated else ""
        if self._assignment.gpu is None:
            return f"CPU ({self.reason}{note})"
        return f"GPU {self._assignment.gpu.number} ({plain(self.name)}, {torch_name(self)}{note})"

    def __repr__(self) -> str:
        return f"<Device {self}>"


@collective
def physical_device(
    comm: Comm = None, *, local_rank: int | None = None, require_gpu: bool = False
) -> Device:
    """Return this rank's device: `visible[local_rank % len(visible)]`, or the one it is bound to.

    Under a launcher that is beyond doubt this sends no message. Otherwise the first call must pass
    a communicator that spans the world, on every rank.

    Args:
        comm: Any mpi4py communicator or torch process group that this rank is in. With None it goes
            by the launcher's variables.
        local_rank: This rank's place on its node, where nothing else gives it.
        require_gpu: Raise where the answer would be the CPU.

    Returns:
        This rank's GPU, or the CPU device if it sees none.

    Raises:
        NoDeviceError: The mask is wrong, the driver is unusable, or a GPU is required.
        LauncherError: This rank's place on its node is unknown.

    Example:
        >>> print(rankmap.physical_device(comm))
        GPU 0 (Simulated 80GiB, cuda:0, simulated)
    """
    team = PROCESS.teams.of(comm)
    if local_rank is None:
        with call_if_in_doubt(team, "physical_device"):
            state = PROCESS.state()
            return _device(state, own_assignment(state, state.job.locate(team)), require_gpu)
    try:
        number = whole_number("local_rank", local_rank, 0)
    except (TypeError, ValueError) as error:
        # The ranks that passed none are waiting for this one. Those that passed one aren't.
        with suppress(RankmapError), call_if_in_doubt(team, "physical_device", GRACE_SECONDS):
            raise error
        raise
    state = PROCESS.state()
    if binding := state.binding():
        return _device(state, binding.assignment, require_gpu)
    mine = by_default(state.machine, Launch(number, number + 1, False, number + 1, "local_rank="))
    # The other ranks' numbers are as free as this one, so they may be on any GPU.
    return _device(state, mine._replace(position=None), require_gpu)


@collective
def own_devices(comm: Comm = None) -> tuple[Device, ...]:
    """Return all of this rank's GPUs. It has several after `bind(gpus=...)` or `exec --gpus`.

    It sends a message only where `physical_device` would.

    Args:
        comm: As for `physical_device`.

    Returns:
        The GPUs, with the current one first. On the CPU there are none.

    Raises:
        NoDeviceError: The mask is wrong, or the driver is unusable.
        LauncherError: This rank's place on its node is unknown.

    Example:
        >>> device = rankmap.bind(comm, gpus="all")
        >>> [device.ordinal for device in rankmap.own_devices()]
        [0, 1]
    """
    team = PROCESS.teams.of(comm)
    with call_if_in_doubt(team, "own_devices"):
        state = PROCESS.state()
        mine = own_assignment(state, state.job.locate(team))
        return tuple(Device(each, state.machine.simulated) for each in mine.one_by_one())


def call_if_in_doubt(team: Team, name: str, limit: float = math.inf) -> Team:
    """As `team.call`, if only messages can tell this rank's place. Otherwise none need be sent.

    A rank can't see the variables of other nodes, or those that a program has set itself. A rank
    that has some won't come, so the wait has an end even if the user has given it none.
    """
    if not PROCESS.job.must_ask(team):
        return ALONE
    if not os.environ.get(TIMEOUT, "").strip():
        limit = min(limit, _SECONDS_IN_DOUBT)
    return team.call(name, limit)


def visible_devices() -> tuple[Device, ...]:
    """Return the GPUs that this process sees, after its masks.

    Returns:
        The GPUs by ordinal. There may be none.

    Raises:
        NoDeviceError: The mask hides every GPU by mistake, or the driver is unusable.

    Example:
        >>> [device.physical_index for device in rankmap.visible_devices()]
        [0, 1]
    """
    machine = PROCESS.state().machine
    visible = machine.visible_gpus()
    among = seen_gpus(visible)
    return tuple(
        Device(visible.assign([gpu], f"ordinal {ordinal} of {among}"), machine.simulated)
        for ordinal, gpu in enumerate(visible.gpus)
    )


def torch_name(device: Device) -> str:
    """Such as `cuda:1`."""
    if device.kind == "cpu":
        return "cpu"
    return f"{_vendors.of(device.kind).labels.device_prefix}:{device.ordinal}"


def assignment_of(device: Device, machine: Machine) -> Assignment:
    """Check a `device` argument."""
    if not isinstance(device, Device):
        raise TypeError(
            f"device is {device!r}; it must be a rankmap.Device. A bare number could be an "
            "ordinal or a physical index: for an ordinal, pass visible_devices()[number]."
        )
    if device.simulated != machine.simulated and device._assignment.gpu:
        now = "simulated" if machine.simulated else "real"
        raise ValueError(f"device is {device}, but the machine is now {now}.\nAsk for it again.")
    return device._assignment


def visible_ordinal(machine: Machine, assignment: Assignment) -> int:
    """Find a GPU again by UUID: its ordinal changes with the mask, and between processes."""
    gpu = assignment.gpu
    assert gpu
    ordinal = machine.ordinal(gpu)
    if ordinal is None:
        visible = machine.visible_gpus()
        raise NoDeviceError(
            f"GPU {gpu.number} ({gpu.uuid}) is not among this process's "
            f"{count(len(visible.gpus), 'GPU')} ({visible.origin}).\nPick one of visible_devices()."
        )
    return ordinal


def insist_on_gpu(assignment: Assignment) -> None:
    if assignment.gpu is None:
        raise NoDeviceError(
            f"A GPU is required, but {assignment.reason}.\nAsk the scheduler for a GPU and check "
            "the mask, or allow the CPU."
        )


def _device(state: State, assignment: Assignment, require_gpu: bool) -> Device:
    if require_gpu:
        insist_on_gpu(assignment)
    return Device(assignment, state.machine.simulated)
