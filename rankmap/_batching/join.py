"""Collecting a function's results for consecutive slices, and joining them."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

from rankmap import _frameworks
from rankmap._batching import retry, trees
from rankmap._core.errors import DoesNotFitError, describe_error
from rankmap._frameworks import ArrayLibrary


@dataclass(eq=False)
class _Away:
    """An array that was moved to the host to make room. `trees` would walk into a named tuple."""

    array: Any
    library: ArrayLibrary
    home: object


class _Form(NamedTuple):
    """What must be alike in arrays that are to be joined."""

    library: str
    shape: tuple[int, ...]  # of one item
    home: object

    def __repr__(self) -> str:
        where = "" if self.home is None else f" on {self.home}"
        return f"a {self.library} array of items of shape {self.shape}{where}"


class Results:
    """The results of `map`'s slices so far. They move to the host if the GPU runs short."""

    def __init__(self, join: Callable[[list[Any]], Any] | None) -> None:
        self._join, self._parts = join, list[Any]()
        self._layout: Any = None
        self._has_warned = self._has_moved = False

    def add(self, result: Any, length: int) -> None:
        """Add the result for a slice of `length` items, unless it can't be joined to the others."""
        if self._join is None:
            self._compare_length(result, length)
            try:
                form = _layout(result)
            except TypeError as error:
                if not self._parts:
                    raise
                raise ValueError(str(error)) from None  # its kind has changed since the first slice
            self._layout = _merged(self._layout, form) if self._parts else form
        self._parts.append(result)

    def _compare_length(self, result: Any, length: int) -> None:
        if self._has_warned:
            return
        for path, leaf in trees.leaves(result):
            if trees.has_rows(leaf) and len(leaf) != length:
                self._has_warned = True
                warnings.warn(
                    f"The function's result{path} has length {len(leaf)} for a slice of {length} "
                    "items. Results are joined along their first dimension, which is right only "
                    "if that runs over the items. Pass join= to say how to join them.",
                    RuntimeWarning,
                    stacklevel=4,
                )
                return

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
                raise self._does_not_fit(error) from error
        result, error = retry.attempt(self._join_on_the_host, [])
        if error is not None:
            raise self._does_not_fit(error) from error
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
            return self._parts[0] if len(self._parts) == 1 else trees.zipped(_join, self._parts)
        return self._join(self._each(_brought_back) if self._has_moved else list(self._parts))

    def _join_on_the_host(self) -> Any:
        if self._join:
            return self._join(self._each(_on_the_host))
        self.make_room()  # those that came since the last time
        return trees.zipped(_join, self._parts)

    def _each(self, function: Callable[[Any], Any]) -> list[Any]:
        return [trees.mapped(function, part) for part in self._parts]

    def _does_not_fit(self, error: Exception) -> DoesNotFitError:
        failure = DoesNotFitError(
            f"Every slice ran, but joining the results doesn't fit: {describe_error(error)}\nThis "
            "error's `results` has them, slice by slice. Use imap to take them as they come."
        )
        vars(failure)["results"] = self._each(_on_the_host) if self._has_moved else self._parts
        return failure


def _brought_back(leaf: Any) -> Any:
    return leaf.library.to_home(leaf.array, leaf.home) if isinstance(leaf, _Away) else leaf


def _on_the_host(leaf: Any) -> Any:
    return leaf.array if isinstance(leaf, _Away) else leaf


def _layout(result: Any) -> Any:
    """What must be alike in results that are to be joined. TypeError if this one can't be."""
    if isinstance(result, tuple):
        return tuple(map(_layout, result))
    if isinstance(result, Mapping):
        return {key: _layout(value) for key, value in result.items()}
    if result is None:
        return None
    if isinstance(result, list):
        return "list"
    if (library := _frameworks.owner_of(result)) and result.ndim:
        shape = tuple(getattr(result, "shape", ()))
        if shape == (0,):  # what a filter that kept nothing returns says nothing of an item's shape
            return library.name
        return _Form(library.name, shape[1:], library.home(result))
    what = "an array with no dimensions" if library else f"a {type(result).__name__}"
    raise TypeError(
        f"The function returned {what}, which can't be joined to other slices' results.\nReturn "
        "an array, a list, or a tuple or dict of them, or pass join=."
    )


def _merged(earlier: Any, new: Any) -> Any:
    """The layout that two slices' results have in common. ValueError if they have none."""
    if earlier == new:
        return earlier
    for vague, exact in (earlier, new), (new, earlier):
        if isinstance(exact, _Form) and vague == exact.library:
            return exact
    if type(earlier) is type(new) is tuple and len(earlier) == len(new):
        return tuple(map(_merged, earlier, new))
    if type(earlier) is type(new) is dict and earlier.keys() == new.keys():
        return {key: _merged(earlier[key], new[key]) for key in earlier}
    raise ValueError(
        f"The function returned {earlier!r} for one slice and {new!r} for another.\nReturn the "
        "same form for every slice, with the items along the first dimension, or pass join=."
    )


def _join(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if first is None:
        return None
    if isinstance(first, list):
        return list(chain.from_iterable(parts))
    if isinstance(first, _Away):
        return replace(first, array=_join([_on_the_host(part) for part in parts]))
    library = _frameworks.owner_of(first)
    assert library
    return library.join([part for part in parts if getattr(part, "shape", ()) != (0,)] or parts)
