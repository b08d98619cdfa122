"""The topology policy: every rank's GPUs, cores and port. docs/placement.md has it in words."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from rankmap._core.records import Assignment, Launch, PolicyPosition, Site, Topology
from rankmap._core.text import cpu_list, plain
from rankmap._job.refusals import place_among_all
from rankmap._placement import dealing
from rankmap._placement.nearness import Group, Nearness, choose_ports, nearest
from rankmap._placement.requests import NodeRequests


class _Spot(NamedTuple):
    """What a rank's cores and port depend on."""

    sites: tuple[Site, ...]  # its GPUs'
    cpuset: frozenset[int]


def plan(node: NodeRequests) -> dict[int, Assignment]:
    """The scheduler may have given each task a cpuset or GPUs of its own, and it keeps to those.

    If some ranks aren't in the call, this one can only guess that from its own.
    """
    launch, ranks, topology = node.launch, node.everyone(), node.topology()
    me, nearness = place_among_all(launch, "The topology policy"), Nearness(topology)
    knows_all = len(node.known) == len(ranks)
    if knows_all:
        has_own_cpuset = len({each.topology.cpuset for each in ranks.values()}) > 1
        has_own_gpus = len({each.visible.gpus for each in ranks.values()} - {()}) > 1
    else:
        has_own_cpuset, has_own_gpus = bool(topology.job_cpuset), node.own.has_own_gpus
        if has_own_gpus:
            ranks = {me: node.own}

    def rule(groups: Sequence[Group], members: Sequence[int]) -> Sequence[int]:
        if has_own_cpuset and knows_all:
            cpusets = [ranks[rank].topology.cpuset for rank in members]
            return nearest(cpusets, [topology.site(group[0]).cpus for group in groups])
        if has_own_gpus and not knows_all:
            return [me % len(groups)]  # a binding may show several tasks the same GPUs
        cpuset = topology.job_cpuset if has_own_cpuset else topology.cpuset
        places = nearness.spread(groups, len(members), cpuset)
        if (
            has_own_cpuset
            and me in members
            and (run := _own_run(topology, len(members))) is not None
        ):
            places[members.index(me)] = places[run]
        return places

    how = f"of {launch.local_size}, by the node's topology"
    dealt = dealing.deal(launch, ranks, nearness, rule, how, in_node_order=True)
    spots = {
        rank: _Spot(tuple(map(topology.site, mine.gpus)), ranks[rank].topology.cpuset)
        for rank, mine in dealt.items()
    }
    if knows_all or not (has_own_cpuset or has_own_gpus):
        dealt = dealing.with_sharers(dealt)
    else:
        dealt = {me: dealt[me]}
        spots = _imagined(topology, launch, spots[me], has_own_cpuset)
    given = dict(zip(spots, _cores(topology, nearness, list(spots.values())), strict=True))
    if has_own_cpuset and not knows_all:
        (given[me],) = _cores(topology, nearness, [spots[me]])

    remarks = ["it keeps to its own cpuset"] if has_own_cpuset else []
    if has_own_gpus:
        remarks.append("it keeps to its own GPUs")
    # A rank that went by its own cpuset or GPUs can't be sure what the others did.
    if not remarks and all(each.gpus == 1 for each in ranks.values()):
        for rank, mine in dealt.items():
            if mine.gpu and not ranks[rank].fixed:
                gpus = ranks[rank].visible.gpus
                position = PolicyPosition("topology", gpus.index(mine.gpu), len(gpus))
                dealt[rank] = mine._replace(position=position)
    return _completed(dealt, topology, spots, given, remarks)


def _completed(
    dealt: Mapping[int, Assignment],
    topology: Topology,
    spots: Mapping[int, _Spot],
    given: Mapping[int, frozenset[int]],
    remarks: Sequence[str],
) -> dict[int, Assignment]:
    """Add each rank's cores, its port, and the words for both."""
    sites = [spot.sites[0] if spot.sites else Site(given[rank]) for rank, spot in spots.items()]
    nics = dict(zip(spots, choose_ports(topology, sites), strict=True))
    firsts = {thread: core.threads[0] for core in topology.cores for thread in core.threads}
    plan = {}
    for rank, mine in dealt.items():
        cpus, port = given[rank], nics[rank]
        words = [mine.reason, f"cores {cpu_list(cpus)}", *remarks]
        if mine.gpu and all(cpus.isdisjoint(site.cpus or cpus) for site in spots[rank].sites):
            words[1] += ", since its cpuset has none near the GPU"
        if port:
            words.append(f"port {plain(port.name)}")
        plan[rank] = mine._replace(
            reason="; ".join(words),
            cores=cpus,
            whole_cores=len({firsts[cpu] for cpu in cpus}),
            port=port,
            is_placed=True,
        )
    return plan


def _own_run(topology: Topology, ranks: int) -> int | None:
    """Where the tasks' cpusets cut the job's into equal runs, the place of this one's."""
    job = topology.within(topology.job_cpuset)
    runs = [] if topology.may_be_shared or len(job) % ranks else dealing.runs(job, ranks)
    return runs.index(topology.cpuset) if topology.cpuset in runs else None


def _imagined(
    topology: Topology, launch: Launch, own: _Spot, has_own_cpuset: bool
) -> dict[int, _Spot]:
    """Spots, with this rank's among them, that give it cores which no unseen rank takes."""
    me, size = launch.local_rank or 0, launch.local_size
    node = sorted({*topology.sites.values(), *topology.unlisted}, key=lambda site: site.address)
    if not has_own_cpuset:  # a GPU with no core in the job's cpuset is probably another job's
        node = [site for site in node if not site.cpus or site.cpus & own.cpuset]
    if own.sites and set(own.sites) <= set(node):
        others, step = [site for site in node if site not in own.sites], len(own.sites)
        groups = [own.sites, *(tuple(others[n : n + step]) for n in range(0, len(others), step))]
        groups.sort(key=lambda group: min(site.address for site in group))
        each = -(-size // len(groups))
        spots = [own._replace(sites=group) for group in groups for _ in range(each)]
        mine = groups.index(own.sites) * each + me % each
        return {me if place == mine else -1 - place: spot for place, spot in enumerate(spots)}
    return dict.fromkeys(range(size), own)


def _cores(topology: Topology, nearness: Nearness, spots: list[_Spot]) -> list[frozenset[int]]:
    """Each rank's cores: from those near its GPUs, or else on their sockets, or else any."""

    @cache
    def usable(spot: _Spot) -> tuple[tuple[int, ...], ...]:
        near = frozenset().union(*(site.cpus or spot.cpuset for site in spot.sites))
        sockets = nearness.sockets(near)
        beside = frozenset(t for c in topology.cores if c.socket in sockets for t in c.threads)
        return topology.within(near & spot.cpuset or beside & spot.cpuset or spot.cpuset)

    return dealing.divide([usable(spot) for spot in spots], [not spot.sites for spot in spots])
