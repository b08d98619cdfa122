"""Dealing out a node's GPUs where a rank's number alone doesn't say which it gets, and its cores.

The first is so under the topology policy, and wherever a rank wants no GPU or several. A core is a
tuple of its hardware threads.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, cycle, islice
from typing import NamedTuple

from rankmap._core.errors import NoDeviceError
from rankmap._core.records import ABSTAINS, Assignment, Cores, Gpu, GpuCount, Launch, VisibleGpus
from rankmap._core.text import count, seen_gpus
from rankmap._placement.nearness import Group, Nearness
from rankmap._placement.requests import Request

# Given like groups of GPUs and the local ranks that see them, the place of each rank's group.
Rule = Callable[[Sequence[Group], Sequence[int]], Sequence[int]]


def deal(
    launch: Launch,
    ranks: Mapping[int, Request],
    nearness: Nearness,
    rule: Rule,
    how: str,
    in_node_order: bool = False,
) -> dict[int, Assignment]:
    """Ranks that see the same GPUs divide them. `how` names the rule in the reasons."""
    plan = {rank: without_gpus(request) for rank, request in ranks.items()}
    for gpus, sizes in counts(ranks).items():
        order = nearness.in_node_order(gpus) if in_node_order else gpus
        groups = _groups(order, list(sizes.values()), list(sizes), nearness, rule)
        dealt = dict(zip(sizes, groups, strict=True))
        _make_way(dealt, {rank: fixed.gpus for rank in dealt if (fixed := ranks[rank].fixed)})
        for rank, group in dealt.items():
            reason = (
                f"local rank {rank} ({launch.source}), {how}: "
                f"{len(group)} of {count(len(gpus), 'GPU')} {ranks[rank].visible.origin}"
            )
            plan[rank] = ranks[rank].visible.assign(group, reason)
    return {rank: ranks[rank].fixed or plan[rank] for rank in sorted(plan)}


def without_gpus(request: Request) -> Assignment:
    return ABSTAINS if request.gpus == 0 else Assignment(reason=request.visible.origin)


def counts(ranks: Mapping[int, Request]) -> dict[Group, dict[int, int]]:
    """For each set of GPUs that some ranks see, how many each of those ranks gets."""
    rivals: dict[Group, dict[int, GpuCount]] = defaultdict(dict)
    for rank, request in sorted(ranks.items()):
        _refuse_too_many(rank, request.gpus, request.visible)
        if request.gpus and request.visible.gpus:
            rivals[request.visible.gpus][rank] = request.gpus
    return {
        gpus: dict(zip(wanted, _sizes(list(wanted.values()), len(gpus)), strict=True))
        for gpus, wanted in rivals.items()
    }


def _make_way(dealt: dict[int, Group], fixed: Mapping[int, Group]) -> None:
    """A rank that was dealt a fixed rank's GPUs takes those that were dealt to that one."""
    for rank, held in fixed.items():
        if set(dealt[rank]) != set(held) and len(dealt[rank]) == len(held):
            rivals = (n for n in dealt if n not in fixed and set(dealt[n]) == set(held))
            if (other := next(rivals, None)) is not None:
                dealt[rank], dealt[other] = dealt[other], dealt[rank]


def with_sharers(plan: Mapping[int, Assignment]) -> dict[int, Assignment]:
    """Tell each rank who is on which GPU. The plan must hold all of the node's ranks."""
    ranks: dict[str, list[int]] = defaultdict(list)
    for rank, mine in plan.items():
        for gpu in mine.gpus:
            ranks[gpu.uuid].append(rank)
    sharers = {uuid: tuple(members) for uuid, members in ranks.items()}
    return {rank: mine._replace(sharers=sharers) for rank, mine in plan.items()}


def _refuse_too_many(rank: int, wanted: GpuCount, visible: VisibleGpus) -> None:
    if wanted != "all" and wanted > max(1, len(visible.gpus)):
        cause = visible.origin
        if visible.gpus:
            cause = f"it sees {seen_gpus(visible)}"
        raise NoDeviceError(
            f"Local rank {rank} asks for {wanted} GPUs, but {cause}.\n"
            'Ask for fewer or for "all", or get more from the scheduler.'
        )


def _sizes(wanted: Sequence[GpuCount], gpus: int) -> list[int]:
    """The ranks that want all divide what the others leave, at least one each."""
    takers = wanted.count("all")
    left = max(takers, gpus - sum(each for each in wanted if each != "all"))
    parts = (left // takers + (n < left % takers) for n in range(takers))
    return [next(parts) if each == "all" else each for each in wanted]


def _groups(
    gpus: Sequence[Gpu], sizes: list[int], members: list[int], nearness: Nearness, rule: Rule
) -> list[Group]:
    """The GPUs of each of `members`, which take `sizes` of them."""
    whole, rest = divmod(len(gpus), sizes[0])
    if len(set(sizes)) == 1 and (not rest or len(sizes) <= whole):
        groups = nearness.groups(gpus, [sizes[0]] * whole)[:whole]
        return [groups[place] for place in rule(groups, members)]
    # The groups can't tile the node. Dealt in turn, they still keep the loads within one.
    first_round = [n for n, end in zip(sizes, accumulate(sizes), strict=True) if end <= len(gpus)]
    ring = cycle(gpu for group in nearness.groups(gpus, first_round) for gpu in group)
    return [tuple(islice(ring, size)) for size in sizes]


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
