"""Ending an MPI job when an error that has left `watch()` goes on to end its rank.

The rank would wait in MPI_Finalize for the others, which are waiting for it. Only the interpreter
knows that nothing has caught an error, so this waits to hear it from there.
"""

import os
import sys
import time
from collections.abc import Callable
from importlib import import_module
from types import TracebackType
from typing import Any

from rankmap._batching.oom import linked
from rankmap._core.children import OwnTimer
from rankmap._core.errors import RankFailedError
from rankmap._core.text import host_name, plain
from rankmap._watch import ending

_EXIT_SECONDS = 2.5
_LEFT_A_WATCH = "_rankmap_left_a_watch_in"  # on an error: the pid, since a forked child is no rank


def follow(error: BaseException) -> BaseException:
    """Return the error to raise again, which ends the job if nothing catches it."""
    vars(error)[_LEFT_A_WATCH] = os.getpid()
    if not isinstance(sys.excepthook, _Hook):
        sys.excepthook = _Hook(sys.excepthook)
    return _telling_exit(error) if isinstance(error, SystemExit) else error


class _Hook:
    def __init__(self, earlier: Callable[..., object]) -> None:
        self._earlier = earlier

    def __call__(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        try:
            self._earlier(kind, error, trace)
        finally:
            # A program may call the hook to print an error. Only the interpreter sets this first.
            if getattr(sys, "last_value", None) is error:
                _end_the_job(error)


def _telling_exit(error: SystemExit) -> SystemExit:
    """The like of a SystemExit, for which no hook is called.

    The interpreter reads the `code` of one that nothing has caught, and unlike any handler of the
    program's, it does so with no Python code running.
    """

    def read(self: SystemExit, name: str) -> Any:
        value = object.__getattribute__(self, name)
        if name == "code" and sys._getframe().f_back is None:
            _end_the_job(self)
        return value

    kind = type(error)
    methods = {"__getattribute__": read, "__reduce__": lambda _: error.__reduce__()}
    twin: SystemExit = SystemExit.__new__(type(kind.__name__, (kind,), methods), *error.args)
    twin.code = error.code
    vars(twin).update(vars(error))
    return twin.with_traceback(error.__traceback__)


def _end_the_job(error: BaseException) -> None:
    marks = [vars(each).get(_LEFT_A_WATCH) for each in linked(error, contexts=True)]
    is_at_a_prompt = sys.flags.inspect or hasattr(sys, "ps1")  # where no error ends the process
    world, status = ending.running_mpi(), ending.status_for(error)
    if os.getpid() not in marks or is_at_a_prompt or not (world and status):
        return
    ending.die_within(ending.ENDING_SECONDS)
    ending.flush()
    if isinstance(error, RankFailedError):
        time.sleep(1)  # the rank at fault has more to say, and ends this one
    where = f"rank {world.rank} of {world.size} on {host_name()}"
    line = plain(f"rankmap: nothing caught {type(error).__name__} on {where}. Ending the job.")
    ending.print_whole(f"{line}\n")
    # Python ends as usual, so that files are written, and mpi4py then aborts instead of finalizing.
    import_module("mpi4py.run").set_abort_status(status)
    vars(sys)["_rankmap_pause"] = _Pause()
    # A thread or a worker may keep it from ending.
    timer = OwnTimer(_EXIT_SECONDS, ending.end_the_job, (status, None, world))
    timer.daemon = True
    timer.start()


class _Pause:
    """Time for other ranks that are ending to write their files too. `sys` is emptied last."""

    def __del__(self, sleep: Callable[[float], None] = time.sleep) -> None:
        sleep(1)
