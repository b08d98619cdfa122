"""Reading a folder of logs, which may be cut off, damaged or still growing."""

import json
import os
import stat
from collections.abc import Sequence
from types import NoneType
from typing import Any, NamedTuple

from rankmap._core.fields import Field
from rankmap._core.records import MOST_BYTES
from rankmap._watch.logfile import FORMAT, VERSION, Sample

_LONGEST = 8 << 20
_START = b'{"format":"rankmap-log"'
_LATEST = 1e11  # in Unix time
_WIDTH = len(Sample._fields)
_LARGEST = 1 << 63


class Series(NamedTuple):
    """One figure over time, less the samples that lack it."""

    times: Sequence[float]
    values: Sequence[int]


class RankLog(NamedTuple):
    name: str
    job: str
    rank: int
    ranks: int
    host: str
    started: float
    facts: dict[str, Any]  # all of them; those below are checked as they are read
    columns: Sequence[Sequence[Any]]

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
    columns = _read_body(rest, facts)
    log = RankLog(name, "", 0, 0, "", 0, facts, columns)
    rank, ranks, started = log.number("rank"), log.number("ranks") or 0, log.time("started")
    if version != VERSION or started is None or rank is None or not 0 <= rank < ranks:
        return "its first line is damaged"
    return RankLog(name, log.text("job"), rank, ranks, log.text("host"), started, facts, columns)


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
    return list(zip(*rows, strict=False))[:_WIDTH] or [()] * _WIDTH


def _are_sound(columns: Sequence[Sequence[Any]]) -> bool:
    times, *figures = columns
    if not set(map(type, times)) <= {int, float} or not 0 <= sum(times) < 1e15:
        return False
    return all(
        set(map(type, each)) <= {int, NoneType} and sum(map(abs, filter(None, each))) < _LARGEST
        for each in figures
    )
