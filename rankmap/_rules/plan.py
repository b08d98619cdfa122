"""The plan of a node: every rank's GPU and cores. `bind`, `exec` and `check` all go by it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from rankmap._core.records import Assignment, Cores, Launch, PolicyPosition, Topology
from rankmap._core.text import count, ranges
from rankmap._rules import policies
from rankmap._rules.cores import runs
from rankmap._rules.launchers import local_rank_of
from rankmap._rules.rank_facts import RankFacts


def plan_node(policy: str, launch: Launch, known: Mapping[int, RankFacts]) -> dict[int, Assignment]:
    """Every rank's assignment, by local rank. `launch` is that of one of the `known` ranks.

    Where the launcher counts more ranks than are known, those are taken to be like that one.
    """
    own = known[launch.local_rank or 0]
    usual = next((known[rank].gpus for rank in sorted(known) if known[rank].gpus), 0)
    assumed = own._replace(fixed=None, wants_cores=False, gpus=usual)
    ranks = {**dict.fromkeys(range(launch.local_size if launch.exact else 0), assumed), **known}

    if policy == "topology":
        from rankmap._rules import whole_node  # the other policies don't wait for this

        knows_all = len(known) == len(ranks)
        return whole_node.plan(launch, ranks, knows_all, _joined(own, known))
    if any(facts.gpus != 1 for facts in known.values()):
        plan = _in_groups(policy, launch, known, assumed)
    elif policy == "nearest":
        plan = _nearest(launch, known, ranks)
    else:
        plan = _by_local_rank(policy, launch, ranks)
    if not any(facts.wants_cores for facts in known.values()):
        return plan
    if own.wants_cores and plan[launch.local_rank or 0].gpu:
        local_rank_of(launch)  # ranks that can't be told apart would all get the same cores
    # Cores this few may be the launcher's gift to one rank, and then unknown ranks have others.
    has_own_cores = len(own.cores.threads) * launch.local_size <= own.cores.total
    rivals = known if has_own_cores else {rank: ranks[rank] for rank in ranks if rank in plan}
    parts = _divide_cores(plan, rivals)
    return {rank: plan[rank]._replace(cores=parts.get(rank, frozenset())) for rank in plan}


def _joined(own: RankFacts, known: Mapping[int, RankFacts]) -> Topology:
    """This rank's topology, with the GPUs that only other ranks can see."""
    sites, links = dict(own.topology.sites), dict(own.topology.links)
    for facts in known.values():
        sites.update(facts.topology.sites)
        links.update(facts.topology.links)
    return own.topology._replace(sites=sites, links=links)


def _in_groups(
    policy: str, launch: Launch, known: Mapping[int, RankFacts], assumed: RankFacts
) -> dict[int, Assignment]:
    """Apply a policy where some rank wants no GPU, or several."""
    from rankmap._rules import dealing, nearness

    own = known[launch.local_rank or 0]
    size = launch.local_size if launch.exact else max(known) + 1
    if own.has_own_gpus and len(known) < size:
        size = 0  # the others see other GPUs
    elif own.gpus and own.gpus != len(own.visible.gpus) > 1:
        local_rank_of(launch)
        if policy == "block" or own.gpus == "all":
            policies.place_among_all(launch, "Dividing the GPUs in blocks")
    ranks = {**dict.fromkeys(range(size), assumed), **known}
    how = "in blocks" if policy == "block" else "in turn"
    if policy == "nearest":
        seeing = {n: facts._replace(visible=own.visible) for n, facts in known.items()}
        near = [own.near.get(gpu.uuid, frozenset()) for gpu in own.visible.gpus]
        obstacle = _obstacle_to_nearest(launch, seeing, near)
        policy = "cyclic" if obstacle else policy
        how = f"cyclic, not nearest, because {obstacle}" if obstacle else "the nearest"

    def rule(groups: Sequence[nearness.Group], members: Sequence[int]) -> list[int]:
        if policy != "nearest":
            if not size:  # a binding may show several tasks the same GPUs
                return [rank % len(groups) for rank in members]
            numbers = range(len(members))
            return [policies.ordinal_for(policy, n, len(members), len(groups)) for n in numbers]
        cpus = ranks[members[0]].near
        return policies.nearest(
            [ranks[rank].cores.pinned for rank in members],
            [frozenset().union(*(cpus[gpu.uuid] for gpu in group)) for group in groups],
        )

    plan = dealing.deal(launch, ranks, nearness.Nearness(_joined(own, known)), rule, how)
    return dealing.with_sharers(plan) if launch.exact and len(plan) == launch.local_size else plan


def _by_local_rank(
    policy: str, launch: Launch, ranks: Mapping[int, RankFacts]
) -> dict[int, Assignment]:
    def launch_of(rank: int) -> Launch:
        return launch if launch.local_rank is None else launch._replace(local_rank=rank)

    return {
        rank: facts.fixed or policies.by_local_rank(facts.visible, launch_of(rank), policy)
        for rank, facts in ranks.items()
    }


def _nearest(
    launch: Launch, known: Mapping[int, RankFacts], ranks: Mapping[int, RankFacts]
) -> dict[int, Assignment]:
    """Apply the nearest policy, or the cyclic one where the topology doesn't allow it."""
    own = known[launch.local_rank or 0]
    gpus = own.visible.gpus
    near = [own.near.get(gpu.uuid, frozenset()) for gpu in gpus]
    plan = _by_local_rank("cyclic", launch, ranks)
    movable = [rank for rank in plan if plan[rank].gpu and not ranks[rank].fixed]
    if obstacle := _obstacle_to_nearest(launch, known, near):
        for rank in movable:
            reason = f"{plan[rank].reason}; cyclic, not nearest, because {obstacle}"
            plan[rank] = plan[rank]._replace(reason=reason)
    elif gpus:
        pinned = [known[rank].cores.pinned for rank in range(launch.local_size)]
        ordinals = policies.nearest(pinned, near)
        for rank in movable:
            reason = (
                f"local rank {rank} ({launch.source}) on cores "
                f"{ranges(pinned[rank]) or 'of any kind'}: the nearest, at an even load, of "
                f"{count(len(gpus), 'GPU')} {known[rank].visible.origin}"
            )
            position = PolicyPosition("nearest", ordinals[rank], len(gpus))
            plan[rank] = Assignment(gpus[position.place], position.place, reason, position)
    return plan


def _obstacle_to_nearest(
    launch: Launch, known: Mapping[int, RankFacts], near: Sequence[frozenset[int]]
) -> str:
    if sorted(known) != list(range(launch.local_size)):
        return "comm lacks some of this node's ranks"
    if len({facts.visible.gpus for facts in known.values()}) > 1:
        return "the ranks have different masks"
    if not all(near):
        return "the GPUs' CPU affinity is unknown"
    if not any(facts.cores.pinned for facts in known.values()):
        return "the ranks aren't pinned to cores"
    return ""


def _divide_cores(
    plan: Mapping[int, Assignment], ranks: Mapping[int, RankFacts]
) -> dict[int, frozenset[int]]:
    """Ranks with the same usable cores get a run of them each, in the order of their ranks."""
    rivals: dict[tuple[tuple[int, ...], ...], list[int]] = defaultdict(list)
    for rank, facts in sorted(ranks.items()):
        near = frozenset().union(*(facts.near.get(gpu.uuid, ()) for gpu in plan[rank].gpus))
        usable = tuple(core for core in facts.cores.given if not near.isdisjoint(core))
        rivals[usable or facts.cores.given].append(rank)
    return {
        rank: part
        for cores, group in rivals.items()
        for rank, part in zip(group, runs(cores, len(group)), strict=True)
        if ranks[rank].wants_cores and plan[rank].gpu
    }


def pinned_in_order(facts: RankFacts, ranks: int) -> list[RankFacts]:
    """Imagine ranks that a launcher pinned to equal runs of the GPUs' cores, socket by socket."""
    domains = sorted(filter(None, set(facts.near.values())), key=sorted)
    near = frozenset().union(*domains)
    if near <= {thread for core in facts.topology.cores for thread in core.threads}:
        near &= facts.topology.cpuset
        cores = facts.topology.within(near)
    else:  # the driver knows cores that the topology doesn't
        cores = tuple(dict.fromkeys((cpu,) for domain in domains for cpu in sorted(domain)))
    each = len(cores) // ranks
    if not each:
        return [facts] * ranks
    starts = (rank * len(cores) // ranks for rank in range(ranks))
    return [facts._replace(cores=Cores(cores[n : n + each], len(near))) for n in starts]
