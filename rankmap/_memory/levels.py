"""Dividing one room into its sharers' levels. A level is all that a sharer may hold.

The room is what is free and what the sharers hold, so it stays the same as they allocate and free,
and every process that asks comes to the same levels. There are four steps:

1. Each sharer gets its claim, and an equal part of the rest.
2. Each level moves by the shift that an earlier call together gave it.
3. The ranks of this call divide what their levels leave evenly. That gives their new shifts.
4. If some sharers hold more than their levels, the others' are lowered until all add up.

docs/memory.md works through an example.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rankmap._memory.entries import Shift


class Sharer(NamedTuple):
    """One entry of the ledger, with all that is under it. Its figures are for all of its ranks."""

    ranks: int  # the equal parts that it takes. A claimant that keeps to its claim takes none
    spoken_for: int  # what it holds, with its unspent claim or else its context
    claimed: int = 0
    ahead: int = 0  # the part of its claim that comes before the equal parts
    has_claim: bool = False
    is_of_job: bool = True
    is_in_call: bool = False
    shift: Shift | None = None
    unseen: int = 0


class Levels(NamedTuple):
    levels: list[int]  # in the sharers' order
    shifts: list[Shift]  # for the ranks of the call to remember


def divide(room: int, sharers: Sequence[Sharer], under: str) -> Levels:
    """`under` names the claimant whose room it is."""
    if all(each.is_in_call and not each.has_claim for each in sharers):
        return _among_callers(room, sharers, under)
    weights = _weights(sharers)
    ramps = [_Ramp(s.claimed, s.ahead, weight) for s, weight in zip(sharers, weights, strict=True)]
    equal, rate = _fill(room, ramps)
    own = next(n for n, each in enumerate(sharers) if each.is_in_call or n == len(sharers) - 1)
    if rate.above and all(each.is_in_call for each in sharers if each.ranks):
        equal[own] += room - sum(equal)  # the odd bytes, which the call's ranks divide below
    part = max(0, rate.times(weights[own]) // max(1, sharers[own].ranks))
    terms = _terms(sharers)
    now = Shift(0, part, under, terms)

    shifted = [level + n for level, n in zip(equal, _shifts(sharers, now), strict=True)]
    if _spare(sharers, shifted) >= 0:
        shifted = _evened(sharers, shifted)
    shifts = [Shift(new - old, part, under, terms) for new, old in zip(shifted, equal, strict=True)]
    levels = _evened(sharers, _within(room, sharers, shifted))
    return Levels(_less_the_unseen(sharers, levels), shifts)


def _among_callers(room: int, sharers: Sequence[Sharer], under: str) -> Levels:
    """The usual case, in which the steps come to this: each gets an even part of what is spare."""
    ranks, terms = sum(each.ranks for each in sharers), _terms(sharers)
    spare = room - sum(each.spoken_for for each in sharers)
    levels = [each.spoken_for + spare * each.ranks // ranks for each in sharers]
    part = room // max(1, ranks)
    moves = (level - part if spare >= 0 else 0 for level in levels)
    return Levels(levels, [Shift(nbytes, part, under, terms) for nbytes in moves])


def _terms(sharers: Sequence[Sharer]) -> tuple[int, ...]:
    return len(sharers), sum(s.is_of_job for s in sharers), sum(s.claimed for s in sharers)


def _weights(sharers: Sequence[Sharer]) -> list[int]:
    """How the rest is divided, which is equally unless only some of the job's ranks have claims.

    Other jobs' claimants know only of those that have, and leave just so many parts. So all of the
    job's ranks divide those.
    """
    ours = sum(each.ranks for each in sharers if each.is_of_job)
    known = sum(each.ranks for each in sharers if each.is_of_job and each.has_claim) or ours
    return [each.ranks * (known if each.is_of_job else ours) or each.ranks for each in sharers]


class _Ramp(NamedTuple):
    """A level that is `start + slope * rate`, and never below `least`."""

    least: int
    start: int
    slope: int


class _Rate(NamedTuple):
    """A fraction. Floats would lose bytes."""

    above: int = 0
    below: int = 1

    def times(self, slope: int) -> int:
        return slope * self.above // self.below


def _fill(room: int, ramps: Sequence[_Ramp]) -> tuple[list[int], _Rate]:
    """The levels at the highest rate at which they fit the room, and that rate."""
    lack = sum(max(each.least, each.start) for each in ramps) - room
    if lack > 0:  # any one of them may be left with all of it
        return [max(each.least, each.start) - lack for each in ramps], _Rate()
    rising = [each for each in ramps if each.slope]
    left = room - sum(max(each.least, each.start) for each in ramps if not each.slope)
    rate = _Rate()
    while rising:
        rate = _Rate(left - sum(each.start for each in rising), sum(each.slope for each in rising))
        stuck = [each for each in rising if each.start + rate.times(each.slope) < each.least]
        if not stuck:
            break
        left -= sum(each.least for each in stuck)
        rising = [each for each in rising if each not in stuck]
    return [max(each.least, each.start + rate.times(each.slope)) for each in ramps], rate


def _shifts(sharers: Sequence[Sharer], now: Shift) -> list[int]:
    """Each sharer's shift, in today's bytes. Those of a job add up to 0, or to less.

    A gain holds only while the terms are those under which another rank gave it up. A loss stays,
    since the rank that gained may still count on it.
    """
    outside = [n for n, each in enumerate(sharers) if each.is_of_job and not each.is_in_call]
    shifts = [0] * len(sharers)
    if not outside:  # every budget that rested on them is being replaced
        return shifts
    for n, each in enumerate(sharers):
        if (shift := each.shift) and shift.part and shift.under == now.under:
            nbytes = shift.nbytes * now.part // shift.part
            shifts[n] = nbytes if shift.terms == now.terms else min(0, nbytes)
    # What the call's ranks have gained, the others have given up, though it isn't known which.
    if (gain := sum(shifts)) > 0:
        givers = [n for n in outside if not sharers[n].shift] or outside
        ranks = sum(sharers[n].ranks for n in givers)
        for n in givers:
            shifts[n] -= gain * sharers[n].ranks // ranks
    return shifts


def _spare(sharers: Sequence[Sharer], levels: Sequence[int]) -> int:
    """What the levels of the call's ranks leave them, beyond their claims."""
    pairs = zip(sharers, levels, strict=True)
    return sum(level - each.spoken_for for each, level in pairs if each.is_in_call)


def _evened(sharers: Sequence[Sharer], levels: Sequence[int]) -> list[int]:
    """With the same room left to each rank of the call, beyond its claim."""
    callers = [n for n, each in enumerate(sharers) if each.is_in_call]
    spare = _spare(sharers, levels)
    ranks, evened = sum(sharers[n].ranks for n in callers), list(levels)
    for n in callers:
        if spare >= 0:
            evened[n] = sharers[n].spoken_for + spare * sharers[n].ranks // ranks
        else:
            evened[n] = min(levels[n], sharers[n].spoken_for)
    return evened


def _within(room: int, sharers: Sequence[Sharer], levels: Sequence[int]) -> Sequence[int]:
    """Levels that fit the room, though some sharers have overspent."""
    pairs = list(zip(sharers, levels, strict=True))
    if sum(max(each.spoken_for, level) for each, level in pairs) <= room:
        return [max(level, each.claimed) for each, level in pairs]
    ramps = [_Ramp(s.spoken_for, s.claimed, max(0, level - s.claimed)) for s, level in pairs]
    return _fill(room, ramps)[0]


def _less_the_unseen(sharers: Sequence[Sharer], levels: Sequence[int]) -> list[int]:
    """Bytes whose holder is unknown may be the call's own, and the others have a part in those."""
    unseen = max(each.unseen for each in sharers)
    inside = sum(each.ranks for each in sharers if each.is_in_call)
    if not unseen or not inside:
        return list(levels)
    everyone = sum(each.ranks for each in sharers)
    owed = unseen * (everyone - inside) // everyone
    lowered = list(levels)
    for n, each in enumerate(sharers):
        if each.is_in_call:
            lowered[n] -= owed * each.ranks // inside
    return lowered
