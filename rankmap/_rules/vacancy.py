"""Which GPUs have room for a node's ranks, with other processes' claims counted."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple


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

    def emptied(self) -> "Vacancy":
        """As it would be with no other process."""
        return self._replace(rooms=self.totals, sharers=0, obstacle="")


class Wish(NamedTuple):
    """A rank wants `gpus` of these GPUs. Of equal ones it takes the first."""

    need: int
    gpus: int
    offers: tuple[Vacancy, ...]


def allot(wishes: Sequence[Wish]) -> list[list[str] | None]:
    """Each rank's GPUs, or None. They are the freest, unless only a tight fit holds all ranks."""
    spread = _in_turn(wishes, is_tight=False)
    if None in spread and None not in (tight := _in_turn(wishes, is_tight=True)):
        return tight
    return spread


def _in_turn(wishes: Sequence[Wish], is_tight: bool) -> list[list[str] | None]:
    spent: Counter[str] = Counter()
    users: Counter[str] = Counter()
    sharers: Counter[str] = Counter()
    grants: list[list[str] | None] = [None] * len(wishes)

    def room(offer: Vacancy) -> int:
        return min(nbytes - spent[key] for key, nbytes in offer.rooms.items()) - offer.charge

    def rank_of(offer: Vacancy) -> tuple[bool, int]:
        share = room(offer) // (1 + offer.sharers + sharers[offer.uuid])
        return offer.is_integrated, room(offer) if is_tight else -share

    # Those with no choice go first, and then the largest.
    def turn(place: int) -> tuple[bool, int]:
        return len(wishes[place].offers) > wishes[place].gpus, -wishes[place].need

    for place in sorted(range(len(wishes)), key=turn):
        need, count, offers = wishes[place]
        taken: list[Vacancy] = []
        for _ in range(count):
            usable = [
                offer
                for offer in offers
                if not (offer.obstacle or offer in taken or room(offer) < need)
                and not (offer.is_exclusive and users[offer.uuid])
            ]
            if not usable:
                break
            taken.append(best := min(usable, key=rank_of))
            spent.update(dict.fromkeys(best.rooms, need + best.charge))
            users[best.uuid] += 1
            sharers[best.uuid] += not need
        else:
            grants[place] = [offer.uuid for offer in taken]
    return grants
