"""Other processes of this node, from /proc."""

import os
from typing import NamedTuple

from rankmap._core import files


class Process(NamedTuple):
    pid: int
    name: str
    parent: int
    born: int  # in ticks since boot, which tells it from a later process with its pid
    status: int | None  # as `wait` gives it, once it has ended and until its parent asks


def look(pid: int) -> Process | None:
    name, _, rest = (files.read(f"/proc/{pid}/stat", at_once=True) or "").rpartition(") ")
    if len(fields := rest.split()) < 20:
        return None
    # A first thread that has ended shows as a zombie while the others run.
    has_ended = fields[0] in "ZX" and int(fields[17]) <= 1
    status = int(fields[49] if len(fields) > 49 else 0) if has_ended else None
    return Process(pid, name.partition("(")[2], int(fields[1]), int(fields[19]), status)


def is_running(pid: int, born: int) -> bool:
    process = look(pid)
    return process is not None and process.born == born and process.status is None


def descends_from(pid: int, ancestor: int) -> bool:
    """A process counts as its own descendant."""
    return pid == ancestor or any(each == str(ancestor) for each, _ in files.ancestors(pid))


class Family:
    """A process and its descendants. Each look reads only the processes that are new."""

    def __init__(self, root: int) -> None:
        self._members, self._seen = {root}, {str(root), str(os.getpid())}

    def members(self) -> set[int]:
        present = set(os.listdir("/proc"))
        new = (look(int(name)) for name in present - self._seen if name.isdecimal())
        self._members = {pid for pid in self._members if str(pid) in present}
        for process in sorted(filter(None, new), key=lambda each: (each.born, each.pid)):
            if process.parent in self._members:
                self._members.add(process.pid)
        self._seen = present
        return self._members
