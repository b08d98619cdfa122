"""Walking a function's result: arrays and lists, in tuples and mappings."""

import copy
import sys
from array import array
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from rankmap import _frameworks

_DEEPEST = 16
_SCALARS = frozenset({int, float, bool, complex, str, bytes, type(None)})


def is_array(value: Any) -> bool:
    """One with at least one dimension."""
    return _frameworks.owner_of(value) is not None and value.ndim > 0


def has_rows(value: Any) -> bool:
    return isinstance(value, list) or is_array(value)


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """All that is neither a tuple nor a mapping, each with its subscripts."""
    if isinstance(tree, tuple | Mapping):
        branches = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        for key, value in branches:
            yield from leaves(value, f"{path}[{key!r}]")
    else:
        yield path, tree


def zipped(function: Callable[[Sequence[Any]], Any], trees: Sequence[Any]) -> Any:
    """A tree like these, with `function` of their like leaves."""
    first = trees[0]
    if isinstance(first, tuple):
        return _tuple_like(first, [zipped(function, each) for each in zip(*trees, strict=True)])
    if isinstance(first, Mapping):
        return mapping_like(first, {k: zipped(function, [t[k] for t in trees]) for k in first})
    return function(trees)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    return zipped(lambda only: function(only[0]), [tree])


def of_rows(function: Callable[[Any], Any], tree: Any) -> Any:
    """As `mapped`, but None stays."""
    return mapped(lambda leaf: None if leaf is None else function(leaf), tree)


def _tuple_like(model: tuple[Any, ...], values: list[Any]) -> tuple[Any, ...]:
    # A named tuple, or one of torch's such as max's result, keeps its fields.
    made: tuple[Any, ...] = getattr(model, "_make", type(model))(values)
    return made


def mapping_like(model: Mapping[Any, Any], values: dict[Any, Any]) -> Mapping[Any, Any]:
    """One of the same class, where a copy of it has contents of its own."""
    is_copied = isinstance(model, dict) or hasattr(model, "__copy__")
    if not (is_copied and isinstance(model, MutableMapping)):
        return values
    made = copy.copy(model)
    for key, value in values.items():
        made[key] = value
    return made


def snapshot(result: Any, given: Sequence[Any], keeps_classes: bool = False) -> Any:
    """A copy that the function's next call can't overwrite. Items that it was `given` stay.

    A mapping that can't be copied becomes a dict, unless it is in a list or `keeps_classes`.
    """
    items = {id(item): item for each in given if isinstance(each, list | tuple) for item in each}
    return _Copier(items, keeps_classes).copied(result, False, 0)


class _Copier:
    def __init__(self, made: dict[int, Any], keeps_classes: bool) -> None:
        self._made, self._keeps_classes = made, keeps_classes
        self._met: list[Any] = []  # so that no id is used again meanwhile

    def copied(self, value: Any, is_item: bool, depth: int) -> Any:
        if type(value) in _SCALARS or depth > _DEEPEST:
            return value
        if id(value) not in self._made:
            self._made[id(value)] = value  # for a value that holds itself
            self._met.append(value)
            self._made[id(value)] = self._copy_of(value, is_item, depth + 1)
        return self._made[id(value)]

    def _copy_of(self, value: Any, is_item: bool, depth: int) -> Any:
        if isinstance(value, list):
            twin = copy.copy(value)
            twin[:] = [self.copied(each, True, depth) for each in value]
            return twin
        if isinstance(value, tuple | Mapping):
            return self._copy_of_record(value, is_item, depth)
        if not (library := _frameworks.owner_of(value)):
            return copy.copy(value) if isinstance(value, bytearray | array) else value
        rows = library.copy(value)
        if getattr(getattr(rows, "dtype", None), "kind", "") == "O" and rows.ndim:  # ragged
            for index, each in zip(product(*map(range, rows.shape)), rows.flat, strict=True):
                rows[index] = self.copied(each, True, depth)
        return rows

    def _copy_of_record(self, value: Any, is_item: bool, depth: int) -> Any:
        old = dict(value.items() if isinstance(value, Mapping) else enumerate(value))
        new = {key: self.copied(each, is_item, depth) for key, each in old.items()}
        # An item that holds no buffer may be one of the program's own records.
        if (is_item or isinstance(value, tuple)) and all(new[key] is old[key] for key in old):
            return value
        with suppress(TypeError, AttributeError, NotImplementedError):
            if isinstance(value, tuple):
                return _tuple_like(value, list(new.values()))
            twin = mapping_like(value, new)
            if type(twin) is type(value) or not (is_item or self._keeps_classes):
                return twin
        return value


def most_after(result: Any, start: int, length: int) -> int:
    """The most items for the slice after the one that gave this result.

    After a square one, only a slice of another length shows which dimension runs over the items.
    """
    return length - 1 if start == 0 and _is_square(result, length) else sys.maxsize


def _is_square(result: Any, length: int) -> bool:
    """Whether some part has this length twice over, so that either could run over the items."""
    firsts = (leaf[0] for _, leaf in leaves(result) if has_rows(leaf) and len(leaf) == length)
    return length > 1 and any(has_rows(first) and len(first) == length for first in firsts)
