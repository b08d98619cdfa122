"""The process that writes a rank's log. It is apart from the rank, so that it sees it die."""

import fcntl
import json
import os
import select
import signal
import struct
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rankmap._core import processes
from rankmap._core.records import Gpu
from rankmap._machine import cgroups
from rankmap._watch import logfile
from rankmap._watch.figures import Meter
from rankmap._watch.logfile import Sample

_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8  # linux/pidfd.h, from 6.15


class _Death(threading.Thread):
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
        process = processes.look(self._pid)
        status = process.status if process and process.born == self._born else None
        for handle in handles if status is None else ():
            with suppress(OSError):
                answer = fcntl.ioctl(handle, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
                mask, code = struct.unpack("Q52xi", answer)
                status = code if mask & _PIDFD_INFO_EXIT else None
        return None if status is None else os.waitstatus_to_exitcode(status)


def main(order: Mapping[str, Any]) -> None:
    """Standard input brings changes of GPU, as lines of JSON. `null` asks it to stop."""
    # Schedulers signal every process of a job, and the rank may well go on.
    for name in ["INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU"]:
        signal.signal(getattr(signal, f"SIG{name}"), signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    while os.open(os.devnull, os.O_WRONLY) <= 2:  # in place of a closed standard error
        pass
    death = _Death(order["facts"]["pid"], order["born"])
    death.start()
    try:
        _log(order, death)
    except Exception as error:
        logfile.complain(os.path.dirname(order["path"]), error)
    os._exit(0)


class _Scribe:
    """Goes on after a write has failed. Of a node's samplers, only the first to fail says so."""

    def __init__(self, order: Mapping[str, Any]) -> None:
        self._writer = logfile.Writer(order["path"], order["facts"])
        self._folder, self._job = os.path.dirname(order["path"]), order["facts"]["job"]
        self.peak = 0

    def write(self, entry: Sample | Mapping[str, Any]) -> None:
        try:
            if isinstance(entry, Sample):
                self.peak = max(self.peak, entry.device or 0)
                self._writer.add(entry)
            else:
                self._writer.note(entry)
        except OSError as error:
            if logfile.is_first_to_complain(self._job):
                logfile.complain(self._folder, error)


def _log(order: Mapping[str, Any], death: _Death) -> None:
    log, meter = _Scribe(order), Meter(order["facts"]["pid"])
    meter.gpus = [Gpu(*gpu) for gpu in order["gpus"]]
    began, sources, unread = order["clock"], [0, death.signal], b""
    while True:
        now = time.monotonic() - began
        sample = meter.sample(now)
        if not death.facts:
            log.write(sample)
        pause = max(0, now + logfile.SECONDS - (time.monotonic() - began))
        ready = select.select(sources, [], [], pause)[0]
        data = os.read(0, 65536) if 0 in ready else b""
        if 0 in ready and not data:
            sources.remove(0)  # the rank has become another program, or has died
        *lines, unread = (unread + data).split(b"\n")
        for change in map(json.loads, lines):
            if change is None:
                if not death.facts:
                    log.write(meter.sample(time.monotonic() - began))
                with suppress(OSError):
                    os.write(0, b"%d" % log.peak)
                return
            meter.gpus = [Gpu(*gpu) for gpu in change["gpus"]]
            log.write(change["facts"])
        if death.facts:
            return log.write({**death.facts, "kills": cgroups.kills()[1]})
