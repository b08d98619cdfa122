"""Dividing one room into its sharers' levels. A level is all that a sharer may hold.

The room is what is free and what the sharers hold, so it stays the same as they allocate and free,
and every process that asks comes to the same levels. Other jobs' claimants get theirs first. The
job then divides the rest in four steps:

1. Each sharer gets its claim, and an equal part of what isn't claimed.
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
    cached: int = 0
    most: int | None = None  # how much more than `spoken_for` its caps let it take


class Levels(NamedTuple):
    """Both are in the sharers' order."""

    levels: list[int]
    shifts: list[Shift]  # for the ranks of the call to remember


def divide(room: int, sharers: Sequence[Sharer], under: str) -> Levels:
    """`under` names the claimant whose room it is. Only the job's own levels are worked out."""
    ours = [each for each in sharers if each.is_of_job]
    if len(ours) == len(sharers):
        levels, shifts = _among_the_job(room, ours, under)
    else:
        found = zip(*_among_the_job(_left_to_the_job(room, sharers), ours, under), strict=True)
        rows = [next(found) if each.is_of_job else (0, Shift()) for each in sharers]
        levels, shifts = [level for level, _ in rows], [shift for _, shift in rows]
    return Levels(_less_the_unseen(sharers, levels), shifts)


def _left_to_the_job(room: int, sharers: Sequence[Sharer]) -> int:
    """Other jobs' claimants know only of the ranks that have claims, and leave just those parts."""
    ours = [each for each in sharers if each.is_of_job]
    strangers = [each for each in sharers if not each.is_of_job]
    known = [each for each in ours if each.has_claim] or ours
    levels, _ = _equal(room, [*known, *strangers])
    # One rank may hold what its fellows have left it, so only the job as a whole can overspend.
    job = Sharer(1, _spoken_for(ours), sum(each.claimed for each in ours))
    levels = [max(job.spoken_for, sum(levels[: len(known)])), *levels[len(known) :]]
    return _within(room, [job, *strangers], levels)[0]


def _among_the_job(room: int, sharers: Sequence[Sharer], under: str) -> Levels:
    equal, part = _equal(room, sharers)
    # A later claim changes the terms only if it is above the part that its rank had.
    pairs = zip(sharers, equal, strict=True)
    raised = sum(s.claimed for s, level in pairs if level == s.claimed > s.ahead)
    terms = len(sharers), sum(each.ahead for each in sharers), raised
    shifted, is_everyone = equal, all(each.is_in_call for each in sharers)
    if not is_everyone:  # or else every budget that rested on a shift is being replaced
        shifted = _shifted(sharers, equal, Shift(0, part, under, terms))
    theirs = room if is_everyone else _of_callers(sharers, shifted)
    has_spare = theirs >= _spoken_for(_callers(sharers))
    if has_spare:
        shifted = _evened(sharers, shifted, theirs)
    levels = shifted
    if not (is_everyone and has_spare):
        within = _within(room, sharers, _as_far_as_known(sharers, equal, shifted))
        levels = _evened(sharers, within, _of_callers(sharers, within))
    moves = (new - old for new, old in zip(shifted, equal, strict=True))
    return Levels(levels, [Shift(nbytes, part, under, terms) for nbytes in moves])


def _equal(room: int, sharers: Sequence[Sharer]) -> tuple[list[int], int]:
    """The levels that every process can work out, and the equal part that is in each."""
    levels, rate = _fill(room, [_Ramp(each.claimed, each.ahead, each.ranks) for each in sharers])
    return levels, rate.times(1)


def _shifted(sharers: Sequence[Sharer], equal: Sequence[int], now: Shift) -> list[int]:
    """The levels with their shifts, which add up to 0 or to less.

    A gain holds only on the terms under which another rank gave it up, and only if no claim is in
    its way. A loss stays, since the rank that gained may still count on it.
    """
    shifts = [0] * len(sharers)
    for n, each in enumerate(sharers):
        if (shift := each.shift) and shift.part and shift.under == now.under:
            nbytes = shift.nbytes * now.part // shift.part
            shifts[n] = nbytes if shift.terms == now.terms else min(0, nbytes)
    # What the call's ranks have gained, the others have given up, though it isn't known which.
    if (gain := sum(shifts)) > 0:
        outside = [n for n, each in enumerate(sharers) if not each.is_in_call]
        givers = [n for n in outside if not sharers[n].shift] or outside
        ranks = sum(sharers[n].ranks for n in givers)
        for n in givers:
            shifts[n] -= gain * sharers[n].ranks // ranks
    rows = list(zip(sharers, equal, shifts, strict=True))
    if any(each.has_claim and level + shift < each.claimed for each, level, shift in rows):
        return [level + min(0, shift) for _, level, shift in rows]
    return [level + shift for _, level, shift in rows]


def _as_far_as_known(
    sharers: Sequence[Sharer], equal: Sequence[int], shifted: Sequence[int]
) -> Sequence[int]:
    """If one holds more than this rank took for its level, the others' losses are in doubt."""
    rows = list(zip(sharers, equal, shifted, strict=True))
    if all(each.spoken_for <= level for each, _, level in rows):
        return shifted
    return [level if each.is_in_call else max(level, usual) for each, usual, level in rows]


def _evened(sharers: Sequence[Sharer], levels: Sequence[int], theirs: int) -> list[int]:
    """With `theirs` divided so that each rank of the call has the same room beyond its claim.

    A rank's cache is part of its room, and what its caps wouldn't let it take goes to the others.
    """
    evened = list(levels)
    takers = {n: each for n, each in enumerate(sharers) if each.is_in_call}
    if theirs < _spoken_for(list(takers.values())):
        for n, each in takers.items():
            evened[n] = min(levels[n], each.spoken_for)
        return evened
    while takers:
        ramps = [_Ramp(s.spoken_for, s.spoken_for - s.cached, s.ranks) for s in takers.values()]
        capped = {}
        for (n, each), level in zip(takers.items(), _fill(theirs, ramps)[0], strict=True):
            evened[n] = level
            if each.most is not None and level > each.spoken_for + each.most:
                capped[n] = each.spoken_for + each.most
        if len(capped) in (0, len(takers)):
            break
        for n, level in capped.items():
            evened[n], theirs = level, theirs - level
            del takers[n]
    return evened


def _within(room: int, sharers: Sequence[Sharer], levels: Sequence[int]) -> Sequence[int]:
    """Levels that fit the room, though some sharers have overspent."""
    pairs = list(zip(sharers, levels, strict=True))
    if sum(max(each.spoken_for, level) for each, level in pairs) <= room:
        return [max(level, each.claimed) for each, level in pairs]
    ramps = [_Ramp(s.spoken_for, s.claimed, max(0, level - s.claimed)) for s, level in pairs]
    return _fill(room, ramps)[0]


def _less_the_unseen(sharers: Sequence[Sharer], levels: list[int]) -> list[int]:
    """Bytes whose holder is unknown may be the call's own, and the others have a part in those."""
    unseen = max(each.unseen for each in sharers)
    if unseen:
        inside = sum(each.ranks for each in _callers(sharers))
        everyone = sum(each.ranks for each in sharers)
        owed = unseen * (everyone - inside) // everyone
        for n, each in enumerate(sharers):
            if each.is_in_call:
                levels[n] -= owed * each.ranks // inside
    return levels


def _callers(sharers: Sequence[Sharer]) -> list[Sharer]:
    return [each for each in sharers if each.is_in_call]


def _of_callers(sharers: Sequence[Sharer], levels: Sequence[int]) -> int:
    return sum(level for each, level in zip(sharers, levels, strict=True) if each.is_in_call)


def _spoken_for(sharers: Sequence[Sharer]) -> int:
    return sum(each.spoken_for for each in sharers)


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
