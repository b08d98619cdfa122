"""Dividing cores among ranks. A core is a tuple of its hardware threads."""

from collections import defaultdict
from collections.abc import Sequence

_Cores = tuple[tuple[int, ...], ...]


def runs(cores: Sequence[tuple[int, ...]], ranks: int) -> list[frozenset[int]]:
    """An even run of whole cores for each rank. With too few, ranks get a core's threads."""
    if ranks <= len(cores) or not cores:
        ends = [n * len(cores) // ranks for n in range(ranks + 1)]
        parts = (cores[ends[n] : ends[n + 1]] for n in range(ranks))
        return [frozenset(thread for core in part for thread in core) for part in parts]
    shares = []
    for place, core in enumerate(cores):
        here = (place + 1) * ranks // len(cores) - place * ranks // len(cores)
        for n in range(here):
            first, end = (each * len(core) // here for each in (n, n + 1))
            shares.append(frozenset(core[first : max(end, first + 1)]))
    return shares


def divide(usable: Sequence[_Cores], modest: Sequence[bool]) -> list[frozenset[int]]:
    """Give each rank some of its `usable` cores, so that none idles and few are shared.

    A `modest` rank takes one core, and more only if no other rank can use them.
    """
    groups: dict[tuple[_Cores, bool], list[int]] = defaultdict(list)
    for rank, key in enumerate(zip(usable, modest, strict=True)):
        groups[key].append(rank)
    keys, members = list(groups), list(groups.values())
    suitors: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for group, (cores, _) in enumerate(keys):
        for core in cores:
            suitors[core].append(group)

    # First a core for each rank. The sets nest, so the group with the least choice picks first.
    owned: list[set[tuple[int, ...]]] = [set() for _ in keys]
    left = set(suitors)
    for group in sorted(range(len(keys)), key=lambda group: (keys[group][1], len(keys[group][0]))):
        free = [core for core in keys[group][0] if core in left]
        if keys[group][1]:
            free.reverse()  # from the end, so that the others' runs stay whole
        free.sort(key=lambda core: len(suitors[core]))
        owned[group].update(free[: len(members[group])])
        left -= owned[group]
    for core in sorted((each for each in suitors if each in left), key=lambda c: len(suitors[c])):
        poorest = min(suitors[core], key=lambda g: (keys[g][1], len(owned[g]) / len(members[g])))
        owned[poorest].add(core)

    parts: dict[int, frozenset[int]] = {}
    for (cores, _), ranks, own in zip(keys, members, owned, strict=True):
        kept = [core for core in cores if core in own] if len(own) >= len(ranks) else cores
        parts.update(zip(ranks, runs(kept, len(ranks)), strict=True))
    return [parts[rank] for rank in range(len(usable))]
