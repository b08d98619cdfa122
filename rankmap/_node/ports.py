"""Which of a node's ports are its fabric's, and which one each rank gets."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from rankmap._core import files
from rankmap._core.records import Port
from rankmap._node import cpus, pci

# Both are read in MPI_Init.
VARIABLES = {"verbs": "UCX_NET_DEVICES", "cxi": "FI_CXI_DEVICE_NAME"}


def of_the_fabric(ports: Iterable[tuple[Port, bool]]) -> tuple[Port, ...]:
    """Each comes with whether it is Ethernet. Those are the fabric only if there's no other."""
    ordered = sorted(ports, key=lambda pair: (len(pair[0].name), pair[0].name))
    fast = tuple(port for port, is_ethernet in ordered if not is_ethernet)
    return fast or tuple(port for port, _ in ordered)


def named_in(env: Mapping[str, str], ports: Sequence[Port]) -> Port | None:
    """The first port that a rank's own variable holds it to."""
    for fabric, variable in VARIABLES.items():
        for entry in env.get(variable, "").split(","):
            for port in ports:
                if port.fabric == fabric and port.handle.split(":")[0] == entry.split(":")[0]:
                    return port
    return None


def fabric_ports() -> tuple[Port, ...]:
    return of_the_fabric(_ports(cpus.online_threads()))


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
