"""Which of a node's ports are its fabric's, and which one each rank gets."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from rankmap._core.records import Port, Site, Topology
from rankmap._rules.nearness import Nearness

# Both are read in MPI_Init.
VARIABLES = {"verbs": "UCX_NET_DEVICES", "cxi": "FI_CXI_DEVICE_NAME"}


def of_the_fabric(ports: Iterable[tuple[Port, bool]]) -> tuple[Port, ...]:
    """Each comes with whether it is Ethernet. Those are the fabric only if there's no other."""
    ordered = sorted(ports, key=lambda pair: (len(pair[0].name), pair[0].name))
    fast = tuple(port for port, is_ethernet in ordered if not is_ethernet)
    return fast or tuple(port for port, _ in ordered)


def choose(topology: Topology, sites: Sequence[Site]) -> list[Port | None]:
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


def named_in(env: Mapping[str, str], ports: Sequence[Port]) -> Port | None:
    """The first port that a rank's own variable holds it to."""
    for fabric, variable in VARIABLES.items():
        for entry in env.get(variable, "").split(","):
            for port in ports:
                if port.fabric == fabric and port.handle.split(":")[0] == entry.split(":")[0]:
                    return port
    return None
