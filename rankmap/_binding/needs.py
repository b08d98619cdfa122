"""Getting a rank the room that it needs: on its own GPUs or the freest, now or after a wait."""

import math
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from numbers import Real
from typing import Any, NamedTuple

from rankmap._binding import claiming
from rankmap._binding.tenants import Tenants, who
from rankmap._core.errors import DoesNotFitError, MemoryQueryError
from rankmap._core.records import MOST_BYTES, Assignment, Gpu, Launch
from rankmap._core.text import count, host_name, plain, size
from rankmap._machine import pools
from rankmap._machine.machine import Machine
from rankmap._ranks.signals import let_through
from rankmap._ranks.team import Team
from rankmap._rules import launcher_sets, vacancy
from rankmap._rules.sharing import CONTEXT, MARGIN, PAGE
from rankmap._rules.vacancy import Vacancy, Wish

_POLL_SECONDS = 0.5
_MOST_GPUS, _MOST_HOLDERS = 16, 4


class Ask(NamedTuple):
    """What one rank asks. With neither a need nor a choice, it only takes part."""

    mine: Assignment
    need: int | None
    chooses: bool  # it takes the freest GPUs, as many as `mine` has
    wait: float


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}; it must be a number of seconds.")
    if not float(value) >= 0:
        raise ValueError(f"{name} is {value}; it must be 0 or more seconds, not negative.")
    return float(value)


def secure(
    team: Team, machine: Machine, launch: Launch, ask: Ask, kind: str | None, undo: ExitStack
) -> Assignment:
    """Collective. Claim the rank's GPUs and return them. With no `kind`, only look."""
    search, deadline = _Search(team, machine, launch, ask), time.monotonic() + ask.wait
    with ExitStack() as stack:
        notice, is_first = _Notice(stack), True
        while True:
            # While it waits it only looks, and so holds nothing that another job could wait for.
            if not (kind and is_first):
                search.attempt(Tenants(machine, machine.claims(), launch))
            if kind and (is_first or search.first_short is None):
                own_kind = kind if ask.need else f"{kind} open"
                claiming.choose_and_claim(team, machine, launch, own_kind, search.attempt, undo)
            if search.first_short is None:
                return search.assignment()
            is_over = search.is_short and (search.is_hopeless or time.monotonic() >= deadline)
            if (culprit := team.first_rank(is_over)) is not None:
                text = search.refusal() if culprit == team.rank else ""
                raise DoesNotFitError(team.broadcast(text, culprit))
            if search.first_short == team.rank:
                notice.show(search.awaited(), deadline - time.monotonic())
            is_first = False
            with let_through():
                time.sleep(_POLL_SECONDS)


class _Search:
    def __init__(self, team: Team, machine: Machine, launch: Launch, ask: Ask) -> None:
        self._team, self._machine, self._launch, self._ask = team, machine, launch, ask
        # Budgets are rounded down to a page, and must still cover the need.
        self._need, self._gpus = -(-min(ask.need or 0, MOST_BYTES) // PAGE) * PAGE, ask.mine.gpus
        if ask.chooses:
            # Ranks that see no claims, as on a simulated machine, still spread out.
            visible = machine.visible_gpus().gpus
            start = (launch.local_rank or 0) * len(ask.mine.gpus) % len(visible)
            self._gpus = (*visible[start:], *visible[:start])
        self._asks = (ask.chooses or ask.need is not None) and not ask.mine.abstains
        self.first_short: int | None = None
        self.is_short = self.is_hopeless = False

    def attempt(self, tenants: Tenants) -> tuple[None, Mapping[str, int]]:
        """Collective. The levels to claim, if every rank has room."""
        self._tenants = tenants
        wanted = (self._gpus or [None]) if self._asks else []
        offers = tenants.steadily(self._gpus, lambda: tuple(map(self._offer, wanted)))
        self._wish = Wish(self._need, (len(self._ask.mine.gpus) or 1) * self._asks, offers)
        wishes = dict(self._team.neighbour_objects((self._team.rank, self._wish)))
        place = list(wishes).index(self._team.rank)
        self._neighbours = sum(bool(wish.gpus) for wish in wishes.values()) - 1
        self._grant = vacancy.allot(list(wishes.values()))[place]
        self.is_short = self._grant is None
        if self.is_short:
            alone = [
                w._replace(offers=tuple(o.emptied() for o in w.offers)) for w in wishes.values()
            ]
            self.is_hopeless = None in vacancy.allot(alone)
        self.first_short = self._team.first_rank(self.is_short)
        if self.first_short is not None:
            return None, {}
        charges = {offer.uuid: offer.charge for offer in offers}
        chosen = [gpu for gpu in self._gpus if gpu.uuid in (self._grant or ())]
        return None, {g.uuid: held(self._machine, g) + charges[g.uuid] + self._need for g in chosen}

    def _offer(self, gpu: Gpu | None) -> Vacancy:
        machine, tenants = self._machine, self._tenants
        try:
            own = [
                p
                for p in pools.memory_pools(machine, gpu)[0]
                if p.tier == "device" or pools.is_unified(gpu)
            ]
            whole = machine.tightest_memory(gpu)
        except MemoryQueryError:
            if not (gpu and self._ask.chooses):
                raise
            return Vacancy(gpu.uuid, {"": 0}, {"": 0}, obstacle="its memory can't be read")
        charge = 0 if gpu is None else MARGIN if machine.has_context(gpu) else CONTEXT
        total = whole.free + whole.used - (held(machine, gpu) if gpu else 0)
        rooms, totals, others = {}, {}, set()
        for pool in own:
            claims = tenants.in_pool(gpu, pool) if gpu else []
            others |= {(t.claim.token, t.is_open) for t in claims if not tenants.is_own(t)}
            key = f"{pool.key} of {self._team.rank} {gpu}" if pool.scope == "rank" else pool.key
            rooms[key] = pool.free - (pool.overhead - charge) - sum(t.unspent for t in claims)
            totals[key] = max(total, rooms[key]) if pool.scope != "rank" else rooms[key]
        if gpu is None:
            return Vacancy("", rooms, totals)
        status = machine.status(gpu)
        is_exclusive = status.exclusive and not machine.has_sharing_daemon()
        is_taken = others or any(each.pid != os.getpid() for each in status.processes)
        obstacle = (
            "it is in exclusive mode, and taken"
            if is_exclusive and is_taken and charge == CONTEXT
            else ""
        )
        credits = {
            f"{t.claim.token} {t.uuid}": t.unspent
            for t in tenants.on([gpu.uuid])
            if tenants.is_own(t)
        }
        sharers = sum(is_open for _, is_open in others)
        return Vacancy(
            gpu.uuid,
            rooms,
            totals,
            charge,
            sharers,
            is_exclusive,
            gpu.integrated,
            obstacle,
            credits,
        )

    def assignment(self) -> Assignment:
        if not (self._ask.chooses and self._grant):
            return self._ask.mine
        visible = self._machine.visible_gpus()
        places = {gpu.uuid: (gpu, ordinal) for ordinal, gpu in enumerate(visible.gpus)}
        (gpu, ordinal), *further = (places[uuid] for uuid in self._grant)
        room = next(_room(offer) for offer in self._wish.offers if offer.uuid == gpu.uuid)
        among = f"{count(len(visible.gpus), 'GPU')} {visible.origin}"
        reason = f"the freest of {among}, with room for {size(room)} after others' claims"
        return Assignment(gpu, ordinal, reason, further=tuple(further))

    def _wanted(self) -> str:
        where = f"rank {self._team.rank} on " * self._team.has_comm + host_name()
        what = size(self._ask.need) if self._ask.need else "room for a context"
        several = f" on each of {self._wish.gpus} GPUs" * (self._wish.gpus > 1)
        return f"{what}{several} for {where}"

    def awaited(self) -> str:
        return f"{self._wanted()}; the most room is {size(max(map(_room, self._wish.offers)))}"

    def refusal(self) -> str:
        waited = f" within {self._ask.wait:g} s" * (self._ask.wait > 0 and not self.is_hopeless)
        counted = f", beside {count(self._neighbours, 'other rank')}" * (self._neighbours > 0)
        cure = "Pass a longer wait, lower the need, or end what holds the memory."
        if self.is_hopeless:
            cure = "No wait would help: lower the need, or use more or larger GPUs."
        offers = zip(self._gpus or [None], self._wish.offers, strict=True)
        lines = sorted(self._about(gpu, offer) for gpu, offer in list(offers)[:_MOST_GPUS])
        head = f"Can't get {self._wanted()}{waited}{counted}."
        return "\n".join([head, *map(plain, lines), cure])

    def _about(self, gpu: Gpu | None, offer: Vacancy) -> str:
        room = f"has room for {size(_room(offer))} of {size(min(offer.totals.values()))}"
        if gpu is None:
            return f"  The host, which is this rank's device, {room}."
        facts = [*filter(None, [offer.obstacle]), *self._holders(gpu)]
        return f"  GPU {gpu.number} {room}{': ' * bool(facts)}{'; '.join(facts)}."

    def _holders(self, gpu: Gpu) -> Iterator[str]:
        with suppress(MemoryQueryError):
            reading, holders, _ = self._machine.occupancy(gpu)
            largest = sorted((holders or {}).items(), key=lambda each: -each[1])[:_MOST_HOLDERS]
            yield from (f"{who(pid)} holds {size(nbytes)}" for pid, nbytes in largest)
            if reading and (rest := reading.used - sum(n for _, n in largest)) >= MARGIN:
                yield f"{'other' if largest else 'unlisted'} processes hold {size(rest)}"
        others = [each for each in self._tenants.on([gpu.uuid]) if not self._tenants.is_own(each)]
        yield from map(str, sorted(others, key=lambda each: -each.unspent)[:_MOST_HOLDERS])


def held(machine: Machine, gpu: Gpu) -> int:
    """What this process holds. 0 if the driver can't tell, as nothing then counts as spent."""
    return (machine.occupancy(gpu).holders or {}).get(os.getpid(), 0)


def _room(offer: Vacancy) -> int:
    return max(0, offer.room)


class _Notice:
    """A line that is kept up to date on a terminal, and logged once anywhere else."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._has_shown = stack, False

    def show(self, awaited: str, left: float) -> None:
        text = plain(
            f"rankmap: waiting{'' if math.isinf(left) else f' up to {left:.0f} s'} for {awaited}"
        )
        # Open MPI gives a rank a terminal even when its own output goes to a log.
        if sys.stderr and sys.stderr.isatty() and not launcher_sets.present(os.environ):
            if not self._has_shown:
                self._stack.callback(_redraw, "")
            _redraw(text)
        elif not self._has_shown:
            import logging

            logging.getLogger("rankmap").warning(text)
        self._has_shown = True


def _redraw(text: str) -> None:
    with suppress(OSError, ValueError):
        width = os.get_terminal_size(sys.stderr.fileno()).columns or 200
        sys.stderr.write(f"\r{text[: width - 1]}\x1b[K")
        sys.stderr.flush()
