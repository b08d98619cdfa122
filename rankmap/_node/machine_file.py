"""Recordings as JSON files. docs/testing.md has the format."""

import json
import re
from itertools import count
from typing import Any

from rankmap import _vendors
from rankmap._core import files
from rankmap._core.fields import Field
from rankmap._core.records import Core, Gpu, GpuStatus, Kind, Node, Port, Reading, Site, Topology
from rankmap._node import pci
from rankmap._node.recorded import MAX_GPUS, MAX_THREADS, Recording

FORMAT = "rankmap-machine"
VERSION = 1
MAX_LIMITS = 12
_HOST_KINDS: dict[Kind, str] = {
    "ram": "RAM",
    "cgroup": "cgroup",
    "grant": "scheduler's grant",
    "rlimit": "process limit",
}

_BARE_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


def save(recording: Recording, path: str) -> None:
    text = json.dumps(_to_document(recording), indent=2)
    # A node's lists of cores would otherwise take thousands of lines.
    text = re.sub(r"\[\n[0-9,\s]+\]", lambda numbers: json.dumps(json.loads(numbers[0])), text)
    files.write_whole(path, f"{text}\n".encode())


def _to_document(recording: Recording) -> dict[str, Any]:
    """A key that version 1 gained later is written only where its default would be wrong."""
    node, disk = recording.node, recording.disk
    gpus = zip(node.gpus, recording.memory, recording.status, strict=True)
    document: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "driver": node.driver,
        "fault": node.fault,
        "lost": list(node.lost),
        "mps": recording.sharing_daemon,
        "order": list(recording.order),
        "gpus": [
            {
                **_identity(gpu),
                "exclusive": status.exclusive,
                "cpus": sorted(status.cpus),
                "memory": reading and _figures(reading),
            }
            for gpu, reading, status in gpus
        ],
        "host": [
            _figures(limit) | ({} if limit.kind == _usual_kind(depth) else {"kind": limit.kind})
            for depth, limit in enumerate(recording.host[:MAX_LIMITS])
        ],
        "disk": disk and {**_figures(disk), "network": disk.kind == "network"},
    }
    if disk and disk.kind == "tmpfs":
        document["disk"]["tmpfs"] = True
    for card in recording.cards:
        places = [place for place, gpu in enumerate(node.gpus) if gpu.uuid in card.spans]
        document.setdefault("cards", []).append({**_figures(card), "gpus": places})
    for place in recording.unsized:
        document["gpus"][place]["unsized"] = True
    for entry in document["gpus"]:
        if capability := recording.capabilities.get(entry["physical_index"]):
            entry["capability"] = dict(zip(("major", "minor"), capability, strict=True))
    if node.tiles_are_devices is not None:
        document["tiles_are_devices"] = node.tiles_are_devices
    if recording.has_unsized_host:
        document["unsized_host"] = True
    if recording.topology:
        _add_topology(document, recording.topology, node.gpus)
    return document


def _figures(reading: Reading) -> dict[str, Any]:
    # Sources are left out: the paths of cgroups and scratch folders often hold user names.
    doubt = {"doubt": reading.doubt} if reading.doubt else {}
    return {"total": reading.total, "free": reading.free, "used": reading.used, **doubt}


def _identity(gpu: Gpu) -> dict[str, Any]:
    fields = gpu._asdict()
    del fields["tile"]  # its vendor reads that from `instance`
    if gpu.integrated == gpu.unified:
        del fields["integrated"]
    if not gpu.model:
        del fields["model"]
    return fields


def _add_topology(document: dict[str, Any], topology: Topology, gpus: tuple[Gpu, ...]) -> None:
    """Add the cores, the ports and the links, and to each GPU's entry its site."""
    for entry, gpu in zip(document["gpus"], gpus, strict=True):
        entry.update(cpus=sorted(topology.site(gpu).cpus), bridges=topology.site(gpu).bridges)
    places = {gpu.uuid: place for place, gpu in enumerate(gpus)}
    document["topology"] = {
        "cores": [core._asdict() for core in topology.cores],
        "cpuset": sorted(topology.cpuset),
        "ports": [
            {
                "name": name,
                "fabric": fabric,
                "handle": handle,
                "pci_bus_id": site.address,
                "cpus": sorted(site.cpus),
                "bridges": site.bridges,
            }
            for name, fabric, handle, site in topology.ports
        ],
        "links": [
            {"from": places[one], "to": places[other], "speed": speed}
            for (one, other), speed in topology.links.items()
            if places[one] < places[other]
        ],
    }


def _usual_kind(depth: int) -> Kind:
    return "cgroup" if depth else "ram"


def from_document(value: Any) -> Recording:
    """The recording in a parsed file. Any fault in it is a ValueError."""
    document = Field(value)
    document["format"].word([FORMAT])
    version = document["version"].number()
    if version > VERSION:
        raise ValueError(
            f"its format version is {version}, newer than the {VERSION} that this release reads; "
            "upgrade rankmap"
        )
    if version != VERSION:
        raise document["version"].wrong("a format version")

    entries = document["gpus"].items(MAX_GPUS)
    gpus = tuple(_gpu(entry) for entry in entries)
    order = tuple(place.number(len(gpus) - 1) for place in document["order"].items(len(gpus)))
    if len({gpu.uuid for gpu in gpus}) < len(gpus) or len(set(order)) < len(order):
        raise ValueError("a GPU appears twice, in gpus or in order")
    lost = tuple(index.number() for index in document["lost"].items(MAX_GPUS))
    node = _node(gpus, document["driver"].text(), lost, document["fault"].text())
    disk, flat = document["disk"], document.get("tiles_are_devices", None)
    return Recording(
        node=node if flat.value is None else node._replace(tiles_are_devices=flat.flag()),
        order=order,
        memory=tuple(
            None if entry["memory"].value is None else _reading(entry["memory"], "", "simulated")
            for entry in entries
        ),
        status=tuple(GpuStatus(each["exclusive"].flag(), _cpus(each["cpus"])) for each in entries),
        sharing_daemon=document["mps"].flag(),
        host=tuple(map(_host_limit, count(), document["host"].items(MAX_LIMITS))),
        disk=None if disk.value is None else _disk(disk),
        cards=tuple(_card(card, gpus) for card in document.get("cards", []).items(MAX_GPUS)),
        topology=_topology(document.get("topology", None), entries, gpus),
        unsized=frozenset(n for n, gpu in enumerate(entries) if gpu.get("unsized", False).flag()),
        has_unsized_host=document.get("unsized_host", False).flag(),
        capabilities={
            gpu.physical_index: (field["major"].number(), field["minor"].number())
            for gpu, entry in zip(gpus, entries, strict=True)
            if (field := entry.get("capability", None)).value is not None
        },
    )


def _reading(field: Field, key: str, source: str, kind: Kind = "gpu") -> Reading:
    total = field["total"].number()
    free, used = field["free"].number(total), field["used"].number(total)
    return Reading(key, total, free, used, source, kind, doubt=field.get("doubt", "").text())


def _cpus(cpus: Field) -> frozenset[int]:
    return frozenset(cpu.number() for cpu in cpus.items(MAX_THREADS))


def _site(entry: Field) -> Site:
    bridges = tuple(bridge.text() for bridge in entry.get("bridges", []).items(200))
    return Site(_cpus(entry["cpus"]), bridges, entry["pci_bus_id"].text())


def _topology(field: Field, entries: list[Field], gpus: tuple[Gpu, ...]) -> Topology | None:
    """`entries` are the GPUs' objects in the document, which hold their sites."""
    if field.value is None:
        return None
    cores = sorted(
        Core(core["socket"].number(), core["numa"].number(), tuple(sorted(_cpus(core["threads"]))))
        for core in field["cores"].items(MAX_THREADS)
    )
    threads = [thread for core in cores for thread in core.threads]
    if len(set(threads)) < len(threads) or not all(core.threads for core in cores):
        raise ValueError("in topology.cores, a thread appears twice or a core has none")
    if not (cpuset := _cpus(field["cpuset"]).intersection(threads)):
        raise ValueError("topology.cpuset has none of the threads of topology.cores")
    ports = []
    for port in field["ports"].items(MAX_GPUS):
        site = _site(port)
        name, fabric = port["name"].name(), port["fabric"].word(pci.VARIABLES)
        ports.append(Port(name, fabric, port["handle"].text(), site))
    links = {}
    for link in field["links"].items(MAX_GPUS**2):
        one, other = (gpus[link[end].number(len(gpus) - 1)].uuid for end in ("from", "to"))
        links[one, other] = links[other, one] = link["speed"].number(1 << 40)
    sites = {gpu.uuid: _site(entry) for gpu, entry in zip(gpus, entries, strict=True)}
    return Topology(tuple(cores), cpuset, sites, tuple(ports), links)


def _node(gpus: tuple[Gpu, ...], driver: str, lost: tuple[int, ...], fault: str) -> Node:
    """The format has no field for the vendor, which a node with no GPU shows only by its driver."""
    brands = (each.kind for each in _vendors.VENDORS if driver.startswith(each.labels.brand))
    vendor = _vendors.of(gpus[0].kind if gpus else next(brands, ""))
    return Node(gpus, driver, lost, fault, vendor.kind, vendor.release_of(driver))


def _card(card: Field, gpus: tuple[Gpu, ...]) -> Reading:
    places = [place.number(len(gpus) - 1) for place in card["gpus"].items(len(gpus))]
    reading = _reading(card, f"card {places}", "its whole card, simulated")
    return reading._replace(spans=tuple(gpus[place].uuid for place in places))


def _host_limit(depth: int, limit: Field) -> Reading:
    allowed: list[Kind] = list(_HOST_KINDS) if depth else ["ram"]  # the RAM comes first
    kind = limit.get("kind", _usual_kind(depth)).word(allowed)
    number = f" {depth}" if depth else ""
    return _reading(limit, f"host {depth}", f"simulated {_HOST_KINDS[kind]}{number}", kind)


def _disk(disk: Field) -> Reading:
    kind: Kind = "network" if disk["network"].flag() else "disk"
    if disk.get("tmpfs", False).flag():
        return _reading(disk, "disk", "simulated disk (a tmpfs)", "tmpfs")
    return _reading(disk, "disk", "simulated disk", kind)


def _gpu(entry: Field) -> Gpu:
    kind = entry["kind"].word(vendor.kind for vendor in _vendors.VENDORS)
    prefixes = sorted({each for vendor in _vendors.VENDORS for each in vendor.labels.uuid_prefixes})
    uuid = entry["uuid"].text()
    if not (uuid.startswith(tuple(prefixes)) or _BARE_UUID.fullmatch(uuid)):
        raise entry["uuid"].wrong(f"a UUID that starts with {' or '.join(prefixes)}")
    gpu = Gpu(
        kind=kind,
        physical_index=entry["physical_index"].number(),
        uuid=uuid,
        name=entry["name"].name(),
        pci_bus_id=entry["pci_bus_id"].text(),
        unified=entry["unified"].flag(),
        parent=entry["parent"].text(),
        instance=entry["instance"].text(),
        integrated=entry.get("integrated", entry["unified"].value).flag(),
        model=entry.get("model", 0).number(),
    )
    return _vendors.of(kind).completed(gpu)
