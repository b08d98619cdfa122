"""Dealing out a node's GPUs where a rank's number alone doesn't say which it gets.

That is so under the topology policy, and wherever a rank wants none or several.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, cycle, islice

from rankmap._core.errors import NoDeviceError
from rankmap._core.records import Assignment, Gpu, GpuCount, Launch, VisibleGpus
from rankmap._core.text import count
from rankmap._rules.nearness import Group, Nearness
from rankmap._rules.rank_facts import RankFacts

# Given like groups of GPUs and the local ranks that see them, the place of each rank's group.
Rule = Callable[[Sequence[Group], Sequence[int]], Sequence[int]]


def deal(
    launch: Launch,
    ranks: Mapping[int, RankFacts],
    nearness: Nearness,
    rule: Rule,
    how: str,
    in_node_order: bool = False,
) -> dict[int, Assignment]:
    """Ranks that see the same GPUs divide them. `how` names the rule in the reasons."""
    plan = {}
    rivals: dict[tuple[Gpu, ...], list[int]] = defaultdict(list)
    for rank, facts in sorted(ranks.items()):
        if facts.gpus == 0:
            plan[rank] = Assignment(None, 0, "it asked for no GPU", abstains=True)
        elif facts.visible.gpus:
            rivals[facts.visible.gpus].append(rank)
        else:
            plan[rank] = Assignment(None, 0, facts.visible.origin)
        _refuse_too_many(rank, facts.gpus, facts.visible)
    for gpus, members in rivals.items():
        sizes = _sizes([ranks[rank].gpus for rank in members], len(gpus))
        order = nearness.in_node_order(gpus) if in_node_order else gpus
        ordinals = {gpu.uuid: ordinal for ordinal, gpu in enumerate(gpus)}
        dealt = dict(zip(members, _groups(order, sizes, members, nearness, rule), strict=True))
        _make_way(dealt, {rank: fixed.gpus for rank in dealt if (fixed := ranks[rank].fixed)})
        for rank, group in dealt.items():
            (gpu, ordinal), *further = ((gpu, ordinals[gpu.uuid]) for gpu in group)
            reason = (
                f"local rank {rank} ({launch.source}), {how}: "
                f"{len(group)} of {count(len(gpus), 'GPU')} {ranks[rank].visible.origin}"
            )
            plan[rank] = Assignment(gpu, ordinal, reason, further=tuple(further))
    return {rank: ranks[rank].fixed or plan[rank] for rank in sorted(plan)}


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
        has = f"sees {count(len(visible.gpus), 'GPU')} {visible.origin}"
        raise NoDeviceError(
            f"Local rank {rank} asks for {wanted} GPUs, but "
            f"{f'it {has}' if visible.gpus else visible.origin}.\n"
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
    whole, rest = divmod(len(gpus), sizes[0])
    if len(set(sizes)) == 1 and (not rest or len(sizes) <= whole):
        groups = nearness.groups(gpus, [sizes[0]] * whole)[:whole]
        return [groups[place] for place in rule(groups, members)]
    # The groups can't tile the node. Dealt in turn, they still keep the loads within one.
    first_round = [n for n, end in zip(sizes, accumulate(sizes), strict=True) if end <= len(gpus)]
    ring = cycle(gpu for group in nearness.groups(gpus, first_round) for gpu in group)
    return [tuple(islice(ring, size)) for size in sizes]
