"""Asking the running MPI whether it takes buffers that are on a GPU."""

import ctypes
import os
import sys

from rankmap._core.records import Labels
from rankmap._rules.reports import RankReport

_CRAYS_SWITCH = "MPICH_GPU_SUPPORT_ENABLED"


def added_to(report: RankReport, labels: Labels) -> RankReport:
    mpi = sys.modules["mpi4py.MPI"]
    # As the linker would look: what is global, and then what mpi4py's module depends on.
    scopes = ctypes.CDLL(None), ctypes.CDLL(mpi.__file__)
    found = ([getattr(s, name) for s in scopes if hasattr(s, name)] for name in labels.mpi_queries)
    answers = [functions[0]() for functions in found if functions]
    is_aware = any(answer == 1 for answer in answers) if answers else None
    fix = "copy them to the host first, or load a GPU-aware MPI"
    if "CRAY MPICH" in mpi.Get_library_version().upper():
        is_aware = os.environ.get(_CRAYS_SWITCH, "0").strip() not in ("", "0")
        fix = f"set {_CRAYS_SWITCH}=1"
    message = {
        True: f"This MPI is GPU-aware: it takes {labels.runtime} buffers as they are.",
        False: f"This MPI is not GPU-aware. To send {labels.runtime} buffers, {fix}.",
        None: "This MPI doesn't say whether it is GPU-aware. Its manual will.",
    }[is_aware]
    return report._replace(
        gpu_aware=is_aware,
        avoids_ipc=os.environ.get("MPICH_GPU_IPC_ENABLED", "").strip() == "0",
        remarks=(*report.remarks, ("gpu-aware-mpi", message)),
    )
