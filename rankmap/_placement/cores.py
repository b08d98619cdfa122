"""Dividing cores among ranks. A core is a tuple of its hardware threads."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rankmap._core.records import Assignment, Cores
from rankmap._placement.requests import Request

_Cores = tuple[tuple[int, ...], ...]


class _Group(NamedTuple):
    """Ranks that can use the same cores."""

    usable: _Cores
    is_modest: bool
    ranks: list[int]
    owned: set[tuple[int, ...]]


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
    alike: dict[tuple[_Cores, bool], list[int]] = defaultdict(list)
    for rank, key in enumerate(zip(usable, modest, strict=True)):
        alike[key].append(rank)
    groups = [_Group(*key, ranks, set()) for key, ranks in alike.items()]
    takers: dict[tuple[int, ...], list[_Group]] = defaultdict(list)
    for group in groups:
        for core in group.usable:
            takers[core].append(group)

    # First a core for each rank. The sets nest, so the group with the least choice picks first.
    left = set(takers)
    for group in sorted(groups, key=lambda group: (group.is_modest, len(group.usable))):
        free = [core for core in group.usable if core in left]
        if group.is_modest:
            free.reverse()  # from the end, so that the others' runs stay whole
        free.sort(key=lambda core: len(takers[core]))
        group.owned.update(free[: len(group.ranks)])
        left -= group.owned
    # Then each of the rest goes to the group that has the fewest for each rank.
    for core in sorted((each for each in takers if each in left), key=lambda c: len(takers[c])):
        poorest = min(takers[core], key=lambda g: (g.is_modest, len(g.owned) / len(g.ranks)))
        poorest.owned.add(core)

    parts: dict[int, frozenset[int]] = {}
    for group in groups:
        kept = [core for core in group.usable if core in group.owned]
        cores = kept if len(kept) >= len(group.ranks) else group.usable
        parts.update(zip(group.ranks, runs(cores, len(group.ranks)), strict=True))
    return [parts[rank] for rank in range(len(usable))]


def near_their_gpus(
    plan: Mapping[int, Assignment], ranks: Mapping[int, Request]
) -> dict[int, frozenset[int]]:
    """Ranks with the same usable cores get a run of them each, in the order of their ranks."""
    rivals: dict[tuple[tuple[int, ...], ...], list[int]] = defaultdict(list)
    for rank, request in sorted(ranks.items()):
        near = frozenset().union(*(request.near.get(gpu.uuid, ()) for gpu in plan[rank].gpus))
        usable = tuple(core for core in request.cores.given if not near.isdisjoint(core))
        rivals[usable or request.cores.given].append(rank)
    return {
        rank: part
        for cores, group in rivals.items()
        for rank, part in zip(group, runs(cores, len(group)), strict=True)
        if ranks[rank].wants_cores and plan[rank].gpu
    }


def pinned_in_order(request: Request, ranks: int) -> list[Request]:
    """Imagine ranks that a launcher pinned to equal runs of the GPUs' cores, socket by socket."""
    domains = sorted(filter(None, set(request.near.values())), key=sorted)
    near = frozenset().union(*domains)
    if near <= {thread for core in request.topology.cores for thread in core.threads}:
        near &= request.topology.cpuset
        cores = request.topology.within(near)
    else:  # the driver knows cores that the topology doesn't
        cores = tuple(dict.fromkeys((cpu,) for domain in domains for cpu in sorted(domain)))
    each = len(cores) // ranks
    if not each:
        return [request] * ranks
    starts = (rank * len(cores) // ranks for rank in range(ranks))
    return [request._replace(cores=Cores(cores[n : n + each], len(near))) for n in starts]
