"""A rank's side of its log: starting the sampler, and telling it what changes."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rankmap import _ranks
from rankmap._core import files, processes
from rankmap._core.errors import LauncherError
from rankmap._core.text import host_name
from rankmap._machine import cgroups
from rankmap._ranks import identity, job
from rankmap._watch import logfile
from rankmap._watch.place import Place

# It forks at once, so that the program never has a child that it didn't start.
_START = """\
import os, sys
os.fork() and os._exit(0)
import json
order = json.loads(sys.argv[1])
sys.path += order["modules"]
from rankmap._watch import sampler
sampler.main(order)
"""


class Log:
    """Whatever goes wrong here, the job goes on."""

    def __init__(
        self, folder: str, place: Place, simulated: bool, is_wrapper: bool = False
    ) -> None:
        self._simulated, self._path = simulated, ""
        self._line: socket.socket | None = None
        self._ended = 0.0
        try:
            self._start(folder, place)
        except Exception as error:
            # One warning for a node. Wrappers fail alike, and may not be running at one moment.
            with suppress(LauncherError):
                if is_wrapper and job.locate(_ranks.ALONE).local_rank:
                    return
            if logfile.is_first_to_complain(identity.job_key()):
                logfile.complain(folder, error)

    def _start(self, folder: str, place: Place) -> None:
        rank, ranks = job.place()
        facts = {"job": identity.job_key(), "rank": rank, "ranks": ranks, "host": host_name()}
        group, kills = cgroups.kills()
        facts |= {"pid": os.getpid(), "started": time.time(), "simulated": self._simulated}
        facts |= {"cgroup": group, "earlier_kills": kills, **place.facts()}
        clock, me = time.monotonic(), processes.look(os.getpid())
        self._path = logfile.create(folder, facts)
        package = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        order = {**self._change(place), "facts": facts, "path": self._path, "clock": clock}
        order |= {"born": me and me.born}
        order["modules"] = [*(os.path.abspath(p) for p in sys.path if isinstance(p, str)), package]
        ends = (files.above_the_streams(end.detach()) for end in socket.socketpair())
        self._line, theirs = (socket.socket(fileno=end) for end in ends)
        with theirs:
            subprocess.run(
                [sys.executable, "-I", "-S", "-c", _START, json.dumps(order)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
                timeout=30,
                check=True,
            )

    def _change(self, place: Place) -> dict[str, Any]:
        return {"gpus": () if self._simulated else place.gpus, "facts": place.facts()}

    def _tell(self, news: object) -> None:
        if self._line:
            with suppress(OSError):
                self._line.settimeout(1)
                self._line.sendall(json.dumps(news).encode() + b"\n", socket.MSG_NOSIGNAL)

    def move(self, place: Place) -> None:
        self._tell(self._change(place))

    def stop(self) -> int | None:
        """Let the sampler take a last sample and end. Return the device peak that it saw."""
        self._ended = self._ended or time.time()
        self._tell(None)
        if self._line:
            with self._line, suppress(OSError, ValueError):
                return int(self._line.recv(100))
        return None

    def close(self, facts: Mapping[str, Any]) -> None:
        """Say how the rank ended."""
        self.stop()
        with suppress(OSError):
            logfile.append(self._path, {"ended": self._ended, **facts})
