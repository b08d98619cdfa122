"""Attempts that may run out of memory, and the search for the largest that fits on every rank."""

import gc
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from rankmap import _frameworks, _vendors
from rankmap._batching.oom import is_oom, is_size_limit, linked
from rankmap._core.errors import (
    DoesNotFitError,
    RankmapError,
    Size,
    byte_count,
    describe_error,
    whole_number,
)
from rankmap._core.records import Assignment
from rankmap._core.text import host_name
from rankmap._core.text import size as in_units
from rankmap._job.signals import collective, let_through
from rankmap._job.team import Team
from rankmap._job.teams import Comm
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
            if each.gpu and (lift := machine.cap(each.gpu, share)):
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
                if is_its_kind and (lift := framework.cap(mine.ordinal, share)):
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
                shares = [each.fresh for each in shares_of(caller, mine).of_gpus]
                caps = Caps(state.machine, mine, shares, restore)
                caps.cover_imported_frameworks()
                is_safe = caps.any_holds
        yield is_safe


@collective
def max_batch_size(
    trial: Callable[[int], object],
    comm: Comm = None,
    *,
    start: int = 1,
    max_size: int | None = None,
    reserve: Size | None = None,
) -> int:
    """Find the largest batch that runs on all ranks at once. Collective.

    Ranks that share a GPU are held to their shares meanwhile.

    Args:
        trial: Runs one step at the size that it is given. It must not communicate.
        comm: The ranks that must agree. With None this rank searches alone.
        start: The first size to try.
        max_size: The largest size to try. On the CPU device it is required.
        reserve: Device bytes to leave unused, such as "2GiB", for what a trial doesn't allocate.

    Returns:
        A size that ran on every rank, within 5% of the largest that would.

    Raises:
        DoesNotFitError: A batch of 1 runs out of memory on some rank, or `reserve` is all of
            its share.
        RankFailedError: Another rank's trial raised any other error.
        ValueError: `max_size` is needed, or the ranks passed different sizes.

    Example:
        >>> def trial(size):
        ...     if size > 12:
        ...         raise MemoryError
        >>> rankmap.max_batch_size(trial, comm, max_size=100)
        12
    """
    team = PROCESS.teams.of(comm)
    with team.call("max_batch_size"), ExitStack() as restore:
        if not callable(trial):
            raise TypeError(f"trial is {trial!r}; it must be a function that takes a size.")
        start = whole_number("start", start, 1)
        max_size = None if max_size is None else whole_number("max_size", max_size, 1)
        team.require_same(start=start, max_size=max_size)
        kept = 0 if reserve is None else byte_count("reserve", reserve)
        caps = _caps_for_a_search(team, restore, max_size is not None, kept)

        bracket, ceiling = Bracket(), max_size or NO_CEILING
        while size := bracket.next_size(start, ceiling):
            if caps:
                caps.cover_imported_frameworks()  # a trial may have imported one
            bracket = bracket.after(size, _fits_everywhere(team, trial, size, bracket.fits > 0))
        if kept and caps and not caps.any_holds and not PROCESS.state().machine.simulated:
            names = " or ".join(_frameworks.able_to("cap"))
            message = f"reserve had no effect: it holds only {names}, and the trial used neither."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        if max_size is None and not bracket.fails:
            raise ValueError(
                f"trial({bracket.fits}) didn't run out of memory, so it can't be using its size.\n"
                "Make it allocate a batch of that size, or pass max_size."
            )
        return bracket.fits


def _caps_for_a_search(team: Team, restore: ExitStack, bounded: bool, reserve: int) -> Caps | None:
    """Collective. None where the allocator's own refusal is limit enough."""
    state = PROCESS.state()
    caller = state.caller(team)
    mine = own_assignment(state, caller.launch)
    if mine.gpu is None and not bounded:
        raise ValueError(
            f"max_size is required on the CPU device ({mine.reason}), because there the "
            "kernel kills a process that runs out.\nPass a size that is safe to try."
        )
    clear_up()
    shares = shares_of(caller, mine)
    complaint = ""
    if mine.gpu and reserve and reserve >= min(shares.of_devices):
        complaint = (
            f"reserve is {in_units(reserve)}, but the share of rank {team.rank} on {host_name()} "
            f"is only {in_units(min(shares.of_devices))}.\nReserve less, or free the GPU."
        )
    if complaint := team.first_complaint(complaint):
        raise DoesNotFitError(complaint)
    # On unified memory the kernel may kill before the allocator refuses.
    if mine.gpu and (reserve or shares.is_shared or shares.unified):
        return Caps(state.machine, mine, [each.fresh - reserve for each in shares.of_gpus], restore)
    return None


def _fits_everywhere(
    team: Team, trial: Callable[[int], object], size: int, smaller_ran: bool
) -> bool:
    """Collective. Run one trial on all ranks at once, and clear up after it."""
    team.barrier()  # no rank starts while another still holds the last trial's memory
    before = older_collections()
    with let_through():
        result, error = attempt(trial, [size], smaller_ran)
    # Nothing is given back before the vote, or ranks could take turns with the same bytes.
    short = team.first_rank(error is not None)
    del result
    if short is not None and size == 1:
        host, cause = team.broadcast((host_name(), describe_error(error)), short)
        where = f"rank {short} on {host}" if team.has_comm else host
        raise DoesNotFitError(
            f"A batch of 1 doesn't fit on {where}: {cause}\nUse a smaller model, free the GPU, or "
            "run fewer ranks on it."
        ) from error
    clear_up(error, before if error is None else None)
    return short is None
