"""Whether a function's results for several slices can be joined along their first dimension."""

from collections.abc import Mapping
from numbers import Number
from typing import Any, NamedTuple

from rankmap import _frameworks
from rankmap._batching import trees

_PASS_JOIN = "Return an array, a list, or a tuple or dict of them, or pass join=."
_SAY_HOW = (
    "Results are joined along their first dimension, which must run over the items. For any other "
    "result, such as a filter's, pass join=, as in join=numpy.concatenate."
)


class _Array(NamedTuple):
    """What must be alike in arrays that are to be joined."""

    library: str
    shape: tuple[int | None, ...]  # of one item, with None for a size that is padded
    home: object

    def __repr__(self) -> str:
        where = "" if self.home is None else f" on {self.home}"
        return f"a {self.library} array of items of shape {self.shape}{where}"


class Form:
    """What the results so far have in common."""

    def __init__(self, pad: Any) -> None:
        self.pad = pad.item() if getattr(pad, "ndim", None) == 0 else pad
        if not (pad is None or isinstance(self.pad, Number)):
            raise TypeError(f"pad is {pad!r}; it must be a number, such as the padding token's id.")
        self._layout: Any = None
        self._shapes: dict[str, tuple[int, ...]] = {}  # of each array's items, in the first result
        self._is_first = True

    def add(self, result: Any, length: int) -> None:
        """Raise unless the result of a slice of `length` items can be joined to the others."""
        try:
            layout = self._layout_of(result, "", length)
        except TypeError as error:
            if self._is_first:
                raise
            raise ValueError(str(error)) from None  # its kind has changed since the first slice
        if not self._is_first and layout != self._layout:
            raise ValueError(
                f"The function returned {self._layout!r} for one slice and {layout!r} for another."
                "\nReturn the same form for every slice, with the items along the first dimension. "
                "If only later dimensions differ, pass pad=; otherwise pass join=."
            )
        self._layout, self._is_first = layout, False

    def _layout_of(self, result: Any, path: str, length: int) -> Any:
        if library := _frameworks.owner_of(result):
            _require_length(path, result, length, _SAY_HOW, result.ndim > 0)
            shape = tuple(getattr(result, "shape", ()))[1:]
            if self.pad is None:
                return _Array(library.name, shape, library.home(result))
            if shape != self._shapes.setdefault(path, shape):
                _require_room_for(self.pad, path, result)
            return _Array(library.name, (None,) * len(shape), library.home(result))
        if isinstance(result, tuple):
            places = enumerate(result)
            return tuple(self._layout_of(each, f"{path}[{n}]", length) for n, each in places)
        if isinstance(result, Mapping):
            return {key: self._layout_of(result[key], f"{path}[{key!r}]", length) for key in result}
        if result is None:
            return None
        _require_length(path, result, length, _SAY_HOW, isinstance(result, list))
        return "list"


def require_rows(result: Any, length: int, remedy: str) -> None:
    """ValueError unless each part of a result has a row for each of `length` items."""
    for path, leaf in trees.leaves(result):
        if leaf is not None and not trees.has_rows(leaf):
            raise ValueError(why_it_has_no_rows(path, leaf, remedy))
        if leaf is not None:
            _require_length(path, leaf, length, remedy, True)


def _require_length(path: str, leaf: Any, length: int, remedy: str, has_rows: bool) -> None:
    if not has_rows:
        raise TypeError(why_it_has_no_rows(path, leaf, _PASS_JOIN))
    if len(leaf) != length:
        raise ValueError(
            f"The function's result{path} has length {len(leaf)} for a slice of {length} items.\n"
            f"{remedy}"
        )


def why_it_has_no_rows(path: str, leaf: Any, remedy: str) -> str:
    kind = type(leaf).__name__
    what = "an array with no dimensions" if _frameworks.owner_of(leaf) else f"a {kind}"
    if "Cache" in kind:
        what += ", the model's cache of keys and values"
        remedy = (
            "Call the model with use_cache=False, or return only what you need, such as .logits."
        )
    return f"The function's result{path} is {what}, which has no row for each item.\n{remedy}"


def _require_room_for(pad: Any, path: str, array: Any) -> None:
    """An array of whole numbers would round or wrap the value in silence."""
    dtype = str(array.dtype).rpartition(".")[2]
    is_signed, bits = dtype.startswith("int"), 8 * array.itemsize
    if dtype == "bool":
        values = range(2)
    elif is_signed:
        values = range(-(1 << bits - 1), 1 << bits - 1)
    elif dtype.startswith("uint"):
        values = range(1 << bits)
    else:
        return
    if pad % 1 != 0 or int(pad) not in values:
        raise ValueError(
            f"pad is {pad}, which the function's result{path}, of {dtype}, can't hold."
        )
