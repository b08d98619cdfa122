"""Bringing the ranks of `check` together, over whatever their launcher allows."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

from rankmap._cli.driver_timeout import GuardedMachine, or_else_exit
from rankmap._core.errors import LauncherError, RankmapError
from rankmap._job import launcher_table, launchers
from rankmap._job.team import ALONE, Team
from rankmap._job.teams import has_meeting_place
from rankmap._placement.process import PROCESS

_MPI_SECONDS = 10  # for MPI_Init, where the GPU driver is known to hang
_TORCH_SECONDS = 55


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
    is_launched = launcher or "PMI_SIZE" in os.environ or "PMIX_RANK" in os.environ
    if not (is_launched or lone_needs_mpi):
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
        launchers.check_library(launcher, mpi.Get_library_version())
        with _unless_the_driver_hangs():
            mpi.Init()
    name, version = mpi.get_vendor()
    return Meeting(PROCESS.teams.of(mpi.COMM_WORLD), f"{name} {version[0]}.{version[1]}")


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
        return Meeting(PROCESS.teams.meet("check", _TORCH_SECONDS), "torch.distributed")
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
