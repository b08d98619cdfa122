"""The process that writes a rank's log. It is apart from the rank, so that it sees it die."""

import fcntl
import json
import os
import re
import select
import signal
import struct
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

from rankmap._core import children, files, processes
from rankmap._core.errors import RankmapError
from rankmap._core.processes import Family
from rankmap._core.records import Gpu
from rankmap._node import cgroups, host
from rankmap._node.live import LiveMachine
from rankmap._node.machine import Occupancy
from rankmap._watch import logfile
from rankmap._watch.logfile import SECONDS, Sample

# gVisor keeps no high-water mark.
_RESIDENT = re.compile(r"(?:VmHWM:\s+([0-9]+) kB\n)?VmRSS:\s+([0-9]+) kB")
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8  # linux/pidfd.h, from 6.15


class Meter:
    def __init__(self, pid: int) -> None:
        self.gpus: Sequence[Gpu] = ()
        self._family, self._machine = Family(pid), LiveMachine()
        self._high_water: dict[int, int] = {}
        self._is_asking = False

    def sample(self, time: float) -> Sample:
        family = self._family.members()
        looks = self._ask_the_driver()
        own = [look.held_by(family.__contains__) for look in looks]
        readings = [look.reading for look in looks if look.reading]
        room = None
        with suppress(RankmapError):
            room = min(each.free for each in (*host.ram(), *cgroups.read([])))
        return Sample(
            round(time, 3),
            max((nbytes for nbytes in own if nbytes is not None), default=None),
            max((each.used for each in readings), default=None),
            min((each.free for each in readings), default=None),
            self._resident(family),
            room,
            cgroups.usage(),
            cgroups.kills()[1],
        )

    def _ask_the_driver(self) -> list[Occupancy]:
        """A driver that hangs costs only the GPU's figures, and isn't asked again meanwhile."""

        def ask() -> list[Occupancy]:
            try:
                return [self._machine.occupancy(gpu) for gpu in self.gpus]
            finally:
                self._is_asking = False

        if self.gpus and not self._is_asking:
            self._is_asking = True
            with suppress(Exception):
                return children.call_within(SECONDS * 0.8, ask)
        return []

    def _resident(self, family: set[int]) -> int | None:
        total, before = 0, self._high_water
        self._high_water = {}
        for pid in family:
            if found := _RESIDENT.search(files.read(f"/proc/{pid}/status") or ""):
                high_water, resident = int(found[1] or found[2]) << 10, int(found[2]) << 10
                self._high_water[pid] = high_water
                # If that mark has moved, there was a peak between two samples.
                total += resident if high_water == before.get(pid) else high_water
        return total or None


class ExitWatcher(threading.Thread):
    """Waits for the rank's end, and then ends this process even if a write is stuck."""

    def __init__(self, pid: int, born: int) -> None:
        super().__init__(daemon=True)
        self._pid, self._born = pid, born
        self.signal, self._sender = os.pipe()
        self.facts: dict[str, Any] = {}

    def run(self) -> None:
        handles = []
        with suppress(OSError, AttributeError):  # before Linux 5.3
            handles.append(os.pidfd_open(self._pid))
        while processes.is_running(self._pid, self._born):
            if select.select(handles, [], [], None if handles else 0.1)[0]:
                break
        self.facts = {"ended": time.time(), "status": self._status(handles)}
        # A launcher waits for all who have the rank's streams.
        os.dup2(1, 2)
        os.write(self._sender, b".")
        time.sleep(2)
        os._exit(0)

    def _status(self, handles: list[int]) -> int | None:
        """The exit status, or minus the signal. An older kernel tells only its parent for sure."""
        life = processes.life_of(self._pid)
        status = life.status if life and life.born == self._born else None
        if status is None and handles:
            with suppress(OSError):
                question = struct.pack("Q56x", _PIDFD_INFO_EXIT)
                answer = fcntl.ioctl(handles[0], _PIDFD_GET_INFO, question)
                mask, code = struct.unpack("Q52xi", answer)
                status = code if mask & _PIDFD_INFO_EXIT else None
        return None if status is None else os.waitstatus_to_exitcode(status)


def main() -> None:
    """The rank's first message says what to log. Later ones change the GPU, and `null` stops it."""
    # Schedulers signal every process of a job, and the rank may well go on.
    for name in ["INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU"]:
        signal.signal(getattr(signal, f"SIG{name}"), signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    while os.open(os.devnull, os.O_WRONLY) <= 2:  # in place of a closed standard error
        pass
    os.chdir("/")  # so that it keeps no file system busy
    # Unbuffered, so that `select` sees every message that hasn't been read.
    with open(0, "rb", buffering=0) as line:
        order = json.loads(line.readline())
        watcher = ExitWatcher(order["facts"]["pid"], order["born"])
        watcher.start()
        try:
            _log(order, line, watcher)
        except Exception as error:
            logfile.complain_once(order["facts"]["job"], os.path.dirname(order["path"]), error)
        os._exit(0)


def _log(order: Mapping[str, Any], line: IO[bytes], watcher: ExitWatcher) -> None:
    """Sample the rank until it ends or says to stop."""
    writer, meter = logfile.LogWriter(order["path"], order["facts"]), Meter(order["facts"]["pid"])
    meter.gpus = [Gpu(*gpu) for gpu in order["gpus"]]
    sources, peak, is_last = [line.fileno(), watcher.signal], 0, False
    while True:
        now = time.monotonic()
        sample = meter.sample(now - order["clock"])
        if not watcher.facts:
            writer.add(sample)
            peak = max(peak, sample.device or 0)
        if is_last:
            with suppress(OSError):
                children.answer(peak)
            return
        pause = max(0, now + SECONDS - time.monotonic())
        if line.fileno() in select.select(sources, [], [], pause)[0]:
            if not (message := line.readline()):  # the rank has become another program, or has died
                sources.remove(line.fileno())
            elif change := json.loads(message):
                meter.gpus = [Gpu(*gpu) for gpu in change["gpus"]]
                writer.note(change["facts"])
            else:
                is_last = True
        if watcher.facts and not is_last:
            return writer.note({**watcher.facts, "kills": cgroups.kills()[1]})
