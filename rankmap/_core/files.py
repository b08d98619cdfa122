"""Reading the kernel's small text files and lists of CPUs, and writing a file whole."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple


def read(path: str) -> str | None:
    """A file's text, or None if it can't be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return None


def number(path: str) -> int | None:
    text = (read(path) or "").strip()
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


def cpu_list(path: str) -> frozenset[int]:
    """A file such as `0-3,8`."""
    cpus: set[int] = set()
    for part in (read(path) or "").strip().split(","):
        first, _, last = part.partition("-")
        if first.isdecimal() and (last or first).isdecimal():
            cpus.update(range(int(first), int(last or first) + 1))
    return frozenset(cpus)


def cpu_bitmap(words: Iterable[int], width: int) -> frozenset[int]:
    """The CPUs in a bitmap that is given as words of `width` bits, the lowest first."""
    cpus: set[int] = set()
    for place, word in enumerate(words):
        cpus.update(width * place + bit for bit in range(word.bit_length()) if word >> bit & 1)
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


class Mount(NamedTuple):
    device: str  # "<major>:<minor>"
    root: str
    point: str
    kind: str
    options: list[str]


def mounts() -> list[Mount]:
    """In the kernel's order, so a later one covers an earlier one at the same point."""
    found = []
    for line in (read("/proc/self/mountinfo") or "").splitlines():
        before, _, after = (part.split(" ") for part in line.partition(" - "))
        if len(before) >= 5 and len(after) >= 3:
            root, point = (
                re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)
                for path in before[3:5]
            )
            found.append(Mount(before[2], root, point, after[0], after[2].split(",")))
    return found
