"""Collecting a function's results for consecutive slices, and joining them."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from operator import itemgetter
from typing import Any

from rankmap import _frameworks
from rankmap._batching import retry, trees
from rankmap._batching.forms import Form, require_rows
from rankmap._batching.inputs import cut, is_number
from rankmap._core.errors import DoesNotFitError, describe_error
from rankmap._frameworks import ArrayLibrary

_UNORDERED = (
    "With lengths=, the items run in another order, which such a result can't be put back from. "
    "Return one for each item, or use cost=."
)


@dataclass(eq=False)
class _Away:
    """An array that was moved to the host to make room. `trees` would walk into a named tuple."""

    array: Any
    library: ArrayLibrary
    home: object


class Results:
    """The results of `map`'s slices so far. They move to the host if the GPU runs short.

    `order` has the items' places in the order in which they are run, unless that is as given.
    """

    def __init__(
        self, join: Callable[[list[Any]], Any] | None, pad: Any, order: Sequence[int]
    ) -> None:
        self._join, self._parts, self._order = join, list[Any](), order
        self._lengths: list[int] = []
        self._form = Form(pad)
        self._has_moved = False

    def add(self, result: Any, length: int) -> None:
        """Add the result for a slice of `length` items, unless it can't be joined to the others."""
        if self._join is None:
            self._form.add(result, length)
        elif self._order:
            if self._parts and _is_a_total(result) != _is_a_total(self._parts[0]):
                raise ValueError(f"The function gave a number for only some slices.\n{_UNORDERED}")
            if not _is_a_total(result):
                require_rows(result, length, _UNORDERED)
        self._parts.append(result)
        self._lengths.append(length)

    def finished(self) -> list[Any]:
        """Slice by slice, for an error to carry."""
        return self._each(_on_the_host) if self._has_moved else self._parts

    def hold_graphs(self) -> bool:
        leaves = (leaf for part in self.finished() for _, leaf in trees.leaves(part))
        items = (each for leaf in leaves for each in (leaf if isinstance(leaf, list) else [leaf]))
        return any(getattr(each, "grad_fn", None) is not None for each in items)

    def make_room(self) -> bool:
        """Move what is on a GPU to the host. False if there was nothing to move, or no room."""
        moved = False

        def away(leaf: Any) -> Any:
            nonlocal moved
            library = _frameworks.owner_of(leaf)
            if library and (home := library.home(leaf)) is not None:
                leaf = _Away(library.to_host(leaf), library, home)
                moved = True
            return leaf

        def move_all() -> None:
            for place, part in enumerate(self._parts):
                self._parts[place] = trees.mapped(away, part)

        error = retry.attempt(move_all, [])[1]
        self._has_moved |= moved
        retry.clear_up(error)
        return moved and error is None

    def joined(self) -> Any:
        """If memory runs out, try again after clearing up, and then through the host."""
        for is_last in (False, True):
            if self._has_moved and self._join is None:
                break
            result, error = retry.attempt(self._join_at_home, [])
            if error is None:
                return result
            retry.clear_up(error)
            if is_last and not self.make_room() and not self._has_moved:
                raise _does_not_fit(error) from error
        result, error = retry.attempt(self._join_on_the_host, [])
        if error is not None:
            raise _does_not_fit(error) from error
        if self._join is None:
            self._parts.clear()
            retry.clear_up()
            at_home, error = retry.attempt(trees.mapped, [_brought_back, result])
            if error is None:
                return at_home
            retry.clear_up(error)
            result = trees.mapped(_on_the_host, result)
        warnings.warn(
            "The GPU has no room to join the results, so they are on the host.",
            RuntimeWarning,
            stacklevel=3,
        )
        return result

    def _join_at_home(self) -> Any:
        if self._join is None:
            return self._joined_by_rows()
        parts = self._each(_brought_back) if self._has_moved else list(self._parts)
        return self._join(self._in_given_order(parts))

    def _join_on_the_host(self) -> Any:
        if self._join:
            return self._join(self._in_given_order(self._each(_on_the_host)))
        self.make_room()  # those that came since the last time
        return self._joined_by_rows()

    def _joined_by_rows(self) -> Any:
        parts, pad = self._parts, self._form.pad
        joined = parts[0] if len(parts) == 1 else trees.zipped(partial(_join, pad=pad), parts)
        if not self._order:
            return joined
        rows = sorted(range(len(self._order)), key=self._order.__getitem__)
        return trees.of_rows(partial(_taken, rows=rows), joined)

    def _in_given_order(self, parts: list[Any]) -> list[Any]:
        """For the user's own `join`: a result for each item, as if each had been a slice."""
        if not self._order:
            return parts
        if _is_a_total(parts[0]):  # by their first items, which is right where each has one
            firsts = [self._order[start] for start in accumulate(self._lengths[:-1], initial=0)]
            return _sorted_by(firsts, parts)
        rows = (
            trees.of_rows(itemgetter(slice(row, row + 1)), part)
            for part, length in zip(parts, self._lengths, strict=True)
            for row in range(length)
        )
        return _sorted_by(self._order, rows)

    def _each(self, function: Callable[[Any], Any]) -> list[Any]:
        return [trees.mapped(function, part) for part in self._parts]


def _does_not_fit(error: Exception) -> DoesNotFitError:
    return DoesNotFitError(
        f"Every slice ran, but joining the results doesn't fit: {describe_error(error)}\nThis "
        "error's `results` has them, slice by slice. Use imap to take them as they come."
    )


def _sorted_by(places: Sequence[int], parts: Iterable[Any]) -> list[Any]:
    return [part for _, part in sorted(zip(places, parts, strict=True), key=itemgetter(0))]


def _is_a_total(result: Any) -> bool:
    """Whether it has only numbers, which are in no order of items."""
    return all(leaf is None or is_number(leaf) for _, leaf in trees.leaves(result))


def _brought_back(leaf: Any) -> Any:
    return leaf.library.to_home(leaf.array, leaf.home) if isinstance(leaf, _Away) else leaf


def _on_the_host(leaf: Any) -> Any:
    return leaf.array if isinstance(leaf, _Away) else leaf


def _join(parts: Sequence[Any], pad: Any) -> Any:
    first = parts[0]
    if first is None:
        return None
    if isinstance(first, list):
        return list(chain.from_iterable(parts))
    if isinstance(first, _Away):
        return replace(first, array=_join([_on_the_host(part) for part in parts], pad))
    library = _frameworks.owner_of(first)
    assert library
    if pad is not None:
        item = tuple(map(max, zip(*(part.shape[1:] for part in parts), strict=True)))
        parts = [
            part if part.shape[1:] == item else library.padded(part, (len(part), *item), pad)
            for part in parts
        ]
    return library.join(parts)


def _taken(leaf: Any, rows: list[int]) -> Any:
    if isinstance(leaf, _Away):
        return replace(leaf, array=cut(leaf.array, rows))
    return cut(leaf, rows)
