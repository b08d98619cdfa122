"""A model of the caching allocators of CuPy and torch, which tells what they take from the driver.

Both ask the driver for segments, cut blocks from them, and keep what is freed. A request gets the
smallest free piece that holds it. When the driver refuses, they give back the segments that are
wholly free, and ask again. They differ in how they round and cut, which is their `Rules`.
"""

import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from rankmap._core.records import MIB

LARGEST = 1 << 44  # the most bytes that the model is meant for
_SEGMENT_BITS = 50  # an address is a segment's number, and then an offset of this many bits


def round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


def in_pages(segment: int, page: int) -> int:
    """What a segment takes of a driver that rounds up to pages, and packs small ones into them."""
    if 2 * segment > page:
        return round_up(segment, page)
    return -(-page // (page // segment))


@dataclass(frozen=True)
class Rules:
    """CuPy's: a segment is as large as the request, and any piece may be cut."""

    def rounded(self, nbytes: int) -> int:
        return round_up(nbytes, 512)

    def is_small(self, size: int) -> bool:
        """Small and large blocks never share a segment."""
        return False

    def segment_for(self, size: int) -> int:
        return size

    def page_for(self, size: int) -> int | None:
        """Where there is one segment that grows and shrinks, the unit in which it does."""
        return None

    def may_use(self, piece: int, size: int) -> bool:
        return True

    def cuts(self, piece: int, size: int) -> bool:
        """Otherwise the block takes the whole piece."""
        return piece > size


@dataclass(frozen=True)
class TorchRules(Rules):
    """As in c10/cuda/CUDACachingAllocator.cpp. The fields are settings of PYTORCH_ALLOC_CONF."""

    expandable: bool = False
    max_split_size: float = math.inf
    divisions: tuple[int, ...] = (0,)  # of each power of two from 1 MiB on
    large_segment: int = 20 * MIB

    def rounded(self, nbytes: int) -> int:
        power = max(0, nbytes.bit_length() - 1)
        divisions = self.divisions[min(max(0, power - 20), len(self.divisions) - 1)]
        if divisions > 1 and nbytes > 512 * divisions:
            return round_up(nbytes, (1 << power) // divisions)
        return round_up(nbytes, 512)

    def is_small(self, size: int) -> bool:
        return size <= MIB

    def segment_for(self, size: int) -> int:
        if self.is_small(size):
            return 2 * MIB
        if size < 10 * MIB:
            return self.large_segment
        return round_up(size, 2 * MIB)

    def page_for(self, size: int) -> int | None:
        if not self.expandable:
            return None
        return 2 * MIB if self.is_small(size) else self.large_segment

    def may_use(self, piece: int, size: int) -> bool:
        if self.expandable:
            return True
        if size < self.max_split_size:
            return piece < self.max_split_size
        return piece < size + self.large_segment

    def cuts(self, piece: int, size: int) -> bool:
        if self.expandable or self.is_small(size):
            return piece - size >= 512
        return size < self.max_split_size and piece - size > MIB


class Pieces:
    """The free pieces of one stream's small or large segments."""

    def __init__(self) -> None:
        self.by_size: list[tuple[int, int]] = []  # each with its address
        self.size_at: dict[int, int] = {}
        self._start_of: dict[int, int] = {}  # by where the piece ends

    def add(self, address: int, size: int) -> None:
        """It joins its free neighbours."""
        if address + size in self.size_at:
            size += self.remove(address + size)
        if address in self._start_of:
            address = self._start_of[address]
            size += self.remove(address)
        insort(self.by_size, (size, address))
        self.size_at[address], self._start_of[address + size] = size, address

    def remove(self, address: int) -> int:
        size = self.size_at.pop(address)
        del self._start_of[address + size]
        del self.by_size[bisect_left(self.by_size, (size, address))]
        return size

    def smallest_for(self, size: int) -> tuple[int, int] | None:
        place = bisect_left(self.by_size, (size,))
        return self.by_size[place] if place < len(self.by_size) else None


class Expandable(Pieces):
    """Those of one segment that grows and shrinks by pages. Only the mapped ones have memory.

    torch's has addresses for 9/8 of the card, and then starts another. This one has no end.
    """

    def __init__(self, page: int) -> None:
        super().__init__()
        self._page, self._unmapped = page, Pieces()
        self._unmapped.add(0, 1 << _SEGMENT_BITS)

    def smallest_for(self, size: int) -> tuple[int, int] | None:
        """torch spares a piece that could still grow."""

        def reach(piece: tuple[int, int]) -> int:
            length, address = piece
            return length + self._unmapped.size_at.get(address + length, 0)

        place, pieces = bisect_left(self.by_size, (size,)), self.by_size
        while place + 1 < len(pieces) and reach(pieces[place + 1]) < reach(pieces[place]):
            place += 1
        return pieces[place] if place < len(pieces) else None

    def to_map(self, size: int) -> tuple[int, dict[int, int]]:
        """The lowest address where a block would have room, and the bytes to map at each gap."""
        for gap in sorted(self._unmapped.size_at):
            start = end = self._start_of.get(gap, gap)
            gaps = {}
            while end < start + size and (end in self.size_at or end in self._unmapped.size_at):
                if end in self._unmapped.size_at:
                    wanted = round_up(start + size - end, self._page)
                    gaps[end] = min(wanted, self._unmapped.size_at[end])
                end += gaps.get(end) or self.size_at[end]
            if end >= start + size:
                break
        return start, gaps

    def map(self, address: int, size: int) -> None:
        if rest := self._unmapped.remove(address) - size:
            self._unmapped.add(address + size, rest)
        self.add(address, size)

    def unmap_free_pages(self) -> int:
        freed = 0
        for address, size in list(self.size_at.items()):
            end = address + size
            first, last = round_up(address, self._page), end - end % self._page
            if first < last:
                self.remove(address)
                self._unmapped.add(first, last - first)
                freed += last - first
                for start, stop in (address, first), (last, end):
                    if start < stop:
                        self.add(start, stop - start)
        return freed


class Taken(NamedTuple):
    pieces: Pieces
    address: int
    size: int


class Pool:
    """It starts empty. A `peak` above `limit` means that it would have run out.

    `grain` is the driver's page.
    """

    def __init__(self, rules: Rules, limit: float = math.inf, grain: int = 1) -> None:
        self.held = self.peak = 0
        self._rules, self._limit, self._grain = rules, limit, grain
        self._pieces: dict[Hashable, Pieces] = {}
        self._segments: dict[int, int] = {}  # the size of each, by its address
        self._newest = 0

    def take(self, nbytes: int, stream: Hashable = 0) -> Taken:
        rules = self._rules
        size = rules.rounded(max(1, nbytes))
        if (key := (stream, rules.is_small(size))) not in self._pieces:
            page = rules.page_for(size)
            self._pieces[key] = Expandable(page) if page else Pieces()
        pieces = self._pieces[key]
        found = pieces.smallest_for(size)
        if found and rules.may_use(found[0], size):
            piece, address = found
        elif isinstance(pieces, Expandable):
            piece, address = self._expand(pieces, size)
        else:
            piece, address = self._new_segment(pieces, size)
        pieces.remove(address)
        if not rules.cuts(piece, size):
            return Taken(pieces, address, piece)
        pieces.add(address + size, piece - size)
        return Taken(pieces, address, size)

    def free(self, block: Taken) -> None:
        block.pieces.add(block.address, block.size)

    def cost_of_each(self, nbytes: int, some: Iterable[Taken]) -> float:
        """What one more of many like blocks takes, with the gaps that `some` of them have left."""
        blocks, size = list(some), self._rules.rounded(max(1, nbytes))
        if self._rules.page_for(size):
            return size
        segments = {block.address >> _SEGMENT_BITS for block in blocks}
        gaps: Counter[int] = Counter()
        for pieces in {block.pieces for block in blocks}:
            for address, free in pieces.size_at.items():
                if address >> _SEGMENT_BITS in segments:
                    gaps[address >> _SEGMENT_BITS] += free
        lasting = sum(sorted(gaps.values())[:-2])  # a loop is still filling the other two
        segment = self._rules.segment_for(size)
        return max(self._cost(segment) / (segment // size), size + lasting / max(1, len(blocks)))

    def _cost(self, segment: int) -> int:
        return in_pages(segment, self._grain)

    def _new_segment(self, pieces: Pieces, size: int) -> tuple[int, int]:
        segment = self._rules.segment_for(size)
        self._make_room(self._cost(segment))
        self._grow(self._cost(segment))
        # Of equal pieces, torch uses the one in the oldest segment.
        address = self._newest = self._newest + (1 << _SEGMENT_BITS)
        self._segments[address] = segment
        pieces.add(address, segment)
        return segment, address

    def _expand(self, pieces: Expandable, size: int) -> tuple[int, int]:
        self._make_room(sum(pieces.to_map(size)[1].values()))
        address, gaps = pieces.to_map(size)  # there may be more of them now
        for gap, nbytes in gaps.items():
            pieces.map(gap, nbytes)
            self._grow(nbytes)
        return pieces.size_at[address], address

    def _grow(self, nbytes: int) -> None:
        self.held += nbytes
        self.peak = max(self.peak, self.held)

    def _make_room(self, nbytes: int) -> None:
        if nbytes and self.held + nbytes > self._limit:
            self.give_back()

    def give_back(self) -> None:
        for pieces in self._pieces.values():
            if isinstance(pieces, Expandable):
                self.held -= pieces.unmap_free_pages()
                continue
            for address, size in list(pieces.size_at.items()):
                if self._segments.get(address) == size:
                    pieces.remove(address)
                    self.held -= self._cost(self._segments.pop(address))
