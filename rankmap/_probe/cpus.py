"""The cores that this process may run on."""

import os
from collections.abc import Iterable

from rankmap._probe import files


def total() -> int:
    return os.cpu_count() or 1


def given() -> frozenset[int]:
    if not hasattr(os, "sched_getaffinity"):  # macOS
        return frozenset(range(total()))
    return frozenset(os.sched_getaffinity(0))


def pinned() -> frozenset[int]:
    """The cores that the process is held to; none if it may run anywhere."""
    cpus = given()
    return cpus if len(cpus) < total() else frozenset()


def by_core(cpus: Iterable[int]) -> list[int]:
    """Sort so that a core's hardware threads are neighbours, and a split keeps them together."""

    def place(cpu: int) -> tuple[int, int]:
        path = f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        return min(files.cpu_list(path), default=cpu), cpu

    return sorted(cpus, key=place)
