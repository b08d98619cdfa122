"""The topology policy: every rank's GPUs, cores and port. docs/placement.md has it in words."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from rankmap._core.records import Assignment, Launch, PolicyPosition, Site, Topology
from rankmap._core.text import cpu_list, plain
from rankmap._rules import cores, dealing, policies, ports
from rankmap._rules.nearness import Group, Nearness
from rankmap._rules.rank_facts import RankFacts


class _Seat(NamedTuple):
    """What a rank's cores and port depend on."""

    sites: tuple[Site, ...]  # its GPUs'
    cpuset: frozenset[int]


def plan(
    launch: Launch, ranks: Mapping[int, RankFacts], knows_all: bool, topology: Topology
) -> dict[int, Assignment]:
    """Unless it `knows_all`, the other ranks' facts are only copies of this one's."""
    me, nearness = policies.place_among_all(launch, "The topology policy"), Nearness(topology)
    own = ranks[me]
    if knows_all:
        has_own_cpuset = len({facts.topology.cpuset for facts in ranks.values()}) > 1
        has_own_gpus = len({facts.visible.gpus for facts in ranks.values()} - {()}) > 1
    else:
        has_own_cpuset, has_own_gpus = bool(topology.job_cpuset), own.has_own_gpus
        ranks = {me: own} if has_own_gpus else ranks

    def rule(groups: Sequence[Group], members: Sequence[int]) -> Sequence[int]:
        if has_own_cpuset and knows_all:
            cpusets = [ranks[rank].topology.cpuset for rank in members]
            return policies.nearest(cpusets, [topology.site(group[0]).cpus for group in groups])
        if has_own_gpus and not knows_all:
            return [me % len(groups)]  # a binding may show several tasks the same GPUs
        cpuset = topology.job_cpuset if has_own_cpuset else topology.cpuset
        places = nearness.spread(groups, len(members), cpuset)
        if has_own_cpuset and me in members and (tile := _tile(topology, len(members))) is not None:
            places[members.index(me)] = places[tile]
        return places

    how = f"of {launch.local_size}, by the node's topology"
    dealt = dealing.deal(launch, ranks, nearness, rule, how, in_node_order=True)
    seats = {
        rank: _Seat(tuple(map(topology.site, mine.gpus)), ranks[rank].topology.cpuset)
        for rank, mine in dealt.items()
    }
    if knows_all or not (has_own_cpuset or has_own_gpus):
        dealt = dealing.with_sharers(dealt)
    else:
        dealt = {me: dealt[me]}
        seats = _imagined(topology, launch, seats[me], has_own_cpuset)
    remarks = [
        *["it keeps to its own cpuset"] * has_own_cpuset,
        *["it keeps to its own GPUs"] * has_own_gpus,
    ]
    given = dict(zip(seats, _cores(topology, nearness, list(seats.values())), strict=True))
    if has_own_cpuset and not knows_all:
        (given[me],) = _cores(topology, nearness, [seats[me]])
    sites = [seat.sites[0] if seat.sites else Site(given[rank]) for rank, seat in seats.items()]
    nics = dict(zip(seats, ports.choose(topology, sites), strict=True))
    # A rank that went by its cpuset can't be sure what the others did.
    is_even = not (has_own_gpus or has_own_cpuset) and all(
        facts.gpus == 1 for facts in ranks.values()
    )
    firsts = {thread: core.threads[0] for core in topology.cores for thread in core.threads}
    for rank, mine in dealt.items():
        cpus, port = given[rank], nics[rank]
        near = frozenset().union(*(site.cpus or cpus for site in seats[rank].sites))
        far = ", since its cpuset has none near the GPU" if mine.gpu and not near & cpus else ""
        parts = [mine.reason, f"cores {cpu_list(cpus)}{far}", *remarks]
        parts += [f"port {plain(port.name)}"] if port else []
        position = mine.position
        if is_even and mine.gpu and not ranks[rank].fixed:
            position = PolicyPosition("topology", mine.ordinal, len(ranks[rank].visible.gpus))
        dealt[rank] = mine._replace(
            reason="; ".join(parts),
            position=position,
            cores=cpus,
            whole_cores=len({firsts[cpu] for cpu in cpus}),
            port=port,
            is_placed=True,
        )
    return dealt


def _tile(topology: Topology, ranks: int) -> int | None:
    """Where the tasks' cpusets cut the job's into equal runs, the place of this one's."""
    job = topology.within(topology.job_cpuset)
    tiles = [] if topology.may_be_shared or len(job) % ranks else cores.runs(job, ranks)
    return tiles.index(topology.cpuset) if topology.cpuset in tiles else None


def _imagined(
    topology: Topology, launch: Launch, own: _Seat, has_own_cpuset: bool
) -> dict[int, _Seat]:
    """Seats, with this rank's among them, that give it cores which no unseen rank takes."""
    me, size = launch.local_rank or 0, launch.local_size
    node = sorted({*topology.sites.values(), *topology.unlisted}, key=lambda site: site.address)
    if not has_own_cpuset:  # a GPU with no core in the job's cpuset is probably another job's
        node = [site for site in node if not site.cpus or site.cpus & own.cpuset]
    if own.sites and set(own.sites) <= set(node):
        others, step = [site for site in node if site not in own.sites], len(own.sites)
        groups = [own.sites, *(tuple(others[n : n + step]) for n in range(0, len(others), step))]
        groups.sort(key=lambda group: min(site.address for site in group))
        each = -(-size // len(groups))
        seats = [own._replace(sites=group) for group in groups for _ in range(each)]
        mine = groups.index(own.sites) * each + me % each
        return {me if place == mine else -1 - place: seat for place, seat in enumerate(seats)}
    return dict.fromkeys(range(size), own)


def _cores(topology: Topology, nearness: Nearness, seats: list[_Seat]) -> list[frozenset[int]]:
    @cache
    def usable(seat: _Seat) -> tuple[tuple[int, ...], ...]:
        near = frozenset().union(*(site.cpus or seat.cpuset for site in seat.sites))
        sockets = nearness.sockets(near)
        beside = frozenset(t for c in topology.cores if c.socket in sockets for t in c.threads)
        return topology.within(near & seat.cpuset or beside & seat.cpuset or seat.cpuset)

    return cores.divide([usable(seat) for seat in seats], [not seat.sites for seat in seats])
