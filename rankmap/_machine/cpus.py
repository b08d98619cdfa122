"""The cores that this process may run on."""

import os
from contextlib import ExitStack, suppress

from rankmap._core import files
from rankmap._core.errors import BindError
from rankmap._core.records import Cores
from rankmap._core.text import ranges

FOLDER = "/sys/devices/system/cpu"


def affinity() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))  # macOS


def online() -> frozenset[int]:
    return files.cpu_list(f"{FOLDER}/online") or frozenset(range(os.cpu_count() or 1)) | affinity()


def by_core(threads: frozenset[int]) -> tuple[tuple[int, ...], ...]:
    cores, left = [], set(threads)
    for thread in sorted(threads):
        if thread in left:
            siblings = files.cpu_list(f"{FOLDER}/cpu{thread}/topology/thread_siblings_list")
            cores.append(tuple(sorted(left & siblings | {thread})))
            left.difference_update(cores[-1])
    return tuple(cores)


def read() -> Cores:
    return Cores(by_core(affinity()), len(online()))


def pin(cores: frozenset[int], undo: ExitStack) -> None:
    """Pin every thread: the kernel's call affects only one, and libraries start theirs early."""
    given = os.sched_getaffinity(0)
    before: dict[int, set[int]] = {}

    @undo.callback
    def restore() -> None:
        for thread in _threads():
            with suppress(OSError):
                os.sched_setaffinity(thread, before.get(thread) or given)

    try:
        for thread in _threads():
            with suppress(ProcessLookupError):
                before[thread] = os.sched_getaffinity(thread)
                os.sched_setaffinity(thread, cores)
    except OSError as error:
        raise BindError(
            f"Can't pin this process to cores {ranges(cores)}: {error.strerror}.\n"
            "Leave the pinning to the launcher."
        ) from None


def _threads() -> list[int]:
    return [int(name) for name in os.listdir("/proc/self/task")]
