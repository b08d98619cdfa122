"""Starting `check`: bringing its ranks together, even where a GPU driver hangs."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar

from rankmap import _vendors
from rankmap._cli import complain
from rankmap._core.children import OwnTimer, TimedOutError, call_within
from rankmap._core.errors import LauncherError, NoDeviceError, RankmapError
from rankmap._core.records import Gpu, GpuStatus, Host, Node, Reading, VisibleGpus
from rankmap._core.text import host_name
from rankmap._job import launcher_table, refusals
from rankmap._job.job import has_meeting_place
from rankmap._job.team import ALONE, Team
from rankmap._node.live import LiveMachine
from rankmap._node.machine import Occupancy
from rankmap._placement.process import PROCESS

_MPI_SECONDS = 10  # for MPI_Init, where the GPU driver is known to hang
_TORCH_SECONDS = 55
_T = TypeVar("_T")
SECONDS = 40  # above the time that a vendor gives a child process, whose error says more


class Meeting(NamedTuple):
    team: Team = ALONE
    over: str = ""  # the library that joins the ranks
    no_mpi: str = ""  # why MPI couldn't be started, where the check does without


def meet(lone_needs_mpi: bool) -> Meeting:
    """LauncherError if this is one of several ranks that should meet, and can't."""
    launcher = PROCESS.job.launcher()
    if launcher and launcher.starts == "torch":
        # Variables that a script exported don't show that other ranks were started.
        return Meeting() if launcher.is_copied else _over_torch()
    is_launched = launcher or _has_pmi(PROCESS.job.variables())
    # In an interactive shell MPI_Init would wait for the step's other tasks, which have ended.
    if not is_launched and (_has_pmi(os.environ) or not lone_needs_mpi):
        return Meeting()
    try:
        _load_mpi()
    except LauncherError as error:
        if any(each.starts == "torch" for each in launcher_table.present(os.environ)):
            return _over_torch()  # the job exports torch's variables, so it may not use MPI
        if is_launched:
            raise
        return Meeting(no_mpi=str(error).replace("\n", " "))
    mpi = sys.modules["mpi4py.MPI"]
    if not mpi.Is_initialized():
        refusals.check_library(launcher, mpi.Get_library_version())
        with _unless_the_driver_hangs():
            mpi.Init()
    name, version = mpi.get_vendor()
    return Meeting(PROCESS.teams.of(mpi.COMM_WORLD), f"{name} {version[0]}.{version[1]}")


def _has_pmi(env: Mapping[str, str]) -> bool:
    return "PMI_SIZE" in env or "PMIX_RANK" in env


def _load_mpi() -> None:
    try:
        import mpi4py

        mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
        import_module("mpi4py.MPI")
    except (ImportError, RuntimeError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise LauncherError(
            f"mpi4py finds no MPI library ({cause}).\nLoad the site's MPI module, set "
            "MPI4PY_LIBMPI, or install the mpich extra."
        ) from None


def _over_torch() -> Meeting:
    is_a_job = (launcher_table.plain_number(os.environ, "WORLD_SIZE") or 1) > 1
    if not (is_a_job and has_meeting_place() and find_spec("torch")):
        return Meeting()
    import_module("torch.distributed")
    try:
        return Meeting(PROCESS.teams.over_torch.meet("check", _TORCH_SECONDS), "torch.distributed")
    except (RankmapError, ValueError) as error:
        raise LauncherError(str(error)) from None


def _unless_the_driver_hangs() -> AbstractContextManager[None]:
    """MPI_Init may call the GPU driver too. Ask it first, and don't wait long if it hangs."""
    machine = PROCESS.swapped[-1].machine if PROCESS.swapped else None
    if isinstance(machine, GuardedMachine):
        with suppress(RankmapError):
            machine.visible_gpus()
        if machine.hang:
            return or_else_exit(_MPI_SECONDS, machine.hang)
    return nullcontext()


class GuardedMachine(LiveMachine):
    """Each question to the driver has a timeout, and after one has passed no more are asked."""

    def __init__(self) -> None:
        super().__init__()
        self.hang = ""  # the error's text, once a call has not come back
        self._asker = threading.current_thread()

    def _ask(self, question: Callable[..., _T], *arguments: Any) -> _T:
        if threading.current_thread() is not self._asker:
            return question(*arguments)  # one question has led to another
        if not self.hang:
            with suppress(TimedOutError):
                return call_within(SECONDS, question, *arguments)
            labels = _vendors.of(self._node.kind if self._node else "").labels
            self.hang = (
                f"The GPU driver on {host_name()} hangs: {labels.library} gave no answer in "
                f"{SECONDS} s.\nCheck {labels.tool} there, and have the node reset or leave it out."
            )
        raise NoDeviceError(self.hang)

    def node(self) -> Node:
        return self._node or self._ask(super().node)

    def order(self, env: Mapping[str, str]) -> Sequence[Gpu]:
        return self._ask(super().order, env)

    def visible_gpus(self) -> VisibleGpus:
        return self._ask(super().visible_gpus)

    def memory(self, gpu: Gpu) -> Reading | None:
        return self._ask(super().memory, gpu)

    def status(self, gpu: Gpu) -> GpuStatus:
        return self._ask(super().status, gpu)

    def occupancy(self, gpu: Gpu) -> Occupancy:
        return self._ask(super().occupancy, gpu)

    def capability(self, gpu: Gpu) -> tuple[int, int] | None:
        return self._ask(super().capability, gpu)

    def links(self) -> Mapping[tuple[str, str], int]:
        return self._ask(super().links)

    def host(self) -> Host:
        """It may ask the driver which NUMA nodes are GPUs. The other ranks need this one's part."""
        return Host([], []) if self.hang else self._ask(super().host)


@contextmanager
def or_else_exit(seconds: float, complaint: str) -> Iterator[None]:
    """For a step that must run in this thread, and may be stuck in the driver."""
    timer = OwnTimer(seconds, lambda: os._exit(complain("check", complaint, 1)))
    with suppress(RuntimeError):
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
