"""The cyclic, block and nearest policies, and who else a policy puts on a rank's GPU."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rankmap._core.records import Assignment, Launch, PolicyPosition, VisibleGpus
from rankmap._core.text import count, ranges, seen_gpus
from rankmap._job.refusals import local_rank_of, place_among_all
from rankmap._placement import dealing, nearness
from rankmap._placement.nearness import Group, Nearness
from rankmap._placement.requests import NodeRequests, Request


class Numbering(NamedTuple):
    """A policy under which a rank's number alone gives its GPU, so that any rank can tell."""

    ranks_at: Callable[[int, int, int], range]  # given a GPU's place, the local size and the GPUs
    words: str  # as in "local rank 1 <words> 4 GPUs". It may name {local_size}
    words_for_groups: str  # where ranks take several GPUs each
    needs_local_size: bool = False

    def place_of(self, local_rank: int, local_size: int, gpus: int) -> int:
        size, places = max(local_size, local_rank + 1), range(gpus)
        return next(place for place in places if local_rank in self.ranks_at(place, size, gpus))


def _in_turn(place: int, local_size: int, gpus: int) -> range:
    return range(place, local_size, gpus)


def _in_blocks(place: int, local_size: int, gpus: int) -> range:
    if local_size <= gpus:
        return _in_turn(place, local_size, gpus)
    return range(math.ceil(place * local_size / gpus), math.ceil((place + 1) * local_size / gpus))


BY_NUMBER = {
    "cyclic": Numbering(_in_turn, "%", "in turn"),
    "block": Numbering(_in_blocks, "of {local_size}, in blocks over", "in blocks", True),
}


def by_number(policy: str, node: NodeRequests) -> dict[int, Assignment]:
    numbering = BY_NUMBER[policy]

    def rule(groups: Sequence[Group], ranks: Sequence[int]) -> list[int]:
        return [numbering.place_of(n, len(ranks), len(groups)) for n in range(len(ranks))]

    if any(request.gpus != 1 for request in node.requests):
        return _in_groups(node, rule, numbering.words_for_groups, numbering.needs_local_size)
    return {
        rank: request.fixed or by_local_rank(request.visible, node.launch_of(rank), policy)
        for rank, request in node.to_plan().items()
    }


def by_local_rank(visible: VisibleGpus, launch: Launch, policy: str = "cyclic") -> Assignment:
    """One rank's GPU under a policy that goes by number, whatever the other ranks see."""
    if not visible.gpus:
        return Assignment(reason=visible.origin)
    if launch.local_rank is None and len(visible.gpus) == 1:
        return visible.assign(visible.gpus, f"the only GPU {visible.origin}")
    numbering, local_rank, gpus = BY_NUMBER[policy], local_rank_of(launch), len(visible.gpus)
    if numbering.needs_local_size:
        place_among_all(launch, f"The {policy} policy")
    place = numbering.place_of(local_rank, launch.local_size, gpus)
    rule = numbering.words.format(local_size=launch.local_size)
    reason = f"local rank {local_rank} ({launch.source}) {rule} {seen_gpus(visible)}"
    mine = visible.assign([visible.gpus[place]], reason)
    return mine._replace(position=PolicyPosition(policy, place, gpus))


def _in_groups(
    node: NodeRequests, rule: dealing.Rule, how: str, needs_local_size: bool = False
) -> dict[int, Assignment]:
    """Apply a policy where some rank wants no GPU, or several. `how` names it in the reasons."""
    launch, own = node.launch, node.own
    size = launch.local_size if launch.exact else max(node.known) + 1
    if own.has_own_gpus and len(node.known) < size:
        size, rule = 0, _by_own_number  # the others see other GPUs
    elif own.gpus and len(own.visible.gpus) > 1 and own.gpus != len(own.visible.gpus):
        local_rank_of(launch)  # there is a choice to make, so it must be known
        if needs_local_size or own.gpus == "all":
            place_among_all(launch, "Dividing the GPUs in blocks")
    plan = dealing.deal(launch, node.with_imagined(size), Nearness(node.topology()), rule, how)
    return dealing.with_sharers(plan) if launch.exact and len(plan) == launch.local_size else plan


def _by_own_number(groups: Sequence[Group], ranks: Sequence[int]) -> list[int]:
    """For tasks that each see GPUs of their own. A binding may show several the same ones."""
    return [rank % len(groups) for rank in ranks]


def nearest(node: NodeRequests) -> dict[int, Assignment]:
    """Where the topology doesn't allow it, this is the cyclic policy."""
    if any(request.gpus != 1 for request in node.requests):
        return _nearest_groups(node)
    launch, known, visible = node.launch, node.known, node.own.visible
    plan = by_number("cyclic", node)
    movable = [rank for rank in known if plan[rank].gpu and not known[rank].fixed]
    if obstacle := _obstacle_to_nearest(node, known):
        for rank in movable:
            reason = f"{plan[rank].reason}; cyclic, not nearest, because {obstacle}"
            plan[rank] = plan[rank]._replace(reason=reason)
    elif visible.gpus:
        pinned = [request.cores.pinned for request in known.values()]
        ordinals = nearness.nearest(pinned, [node.own.near[gpu.uuid] for gpu in visible.gpus])
        for rank in movable:
            reason = (
                f"local rank {rank} ({launch.source}) on cores "
                f"{ranges(pinned[rank]) or 'of any kind'}: the nearest, at an even load, of "
                f"{count(len(visible.gpus), 'GPU')} {known[rank].visible.origin}"
            )
            position = PolicyPosition("nearest", ordinals[rank], len(visible.gpus))
            mine = visible.assign([visible.gpus[position.place]], reason)
            plan[rank] = mine._replace(position=position)
    return plan


def _nearest_groups(node: NodeRequests) -> dict[int, Assignment]:
    def rule(groups: Sequence[Group], ranks: Sequence[int]) -> list[int]:
        if obstacle:
            return [place % len(groups) for place in range(len(ranks))]
        cpus = node.known[ranks[0]].near
        return nearness.nearest(
            [node.known[rank].cores.pinned for rank in ranks],
            [frozenset().union(*(cpus[gpu.uuid] for gpu in group)) for group in groups],
        )

    # Ranks that see other GPUs are dealt apart, so their masks are no obstacle here.
    alike = {rank: each._replace(visible=node.own.visible) for rank, each in node.known.items()}
    obstacle = _obstacle_to_nearest(node, alike)
    how = f"cyclic, not nearest, because {obstacle}" if obstacle else "the nearest"
    return _in_groups(node, rule, how)


def _obstacle_to_nearest(node: NodeRequests, known: Mapping[int, Request]) -> str:
    if list(known) != list(range(node.launch.local_size)):
        return "comm lacks some of this node's ranks"
    if len({request.visible.gpus for request in known.values()}) > 1:
        return "the ranks have different masks"
    if not all(node.own.near.get(gpu.uuid) for gpu in node.own.visible.gpus):
        return "the GPUs' CPU affinity is unknown"
    if not any(request.cores.pinned for request in known.values()):
        return "the ranks aren't pinned to cores"
    return ""


def absent_on_gpu(
    position: PolicyPosition | None,
    launch: Launch,
    present: Sequence[int],
    readers: int,
    others: Sequence[int | None] = (),
) -> int:
    """How many of the node's ranks outside `present` may draw on this rank's GPU, at the most.

    `readers` of those present do. `others` has the places of the GPUs that share its memory, with
    None for one whose place is unknown.
    """
    absent = absent_on_node(launch, present)
    if not absent or position is None or launch.local_rank is None:
        return absent
    policy, place, gpus = position
    size = launch.local_size
    numbering = BY_NUMBER.get(policy)
    if numbering and numbering.place_of(launch.local_rank, size, gpus) != place:
        return absent  # the device was chosen for another rank, so the others' can't be told
    if numbering is None or None in others:  # all that is known is that the loads are even
        return max(0, min(absent, math.ceil(size / gpus) * (1 + len(others)) - readers))
    loads = [numbering.ranks_at(each, size, gpus) for each in (place, *others) if each is not None]
    return sum(len(ranks) - sum(rank in ranks for rank in set(present)) for ranks in loads)


def absent_on_node(launch: Launch, present: Sequence[int]) -> int:
    if launch.local_rank is None:
        return max(0, launch.local_size - len(present))
    return launch.local_size - len({rank for rank in present if 0 <= rank < launch.local_size})
