"""Watching a rank: its side of the log, and turning its error into the end of the job."""

import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing, suppress
from typing import Any, TypeVar

from rankmap._batching.oom import is_oom
from rankmap._core import processes
from rankmap._core.children import Child, ChildError, TimedOutError, call_within
from rankmap._core.errors import LauncherError, RankFailedError, folder_path
from rankmap._core.records import Assignment
from rankmap._core.text import host_name
from rankmap._job.job import is_running, torchs_size
from rankmap._job.teams import Comm
from rankmap._node import cgroups
from rankmap._placement.process import PROCESS, State
from rankmap._watch import ending, failure, logfile, place, sampler, uncaught
from rankmap._watch.alarm import Alarm
from rankmap._watch.place import Place

_T = TypeVar("_T")
_REPORTED = "_rankmap_has_reported"


def watch(
    comm: Comm = None, *, log: str | os.PathLike[str] | None = None
) -> AbstractContextManager[None, None]:
    """Report an error that leaves a `with` block on any rank, and end the whole job.

    The report names the rank, the host and the GPU. If memory ran out, it says who held what, and
    the likely cure. Entering and leaving the block send no message.

    Args:
        comm: An mpi4py communicator or a torch process group. With None, or in a job of one rank,
            the error is reported and raised again. If nothing catches it, a running MPI job ends.
        log: A folder in which to log this rank's memory, for `rankmap report`.

    Returns:
        A context manager.

    Raises:
        TypeError: `comm` is no communicator, or `log` is no path.

    Example:
        >>> with rankmap.watch(comm):
        ...     rows = rankmap.split(1000, "1MiB", comm)
    """
    return _Watch(comm, folder_path("log", log))


class _Watch:
    def __init__(self, comm: Any, folder: str | None) -> None:
        team = PROCESS.teams.of(comm)
        self._comm: Any = comm if team.uses_mpi else None
        self._uses_torch = team.has_comm and not team.uses_mpi
        self._folder = folder
        self._log: Log | None = None
        self._alarm: Alarm | None = None

    def __enter__(self) -> None:
        self._pid, self._state = os.getpid(), PROCESS.state()
        self._place = place.look(self._state)
        if self._folder is not None:
            self._log = Log(self._folder, self._place, self._state)
        if self._uses_torch and torchs_size() > 1:
            self._alarm = Alarm()
        self._state.listeners.append(self._follow)

    def _follow(self, mine: Assignment) -> None:
        if os.getpid() == self._pid:
            self._place = place.look(self._state, mine)
            if self._log:
                self._log.move(self._place)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Report an error, and end the job if it has other ranks. If not, the error goes on."""
        self._state.listeners.remove(self._follow)
        if os.getpid() != self._pid:  # a forked child is no rank
            return
        if self._alarm:
            self._alarm.stop()
        if error is None or not (status := ending.status_for(error)):
            if self._log:
                self._log.close({"status": 0})
            return
        world = self._world()
        if not (world or self._alarm):
            with suppress(Exception):  # nothing may take the place of the program's own error
                sys.stderr.write(self._report(error, status, ""))
                sys.stderr.flush()
            if ending.running_mpi() and (followed := uncaught.follow(error)) is not error:
                raise followed from error.__cause__
            return
        try:
            ending.die_within(ending.ENDING_SECONDS)
            _attempt(ending.flush, 0.3)
            if isinstance(error, RankFailedError):
                time.sleep(2)  # the rank at fault has more to say, and ends this one
            ending.print_whole(self._report(error, status, " Ending the job."))
        finally:
            ending.end_the_job(status, self._alarm.ring if self._alarm else None, world)

    def _world(self) -> Any:
        """The communicator to abort, if the job has other ranks."""
        if self._comm is None and not self._uses_torch:
            return None
        mpi = sys.modules.get("mpi4py.MPI")
        is_live = self._comm is not None and is_running(mpi) and self._comm
        return ending.running_mpi() or (self._comm if is_live and self._comm.size > 1 else None)

    def _report(self, error: BaseException, status: int, outcome: str) -> str:
        """Also closes the log. A driver or a file system that hangs costs only its own part."""
        ran_out, rank, ranks = is_oom(error), 0, 1
        with suppress(Exception):
            rank, ranks = PROCESS.job.place()
        facts: dict[str, Any] = {"status": status, "error": type(error).__name__}
        facts["is_echo"] = isinstance(error, RankFailedError)
        found_on = _attempt(lambda: place.in_fact(self._state, self._place), 0.4)
        if found_on and found_on is not self._place:
            self._place = found_on
            if self._log:
                self._log.move(found_on)
        lines = [failure.headline(error, self._place, rank, ranks, ran_out) + outcome]
        lines += failure.trace(error)
        peak = _attempt(self._log.stop, 0.7) if self._log else None
        if ran_out:
            facts["ran_out"] = failure.tier_of(error, self._place)
            facts["asked"] = failure.asked_for(error) or None
            found = _attempt(lambda: failure.diagnose(error, self._state, self._place, peak), 1)
            found = found or failure.Diagnosis(["  Its memory couldn't be read in time."], {})
            lines += found.lines
            facts |= found.facts
        if log := self._log:
            _attempt(lambda: log.close(facts), 0.4)
        was_reported = vars(error).get(_REPORTED)  # by a watch inside this one
        vars(error)[_REPORTED] = True
        if was_reported or (isinstance(error, SystemExit) and not outcome):
            return f"{lines[0]}\n" if outcome else ""
        return "\n".join(lines) + "\n"


def _attempt(function: Callable[[], _T], seconds: float) -> _T | None:
    """None if it fails or takes longer."""
    with suppress(Exception):
        return call_within(seconds, function)
    return None


class Log:
    """Whatever goes wrong here, the job goes on."""

    def __init__(self, folder: str, place: Place, state: State, is_wrapper: bool = False) -> None:
        self._job, self._simulated = state.job, state.machine.simulated
        self._sampler: Child | None = None
        self._path, self._ended = "", 0.0
        try:
            self._start(folder, place)
        except Exception as error:
            # One warning for a node. Wrappers fail alike, and may not be running at one moment.
            with suppress(LauncherError):
                if is_wrapper and self._job.locate().local_rank:
                    return
            logfile.complain_once(self._job.key(), folder, error)

    def _start(self, folder: str, place: Place) -> None:
        rank, ranks = self._job.place()
        facts = {"job": self._job.key(), "rank": rank, "ranks": ranks, "host": host_name()}
        group, kills = cgroups.kills()
        facts |= {"pid": os.getpid(), "started": time.time(), "simulated": self._simulated}
        facts |= {"cgroup": group, "earlier_kills": kills, **place.facts()}
        clock, life = time.monotonic(), processes.life_of(os.getpid())
        self._path = logfile.create(folder, facts)
        order = {**self._change(place), "facts": facts, "path": self._path, "clock": clock}
        self._sampler = Child(sampler.main, detached=True, shares_stderr=True)
        self._sampler.tell({**order, "born": life and life.born}, 1)

    def _change(self, place: Place) -> dict[str, Any]:
        return {"gpus": () if self._simulated else place.gpus, "facts": place.facts()}

    def move(self, place: Place) -> None:
        if self._sampler:
            with suppress(ChildError, TimedOutError):
                self._sampler.tell(self._change(place), 1)

    def stop(self) -> int | None:
        """Let the sampler take a last sample and end. Return the device peak that it saw."""
        self._ended = self._ended or time.time()
        if self._sampler:
            with closing(self._sampler), suppress(ChildError, TimedOutError):
                return int(self._sampler.ask(None, 1))
        return None

    def close(self, facts: Mapping[str, Any]) -> None:
        """Say how the rank ended."""
        self.stop()
        with suppress(OSError):
            logfile.append(self._path, {"ended": self._ended, **facts})
