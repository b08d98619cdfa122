"""Whether a rank's memory grows steadily."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from rankmap._core.records import MIB

_PARTS = 4
_SHORTEST_SECONDS = 2.5
_LEAST_GROWTH = 16 * MIB


def steady_rate(times: Sequence[float], values: Sequence[int]) -> float | None:
    """Bytes a second, if the peaks of the last stretch keep rising to its end.

    Peaks see through a sawtooth, and the first third of a run is left out as its warm-up.
    """
    for part in (2 / 3, 1 / 4) if times else ():
        span = (times[-1] - times[0]) * part
        edges = [bisect_left(times, times[-1] - span * n / _PARTS) for n in range(_PARTS, 0, -1)]
        edges.append(len(times))
        if span < _SHORTEST_SECONDS or len(set(edges)) <= _PARTS:
            continue
        peaks = [max(values[start:end]) for start, end in pairwise(edges)]
        growth = peaks[-1] - peaks[0]
        is_even = all(3 * _PARTS * (late - early) >= growth for early, late in pairwise(peaks))
        if is_even and growth >= max(_LEAST_GROWTH, peaks[0] // 100):
            return growth / (times[edges[-1] - 1] - times[edges[1] - 1])
    return None
