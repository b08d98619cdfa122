"""The largest batch that fits on every rank at once."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack

from rankmap import _frameworks
from rankmap._batching import retry
from rankmap._batching.retry import Bracket, Caps
from rankmap._core.errors import DoesNotFitError, byte_count, describe_error, whole_number
from rankmap._core.text import host_name
from rankmap._core.text import size as in_units
from rankmap._job.signals import collective, let_through
from rankmap._job.team import Team
from rankmap._job.teams import Comm
from rankmap._placement.own import own_assignment
from rankmap._placement.process import PROCESS
from rankmap._placement.sharers import shares_of


@collective
def max_batch_size(
    trial: Callable[[int], object],
    comm: Comm = None,
    *,
    start: int = 1,
    max_size: int | None = None,
    reserve: int | str | None = None,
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

        bracket, ceiling = Bracket(), max_size or retry.NO_CEILING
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
    retry.clear_up()
    team.barrier()  # every cache is empty before any rank reads what is free
    shares = shares_of(caller, mine)
    complaint = ""
    if mine.gpu and reserve and reserve >= min(shares.of_devices):
        complaint = (
            f"reserve is {in_units(reserve)}, but the share of rank {team.rank} on {host_name()} "
            f"is only {in_units(min(shares.of_devices))}.\nReserve less, or free the GPU."
        )
    if complaint := team.first_complaint(complaint):
        raise DoesNotFitError(complaint)
    on_gpus = [each for each in shares.divisions if each.pool.tier == "device"]
    is_shared = any(each.sharers > 1 or each.claimed or each.claimants for each in on_gpus)
    # On unified memory the kernel may kill before the allocator refuses.
    if mine.gpu and (reserve or is_shared or shares.unified):
        return Caps(state.machine, mine, [share - reserve for share in shares.of_devices], restore)
    return None


def _fits_everywhere(
    team: Team, trial: Callable[[int], object], size: int, smaller_ran: bool
) -> bool:
    """Collective. Run one trial on all ranks at once, and clear up after it."""
    team.barrier()  # no rank starts while another still holds the last trial's memory
    before = retry.older_collections()
    with let_through():
        result, error = retry.attempt(trial, [size], smaller_ran)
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
    retry.clear_up(error, before if error is None else None)
    return short is None
