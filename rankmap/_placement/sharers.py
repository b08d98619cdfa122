"""A placed rank's ledger and shares, with the ranks outside the call where the plan puts them."""

from collections.abc import Iterator, Mapping, Sequence

from rankmap._core.records import Assignment, Gpu, Reading
from rankmap._job import launchers
from rankmap._memory import shares
from rankmap._memory.ledger import Entry, Ledger, Seat
from rankmap._memory.reading import Caller, read_ledger
from rankmap._memory.shares import Shares
from rankmap._placement import own, policies


def shares_of(
    caller: Caller,
    mine: Assignment,
    reserve: Mapping[str, int] | None = None,
    disk: Reading | None = None,
) -> Shares:
    """Collective. This rank's budget."""
    ledger = ledger_of(caller, mine, disk)
    return shares.of_rank(ledger, ledger.seats[caller.team.rank], reserve or {})


def ledger_of(caller: Caller, mine: Assignment, disk: Reading | None = None) -> Ledger:
    """Collective. Every rank has taken its seats: its GPUs', then the host's and the disk's."""
    ledger = read_ledger(caller, seats_of(mine), disk)
    if caller.team.within_world:
        launchers.cross_check(caller.launch, list(ledger.present))
    ledger = ledger.taken(seat for seats in ledger.seats.values() for seat in seats)
    by_gpu = {each.gpu: each for each in mine.one_by_one()}
    outside = {
        entry.pool: entry
        for seat in reversed(ledger.seats[caller.team.rank])
        for entry in ranks_outside(caller, ledger, seat, by_gpu.get(seat.gpu, mine))
    }
    return ledger.adding(outside.values())


def seats_of(mine: Assignment) -> list[Gpu | None]:
    """A unified GPU's seat has the host's pools already."""
    return [*mine.gpus] if mine.gpu and mine.gpu.unified else [*mine.gpus, None]


def ranks_outside(caller: Caller, ledger: Ledger, seat: Seat, mine: Assignment) -> Iterator[Entry]:
    """If `comm` leaves out some of the job's ranks, they still use memory, so they are counted.

    `mine` says how this rank came by the seat's GPU, and so where the others would be.
    """
    on_node = policies.absent_on_node(caller.launch, ledger.present)
    for draw in seat.draws:
        pool = ledger.pools[draw.pool]
        inside = ledger.ranks_on(pool.key)
        outside = 0
        if pool.scope == "nodes":
            outside = max(on_node, max(caller.launch.job_size, caller.team.size) - inside)
        elif pool.scope == "node":
            outside = on_node
        elif pool.scope == "gpu" and on_node:
            # A rank that has a claim is in the ledger already, where it really is.
            placed = [*ledger.present, *ledger.claiming]
            outside = _on_gpu(caller, mine, placed, max(1, inside), pool.spans)
        if outside:
            yield ledger.assumed(draw, outside)


def _on_gpu(
    caller: Caller, mine: Assignment, placed: Sequence[int], inside: int, spans: Sequence[str]
) -> int:
    """How many ranks besides those `placed` may be on this rank's GPU, or on those it `spans`."""
    machine, launch, own_uuid = caller.machine, caller.launch, mine.gpus[0].uuid
    before = own.before_narrowing(mine, launch, machine.env.get(own.NOTE_VARIABLE))
    # A narrowed mask's note names only the rank's own GPUs.
    is_covered = before is mine or set(spans) <= set(before.sharers)
    if is_covered and launch.local_rank in before.sharers.get(own_uuid, ()):
        lists = (before.sharers.get(uuid, ()) for uuid in {own_uuid, *spans})
        return sum(len(set(ranks).difference(placed)) for ranks in lists)
    others = [uuid for uuid in spans if uuid != own_uuid]
    places: list[int | None] = [None] * len(others)
    if others and before.position:
        visible = machine.visible_gpus().gpus
        if len(visible) == before.position.gpus:
            places = [place for place, gpu in enumerate(visible) if gpu.uuid in others]
    return policies.absent_on_gpu(before.position, launch, placed, inside, places)
