"""What a model needs besides its weights, for a number of sequences of some length."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

_Key = TypeVar("_Key")


class Needs(NamedTuple):
    cache: Counter[str]  # by layer
    overhang: Counter[str]  # by layer: what has left a window, and is held until the next pass
    passing: int  # on whichever GPU is computing
    chunk: int  # the most tokens of a prompt in one pass, if that is less than the context

    @property
    def working(self) -> int:
        return self.overhang.total() + self.passing


class Footprint(NamedTuple):
    """The bytes of one pass."""

    cache: Counter[str]  # by layer
    blocks: Counter[str]  # by layer: those that the cache's tensors are views of
    peak: int  # besides those
    levels: Mapping[int, int]  # the same, after each site's last allocation
    window: int  # the widest sliding window in the cache, or 0

    def needs(self, chunk: int) -> Needs:
        # A layer's cache is copied to be extended, so after the first chunk one is there twice.
        copy = max(self.blocks.values()) if chunk else 0
        return Needs(self.cache, self.blocks - self.cache, self.peak + copy, chunk)


def extrapolate(known: Mapping[int, Footprint], tokens: int) -> Footprint:
    """The footprint at some length, from those at three shorter ones.

    The peak can't be extended as a whole: it moves to another site, as a mask that grows with the
    square of the length overtakes the rest. But each site's level is a polynomial in the length.
    """
    longest = known[max(known)]
    cache = _extended({length: each.cache for length, each in known.items()}, tokens)
    blocks = _extended({length: each.blocks for length, each in known.items()}, tokens)
    levels = _extended({length: each.levels for length, each in known.items()}, tokens)
    return Footprint(cache, blocks, max(longest.peak, *levels.values()), levels, longest.window)


def _extended(tables: Mapping[int, Mapping[_Key, int]], tokens: int) -> Counter[_Key]:
    extended = Counter[_Key]()
    for key in tables[max(tables)]:
        if all(key in table for table in tables.values()):
            extended[key] = _parabola({n: table[key] for n, table in tables.items()}, tokens)
    return extended


def _parabola(points: Mapping[int, int], x: int) -> int:
    """Beyond three points. It never bends or slopes down."""
    (x0, y0), (x1, y1), (x2, y2) = sorted(points.items())
    slope = max(0, (y2 - y1) / (x2 - x1))
    bend = max(0, (slope - (y1 - y0) / (x1 - x0)) / (x2 - x0))
    return math.ceil(y2 + (x - x2) * (slope + bend * (x - x1)))
