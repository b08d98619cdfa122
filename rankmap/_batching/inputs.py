"""Cutting a batched function's input into slices of a given cost."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, islice
from numbers import Real
from typing import Any, NamedTuple

from rankmap._batching import trees

_MOST_ITEMS = 1 << 16  # or the size, if that is more. Items that cost nothing would have no limit


class Slice(NamedTuple):
    arguments: list[Any]
    length: int
    cost: float
    is_full: bool  # the input didn't run short


class Arrays:
    """The input of `map`."""

    def __init__(self, arrays: Sequence[Any], cost: Any) -> None:
        self._arrays, self.total, self.done = arrays, _length(arrays), 0
        self._ends = None if cost is None else list(accumulate(_costs(cost, self.total), initial=0))

    def peek(self, size: int, most: int) -> Slice:
        """The next items that cost `size` at most, and are no more than `most`; at least one."""
        start, ends = self.done, self._ends
        end = bisect_right(ends, ends[start] + size) - 1 if ends else start + size
        end = min(max(end, start + 1), start + most, self.total)
        cost = ends[end] - ends[start] if ends else end - start
        parts = [_cut(array, slice(start, end)) for array in self._arrays]
        return Slice(parts, end - start, cost, end < self.total or cost >= size)


class Stream:
    """The input of `imap`. It holds one slice and one item more."""

    def __init__(self, items: Iterable[Any], cost: Callable[[Any], Any] | None) -> None:
        self._items, self._cost = iter(items), cost
        self._waiting: deque[tuple[Any, float]] = deque()
        self._read = 0

    def peek(self, size: int, most: int) -> Slice:
        """As `Arrays.peek`, but it is empty at the end."""
        most = min(most, max(size, _MOST_ITEMS) if self._cost else size)
        items: list[Any] = []
        total = 0.0
        for item, cost in self._ahead(most):
            if items and total + cost > size:
                return Slice([items], len(items), total, True)
            items.append(item)
            total += cost
        return Slice([items], len(items), total, len(items) == most)

    def _ahead(self, most: int) -> Iterable[tuple[Any, float]]:
        yield from islice(self._waiting, most)
        for item in islice(self._items, max(0, most - len(self._waiting))):
            cost = _checked(self._cost(item), f"The cost of item {self._read}") if self._cost else 1
            self._waiting.append((item, cost))
            self._read += 1
            yield item, cost

    def drop(self, count: int) -> None:
        for _ in range(count):
            self._waiting.popleft()


def _cut(array: Any, part: slice) -> Any:
    if not isinstance(array, Mapping):
        return None if array is None else array[part]
    made = trees.mapping_like(array, {key: _cut(value, part) for key, value in array.items()})
    if isinstance(encodings := getattr(made, "_encodings", None), list):
        vars(made)["_encodings"] = encodings[part]  # a tokenizer's, for word_ids and the like
    return made


def _length(arrays: Sequence[Any]) -> int:
    lengths = [n for place, each in enumerate(arrays) for n in _lengths(each, f"Array {place}")]
    if not lengths:
        raise TypeError("map needs at least one array after the function.")
    if len(set(lengths)) > 1:
        raise ValueError(f"The arrays have lengths {lengths}; they must be equal.")
    return lengths[0]


def _lengths(array: Any, name: str, is_inner: bool = False) -> list[int]:
    if isinstance(array, Mapping):
        whose = f"{name} is a {type(array).__name__} that can't be sliced: its"
        return [n for key in array for n in _lengths(array[key], f"{whose} {key!r}", True)]
    try:
        if array is None:
            return []
        if not hasattr(array, "__getitem__") or (is_inner and isinstance(array, str)):
            raise TypeError
        return [len(array)]
    except TypeError:
        raise TypeError(
            f"{name} is a {type(array).__name__} that can't be sliced; it must be a list, an array "
            "or tensor with at least one dimension, a mapping of those, or None."
        ) from None


def _costs(cost: Any, total: int) -> list[float]:
    values = cost.tolist() if hasattr(cost, "tolist") else cost
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"cost is {cost!r}; for map it must have a number for each item.")
    values = list(islice(values, total + 1))
    if len(values) != total:
        has = len(values) if len(values) < total else f"more than {total}"
        raise ValueError(f"cost has {has} numbers, but there are {total} items.")
    return [_checked(value, f"cost[{place}]") for place, value in enumerate(values)]


def _checked(cost: Any, name: str) -> float:
    number = cost.item() if getattr(cost, "ndim", None) == 0 else cost
    if not isinstance(number, int | float | Real):
        raise TypeError(f"{name} is {cost!r:.80}; it must be a number.")
    if not 0 <= float(number) < math.inf:
        raise ValueError(f"{name} is {number}; it must be finite and not negative.")
    return number if isinstance(number, int) else float(number)
