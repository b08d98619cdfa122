"""One rank's log. docs/watching.md gives the format."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

from rankmap._core.processes import Turn

FORMAT, VERSION = "rankmap-log", 1
SECONDS = 0.5  # between samples
# With this few rows, thousands of logs are read in seconds.
_RECENT, _OLDER, _MOST = 60, 120, 300


class Sample(NamedTuple):
    """None is for what couldn't be read. With several GPUs, each figure is the worst one."""

    time: float  # seconds since the log began
    device: int | None
    gpu_used: int | None
    gpu_free: int | None
    host: int | None
    host_free: int | None
    cgroup: int | None
    kills: int | None


def thinned(samples: Sequence[Sample]) -> list[Sample]:
    """Merge all but the latest samples over equal spans of time, keeping each figure's worst."""
    older, width = samples[:-_RECENT], SECONDS
    while older and older[-1].time >= width * _OLDER:
        width *= 2
    spans = (list(each) for _, each in groupby(older, key=lambda sample: sample.time // width))
    return [*map(_merged, spans), *samples[-_RECENT:]]


def _merged(samples: Sequence[Sample]) -> Sample:
    worst: list[Any] = []
    for name, values in zip(Sample._fields, zip(*samples, strict=True), strict=True):
        pick = min if name.endswith("_free") else max
        worst.append(pick((value for value in values if value is not None), default=None))
    return Sample(*worst)


def _lines(entries: Iterable[object]) -> bytes:
    return "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in entries).encode()


def create(folder: str, facts: Mapping[str, Any]) -> str:
    """Start a log under a name that no other has, and return its path."""
    os.makedirs(folder, exist_ok=True)
    name = f"job-{facts['job']}-rank-{facts['rank']}-{os.urandom(4).hex()}.jsonl"
    path = os.path.join(os.path.abspath(folder), name)
    _write_new(path, [{"format": FORMAT, "version": VERSION, **facts}])
    return path


def _write_new(path: str, entries: Iterable[object]) -> None:
    with open(path, "xb", buffering=0) as file:
        try:
            data = _lines(entries)
            while data:
                data = data[file.write(data) :]
        except OSError:
            with suppress(OSError):
                os.unlink(path)
            raise


def append(path: str, entry: object) -> None:
    """Each line reaches the kernel, and a network's server, before this returns."""
    with open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
        file.write(_lines([entry]))


class LogWriter:
    """Adds to a log that `create` has started, and keeps it short. It goes on after a failure."""

    def __init__(self, path: str, facts: Mapping[str, Any]) -> None:
        self._path, self._lines, self._has_failed = path, 0, False
        self.facts: dict[str, Any] = {"format": FORMAT, "version": VERSION, **facts}
        self._samples: list[Sample] = []

    def note(self, facts: Mapping[str, Any]) -> None:
        self.facts.update(facts)
        self._add(facts)

    def add(self, sample: Sample) -> None:
        self._samples.append(sample)
        self._add(sample)

    def _add(self, entry: object) -> None:
        try:
            if self._lines < _MOST:
                append(self._path, entry)
                self._lines += 1
            else:
                self._rewrite()
        except OSError as error:
            self._lines = _MOST  # part of a line may be left, so the next call writes the file anew
            if not self._has_failed:
                complain_once(self.facts["job"], os.path.dirname(self._path), error)
            self._has_failed = True

    def _rewrite(self) -> None:
        self._samples = thinned(self._samples)
        folder, name = os.path.split(self._path)
        _write_new(draft := os.path.join(folder, f".{name}"), [self.facts, *self._samples])
        os.replace(draft, self._path)
        self._lines = len(self._samples)


def complain_once(job: str, folder: str, error: BaseException) -> None:
    """Of a job's processes on this node, only the first to fail says so."""
    turn = Turn(f"warning-{job}")
    if not turn.take():
        turn.give_back()
        return
    turn.keep()
    cause = getattr(error, "strerror", None) or type(error).__name__
    text = f"rankmap: warning: can't log to {folder!r}: {cause}. The job goes on.\n"
    with suppress(OSError):
        os.write(2, text.encode(errors="replace"))
