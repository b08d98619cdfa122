"""The live node's cores and fabric ports."""

from collections.abc import Iterator

from rankmap._core import files
from rankmap._core.records import Core, Launch, Port, Topology
from rankmap._machine import cpus, cpusets, pci
from rankmap._rules import ports

_NODES = "/sys/devices/system/node"


def cores_and_cpuset(launch: Launch | None) -> Topology:
    online = cpus.online()
    nodes = {
        thread: node
        for node in reversed(files.numbered_names(_NODES, "node"))
        for thread in files.cpu_list(f"{_NODES}/node{node}/cpulist")
    }
    cores = [
        Core(
            files.number(f"{cpus.FOLDER}/cpu{threads[0]}/topology/physical_package_id") or 0,
            nodes.get(threads[0], 0),
            threads,
        )
        for threads in cpus.by_core(online)
    ]
    return cpusets.read(online, launch)._replace(cores=tuple(sorted(cores)))


def fabric_ports() -> tuple[Port, ...]:
    return ports.of_the_fabric(_ports(cpus.online()))


def _ports(online: frozenset[int]) -> Iterator[tuple[Port, bool]]:
    for name in files.names("/sys/class/cxi"):
        yield Port(name, "cxi", name, pci.site(f"/sys/class/cxi/{name}/device", online)), False
    for name in files.names("/sys/class/infiniband"):
        folder = f"/sys/class/infiniband/{name}"
        # A rank that is held to a port that is down fails in MPI_Init.
        up = [
            ("Ethernet" in (files.read(f"{folder}/ports/{number}/link_layer") or ""), number)
            for number in files.numbered_names(f"{folder}/ports")
            if (files.read(f"{folder}/ports/{number}/state") or "4").startswith(("4", "5"))
        ]
        if up:
            is_ethernet, number = min(up)
            site = pci.site(f"{folder}/device", online)
            yield Port(name, "verbs", f"{name}:{number}", site), is_ethernet
