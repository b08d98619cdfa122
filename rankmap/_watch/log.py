"""A rank's side of its log: starting the sampler, and telling it what changes."""

import os
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

from rankmap._core import processes
from rankmap._core.children import Child, ChildError, TimedOutError
from rankmap._core.errors import LauncherError
from rankmap._core.text import host_name
from rankmap._node import cgroups
from rankmap._placement.process import State
from rankmap._watch import logfile, sampler
from rankmap._watch.place import Place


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
