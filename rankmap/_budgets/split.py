"""Dividing work to fit the ranks' GPUs."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from rankmap._core.errors import DoesNotFitError, Size, byte_count, whole_number
from rankmap._core.text import host_name, size
from rankmap._job.signals import collective
from rankmap._job.teams import Comm
from rankmap._placement.own import own_assignment
from rankmap._placement.process import PROCESS
from rankmap._placement.sharers import shares_of

_CURES = "Use fewer or smaller items, more GPUs, or free the ones that you have."


@collective
def split(count: int, nbytes_each: Size, comm: Comm = None) -> range:
    """Give this rank a run of `count` items, as evenly as the device shares allow. Collective.

    Args:
        count: The items of all the ranks together, such as a grid's rows.
        nbytes_each: The device memory that one item takes, with its temporaries.
        comm: The ranks to divide among. With None no message is sent, so the launcher's ranks get
            equal runs, and each checks only its own.

    Returns:
        This rank's items. The runs are in rank order, and one may be empty.

    Raises:
        DoesNotFitError: The shares can't hold them all. It says how many would fit.
        ValueError: The ranks passed different numbers.
        RankFailedError: Another rank failed.

    Example:
        >>> rankmap.split(1000, "1MiB", comm)
        range(0, 1000)
    """
    team = PROCESS.teams.of(comm)
    with team.call("split"):
        count, each = whole_number("count", count, 0), byte_count("nbytes_each", nbytes_each)
        team.require_same(count=count, nbytes_each=each)
        state = PROCESS.state()
        caller = state.caller(team)
        mine = own_assignment(state, caller.launch)
        share = shares_of(caller, mine).nbytes["device"]
        capacity = share // each if each else count
        items = f"{count:,} items of {size(each)} don't fit"
        if not team.has_comm and (place := PROCESS.job.place())[1] > 1:
            return _equal_run(count, capacity, *place, items)
        offers = team.gather((capacity, mine.abstains, host_name()))
        bounds, shortage = _divide(count, offers) if offers else ([], "")
        if shortage := team.broadcast(shortage):
            raise DoesNotFitError(f"{items}: {shortage}.\n{_CURES}")
        return range(*team.scatter([bound for run in pairwise(bounds) for bound in run]))


def _divide(count: int, offers: list[tuple[int, bool, str]]) -> tuple[list[int], str]:
    """Where each rank's run starts, or else what would fit."""
    working = [rank for rank, (_, abstains, _) in enumerate(offers) if not abstains]
    own = {rank: offers[rank][0] for rank in working or range(len(offers))}
    if sum(own.values()) < count:
        least = min(own, key=own.__getitem__)
        shortage = f"{sum(own.values()):,} would"
        if len(own) > 1:
            shortage += f", and rank {least} on {offers[least][2]} has room for only {own[least]:,}"
        return [], shortage
    return [0, *accumulate(level(count, [own.get(rank, 0) for rank in range(len(offers))]))], ""


def _equal_run(count: int, capacity: int, rank: int, ranks: int, items: str) -> range:
    each, odd = divmod(count, ranks)
    start = rank * each + min(rank, odd)
    if each + (rank < odd) > capacity:
        raise DoesNotFitError(
            f"{items}: in equal runs {capacity * ranks + rank:,} would, since rank {rank} on "
            f"{host_name()} has room for only {capacity:,}.\nPass comm, so that the other ranks "
            f"can take more. {_CURES}"
        )
    return range(start, start + each + (rank < odd))


def level(count: int, capacities: Sequence[int]) -> list[int]:
    """Each rank's items: equal to within one, except where a rank is full. They must all fit."""
    counts, left = [0] * len(capacities), count
    # Among equals the later ranks go first, so that the odd items land on the earlier ones.
    order = sorted(range(len(capacities)), key=lambda rank: (capacities[rank], -rank))
    for place, rank in enumerate(order):
        each, odd = divmod(left, len(order) - place)
        if capacities[rank] > each:
            for turn, roomy in enumerate(sorted(order[place:])):
                counts[roomy] = each + (turn < odd)
            break
        counts[rank] = capacities[rank]
        left -= counts[rank]
    return counts
