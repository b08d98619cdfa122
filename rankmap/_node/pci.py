"""Where a PCI device is attached, and which devices are ports on the node's fabric."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence

from rankmap._core import files
from rankmap._core.records import Gpu, Port, Site

DEVICES = "/sys/bus/pci/devices"
_ADDRESS = re.compile(r"([0-9a-f]{1,8}):([0-9a-f]{2}):([0-9a-f]{2})\.[0-7]")

# Boards whose firmware gives only a device's NUMA node. For each: the number of its cores, and in
# their order the buses that are wired to each equal run of them.
_BOARDS = {
    # Frontier, LUMI and Tioga. The figures are those of hwloc's pci-common.c.
    "HPE CRAY EX235A": (64, "d0-d1 d4-d6 c8-c9 cc-ce d8-d9 dc-de c0-c1 c4-c6"),
}
# For each fabric, the variable that holds a rank to a port. Both are read in MPI_Init.
VARIABLES = {"verbs": "UCX_NET_DEVICES", "cxi": "FI_CXI_DEVICE_NAME"}


def address_of(bus_id: str) -> str:
    """As sysfs spells it, or "" if it is no address."""
    found = _ADDRESS.fullmatch(bus_id.lower())
    return f"{int(found[1], 16):04x}:{bus_id.lower().partition(':')[2]}" if found else ""


def card_address(gpu: Gpu) -> str:
    """A partition has a function's number, but only its card is on the bus."""
    address = address_of(gpu.pci_bus_id)
    return f"{address[:-1]}0" if address and gpu.parent else address


def wired_to(board: str, address: str, online: frozenset[int]) -> frozenset[int]:
    """The threads that a known board wires a device to, or none."""
    cores, rows = _BOARDS.get(board.strip(), (0, ""))
    for place, buses in enumerate(rows.split()):
        if address.startswith("0000:") and buses[:2] <= address[5:7] <= buses[3:]:
            run = cores // len(rows.split())
            return frozenset(cpu for cpu in online if cpu % cores // run == place)
    return frozenset()


def near(address: str, online: frozenset[int]) -> frozenset[int]:
    """The threads near a device. None where the kernel doesn't know, and so names them all."""
    if not address:
        return frozenset()
    listed = online & files.cpu_list(f"{DEVICES}/{address}/local_cpulist")
    if wired := wired_to(files.read("/sys/class/dmi/id/board_name") or "", address, online):
        return wired
    return frozenset() if listed == online else listed


def site(folder: str, online: frozenset[int]) -> Site:
    """The site of the device that a folder of sysfs links to."""
    steps = os.path.realpath(folder).split("/")
    path = [step for step in steps if _ADDRESS.fullmatch(step) or re.match("pci[0-9a-f]{4}", step)]
    address = address_of(path[-1]) if path else ""
    return Site(near(address, online), tuple(path[:-1]), address)


def others_like(addresses: set[str]) -> list[str]:
    """The other devices of these ones' models. A device cgroup doesn't hide them here."""

    def model(address: str) -> tuple[str | None, ...]:
        return tuple(files.read(f"{DEVICES}/{address}/{name}") for name in ("device", "vendor"))

    models = {each for each in map(model, addresses) if all(each)}
    others = (name for name in files.names(DEVICES) if models and name not in addresses)
    return [address for address in others if model(address) in models]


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


def fabric_ports(online: frozenset[int]) -> tuple[Port, ...]:
    """The live node's ports."""
    found = []
    for name in files.names("/sys/class/cxi"):
        place = site(f"/sys/class/cxi/{name}/device", online)
        found.append((Port(name, "cxi", name, place), False))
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
            place = site(f"{folder}/device", online)
            found.append((Port(name, "verbs", f"{name}:{number}", place), is_ethernet))
    return of_the_fabric(found)
