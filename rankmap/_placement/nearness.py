"""How close a node's parts are to each other, and which GPUs belong together."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import combinations

from rankmap._core.records import Gpu, Port, Site, Topology

Group = tuple[Gpu, ...]
_MOST_TO_IMPROVE = 64  # GPUs; trying swaps takes the cube of their number


class Nearness:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._places = {t: n for n, core in enumerate(topology.cores) for t in core.threads}
        self._homes = cache(self._find_homes)

    def _find_homes(self, cpus: frozenset[int]) -> tuple[frozenset[int], frozenset[int], int]:
        """The sockets and the NUMA nodes of these threads, and the place of their first core."""
        places = {self._places[cpu] for cpu in cpus if cpu in self._places}
        cores = [self._topology.cores[place] for place in places]
        sockets, nodes = frozenset(c.socket for c in cores), frozenset(c.numa for c in cores)
        return sockets, nodes, min(places, default=0)

    def sockets(self, cpus: frozenset[int]) -> frozenset[int]:
        return self._homes(cpus)[0]

    def between(self, one: Site, other: Site) -> int:
        """Higher is nearer: by the deepest PCI bridge in common, then NUMA node, then socket."""
        depth = sum(a == b for a, b in zip(one.bridges, other.bridges, strict=False))
        (sockets, nodes, _), (their_sockets, their_nodes, _) = map(
            self._homes, (one.cpus, other.cpus)
        )
        return 4 * depth + 2 * bool(nodes & their_nodes) + bool(sockets & their_sockets)

    def in_node_order(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        def place(gpu: Gpu) -> tuple[object, ...]:
            site = self._topology.site(gpu)
            return self._homes(site.cpus)[2], site.bridges, gpu.physical_index, gpu.instance

        return sorted(gpus, key=place)

    def _bond(self, one: Gpu, other: Gpu) -> int:
        """Parts of one card outweigh any link, and a link outweighs any place on the bus."""
        topology = self._topology
        link = topology.links.get((one.uuid, other.uuid), 0)
        is_one_card = (one.card) == (other.card)
        return (is_one_card << 60) + (link << 16) + self.between(*map(topology.site, (one, other)))

    def groups(self, gpus: Sequence[Gpu], sizes: Sequence[int]) -> list[Group]:
        """Groups of these sizes, each as well linked as can be, and then the rest one by one."""
        sizes = [*sizes, *[1] * (len(gpus) - sum(sizes))]
        if max(sizes) == 1:
            return [(gpu,) for gpu in gpus]
        bond = cache(lambda a, b: self._bond(gpus[a], gpus[b]) if a != b else 0)
        left, groups = list(range(len(gpus))), []
        for size in sizes:
            group, pull = [left.pop(0)], dict.fromkeys(left, 0)
            while len(group) < size:
                for each in left:
                    pull[each] += bond(group[-1], each)
                group.append(max(left, key=pull.__getitem__))
                left.remove(group[-1])
            groups.append(group)

        def gain(group: list[int], out: int, new: int) -> int:
            return sum(bond(each, new) - bond(each, out) for each in group if each != out)

        is_improving = len(gpus) <= _MOST_TO_IMPROVE
        while is_improving:
            is_improving = False
            for one, other in combinations(groups, 2):
                for i, j in ((i, j) for i in range(len(one)) for j in range(len(other))):
                    if gain(one, one[i], other[j]) + gain(other, other[j], one[i]) > 0:
                        one[i], other[j], is_improving = other[j], one[i], True
        for size in set(sizes):  # like groups go back into the order of their first GPUs
            like = iter(sorted(sorted(group) for group in groups if len(group) == size))
            groups = [next(like) if len(group) == size else group for group in groups]
        return [tuple(gpus[each] for each in group) for group in groups]

    def spread(self, groups: Sequence[Group], ranks: int, cpuset: frozenset[int]) -> list[int]:
        """Each rank's group: in order, with even loads, and the odd ranks far from each other."""
        topology = self._topology
        each, odd = divmod(ranks, len(groups))
        near = [topology.site(group[0]).cpus or cpuset for group in groups]
        cores = {cpus: len(topology.within(cpus & cpuset)) for cpus in set(near)}
        load = Counter({cpus: each * number for cpus, number in Counter(near).items()})
        paths = []
        for (gpu, *_), cpus in zip(groups, near, strict=True):
            steps = *self._homes(cpus)[:2], cpus, *topology.site(gpu).bridges, gpu.parent
            paths.append([steps[: depth + 1] for depth in range(len(steps))])
        taken: Counter[object] = Counter()

        def cost(place: int) -> tuple[object, ...]:
            cpus, crowd = near[place], [taken[step] for step in paths[place]]
            is_full = load[cpus] >= cores[cpus]
            return not cores[cpus], is_full, crowd[:3], sum(crowd)

        left = list(range(len(groups)))
        for _ in range(odd):
            left.remove(best := min(left, key=cost))
            taken.update(paths[best])
            load[near[best]] += 1
        light = set(left)
        return [place for place in range(len(groups)) for _ in range(each + (place not in light))]


def nearest(ranks: Sequence[frozenset[int]], gpus: Sequence[frozenset[int]]) -> list[int]:
    """Give each rank a GPU: loads within one of each other, and as few far cores as that allows.

    This is a minimum-cost flow. Each new rank takes the cheapest chain of moves that ends on a
    GPU with the lowest load.
    """
    places = range(len(gpus))
    cost = [
        # Distance outweighs everything; the cyclic choice breaks ties.
        [
            1000 * len(cpus - near) // max(len(cpus), 1) * (len(ranks) + 1)
            + (gpu != rank % len(gpus))
            for gpu, near in enumerate(gpus)
        ]
        for rank, cpus in enumerate(ranks)
    ]
    placed: list[int] = []
    for rank in range(len(ranks)):
        price = list(cost[rank])
        arrival = [rank] * len(gpus)
        improved = True
        while improved:
            improved = False
            for other, old in enumerate(placed):
                for new in places:
                    moved = price[old] + cost[other][new] - cost[other][old]
                    if moved < price[new]:
                        price[new], arrival[new], improved = moved, other, True
        _, _, gpu = min((placed.count(gpu), price[gpu], gpu) for gpu in places)
        while (other := arrival[gpu]) != rank:
            placed[other], gpu = gpu, placed[other]
        placed.append(gpu)
    return placed


def choose_ports(topology: Topology, sites: Sequence[Site]) -> list[Port | None]:
    """For each rank's site, one of the nearest ports, with the load spread among equals."""
    ports, nearness = topology.ports, Nearness(topology)
    if not ports:
        return [None] * len(sites)
    nearest = {}
    for site in set(sites):
        scores = [nearness.between(site, port.site) for port in ports]
        nearest[site] = [place for place, score in enumerate(scores) if score == max(scores)]
    loads: Counter[int] = Counter()
    chosen = {}
    for rank in sorted(range(len(sites)), key=lambda rank: len(nearest[sites[rank]])):
        chosen[rank] = min(nearest[sites[rank]], key=loads.__getitem__)
        loads[chosen[rank]] += 1
    return [ports[chosen[rank]] for rank in range(len(sites))]
