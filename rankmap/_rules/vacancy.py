"""Which GPUs have room for a node's ranks, with other processes' claims counted."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

_MOST_STEPS = 300


class Vacancy(NamedTuple):
    """A GPU as one rank sees it."""

    uuid: str
    rooms: Mapping[str, int]  # what nobody holds or has claimed, in each pool that it draws on
    totals: Mapping[str, int]
    charge: int = 0  # what this rank's context would take
    sharers: int = 0  # the claimants that have named no need
    is_exclusive: bool = False
    is_integrated: bool = False
    obstacle: str = ""  # why it can't be had now, whatever its room
    credits: Mapping[str, int] = {}  # the unspent claims that this rank may draw on, by their keys

    @property
    def room(self) -> int:
        return min(self.rooms.values()) + sum(self.credits.values()) - self.charge

    def emptied(self) -> "Vacancy":
        """As it would be with no other process."""
        return self._replace(rooms=self.totals, sharers=0, obstacle="", credits={})


class Wish(NamedTuple):
    """A rank wants `gpus` of these GPUs. Of equal ones it takes the first."""

    need: int
    gpus: int
    offers: tuple[Vacancy, ...]


class _Ledger(NamedTuple):
    spent: Counter[str]  # by the key of a pool or of a credit
    users: Counter[str]  # these two by UUID
    sharers: Counter[str]

    def room(self, offer: Vacancy) -> int:
        credit = sum(nbytes - self.spent[key] for key, nbytes in offer.credits.items())
        return min(n - self.spent[key] for key, n in offer.rooms.items()) + credit - offer.charge

    def choices(self, wish: Wish, taken: Sequence[str]) -> list[Vacancy]:
        """The freest first."""
        usable = (
            offer
            for offer in wish.offers
            if not (offer.obstacle or offer.uuid in taken or self.room(offer) < wish.need)
            and not (offer.is_exclusive and self.users[offer.uuid])
        )
        return sorted(usable, key=lambda offer: (offer.is_integrated, -self._share(offer)))

    def _share(self, offer: Vacancy) -> int:
        return self.room(offer) // (1 + offer.sharers + self.sharers[offer.uuid])

    def after(self, offer: Vacancy, need: int) -> "_Ledger":
        spent, users, sharers = (each.copy() for each in self)
        rest = need + offer.charge
        for key, nbytes in offer.credits.items():
            drawn = min(rest, nbytes - spent[key])
            spent[key] += drawn
            rest -= drawn
        spent.update(dict.fromkeys(offer.rooms, rest))
        users[offer.uuid] += 1
        sharers[offer.uuid] += not need
        return _Ledger(spent, users, sharers)


def allot(wishes: Sequence[Wish]) -> list[list[str] | None]:
    """Each rank's GPUs, or None. They are the freest, unless only another fit holds all ranks."""
    # Those with no choice go first, and then the largest.
    order = sorted(
        range(len(wishes)), key=lambda n: (len(wishes[n].offers) > wishes[n].gpus, -wishes[n].need)
    )
    turns = [place for place in order for _ in range(wishes[place].gpus)]
    ledger = empty = _Ledger(Counter(), Counter(), Counter())
    grants: list[list[str]] = [[] for _ in wishes]
    for place in turns:
        for offer in ledger.choices(wishes[place], grants[place])[:1]:
            ledger = ledger.after(offer, wishes[place].need)
            grants[place].append(offer.uuid)
    # For like wishes that order is the best, and a waiting job must stay cheap.
    kinds = {(w.need, w.gpus, frozenset(o.uuid for o in w.offers)) for w in wishes if w.gpus}
    if sum(map(len, grants)) < len(turns) and len(kinds) > 1:
        grants = _search(wishes, turns, empty) or grants
    return [own if len(own) == w.gpus else None for own, w in zip(grants, wishes, strict=True)]


def _search(wishes: Sequence[Wish], turns: Sequence[int], empty: _Ledger) -> list[list[str]] | None:
    """Try the other ways, for a while."""
    grants: list[list[str]] = [[] for _ in wishes]
    path: list[tuple[_Ledger, Iterator[Vacancy]]] = []
    path.append((empty, iter(empty.choices(wishes[turns[0]], ()))))
    for _ in range(_MOST_STEPS + len(turns)):
        (ledger, left), place = path[-1], turns[len(path) - 1]
        if offer := next(left, None):
            grants[place].append(offer.uuid)
            if len(path) == len(turns):
                return grants
            ledger, place = ledger.after(offer, wishes[place].need), turns[len(path)]
            path.append((ledger, iter(ledger.choices(wishes[place], grants[place]))))
        elif len(path) == 1:
            break
        else:
            path.pop()
            grants[turns[len(path) - 1]].pop()
    return None
