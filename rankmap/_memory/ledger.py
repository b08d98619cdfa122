"""The ledger of a node's memory. All of rankmap's arithmetic on room is here and in `levels`.

A pool's room is divided into levels among the entries at the top of its tree. A claimant's level is
in turn the room of the entries under it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from rankmap._memory import levels
from rankmap._memory.entries import WRAPPER, Entry, Pool, Seat, Shift, whole_pages
from rankmap._memory.levels import Sharer


class Division(NamedTuple):
    """One rank's share of one pool, with the figures that lead to it."""

    pool: Pool
    source: str
    free: int
    overhead: int  # of `ranks`, with their contexts
    ranks: int  # those that divide what is free evenly, or 1 if this rank goes by its `level`
    assumed: int  # among the sharers
    share: int
    is_rounded: bool
    sharers: int
    claimed: int = 0  # by anyone, and unspent
    claimants: tuple[str, ...] = ()  # the others, for people to read
    level: int | None = None
    held: int = 0
    cached: int = 0  # the part of the share that lies in this rank's own caches
    errs_low: bool = False  # since the driver can't tell what it holds


class _Room(NamedTuple):
    """A pool, or a claimant's level in one, divided among the entries right under it."""

    entries: list[Entry]
    sharers: list[Sharer]
    levels: list[int]
    shifts: list[Shift]


@dataclass(frozen=True)
class Ledger:
    """A rank of the call is among the `entries` only once its seat has been `taken`."""

    pools: Mapping[str, Pool] = field(default_factory=dict)
    entries: tuple[Entry, ...] = ()
    seats: Mapping[int, tuple[Seat, ...]] = field(default_factory=dict)  # by rank in the call
    present: tuple[int, ...] = ()  # those ranks' local ranks, with -1 for an unknown one
    pids: tuple[int, ...] = ()  # and their processes
    skipped: tuple[str, ...] = ()  # the limits that couldn't be read, and why

    # What a rank has.

    def ranks_on(self, pool: str) -> int:
        """How many of the call's ranks have taken a seat on a pool."""
        return count_ranks(each for each in self.on(pool) if each.role == "rank")

    def divide(self, draw: Entry) -> Division:
        """A rank's share of one pool. Its seat must have been taken."""
        pool, ways, group = self.pools[draw.pool], draw.ways, self._beside(draw)
        ranks, rooms = count_ranks(group), list(self._rooms_over(draw))
        level = self._level_of(draw)
        # What the ranks have planned is theirs, and they give that up in even parts.
        left = (level - draw.held - draw.context - draw.overhead) * ranks
        fresh = max(0, draw.promised + (left - sum(each.promised for each in group)) // ranks)
        share = (fresh + draw.cached) * ways
        sharers = 1 + sum(sum(each.ranks for each in room.sharers) - 1 for room in rooms)
        is_even = sharers == ranks and not self._claimants(draw.pool)
        is_even = is_even and abs(left - self._spare_beside(draw)) <= ranks
        return Division(
            pool,
            draw.label,
            free=pool.free * ways,
            overhead=sum(each.charges for each in (group if is_even else [draw])) * ways,
            ranks=ranks if is_even else 1,
            assumed=count_ranks(each for each in self.on(draw.pool) if each.role == "assumed"),
            share=whole_pages(share) if draw.gpu else share,
            is_rounded=bool(draw.gpu),
            sharers=sharers,
            claimed=self._claimed(draw.pool) * ways,
            claimants=tuple(each.label for each in self._others([draw])),
            level=None if is_even else level * ways,
            held=draw.held * ways,
            cached=draw.cached * ways,
            errs_low=sharers > ranks and any(each.unseen for each in group),
        )

    def share(self, seat: Seat) -> int:
        """What a rank may still allocate in a seat that it has taken."""
        return min(self.divide(draw).share for draw in seat.draws)

    def level(self, seat: Seat) -> int:
        """All that a rank may hold in a seat, with its context, if no framework had a cap."""
        return min(
            max(0, self._level_of(draw)) * draw.ways
            for draw in seat.draws
            if not self.pools[draw.pool].is_a_frameworks
        )

    def shifts(self, draw: Entry) -> dict[int, Shift]:
        """By local rank, what a rank should remember of a pool that it has divided with others."""
        for room in reversed(list(self._rooms_over(draw))):
            if sum(each.is_in_call for each in room.sharers) > 1:
                own = next(e for e in (draw, *self._above(draw)) if e in room.entries)
                rows = zip(room.entries, room.sharers, room.shifts, strict=True)
                table = {entry.number: shift for entry, each, shift in rows if each.is_in_call}
                return table | {draw.number: room.shifts[room.entries.index(own)]}
        return {}

    # What a rank could have.

    def rooms(self, seats: Sequence[Seat]) -> list[int]:
        """The most that one more rank could plan to use in each of these seats, all at once."""
        after = self.taken(seats)
        rivals = Counter((draw.pool, draw.under) for seat in seats for draw in seat.draws)

        def room(draw: Entry) -> int:
            return after._unplanned(draw) // rivals[draw.pool, draw.under] * draw.ways

        return [whole_pages(min(map(room, seat.draws))) for seat in seats]

    def claimable(self, seat: Seat) -> int:
        """The largest need that a seat can be granted. It is below 0 if not even a context fits.

        A claim comes before the equal parts, so this is all that nobody else holds or has claimed.
        """
        return min(map(self._claimable, self._hard_limits(seat)), default=-1)

    def tightest(self, seat: Seat) -> Entry:
        """The entry that sets `claimable`."""
        return min(self._hard_limits(seat), key=self._claimable)

    def _hard_limits(self, seat: Seat) -> list[Entry]:
        return [draw for draw in seat.draws if self.pools[draw.pool].kind != "preset"]

    def _claimable(self, draw: Entry) -> int:
        unclaimed = self.pools[draw.pool].free - self._claimed(draw.pool)
        own = draw.cached + sum(claimant.promised for claimant in self._above(draw))
        return (unclaimed + own - draw.charges) * draw.ways

    def open_claimants(self, seat: Seat) -> int:
        """How many others would divide what a rank leaves unclaimed there, having named no need."""
        return sum(each.is_open for each in self._others(seat.draws))

    def other_claimants(self, seat: Seat) -> list[str]:
        """For people to read, with the largest claim first."""
        return [each.label for each in self._others(seat.draws)]

    def capacity(self, seat: Seat) -> int:
        """What a rank could take there if no other process held or claimed anything."""
        draws = self._hard_limits(seat)
        sizes = ((self.pools[d.pool].usable - d.held + d.cached) * d.ways for d in draws)
        return min(sizes, default=0)

    # Other ledgers.

    def adding(self, entries: Iterable[Entry]) -> "Ledger":
        return replace(self, entries=(*self.entries, *entries))

    def taken(self, seats: Iterable[Seat]) -> "Ledger":
        return self.adding(draw for seat in seats for draw in seat.draws)

    def assumed(self, draw: Entry, ranks: int) -> Entry:
        """The entry of ranks outside the call, of which nothing is known but that they are here."""
        # A wrapper of another job than this one was put around the launcher, and so all its ranks.
        around = (each for each in self._above(draw) if WRAPPER in each.kinds)
        under = next((each.name for each in around if not each.is_of_job), "")
        return Entry("assumed", draw.pool, draw.gpu, under, alike=ranks)

    def granting(self, seat: Seat, need: int) -> "Ledger":
        """As it would be after a rank's claim. That comes out of the claims above it first."""
        entries = list(self.entries)
        for draw in seat.promising(need).draws:
            wanted = rest = max(0, draw.promised + draw.charges - draw.cached)
            for claimant in self._above(draw):
                drawn = min(rest, claimant.promised)
                smaller = claimant._replace(promised=claimant.promised - drawn)
                entries[entries.index(claimant)] = smaller
                rest -= drawn
            name = f"grant {len(self.entries)}"
            entries.append(
                Entry("claimant", draw.pool, promised=wanted, name=name, is_open=not need)
            )
        return replace(self, entries=tuple(entries))

    def emptied(self) -> "Ledger":
        """As it would be with no other process, which is the best that a wait could bring."""
        held: Counter[str] = Counter()
        for seat in (seat for seats in self.seats.values() for seat in seats):
            held.update({draw.pool: draw.held for draw in seat.draws})
        pools = {
            key: pool._replace(free=max(pool.free, pool.usable - held[key]))
            for key, pool in self.pools.items()
        }
        seats = {
            rank: tuple(seat._replace(taken_by=None) for seat in seats)
            for rank, seats in self.seats.items()
        }
        return replace(self, pools=pools, entries=(), seats=seats)

    def setting_aside(self, kind: str, rank: int) -> "Ledger":
        """With a rank's own claim of one kind left for what it was made for, so it plans on top."""
        entries, seats = list(self.entries), []
        for seat in self.seats[rank]:
            draws, holding = list(seat.draws), seat.holding
            for place, draw in enumerate(draws):
                for own in (each for each in self._above(draw)[:1] if kind in each.kinds):
                    entries[entries.index(own)] = own._replace(is_of_job=False, alike=0)
                    draws[place] = draw._replace(under=own.under, held=0, cached=0)
                    holding = max(holding, (own.held + own.promised) * own.ways)
            seats.append(seat._replace(draws=tuple(draws), holding=holding))
        return replace(self, entries=tuple(entries), seats={**self.seats, rank: tuple(seats)})

    def pooling_claims(self) -> "Ledger":
        """With the claims of the call's ranks given back, for them to divide anew."""
        draws = (draw for seats in self.seats.values() for seat in seats for draw in seat.draws)
        given_back = {each for draw in draws for each in self._above(draw)[:1]}

        def moved_up(entry: Entry) -> Entry:
            above = self._above(entry)
            kept = next((each.name for each in above if each not in given_back), "")
            # The ranks are claimants still, so every other claimant keeps its equal part.
            kinds = entry.kinds.union(*(each.kinds for each in above if each in given_back))
            return entry._replace(under=kept, kinds=kinds)

        seats = {
            rank: tuple(seat._replace(draws=tuple(map(moved_up, seat.draws))) for seat in seats)
            for rank, seats in self.seats.items()
        }
        entries = tuple(moved_up(each) for each in self.entries if each not in given_back)
        return replace(self, entries=entries, seats=seats)

    # The tree.

    def on(self, pool: str) -> Sequence[Entry]:
        return self._by_pool.get(pool, ())

    @cached_property
    def _by_pool(self) -> Mapping[str, list[Entry]]:
        by_pool = defaultdict(list)
        for entry in self.entries:
            by_pool[entry.pool].append(entry)
        return by_pool

    def _claimants(self, pool: str) -> dict[str, Entry]:
        return {each.name: each for each in self.on(pool) if each.role == "claimant"}

    def _claimed(self, pool: str) -> int:
        return sum(each.promised for each in self._claimants(pool).values())

    def _above(self, entry: Entry) -> list[Entry]:
        """The claimants whose room an entry uses, nearest first."""
        claimant = entry.under and self._claimants(entry.pool).get(entry.under)
        return [claimant, *self._above(claimant)] if claimant else []

    def _under(self, pool: str, name: str) -> list[Entry]:
        """The entries right under a claimant, or with "" those at the top."""
        return [each for each in self.on(pool) if each.under == name]

    def _subtree(self, entry: Entry) -> Iterator[Entry]:
        yield entry
        if entry.role == "claimant":
            for each in self._under(entry.pool, entry.name):
                yield from self._subtree(each)

    def _others(self, draws: Sequence[Entry]) -> list[Entry]:
        """The live claimants on a rank's pools that it isn't under, with the largest first."""
        own = {each.name for draw in draws for each in self._above(draw)}
        every = {each.name: each for draw in draws for each in self._claimants(draw.pool).values()}
        others = (each for name, each in every.items() if name not in own and not each.has_ended)
        return sorted(others, key=lambda each: -each.promised)

    def _beside(self, draw: Entry) -> list[Entry]:
        """A rank's entry, and those of the call's other ranks that are in the same room."""
        return [each for each in self._under(draw.pool, draw.under) if each.role == "rank"]

    # The levels.

    def _unplanned(self, draw: Entry) -> int:
        """What the levels of a rank and of those beside it leave, less what they have planned."""
        return self._spare_beside(draw) - sum(each.promised for each in self._beside(draw))

    def _level_of(self, draw: Entry) -> int:
        room = self._room(draw.pool, draw.under)
        # In a preview, one entry stands for all the ranks that are alike.
        place = next(
            n
            for n, each in enumerate(room.entries)
            if each is draw or each._replace(alike=1) == draw
        )
        return room.levels[place] // room.entries[place].alike

    def _spare_beside(self, draw: Entry) -> int:
        room = self._room(draw.pool, draw.under)
        rows = zip(room.entries, room.sharers, room.levels, strict=True)
        return sum(level - each.spoken_for for entry, each, level in rows if entry.role == "rank")

    def _rooms_over(self, draw: Entry) -> Iterator[_Room]:
        """The room that a rank is in, and then those that it is a part of."""
        return (self._room(draw.pool, each.under) for each in (draw, *self._above(draw)))

    @cached_property
    def _divided(self) -> dict[tuple[str, str], _Room]:
        return {}

    def _room(self, pool: str, under: str) -> _Room:
        """The room under a claimant, or with "" the whole pool."""
        if (pool, under) not in self._divided:
            entries = self._under(pool, under)
            nbytes = sum(map(self._held_under, entries))
            if under:
                claimant = self._claimants(pool)[under]
                outer = self._room(pool, claimant.under)
                nbytes += outer.levels[outer.entries.index(claimant)] - self._held_under(claimant)
            else:
                nbytes += self.pools[pool].free
            sharers = self._sharers(entries, is_the_top=not under)
            divided = levels.divide(nbytes, sharers, under)
            self._divided[pool, under] = _Room(entries, sharers, *divided)
        return self._divided[pool, under]

    def _held_under(self, entry: Entry) -> int:
        if entry.role != "claimant":
            return entry.held * entry.alike
        return max(entry.held, sum(map(self._held_under, self._under(entry.pool, entry.name))))

    def _sharers(self, entries: Sequence[Entry], is_the_top: bool) -> list[Sharer]:
        sharers = list(map(self._sharer, entries))
        if is_the_top and not any(each.is_of_job and each.has_claim for each in sharers):
            # Claimants divide the rest among themselves, and know nothing of a job with no claim.
            # That job leaves a part only to those that named no need, as the others have theirs.
            for place, entry in enumerate(entries):
                if entry.role == "claimant" and not entry.is_open:
                    sharers[place] = sharers[place]._replace(ranks=0)
        return sharers

    def _sharer(self, entry: Entry) -> Sharer:
        if entry.role != "claimant":
            return Sharer(
                entry.alike,
                entry.held * entry.alike + entry.charges,
                has_claim=bool(entry.kinds),
                is_in_call=entry.role == "rank",
                shift=entry.shift,
                unseen=entry.unseen,
                cached=entry.cached * entry.alike,
                most=None if entry.most is None else entry.most * entry.alike,
            )
        tree = list(self._subtree(entry))
        unspent = sum(each.promised for each in tree if each.role == "claimant")
        callers = [each for each in tree if each.role == "rank"]
        return Sharer(
            entry.alike,
            self._held_under(entry) + unspent,
            entry.claimed,
            entry.ahead,
            has_claim=True,
            is_of_job=entry.is_of_job or bool(callers),
            is_in_call=bool(callers),
            shift=callers[0].shift if callers else entry.shift,
            unseen=max(each.unseen for each in tree),
            cached=sum(each.cached for each in callers),
        )


def count_ranks(entries: Iterable[Entry]) -> int:
    return sum(each.alike for each in entries)


def merged(views: Sequence[Ledger]) -> Ledger:
    """One ledger from what each of a node's ranks has read. Where they differ, it errs low.

    What is free and what the claimants hold were read together, so both come from one view.
    """
    fullest: dict[str, Ledger] = {}
    for view in views:
        for key, pool in view.pools.items():
            if key not in fullest or pool.free < fullest[key].pools[key].free:
                fullest[key] = view
    claimants: dict[tuple[str, str], Entry] = {}
    for view in views:
        for each in view.entries:
            if view is fullest[each.pool] or (each.pool, each.name) not in claimants:
                claimants[each.pool, each.name] = each
    return Ledger(
        {key: view.pools[key] for key, view in fullest.items()},
        tuple(claimants.values()),
        {rank: seats for view in views for rank, seats in view.seats.items()},
        tuple(local_rank for view in views for local_rank in view.present),
        tuple(pid for view in views for pid in view.pids),
    )
