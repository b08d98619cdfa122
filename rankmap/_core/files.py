"""Reading the kernel's small text files, and writing a file whole."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress


def read(path: str, at_once: bool = False) -> str | None:
    """A file's text, or None if it can't be read.

    With `open`, which is three times as slow, a repeat budget misses the benchmark's goal.
    `at_once` is for a short file that the kernel writes in one piece.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    try:
        data = os.read(descriptor, 65536)
        while not at_once and (chunk := os.read(descriptor, 65536)):
            data += chunk
        return os.fsdecode(data)
    except OSError:
        return None
    finally:
        os.close(descriptor)


def number(path: str) -> int | None:
    text = (read(path, at_once=True) or "").strip()
    return int(text) if text.isdecimal() else None


def table(path: str) -> dict[str, int]:
    """A file of `name number` lines."""
    rows = (line.split() for line in (read(path) or "").splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdecimal()}


def sizes(path: str) -> dict[str, int]:
    """The bytes in a file of `name: number kB` lines."""
    lines = re.findall(r"(\S+):\s+([0-9]{1,18}) kB$", read(path) or "", re.MULTILINE)
    return {name: int(kib) << 10 for name, kib in lines}


def names(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def numbered_names(folder: str, prefix: str = "") -> list[int]:
    """In order, the numbers of a folder's entries that are a number after `prefix`."""
    rests = (name.removeprefix(prefix) for name in names(folder) if name.startswith(prefix))
    return sorted(int(rest) for rest in rests if rest.isdecimal())


def ancestors(of: int = 0) -> Iterator[tuple[str, str]]:
    """The id and the name of each process above this or another. A container may hide them."""
    process = str(os.getppid())
    if of:
        process = [*(read(f"/proc/{of}/stat") or "").rpartition(") ")[2].split(), "0", "0"][1]
    while stat := read(f"/proc/{process}/stat"):
        name, _, rest = stat.partition("(")[2].rpartition(") ")
        yield process, name
        process = rest.split()[1]


def environment(process: str) -> dict[str, str]:
    """The environment that a process was started with, whatever it has set since."""
    entries = (
        entry.partition("=") for entry in (read(f"/proc/{process}/environ") or "").split("\0")
    )
    return {name: value for name, sign, value in entries if name and sign}


def cpu_list(path: str) -> frozenset[int]:
    """A file such as `0-3,8`."""
    cpus: set[int] = set()
    for part in (read(path) or "").strip().split(","):
        first, _, last = part.partition("-")
        if first.isdecimal() and (last or first).isdecimal():
            cpus.update(range(int(first), int(last or first) + 1))
    return frozenset(cpus)


def write_whole(path: str, data: bytes) -> None:
    """Write a file whole or not at all."""
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as file:  # a pipe or device must not be replaced
            file.write(data)
        return
    path = os.path.realpath(path)
    draft = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            os.unlink(draft)


def above_the_streams(descriptor: int) -> int:
    """Move a descriptor out of a closed standard stream's place, where output would reach it."""
    if descriptor > 2:
        return descriptor
    try:
        return above_the_streams(os.dup(descriptor))
    finally:
        os.close(descriptor)
