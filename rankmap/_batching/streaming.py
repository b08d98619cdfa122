"""`imap`: a result for each item, out of what the function returns for a list of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from operator import itemgetter
from typing import Any

from rankmap._batching import trees
from rankmap._batching.forms import why_it_has_no_rows
from rankmap._batching.inputs import Slice
from rankmap._batching.runs import Run


def stream(run: Run, function: Callable[..., Any], most: int) -> Iterator[Any]:
    """`most` is the most items in the first slice."""
    has_columns = False  # whether a result is a record of arrays, and not the list of results

    def call(part: Slice) -> Any:
        nonlocal has_columns
        (items,) = run.source.arguments(part)
        result = results_for(items)
        if not isinstance(result, tuple):
            has_columns = result is None or isinstance(result, Mapping)
        elif part.start == 0:
            has_columns = _may_have_columns(result, part.length)
            is_either = has_columns and type(result) is tuple and len(result) == part.length > 1
            if is_either and not run.guard.has_added_to_a_gradient():
                has_columns = len(results_for(items[:1])) > 1
        return result

    def results_for(items: list[Any]) -> Any:
        result = function(list(items))
        if isinstance(result, Iterator):  # its work is lazy, and it may yield one buffer
            own = set(map(id, items))
            return [each if id(each) in own else trees.snapshot([each], ())[0] for each in result]
        return trees.snapshot(result, [items], keeps_classes=True)

    while run.source.peek(1, 1).length:
        with run:  # no cap stays while the caller has the turn
            result, part = run.next_result(call, most)
        most = trees.most_after(result, part.start, part.length)
        yield from _rows(result, part.length) if has_columns else _items(result, part.length)
        del result


def _may_have_columns(result: tuple[Any, ...], length: int) -> bool:
    """A tuple as long as its slice, of such rows, may be either. A single item's result tells."""
    leaves = [leaf for _, leaf in trees.leaves(result) if leaf is not None]
    if not all(map(trees.has_rows, leaves)):
        return False
    return len(result) != length or all(len(leaf) == length for leaf in leaves)


def _rows(record: Any, length: int) -> Iterator[Any]:
    for path, leaf in trees.leaves(record):
        if leaf is None:
            continue
        if not trees.has_rows(leaf):
            raise TypeError(why_it_has_no_rows(path, leaf, "Return only arrays and lists."))
        _items(leaf, length, path)
    return (trees.of_rows(itemgetter(place), record) for place in range(length))


def _items(result: Any, length: int, path: str = "") -> Iterable[Any]:
    is_listed = isinstance(result, Sized) and getattr(result, "ndim", None) != 0
    if not is_listed or isinstance(result, str | set):
        raise TypeError(
            f"The function returned a {type(result).__name__}, and imap needs a result for each "
            "item.\nReturn an array, a list, or a tuple or dict of them."
        )
    if len(result) != length:
        where = f", in result{path}" if path else ""
        raise ValueError(
            f"The function returned {len(result)} results for {length} items{where}.\nReturn one "
            "for each."
        )
    items: Iterable[Any] = result
    return items
