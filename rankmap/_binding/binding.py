"""What this process is bound to."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, cast

from rankmap import _frameworks, _machine, _vendors
from rankmap._binding import workers
from rankmap._core.errors import BindError, RankmapError
from rankmap._core.records import Assignment, Gpu, GpuCount, Launch
from rankmap._core.text import gpu_on_host
from rankmap._machine.machine import Machine
from rankmap._rules import narrowing

if TYPE_CHECKING:
    from rankmap._frameworks.base import Framework
    from rankmap._frameworks.limits import Limit

_creation = threading.Lock()
# Called with the machine and the assignment, each time that a call of `bind` has succeeded.
followers: list[Callable[[Machine, Assignment], None]] = []


class _InForce(threading.local):
    """Kept on a machine. Each thread has its own, and all have the latest that any thread made."""

    def __init__(self, latest: "list[Binding | None]") -> None:
        self.own: Binding | None = None
        self.latest = latest


class Binding:
    """An assignment, and every change that was made to the process for its sake."""

    def __init__(
        self,
        machine: Machine,
        assignment: Assignment,
        policy: str = "",
        options: frozenset[str] = frozenset(),
        gpus: GpuCount = 1,
    ) -> None:
        self.assignment = assignment
        self.policy = policy  # "" if the device was named
        self.options = options  # the arguments of `bind` that it was made with, by name
        self.gpus = gpus  # as it was asked for
        self.needs: dict[
            int, int
        ] = {}  # the most that it has claimed, by pid: a fork inherits none
        self.thread = threading.get_ident()
        self._machine = machine
        self.changes = ExitStack()
        self._capped: frozenset[str] = frozenset()
        self._has_isolated = self.is_renewal = False

    @staticmethod
    def in_force(machine: Machine) -> "Binding | None":
        """The calling thread's binding, or else the process's."""
        kept = cast("_InForce | None", machine.binding)
        return (kept.own or kept.latest[0]) if kept else None

    def renewed(self) -> "Binding":
        """The same again, for a second call. Undoing it takes back only what that call changes."""
        again = Binding(self._machine, self.assignment, self.policy, self.options, self.gpus)
        again._capped, again.needs, again.is_renewal = self._capped, dict(self.needs), True
        return again

    def undo(self, error: BaseException) -> None:
        """Take back every change, last first. What can't be is added to the error's text."""
        self.changes.close()
        gpu = self.assignment.gpu
        if gpu and self._has_isolated and self._machine.has_started(gpu):
            remark = (
                f"{_vendors.of(gpu.kind).labels.runtime} has started here with only GPU "
                f"{gpu.number} visible, so this process stays isolated. Restart it to use "
                "another GPU."
            )
            if isinstance(error, RankmapError):
                error.args = (f"{error}\n{remark}",)
            elif hasattr(error, "add_note"):
                error.add_note(remark)

    def pin(self) -> None:
        if self.assignment.cores:
            self._machine.pin(self.assignment.cores, self.changes)

    def isolate(self, launch: Launch) -> None:
        """Hide the other GPUs."""
        mine = self.assignment
        if mine.gpu:
            if self._machine.has_started(mine.gpu):
                raise too_late_to_isolate(mine.gpu)
            self._machine.set_variables(isolation(self._machine, mine, launch), self.changes)
            self._has_isolated = True
            isolated = _renumbered(self._machine, mine).starting_with(mine.gpu)
            self.assignment = isolated._replace(reason=f"{mine.reason}, then isolated")
        elif mine.abstains:
            self._machine.set_variables(isolation(self._machine, mine, launch), self.changes)

    def check_frameworks(self) -> None:
        if self.assignment.gpu:
            self._machine.on_hardware(_check_builds, self.assignment.gpu)

    def make_current(self) -> None:
        """Make the GPU current beneath and in every framework, and put this binding in force."""
        machine, gpu, ordinal = self._machine, self.assignment.gpu, self.assignment.ordinal
        if gpu:
            machine.make_current(gpu, ordinal, self.changes)
            for framework in _frameworks.following(gpu.kind):
                machine.on_hardware(_use, framework, gpu, ordinal)
        # A CPU that only stands in for hidden GPUs is not kept, since the mask may change.
        if gpu or self.assignment.abstains or not self.policy:
            self._put_in_force()

    def keep_frameworks_off_other_gpus(self, launch: Launch) -> str:
        """Return any shortfall."""
        mine, shortfall = self.assignment, []
        ordinals = [each.ordinal for each in mine.one_by_one()]
        is_needed = launch.local_size > 1 or bool(self.needs) or ordinals != [0]

        def keep(framework: "Framework") -> None:
            shortfall.append(framework.keep_to(ordinals, is_needed, self.changes))

        if mine.gpu or mine.abstains:
            for each in (
                _frameworks.following(mine.gpu.kind) if mine.gpu else _frameworks.imported()
            ):
                self._machine.on_hardware(keep, each)
        return " ".join(filter(None, shortfall))

    def _put_in_force(self) -> None:
        with _creation:
            kept = cast(_InForce, self._machine.binding or _InForce([None]))
            self._machine.binding = kept
        self.changes.callback(setattr, kept, "own", kept.own)
        kept.own, latest = self, kept.latest[0]
        if latest is None or not self.is_renewal or latest.assignment == self.assignment:
            self.changes.callback(kept.latest.__setitem__, 0, latest)
            kept.latest[0] = self
        workers.hand_down(_for_a_worker)

    def cap(self, shares: Sequence[int]) -> str:
        """Hold each framework that has no cap yet to its GPUs' shares. Return any shortfall."""
        shortfall: list[str] = []
        for gpu, share in () if self.is_renewal else zip(self.assignment.gpus, shares, strict=True):
            if lift := self._machine.cap(gpu, share, loosen=True):
                self.changes.callback(lift)
        self._machine.on_hardware(self._cap, shares, shortfall)
        return " ".join(shortfall)

    def _cap(self, shares: Sequence[int], shortfall: list[str]) -> None:
        frameworks = _frameworks.following(self.assignment.gpus[0].kind)
        if not frameworks:
            *most, last = _frameworks.FRAMEWORKS
            shortfall.append(
                f"limit_memory has nothing to cap: import a GPU build of {', '.join(most)} or "
                f"{last} before calling bind."
            )
        if uncapped := [each for each in frameworks if each.name not in self._capped]:
            limits = limits_of(self._machine, self.assignment, shares)
            for framework in uncapped:
                self._capped |= {framework.name}
                shortfall += filter(None, [framework.hold_to(limits, self.changes)])


def limits_of(machine: Machine, mine: Assignment, shares: Sequence[int]) -> "list[Limit]":
    from rankmap._frameworks.limits import Limit

    limits = []
    for gpu, each, share in zip(mine.gpus, mine.one_by_one(), shares, strict=True):
        whole = machine.memory(gpu) or machine.host().readings[0]
        limits.append(Limit(each.ordinal, share, whole.total))
    return limits


def _for_a_worker() -> tuple[Assignment, bool] | None:
    machine = _machine.current()
    if binding := Binding.in_force(machine):
        return binding.assignment, machine.simulated
    return (inherited, machine.simulated) if (inherited := workers.inherited(machine)) else None


def isolation(machine: Machine, mine: Assignment, launch: Launch) -> Mapping[str, str | None]:
    """The settings that leave a rank only its own GPUs. None removes a variable."""
    if mine.abstains:
        vendors = _vendors.VENDORS[0], *machine.possible_vendors()
        hiding = {vendor.labels.mask: vendor.labels.hiding for vendor in vendors}
        return {**hiding, narrowing.VARIABLE: narrowing.note_for(mine, launch)}
    if mine.gpu is None:
        return {}
    mine = narrowing.as_before(mine, launch, machine.env.get(narrowing.VARIABLE))
    mine = _renumbered(machine, mine)
    vendor, daemon = _vendors.of(mine.gpus[0].kind), machine.has_sharing_daemon()
    is_planned = mine.position or mine.sharers or mine.further or mine.is_placed
    return {
        **vendor.isolating(mine.gpus, machine.node(), machine.env, daemon),
        narrowing.VARIABLE: narrowing.note_for(mine, launch) if is_planned else None,
    }


def _renumbered(machine: Machine, mine: Assignment) -> Assignment:
    """A rank's GPUs in the order, and with the ordinals, that they have once it is isolated."""
    vendor = _vendors.of(mine.gpus[0].kind)
    first, *rest = vendor.once_isolated(mine.gpus, machine.node(), machine.env)
    further = tuple((gpu, ordinal) for ordinal, gpu in enumerate(rest, 1))
    return mine._replace(gpu=first, ordinal=0, further=further)


def too_late_to_isolate(gpu: Gpu) -> BindError:
    return BindError(
        f"isolate=True comes too late: {_vendors.of(gpu.kind).labels.runtime} has started in this "
        "process, and it reads the mask only once.\nCall bind before any GPU work and before "
        "MPI_Init, or start the program with `rankmap exec`."
    )


def _check_builds(gpu: Gpu) -> None:
    for framework in _frameworks.following(gpu.kind):
        if framework.kind() != gpu.kind:
            build = "CPU-only" if framework.kind() == "cpu" else framework.kind().upper()
            raise BindError(
                f"The imported {framework.name} is a {build} build, which can't use "
                f"{gpu_on_host(gpu)}.\nInstall its {gpu.kind.upper()} build, or set "
                f"{_vendors.of(gpu.kind).labels.hide_all} to run on the CPU."
            )


def _use(framework: "Framework", gpu: Gpu, ordinal: int) -> None:
    try:
        if (reported := framework.uuid(ordinal)) is not None:
            _vendors.of(gpu.kind).confirm(framework.name, reported, gpu, ordinal)
        framework.use(ordinal)
    except (RuntimeError, AssertionError) as error:
        raise BindError(f"{framework.name} can't use {gpu_on_host(gpu)}: {error}") from error
