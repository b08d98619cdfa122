"""Which GPUs have room for a node's ranks: the freest policy, and any policy's check of a need."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rankmap._core.records import MOST_BYTES, PAGE, Assignment
from rankmap._core.text import seen_gpus, size
from rankmap._job.refusals import place_among_all
from rankmap._memory.entries import Seat
from rankmap._memory.ledger import Ledger
from rankmap._placement import dealing, policies
from rankmap._placement.requests import NodeRequests, Request

_MOST_STEPS = 300


class Wish(NamedTuple):
    """A rank wants `gpus` of these seats, with `need` in each. Of equal ones it takes the first."""

    need: int
    gpus: int
    seats: Sequence[Seat]


def need_of(request: Request) -> int:
    """Budgets are rounded down to a page, and must still cover the need."""
    return -(-min(request.need or 0, MOST_BYTES) // PAGE) * PAGE


def has_a_choice(request: Request) -> bool:
    return bool(request.gpus and request.visible.gpus and not request.fixed)


def gpus_for_each(node: NodeRequests) -> dict[int, int]:
    """By local rank, how many GPUs it takes. All of the call's ranks must come to the same."""
    size = 0
    divides_all = any(each.gpus == "all" and len(each.visible.gpus) > 1 for each in node.requests)
    if divides_all and not any(each.has_own_gpus for each in node.requests):
        place_among_all(node.launch, "Dividing the GPUs in blocks")
        size = node.launch.local_size
    first = min(node.requests, key=lambda each: (not each.gpus, each.rank))
    counts = dealing.counts(node.with_imagined(size, like=first))
    return {rank: number for rivals in counts.values() for rank, number in rivals.items()}


def plan(node: NodeRequests) -> dict[int, Assignment]:
    """Each rank that has a choice gets the GPUs with the most room for one more process."""
    counts, wishes = gpus_for_each(node), _wishes(node)
    for request in filter(has_a_choice, node.requests):
        if seats := wishes[request.rank].seats:
            gpus = counts.get(request.local_rank, 1) if request.gpus == "all" else request.gpus
            # Ranks that see no claims, as on a simulated machine, still spread out.
            start = request.local_rank * gpus % len(seats)
            wishes[request.rank] = Wish(need_of(request), gpus, (*seats[start:], *seats[:start]))
    grants = allot(wishes, node.ledger)

    planned = {}
    for rank, request in node.to_plan().items():
        if rank not in node.known:
            planned[rank] = policies.by_local_rank(request.visible, node.launch_of(rank))
        elif (granted := grants.get(request.rank)) is None:
            continue
        elif not has_a_choice(request):
            planned[rank] = request.fixed or dealing.without_gpus(request)
        elif granted:
            among = seen_gpus(request.visible)
            room = size(node.ledger.claimable(granted[0]))
            reason = f"the freest of {among}, with room for {room} after others' claims"
            planned[rank] = request.visible.assign([s.gpu for s in granted if s.gpu], reason)
    return planned


def only_with_room(plan: Mapping[int, Assignment], node: NodeRequests) -> dict[int, Assignment]:
    grants = allot(_wishes(node), node.ledger)
    short = {rank for rank, request in node.known.items() if request.rank not in grants}
    return {rank: mine for rank, mine in plan.items() if rank not in short}


def _wishes(node: NodeRequests) -> dict[int, Wish]:
    """By rank in the call. Each wants all of the seats that it has in the ledger."""
    seats = {each.rank: node.ledger.seats.get(each.rank, ()) for each in node.requests}
    return {
        each.rank: Wish(need_of(each), len(seats[each.rank]), seats[each.rank])
        for each in node.requests
    }


class _Step(NamedTuple):
    """The state after some grants."""

    ledger: Ledger
    granted: tuple[tuple[int, Seat], ...] = ()  # each with its rank

    def choices(self, rank: int, wish: Wish) -> list[Seat]:
        """The seats that have room, with the freest first."""
        own = {seat.gpu for taker, seat in self.granted if taker == rank}
        in_use = Counter(seat.gpu for _, seat in self.granted)
        scores = {}
        for place, seat in enumerate(wish.seats):
            is_taken = seat.gpu in own or (seat.is_exclusive and seat.gpu in in_use)
            is_barred = is_taken or seat.obstacle
            if not is_barred and (room := self.ledger.claimable(seat)) >= wish.need:
                part = room // (1 + self.ledger.open_claimants(seat))
                scores[place] = -part, in_use[seat.gpu]
        return [wish.seats[place] for place in sorted(scores, key=scores.__getitem__)]

    def after(self, rank: int, seat: Seat, need: int) -> "_Step":
        return _Step(self.ledger.granting(seat, need), (*self.granted, (rank, seat)))


def allot(wishes: Mapping[int, Wish], ledger: Ledger) -> dict[int, list[Seat]]:
    """The seats of each rank that finds room: the freest, unless only another fit holds all."""

    def urgency(rank: int) -> tuple[bool, int, int]:
        """Those with no choice go first, and then the largest."""
        return len(wishes[rank].seats) > wishes[rank].gpus, -wishes[rank].need, rank

    turns = [rank for rank in sorted(wishes, key=urgency) for _ in range(wishes[rank].gpus)]
    step = _Step(ledger)
    for rank in turns:
        if choices := step.choices(rank, wishes[rank]):
            step = step.after(rank, choices[0], wishes[rank].need)
    # For like wishes that order is the best, and a waiting job must stay cheap.
    kinds = {(w.need, w.gpus, frozenset(s.gpu for s in w.seats)) for w in wishes.values() if w.gpus}
    if len(step.granted) < len(turns) and len(kinds) > 1:
        step = _search(wishes, turns, _Step(ledger)) or step
    grants: dict[int, list[Seat]] = {rank: [] for rank in wishes}
    for rank, seat in step.granted:
        grants[rank].append(seat)
    return {rank: seats for rank, seats in grants.items() if len(seats) == wishes[rank].gpus}


def _search(wishes: Mapping[int, Wish], turns: Sequence[int], start: _Step) -> _Step | None:
    """Try the other ways, depth first, for a while."""

    def next_steps(step: _Step) -> Iterator[_Step]:
        rank = turns[len(step.granted)]
        for seat in step.choices(rank, wishes[rank]):
            yield step.after(rank, seat, wishes[rank].need)

    path = [next_steps(start)]
    for _ in range(_MOST_STEPS + len(turns)):
        if (step := next(path[-1], None)) is None:
            path.pop()
            if not path:
                break
        elif len(step.granted) == len(turns):
            return step
        else:
            path.append(next_steps(step))
    return None
