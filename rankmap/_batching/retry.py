"""Attempts that may run out of memory: which size to try, under which caps, and clearing up."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from rankmap import _frameworks, _vendors
from rankmap._batching.oom import is_oom, is_size_limit, linked
from rankmap._core.errors import RankmapError
from rankmap._core.records import Assignment
from rankmap._node.machine import Machine
from rankmap._placement.own import own_assignment
from rankmap._placement.process import PROCESS
from rankmap._placement.sharers import shares_of

# Doubling stops here. Only a function that ignores its size comes this far.
NO_CEILING = 1 << 48


def attempt(
    function: Callable[..., Any], arguments: Sequence[Any], smaller_ran: bool = False
) -> tuple[Any, Exception | None]:
    """Return the result, or the error if memory ran out. Any other error passes through.

    If a smaller size has run, a known limit on size is returned too.
    """
    try:
        return function(*arguments), None
    except Exception as error:
        # A device-side assert can surface as a failed allocation, and then nothing works again.
        if not (is_oom(error) or (smaller_ran and is_size_limit(error))) or not _devices_work():
            raise
        return None, error


def older_collections() -> int:
    """A number that grows whenever Python moves objects into its oldest generation."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


def clear_up(error: Exception | None = None, since: int | None = None) -> None:
    """Give back what an attempt left behind.

    `since` is `older_collections()` from before the attempt, and asks for only that attempt's
    garbage to be collected. With torch imported a full collection takes about a tenth of a second,
    and a settled AutoBatch probes a larger size again and again.
    """
    if error is not None:
        handling = sys.exc_info()[1]  # the caller's own, whose traceback isn't ours to drop
        keep = {id(each) for each in linked(handling, contexts=True)} if handling else set()
        for each in linked(error, contexts=True):
            if id(each) not in keep:
                each.__traceback__ = None
    gc.collect(1 if since == older_collections() else 2)
    for framework in _frameworks.imported():
        framework.empty_cache()


def is_on_a_gpu() -> bool:
    """Whether this process has opened a GPU."""
    return any(vendor.may_be_open() for vendor in _vendors.VENDORS)


def _devices_work() -> bool:
    try:
        # Through the driver: torch would open a context on its current device to wait for it.
        for vendor in _vendors.VENDORS:
            if vendor.can_synchronize:
                vendor.synchronize()
        for framework in _frameworks.imported():
            framework.synchronize()
    except Exception:
        return False
    return True


class Bracket(NamedTuple):
    """The largest size known to fit and the smallest known to fail. 0 means that none is known."""

    fits: int = 0
    fails: int = 0

    def after(self, size: int, fitted: bool) -> "Bracket":
        """A result that contradicts an older one replaces it: the free memory has changed."""
        if fitted:
            return Bracket(max(self.fits, size), self.fails if size < self.fails else 0)
        return Bracket(self.fits if self.fits < size else 0, min(self.fails or size, size))

    def next_size(self, start: int, ceiling: int) -> int | None:
        """Double until a size fails, or halve until one fits, then bisect. None once settled."""
        fits, fails = self
        if not fits and not fails:
            return min(start, ceiling)
        if not fits:
            return fails // 2 or None
        if not fails:
            return min(2 * fits, ceiling) if fits < ceiling else None
        # Each further step would gain under 5%, and half of them fail.
        return (fits + fails) // 2 if fails - fits > max(1, fits // 20) else None


class Caps:
    """Each framework may take `shares` more bytes of the rank's GPUs, until `restore` closes."""

    def __init__(
        self, machine: Machine, mine: Assignment, shares: Sequence[int], restore: ExitStack
    ) -> None:
        self._machine, self._restore = machine, restore
        self._limits = list(zip(mine.one_by_one(), shares, strict=False))
        self._seen: set[str] = set()
        self.any_holds = False
        for each, share in self._limits:
            if each.gpu and (lift := machine.cap(each.gpu, share, loosen=False)):
                restore.callback(lift)
                self.any_holds = True

    def cover_imported_frameworks(self) -> None:
        if self._machine.simulated:
            return
        for framework in _frameworks.imported():
            if framework.name in self._seen:
                continue
            self._seen.add(framework.name)
            for mine, share in self._limits:
                is_its_kind = mine.gpu and framework.kind() == mine.gpu.kind
                if is_its_kind and (lift := framework.cap(mine.ordinal, share, loosen=False)):
                    self._restore.callback(lift)
                    self.any_holds = True


@contextmanager
def on_unified_memory() -> Iterator[bool]:
    """There the kernel may kill before an allocator refuses. Yield whether running out is safe."""
    with ExitStack() as restore:
        is_safe = True
        with suppress(RankmapError):  # the caller needs no device of rankmap's
            state = PROCESS.state()
            caller = state.caller()
            mine = own_assignment(state, caller.launch)
            if mine.gpu and mine.gpu.unified:
                is_safe = False
                shares = shares_of(caller, mine)
                # What an earlier call left cached is shared too, or the cap would creep upwards.
                ours = _frameworks.built_for(mine.gpu.kind)
                cached = sum(each.cached(mine.ordinal) for each in ours)
                others = cached - cached // shares.sharers["device"]
                caps = Caps(state.machine, mine, [n - others for n in shares.of_devices], restore)
                caps.cover_imported_frameworks()
                is_safe = caps.any_holds
        yield is_safe
