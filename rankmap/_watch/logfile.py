"""Writing and reading one rank's log. docs/watching.md gives the format.

A log that is read may be cut off, damaged or still growing.
"""

import json
import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from types import NoneType
from typing import Any, NamedTuple

from rankmap._core.fields import Field
from rankmap._core.processes import Turn
from rankmap._core.records import MOST_BYTES

FORMAT, VERSION = "rankmap-log", 1
SECONDS = 0.5  # between samples
# With this few rows, thousands of logs are read in seconds.
_RECENT, _OLDER, _MOST = 60, 120, 300
_LONGEST = 8 << 20  # the bytes of a log that are read
_START = b'{"format":"rankmap-log"'
_LATEST = 1e11  # in Unix time
_LARGEST = 1 << 63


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


_WIDTH = len(Sample._fields)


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
        draft = os.path.join(folder, f".{name}")
        _write_new(draft, [self.facts, *self._samples])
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


class Series(NamedTuple):
    """One figure over time, less the samples that lack it."""

    times: Sequence[float]
    values: Sequence[int]


class RankLog(NamedTuple):
    name: str
    facts: dict[str, Any]  # all of them; the methods check each as it is read
    columns: Sequence[Sequence[Any]]  # one for each field of `Sample`
    job: str = ""
    rank: int = 0
    ranks: int = 0
    host: str = ""
    started: float = 0

    def series(self, figure: str) -> Series:
        times, values = self.columns[0], self.columns[Sample._fields.index(figure)]
        if None not in values:
            return Series(times, values)
        known = [place for place, value in enumerate(values) if value is not None]
        return Series([times[place] for place in known], [values[place] for place in known])

    # A fact that is missing or damaged reads as None or "", since the rest may still be of use.

    def number(self, *path: str) -> int | None:
        return Field(self.facts).if_sound(lambda facts: _at(facts, path).number(least=-MOST_BYTES))

    def time(self, key: str) -> float | None:
        return Field(self.facts).if_sound(lambda facts: facts[key].real(_LATEST))

    def text(self, *path: str) -> str:
        return Field(self.facts).if_sound(lambda facts: _at(facts, path).name()) or ""


def _at(field: Field, path: Sequence[str]) -> Field:
    """Of a list, such as the GPUs, the first item is meant."""
    for key in path:
        field = field[key]
        if isinstance(field.value, list) and field.value:
            field = Field(field.value[0])
    return field


def names_in(folder: str) -> list[str]:
    """A name with a dot first is a log's next version, while that is being written."""
    return sorted(name for name in os.listdir(folder) if not name.startswith(".job-"))


def read(folder: str, name: str) -> RankLog | str:
    """A log, or why the file is skipped."""
    try:
        # A pipe must not make the reader wait.
        descriptor = os.open(os.path.join(folder, name), os.O_RDONLY | os.O_NONBLOCK)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                return "it is not a file"
            with open(descriptor, "rb", closefd=False) as file:
                data = file.read(_LONGEST)
        finally:
            os.close(descriptor)
    except OSError as error:
        return f"it can't be read ({error.strerror})"
    head, _, rest = data.partition(b"\n")
    facts = _parse(head)
    if not isinstance(facts, dict) or facts.get("format") != FORMAT:
        is_cut = not rest and (head.startswith(_START) or _START.startswith(head))
        return "it ends within its first line" if is_cut else "it is not a rankmap log"
    version = Field(facts).if_sound(lambda facts: facts["version"].number()) or 0
    if version > VERSION:
        return f"its format is version {version}, which needs a newer rankmap"
    log = RankLog(name, facts, _read_body(rest, facts))
    rank, ranks, started = log.number("rank"), log.number("ranks") or 0, log.time("started")
    if version != VERSION or started is None or rank is None or not 0 <= rank < ranks:
        return "its first line is damaged"
    job, host = log.text("job"), log.text("host")
    return log._replace(job=job, rank=rank, ranks=ranks, host=host, started=started)


def _parse(text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _read_body(body: bytes, facts: dict[str, Any]) -> Sequence[Sequence[Any]]:
    """Add the notes to `facts`, and return the samples by column."""
    entries = _parse(b"[" + body.rstrip().replace(b"\n", b",") + b"]")
    if entries is None:  # no part of a line is valid by itself
        entries = [_parse(line) for line in body.split(b"\n")]
    rows = [entry for entry in entries if type(entry) is list and len(entry) >= _WIDTH]
    for note in (entry for entry in entries if type(entry) is dict):
        facts.update(note)
    columns = _columns(rows)
    if not _are_sound(columns):
        columns = _columns([row for row in rows if _are_sound(_columns([row]))])
    return columns


def _columns(rows: Sequence[Sequence[Any]]) -> Sequence[Sequence[Any]]:
    if not rows:
        return [()] * _WIDTH
    return list(zip(*rows, strict=False))[:_WIDTH]


def _are_sound(columns: Sequence[Sequence[Any]]) -> bool:
    times, *figures = columns
    if not set(map(type, times)) <= {int, float} or not 0 <= sum(times) < 1e15:
        return False
    return all(
        set(map(type, each)) <= {int, NoneType} and sum(map(abs, filter(None, each))) < _LARGEST
        for each in figures
    )
