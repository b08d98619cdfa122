"""A model of glibc's malloc, which tells how much of what was freed stays resident.

A large block is mapped by itself, and goes back to the kernel when it is freed. Any other is cut
from the heap, which shrinks only from its top. What counts as large rises with each mapped block
that is freed, up to 32 MiB. See M_MMAP_THRESHOLD in mallopt(3).
"""

from collections.abc import Hashable, Iterable

from rankmap._core.records import MIB
from rankmap._frameworks import Pieces, Taken
from rankmap._sizing.sites import MAPPED, SMALL_OBJECTS

_FIRST_THRESHOLD, _LAST_THRESHOLD = 128 << 10, 32 * MIB
_TOP_PAD = 128 << 10  # the heap grows by this much more than it must
_ENDLESS = 1 << 60
_NOWHERE = -1  # in place of an address


class Heap:
    """It has the methods of a `Pool`."""

    def __init__(self) -> None:
        self.peak = 0
        self._pieces, self._threshold = Pieces(), _FIRST_THRESHOLD
        self._pieces.add(0, _ENDLESS)
        self._mapped = self._top = 0

    def take(self, nbytes: int, stream: Hashable = 0) -> Taken:
        size = max(32, (nbytes + 23) & ~15)  # with its header
        piece, address = self._pieces.smallest_for(size) or (0, 0)
        is_large = size >= self._threshold and address + size > self._top
        if is_large or stream in (MAPPED, SMALL_OBJECTS):  # Python maps its own arenas
            self._mapped += size
            address = _NOWHERE
        else:
            self._pieces.remove(address)
            if piece > size:
                self._pieces.add(address + size, piece - size)
            self._top = max(self._top, address + size)
        self.peak = max(self.peak, self._mapped + self._top)
        return Taken(self._pieces, address, size)

    def free(self, block: Taken) -> None:
        if block.address == _NOWHERE:
            self._mapped -= block.size
            if block.size <= _LAST_THRESHOLD:
                self._threshold = max(self._threshold, block.size + 1)
            return
        self._pieces.add(block.address, block.size)
        _, in_use = self._pieces.by_size[-1]
        if self._top + _TOP_PAD - in_use >= 2 * self._threshold:
            self._top = in_use

    def give_back(self) -> None:
        """A trace of the host has no such moment."""

    def cost_of_each(self, nbytes: int, some: Iterable[Taken]) -> float:
        return nbytes + 16
