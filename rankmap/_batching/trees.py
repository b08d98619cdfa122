"""Walking a function's result: arrays and lists, in tuples and mappings."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from rankmap import _frameworks

_SCALARS = frozenset({int, float, bool, complex, str, bytes, type(None)})


def is_array(value: Any) -> bool:
    """One with at least one dimension."""
    return _frameworks.owner_of(value) is not None and value.ndim > 0


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """All that is neither a tuple nor a mapping, each with its subscripts."""
    if isinstance(tree, tuple | Mapping):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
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


def snapshot(result: Any, given: Sequence[Any]) -> Any:
    """A copy that the function's next call can't overwrite. Items that it was `given` stay."""
    items = {id(item) for each in given if isinstance(each, list | tuple) for item in each}

    def copied(value: Any) -> Any:
        if type(value) in _SCALARS or id(value) in items:
            return value
        if isinstance(value, list):
            made = copy.copy(value)
            made[:] = map(copied, value)
            return made
        if isinstance(value, Mapping):
            return mapping_like(value, {key: copied(each) for key, each in value.items()})
        if isinstance(value, tuple):
            members = list(map(copied, value))
            is_same = all(new is old for new, old in zip(members, value, strict=True))
            return value if is_same else _tuple_like(value, members)
        library = _frameworks.owner_of(value)
        return library.copy(value) if library else value

    return copied(result)
