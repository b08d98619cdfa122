"""The ledger of a node's memory. All of rankmap's arithmetic on room is here, and none does I/O.

A *pool* is one limit: a GPU's memory, the RAM, a cgroup or a disk. An *entry* is someone's part
in one pool. The entries form a tree: a rank that has a claim is *under* that claim, and a claim
that was made inside `rankmap exec` is under the wrapper's.

One rule divides a pool. What is neither used nor claimed goes in equal parts to the entries at the
top. Each claim adds its unspent bytes to its part, and passes the sum down in equal parts. Ranks
that are side by side pay their contexts together, and divide the rest evenly.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from rankmap._core.records import CONTEXT, MARGIN, PAGE, Gpu, Kind

# Who makes a claim. `exec`'s is a wrapper's, which covers the process's descendants too.
BIND, WRAPPER, MODEL = "bind", "exec", "model"
_Test = Callable[[int], bool]  # of a pid


def context_charge(has_context: bool) -> int:
    """What a rank takes from a GPU besides its arrays."""
    return MARGIN if has_context else CONTEXT


def whole_pages(nbytes: int) -> int:
    return max(0, nbytes - nbytes % PAGE)


class Pool(NamedTuple):
    key: str  # the same for all of a node's ranks that draw on it
    tier: str  # "device", "host" or "disk"
    kind: Kind
    # Who divides it: the ranks on one "gpu", on the "node" or on all "nodes"; or one "rank".
    scope: Literal["gpu", "node", "nodes", "rank"]
    free: int  # less all that is held in it, by whomever
    usable: int  # what would be free if no process held any
    spans: tuple[str, ...] = ()  # as in Reading
    is_the_jobs: bool = False  # other jobs don't draw on it, so their claims don't come off


class Entry(NamedTuple):
    """Someone on a pool. A rank's own entries are called its draws.

    An "assumed" rank is outside the call, and a "process" is on the driver's list.
    """

    role: Literal["rank", "assumed", "claimant", "process"]
    pool: str
    gpu: str = ""  # the UUID of the GPU through which it draws
    under: str = ""  # the name of the claimant whose room it uses
    label: str = ""  # for people to read: a rank's source for the pool, or who a claimant is
    held: int = 0
    promised: int = 0  # a claimant's unspent bytes, or what a placement has planned for a rank
    context: int = 0
    overhead: int = 0  # what else a rank takes before its first allocation, or `free` doesn't show
    ways: int = 1  # its GPU spreads each block over this many pools, and its figures are for one
    alike: int = 1  # it stands for this many ranks, and so takes this many equal parts
    pid: int = 0
    # Only a claimant has the rest.
    name: str = ""
    kinds: frozenset[str] = frozenset()  # of its claims
    is_open: bool = False  # it has named no need, so it shares with ranks that have no claim
    is_of_job: bool = False


class Seat(NamedTuple):
    """What one rank draws on through one GPU, or would. With no GPU it is the host or the disk."""

    gpu: Gpu | None
    draws: tuple[Entry, ...]  # none if the GPU's memory can't be read
    holding: int = 0  # the least that a claim must cover: what the rank holds, and its context
    is_exclusive: bool = False
    taken_by: int | None = None  # the pid that has it, if it is exclusive

    @property
    def obstacle(self) -> str:
        """Why it can't be had now, whatever its room."""
        if not self.draws:
            return "its memory can't be read"
        return "" if self.taken_by is None else "it is in exclusive mode, and taken"

    @property
    def promised(self) -> int:
        return min(draw.promised * draw.ways for draw in self.draws)

    def promising(self, nbytes: int) -> "Seat":
        draws = (draw._replace(promised=-(-nbytes // draw.ways)) for draw in self.draws)
        return self._replace(draws=tuple(draws))


class Division(NamedTuple):
    """One rank's share of one pool, with the figures that lead to it."""

    pool: Pool
    source: str
    free: int
    overhead: int  # of the ranks side by side, with their contexts
    ranks: int
    assumed: int  # among those ranks
    share: int
    is_rounded: bool
    sharers: int  # those ranks, and the claimants that take a part
    claimed: int = 0
    part: int = 0  # these ranks' part of what is not claimed
    promised: int = 0  # and of the claims that they are under
    claimants: tuple[str, ...] = ()  # the others, for people to read


class _Room(NamedTuple):
    """What the tree passes down to some entries."""

    part: int
    promised: int
    sharers: int


@dataclass(frozen=True)
class Ledger:
    """A rank of the call is among the `entries` only once its seat has been `taken`."""

    pools: Mapping[str, Pool] = field(default_factory=dict)
    entries: tuple[Entry, ...] = ()
    seats: Mapping[int, tuple[Seat, ...]] = field(default_factory=dict)  # by rank in the call
    present: tuple[int, ...] = ()  # those ranks' local ranks, with -1 for an unknown one
    claiming: tuple[int, ...] = ()  # the job's local ranks whose claims say where they are
    skipped: tuple[str, ...] = ()  # the limits that couldn't be read, and why

    # What a rank has.

    def ranks_on(self, pool: str) -> int:
        """How many of the call's ranks have taken a seat on a pool."""
        return _count(each for each in self._on[pool] if each.role == "rank")

    def divide(self, draw: Entry) -> Division:
        """A rank's share of one pool. Its seat must have been taken."""
        pool, ways, group = self.pools[draw.pool], draw.ways, self._beside(draw)
        room, ranks = self._room(draw.pool, draw.under, _count(group)), _count(group)
        left, callers = self._unplanned(draw)
        share = max(0, draw.promised + left // callers) * ways
        return Division(
            pool,
            draw.label,
            free=pool.free * ways,
            overhead=_charges(group) * ways,
            ranks=ranks,
            assumed=ranks - callers,
            share=whole_pages(share) if draw.context else share,
            is_rounded=bool(draw.context),
            sharers=room.sharers,
            claimed=self._claimed(draw.pool) * ways,
            part=room.part * ways,
            promised=room.promised * ways,
            claimants=tuple(each.label for each in self._others([draw])),
        )

    def share(self, seat: Seat) -> int:
        """What a rank may still allocate in a seat that it has taken."""
        return min(self.divide(draw).share for draw in seat.draws)

    def level(self, seat: Seat, is_own: _Test, is_of_job: _Test) -> int:
        """All that a rank may hold in a seat: its share, its context and what it holds.

        On a GPU, what the ranks side by side hold is evened out, so that one which has taken more
        than its part doesn't raise its own level. The tests tell this rank's processes and theirs.
        """
        levels = []
        for draw in seat.draws:
            group = self._beside(draw)
            room = self._room(draw.pool, draw.under, _count(group))
            total = room.part + room.promised - sum(each.overhead * each.alike for each in group)
            if self.pools[draw.pool].scope == "gpu":
                holders = (each for each in self._on[draw.pool] if each.role == "process")
                total += draw.held + sum(
                    each.held
                    for each in holders
                    if is_own(each.pid) or (each.under == draw.under and is_of_job(each.pid))
                )
            else:  # only its own use is known
                total += draw.held * _count(group)
            levels.append(max(0, total) // _count(group) * draw.ways)
        return min(levels)

    # What a rank could have.

    def rooms(self, seats: Sequence[Seat]) -> list[int]:
        """The most that one more rank could plan to use in each of these seats, all at once."""
        after = self.taken(seats)
        rivals = Counter((draw.pool, draw.under) for seat in seats for draw in seat.draws)

        def room(draw: Entry) -> int:
            return after._unplanned(draw)[0] // rivals[draw.pool, draw.under] * draw.ways

        return [whole_pages(min(map(room, seat.draws))) for seat in seats]

    def claimable(self, seat: Seat) -> int:
        """The largest need that a seat can be granted. It is below 0 if not even a context fits.

        A claim comes before the equal parts, so this is all that nobody else holds or has claimed.
        """
        return min(map(self._claimable, seat.draws), default=-1)

    def tightest(self, seat: Seat) -> Entry:
        """The entry that sets `claimable`."""
        return min(seat.draws, key=self._claimable)

    def _claimable(self, draw: Entry) -> int:
        unclaimed = self.pools[draw.pool].free - self._claimed(draw.pool)
        own = sum(claimant.promised for claimant in self._above(draw))
        return (unclaimed + own - _charges([draw])) * draw.ways

    def open_claimants(self, seat: Seat) -> int:
        """How many others would divide what a rank leaves unclaimed there, having named no need."""
        return sum(each.is_open for each in self._others(seat.draws))

    def other_claimants(self, seat: Seat) -> list[str]:
        """For people to read, with the largest claim first."""
        return [each.label for each in self._others(seat.draws)]

    def capacity(self, seat: Seat) -> int:
        """What a rank could take there if no other process held or claimed anything."""
        sizes = ((self.pools[draw.pool].usable - draw.held) * draw.ways for draw in seat.draws)
        return min(sizes, default=0)

    # Other ledgers.

    def adding(self, entries: Iterable[Entry]) -> "Ledger":
        return replace(self, entries=(*self.entries, *entries))

    def taken(self, seats: Iterable[Seat]) -> "Ledger":
        return self.adding(draw for seat in seats for draw in seat.draws)

    def assumed(self, draw: Entry, ranks: int) -> Entry:
        """The entry of ranks outside the call. They are like this one, but have no context yet."""
        # A wrapper of another job than this one was put around the launcher, and so all its ranks.
        around = (each for each in self._above(draw) if WRAPPER in each.kinds)
        under = next((each.name for each in around if not each.is_of_job), "")
        context = context_charge(has_context=False) if draw.context else 0
        return draw._replace(role="assumed", under=under, context=context, alike=ranks)

    def granting(self, seat: Seat, need: int) -> "Ledger":
        """As it would be after a rank's claim. That comes out of the claims above it first."""
        entries = list(self.entries)
        for draw in seat.promising(need).draws:
            wanted = rest = draw.promised + _charges([draw])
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
                    draws[place] = draw._replace(under=own.under)
                    holding = max(holding, (own.held + own.promised) * own.ways)
            seats.append(seat._replace(draws=tuple(draws), holding=holding))
        return replace(self, entries=tuple(entries), seats={**self.seats, rank: tuple(seats)})

    def pooling_claims(self) -> "Ledger":
        """With the claims of the call's ranks given back, for them to divide anew."""
        draws = (draw for seats in self.seats.values() for seat in seats for draw in seat.draws)
        given_back = {each for draw in draws for each in self._above(draw)[:1]}

        def moved_up(entry: Entry) -> Entry:
            above = (each.name for each in self._above(entry) if each not in given_back)
            # The ranks are claimants still, so every other claimant keeps its equal part.
            is_of_job = any(each.pool == entry.pool for each in given_back) or entry.is_of_job
            return entry._replace(under=next(above, ""), is_of_job=is_of_job)

        seats = {
            rank: tuple(seat._replace(draws=tuple(map(moved_up, seat.draws))) for seat in seats)
            for rank, seats in self.seats.items()
        }
        entries = tuple(moved_up(each) for each in self.entries if each not in given_back)
        return replace(self, entries=entries, seats=seats)

    # The tree.

    @cached_property
    def _on(self) -> Mapping[str, list[Entry]]:
        by_pool = defaultdict(list)
        for entry in self.entries:
            by_pool[entry.pool].append(entry)
        return by_pool

    def _claimants(self, pool: str) -> dict[str, Entry]:
        return {each.name: each for each in self._on[pool] if each.role == "claimant"}

    def _claimed(self, pool: str) -> int:
        return sum(each.promised for each in self._claimants(pool).values())

    def _above(self, entry: Entry) -> list[Entry]:
        """The claimants whose room an entry uses, nearest first."""
        claimant = entry.under and self._claimants(entry.pool).get(entry.under)
        return [claimant, *self._above(claimant)] if claimant else []

    def _others(self, draws: Sequence[Entry]) -> list[Entry]:
        """The claimants on a rank's pools that it isn't under, with the largest first."""
        own = {each.name for draw in draws for each in self._above(draw)}
        every = {each.name: each for draw in draws for each in self._claimants(draw.pool).values()}
        others = (each for name, each in every.items() if name not in own)
        return sorted(others, key=lambda each: -each.promised)

    def _beside(self, draw: Entry) -> list[Entry]:
        """A rank's entry, and those of the ranks that divide the same room."""
        if self.pools[draw.pool].scope == "rank":
            return [draw]
        ranks = (each for each in self._on[draw.pool] if each.role in ("rank", "assumed"))
        return [each for each in ranks if each.under == draw.under]

    def _room(self, pool: str, under: str, takers: int) -> _Room:
        """What so many of the entries under one claimant get, or with "" of those at the top."""
        if self.pools[pool].scope == "rank":
            return _Room(self.pools[pool].free - self._claimed(pool), 0, 1)
        if under:
            claimant = self._claimants(pool)[under]
            part, promised, sharers = self._room(pool, claimant.under, 1)
            promised += claimant.promised
        else:
            part, promised, sharers = self.pools[pool].free - self._claimed(pool), 0, 1
        parts = self._parts(pool, under)
        # Where more is claimed than is free, any one of them may be left with all of the lack.
        part = min(part, part * takers // parts)
        return _Room(part, promised * takers // parts, sharers + parts - 1)

    def _parts(self, pool: str, under: str) -> int:
        """Into how many equal parts a claimant's room goes, or with "" the pool's."""
        entries = [each for each in self._on[pool] if each.role != "process"]
        takers = [each for each in entries if each.under == under]
        # Claimants divide the rest among themselves, and know nothing of a job that has no claim.
        # That job leaves a part only to those that named no need, as the others have theirs.
        job_claims = any(each.is_of_job or (each.role == "rank" and each.under) for each in entries)
        if not under and not job_claims:
            takers = [each for each in takers if each.role != "claimant" or each.is_open]
        return _count(takers)

    def _unplanned(self, draw: Entry) -> tuple[int, int]:
        """What the call's ranks beside this one have, less what is planned; and their number."""
        group = self._beside(draw)
        callers = [each for each in group if each.role == "rank"]
        room = self._room(draw.pool, draw.under, _count(group))
        theirs = (room.part + room.promised - _charges(group)) * _count(callers) // _count(group)
        return theirs - sum(each.promised for each in callers), _count(callers)


def _count(entries: Iterable[Entry]) -> int:
    return sum(each.alike for each in entries)


def _charges(entries: Iterable[Entry]) -> int:
    return sum((each.context + each.overhead) * each.alike for each in entries)


def merged(views: Sequence[Ledger]) -> Ledger:
    """One ledger from what each of a node's ranks has read. Where they differ, it errs low."""
    pools: dict[str, Pool] = {}
    claimants: dict[tuple[str, str], Entry] = {}
    for view in views:
        for pool in view.pools.values():
            if pool.key not in pools or pool.free < pools[pool.key].free:
                pools[pool.key] = pool
        for each in view.entries:
            earlier = claimants.setdefault((each.pool, each.name), each)
            if each.promised > earlier.promised:
                claimants[each.pool, each.name] = each
    return Ledger(
        pools,
        tuple(claimants.values()),
        {rank: seats for view in views for rank, seats in view.seats.items()},
        tuple(local_rank for view in views for local_rank in view.present),
        tuple({local_rank for view in views for local_rank in view.claiming}),
    )
