"""Who holds a GPU's memory. Nothing here opens a context, even in a child."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from rankmap._core.records import Reading


class Occupancy(NamedTuple):
    """One look at a GPU."""

    reading: Reading | None = None
    holders: Mapping[int, int] | None = None  # bytes by pid; None if the driver lists nobody
    is_whole: bool = False  # a process that isn't listed can't hold anything

    def held_by(self, is_meant: Callable[[int], bool]) -> int | None:
        """What some processes hold, or None if the driver can't tell."""
        own = [nbytes for pid, nbytes in (self.holders or {}).items() if is_meant(pid)]
        return sum(own) if own or self.is_whole else None
