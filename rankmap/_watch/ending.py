"""Printing a report in one piece, and ending a job from one of its ranks."""

import ctypes
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn

from rankmap._core.processes import Family, Turn
from rankmap._job.job import is_running

_ONE_PIECE = 4000  # pipes and Open MPI pass on 4 KiB at a time
_POLL_SECONDS = 0.5


def die_within(seconds: float) -> None:
    """Have the kernel end this process, whatever it is stuck in by then."""
    ctypes.CDLL(None).signal(int(signal.SIGALRM), None)  # Python's own is for the main thread only
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, seconds)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def print_whole(text: str) -> None:
    """To the real standard error, since what captures `sys.stderr` will never get to show it."""
    data = text.encode(errors="backslashreplace")
    turn, is_long = Turn("report"), len(data) > _ONE_PIECE
    turn.take(1)
    with suppress(OSError):
        while data:
            data = data[os.write(2, data) :]
    time.sleep(0.05 if is_long else 0.005)  # for the launcher to pass it on
    turn.give_back()


def running_mpi() -> Any:
    """MPI's world, if it has other ranks."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi.COMM_WORLD if mpi and is_running(mpi) and mpi.COMM_WORLD.size > 1 else None


class Alarm:
    """Word of a failure through torch's store, since srun or another node's torchrun may wait."""

    def __init__(self) -> None:
        self._key = f"rankmap/failed/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._store = sys.modules["torch.distributed"].distributed_c10d._get_default_store()
        self._is_over = threading.Event()
        self._listener = threading.Thread(target=self._listen, daemon=True, name="rankmap watch")
        self._listener.start()

    def _listen(self) -> None:
        with suppress(Exception):  # the rank that served the store has finished
            # On the program's own connection, a call that waits would hold ours up.
            store = self._store.clone() if hasattr(self._store, "clone") else self._store
            while not self._is_over.wait(_POLL_SECONDS):
                if store.check([self._key]) and not self._is_over.wait(0.2):
                    die_within(2)
                    flush()
                    _leave(1)

    def stop(self) -> None:
        self._is_over.set()
        self._listener.join(0.1)  # a thread that is inside torch at exit aborts the process

    def ring(self) -> None:
        with suppress(Exception):
            self._store.set(self._key, "1")
        time.sleep(2.5 * _POLL_SECONDS)  # this rank may be the one that serves the store


def end_the_job(status: int, alarm: Alarm | None, world: Any) -> NoReturn:
    try:
        if world:
            time.sleep(0.5)  # an abort drops the output that is on its way, the others' too
            world.Abort(status)
        elif alarm:
            alarm.ring()
    finally:
        _leave(status)


def _leave(status: int) -> NoReturn:
    """A rank's workers would outlive it, and keep the job's streams open."""
    try:
        for pid in Family(os.getpid()).members() - {os.getpid()}:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
    finally:
        os._exit(status)
