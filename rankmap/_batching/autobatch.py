"""Feeding arrays through a function in slices that fit."""

import logging
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack
from functools import partial
from typing import Any

from rankmap._batching import retry, trees
from rankmap._batching.inputs import Arrays, Slice, Stream
from rankmap._batching.join import Results
from rankmap._batching.oom import is_oom
from rankmap._batching.retry import Bracket
from rankmap._core.errors import DoesNotFitError, describe_error, public, whole_number

# Calls between two looks at whether memory has returned. Over 100, so under 1% of calls fail.
_PATIENCE = 128

_log = logging.getLogger("rankmap")


@public
class AutoBatch:
    """A batch size that shrinks when memory runs out, and grows back. It sends no messages.

    With no `max_size` it grows past `start` only in a process that has opened a GPU, because on
    the CPU the kernel kills a process that runs out.

    Args:
        start: The first size to try.
        max_size: A size that it never passes.

    Raises:
        ValueError: A size is below 1.

    Example:
        >>> batch = rankmap.AutoBatch(start=2)
        >>> batch.map(lambda items: [2 * item for item in items], [1, 2, 3])
        [2, 4, 6]
    """

    # These have defaults for the sake of older pickles.
    _was_filled = False  # a slice has run that more items would have taken past `size`
    _is_on_a_gpu = False
    _lengths = 0, 0  # a bracket in items, for slices that fail at a cost of 1 or less

    def __init__(self, start: int = 1024, *, max_size: int | None = None) -> None:
        start = whole_number("start", start, 1)
        self._ceiling = start if max_size is None else whole_number("max_size", max_size, 1)
        self._ceiling_is_final = max_size is not None
        self._size = min(start, self._ceiling)
        self._bracket = Bracket()
        self._calm = 0  # calls since the last failure

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_bracket": tuple(self._bracket), "_is_on_a_gpu": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _bracket=Bracket(*state["_bracket"]))

    @property
    def size(self) -> int:
        """The size that is believed to fit, in items or in cost. A call may try a larger one."""
        return self._size

    def map(
        self,
        function: Callable[..., Any],
        *arrays: Any,
        join: Callable[[list[Any]], Any] | None = None,
        progress: bool = False,
        cost: Iterable[float] | None = None,
    ) -> Any:
        """Call `function` on slices of the arrays, and return its results joined in order.

        A slice that failed is passed again, so don't change it in place. Its side effects, such as
        gradients, are not undone.

        Args:
            function: Takes one slice of each array. It may return an array, a list, or a tuple or
                dict of them, with the items along the first dimension.
            *arrays: Lists, arrays or tensors of one length, or mappings of them. None is passed on.
            join: Joins results of any other kind. It is given the list of them.
            progress: Show a progress bar.
            cost: A number for each item, such as its atoms or tokens. `size` then counts cost.

        Returns:
            What one call on the whole arrays would have returned.

        Raises:
            DoesNotFitError: A batch of 1 runs out of memory, or the host can't hold the join.
            TypeError: An array can't be sliced, or a result is of a kind that needs `join`.
            ValueError: The arrays or `cost` differ in length, a cost is negative, or a result
                can't be joined to the earlier ones.

        Example:
            >>> rankmap.AutoBatch(2).map(sum, [1, 2, 3], join=sum)
            6
        """
        _require_callable(function, join=join)
        source, results = Arrays(arrays, cost), Results(join)
        if not source.total:
            return join([function(*arrays)]) if join else function(*arrays)
        with ExitStack() as held:
            if progress:
                from tqdm.auto import tqdm

                bar = held.enter_context(tqdm(total=source.total, unit="item"))
            is_held, most = False, sys.maxsize
            call = partial(_call, function, join is not None)
            while source.done < source.total:
                is_held = is_held or self._keep_to_share(held, is_due=not source.done)
                result, length = self._run_next(call, source, results.make_room, most)
                # Only a slice of another length shows which dimension runs over the items.
                is_square = not (source.done or join) and trees.is_square(result, length)
                most = length - 1 if is_square else sys.maxsize
                results.add(result, length)
                del result  # or `make_room` couldn't free it
                source.done += length
                if progress:
                    bar.update(length)
            return results.joined()

    def imap(
        self,
        function: Callable[[list[Any]], Iterable[Any]],
        items: Iterable[Any],
        *,
        cost: Callable[[Any], float] | None = None,
    ) -> Iterator[Any]:
        """Call `function` on lists of the items, lazily, and yield a result for each in order.

        It holds one batch at a time, so `items` may be endless.

        Args:
            function: Takes a list of items, and returns a list or an array with a result for each.
            items: Any iterable.
            cost: Gives an item's cost, such as its atoms or tokens. `size` then counts cost.

        Returns:
            An iterator over the results.

        Raises:
            DoesNotFitError: A batch of 1 runs out of memory.
            ValueError: A cost is negative, or `function` returns too few or too many results.

        Example:
            >>> list(rankmap.AutoBatch(4).imap(sorted, ["a", "bb", "cccc"], cost=len))
            ['a', 'bb', 'cccc']
        """
        _require_callable(function, cost=cost)
        if isinstance(items, Mapping) or not (
            isinstance(items, Iterable) or hasattr(items, "__getitem__")
        ):
            raise TypeError(f"items is a {type(items).__name__}; it must be an iterable of items.")
        return self._stream(function, Stream(items, cost))

    def _stream(self, function: Callable[..., Any], source: Stream) -> Iterator[Any]:
        """The generator behind `imap`, which is apart so that wrong arguments raise at once."""

        def call(part: Slice) -> Any:
            items = part.arguments[0]
            result = function(list(items))
            if isinstance(result, Iterator):  # its work is lazy, and it may yield one buffer
                own = set(map(id, items))
                return [
                    each if id(each) in own else trees.snapshot([each], ())[0] for each in result
                ]
            return trees.snapshot(result, [items], keeps_classes=True)

        is_first = True
        while source.peek(1, 1).length:
            with ExitStack() as held:  # no cap stays while the caller has the turn
                self._keep_to_share(held, is_due=is_first)
                result, length = self._run_next(call, source, lambda: False, sys.maxsize)
            source.drop(length)
            yield from _one_for_each(result, length, is_first)
            is_first, result = False, None

    def _keep_to_share(self, held: ExitStack, is_due: bool) -> bool:
        """Cap the frameworks if this process has opened a unified GPU. Return whether it looked."""
        # The function may be what opens the GPU, and asking before every call would be too slow.
        if not self._is_on_a_gpu and (is_due or self._calm % _PATIENCE == 1):
            self._is_on_a_gpu = retry.is_on_a_gpu()
        if self._is_on_a_gpu:
            is_safe = held.enter_context(retry.on_unified_memory())
            if is_safe and not self._ceiling_is_final:
                self._ceiling, self._ceiling_is_final = retry.NO_CEILING, True
        return self._is_on_a_gpu

    def _next_size(self) -> int:
        fits, fails = self._bracket
        if 0 < fails <= self._ceiling and self._calm >= _PATIENCE:
            return fails
        # A short input proves nothing about the size in use.
        if fits < self._size and not self._was_filled:
            return self._size
        known = Bracket(max(fits, 1 if fails else self._size), fails)
        return min(known.next_size(self._size, self._ceiling) or known.fits, self._ceiling)

    def _next_length(self) -> int:
        fits, fails = self._lengths
        if not fails or self._calm >= _PATIENCE:
            return fails or sys.maxsize
        return Bracket(fits, fails).next_size(1, fails) or fits or 1

    def _run_next(
        self,
        call: Callable[[Slice], Any],
        source: Arrays | Stream,
        make_room: Callable[[], bool],
        most: int,
    ) -> tuple[Any, int]:
        """The result of the next slice that fits, and its length."""
        while True:
            part = source.peek(self._next_size(), min(most, self._next_length()))
            size = max(1, math.ceil(part.cost))
            # When a size above a known fit fails, only its own garbage stands in the retry's way.
            before = retry.older_collections() if size > self._size else None
            smaller_ran = part.length > 1 and 0 < self._bracket.fits < size
            result, error = retry.attempt(call, [part], smaller_ran)
            if error is None:
                if self._lengths[1]:
                    self._note_length(part.length, True)
                self._note_success(size, part.is_full)
                return result, part.length
            if part.length > 1:
                if part.cost <= 1:
                    self._note_length(part.length, False)
                self._note_failure(size, is_oom(error))
                # Costs below 1 can leave the size where it was.
                most = part.length // 2 if self._next_size() >= part.cost else part.length - 1
                retry.clear_up(error, before)
            elif not make_room():
                raise DoesNotFitError(
                    f"A batch of 1 doesn't fit: {describe_error(error)}\nUse a smaller model, or "
                    "free some memory."
                ) from error
            else:
                retry.clear_up(error)
                self._calm = _PATIENCE  # memory has returned

    def _note_length(self, length: int, fitted: bool) -> None:
        fits, fails = Bracket(*self._lengths).after(length, fitted)
        self._lengths = fits, fails  # a pickle may name only public classes

    def _note_success(self, size: int, is_full: bool) -> None:
        self._bracket = self._bracket.after(size, True)
        self._calm += 1
        self._was_filled |= is_full
        if min(size, self._ceiling) > self._size:
            self._resize(min(size, self._ceiling), "a larger batch fits")

    def _note_failure(self, size: int, ran_out: bool) -> None:
        self._bracket, self._calm = self._bracket.after(size, False), 0
        if not ran_out:  # a limit on size, which stays however much memory returns
            self._ceiling, self._ceiling_is_final = size - 1, True
        if size <= self._size:
            self._was_filled = False
            self._resize(self._bracket.fits or max(1, size // 2), f"{size} ran out of memory")

    def _resize(self, size: int, why: str) -> None:
        _log.info("batch size %d -> %d: %s", self._size, size, why)
        self._size = size


def _call(function: Callable[..., Any], keeps_classes: bool, part: Slice) -> Any:
    # The copy is part of the attempt, since it too may run out.
    given = [list(each) if isinstance(each, list) else each for each in part.arguments]
    return trees.snapshot(function(*part.arguments), given, keeps_classes)


def _require_callable(function: object, **optional: object) -> None:
    given = {name: value for name, value in optional.items() if value is not None}
    for name, value in {"function": function, **given}.items():
        if not callable(value):
            raise TypeError(f"{name} is {value!r}; it must be callable.")


def _one_for_each(result: Any, length: int, is_first: bool) -> Any:
    # A tuple of arrays is a result for each item only by chance, when the lengths happen to agree.
    has_columns = (
        is_first
        and isinstance(result, tuple)
        and all(trees.is_array(each) and len(each) == length for each in result)
    )
    is_listed = isinstance(result, Sized) and getattr(result, "ndim", None) != 0
    if not is_listed or has_columns or isinstance(result, Mapping | str | set):
        raise TypeError(
            f"The function returned a {type(result).__name__}, and imap needs a list or an array "
            "with a result for each item.\nFor several arrays, return list(zip(*arrays))."
        )
    if len(result) != length:
        raise ValueError(
            f"The function returned {len(result)} results for {length} items.\nReturn one for each."
        )
    return result
