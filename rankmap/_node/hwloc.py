"""A recording from hwloc's XML. What it says of the GPUs depends on how `lstopo` was built."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import permutations
from typing import NamedTuple
from xml.etree.ElementTree import Element

from rankmap import _vendors
from rankmap._core.records import Core, Gpu, GpuStatus, Node, Port, Reading, Site, Topology
from rankmap._node import hwloc_tree, pci
from rankmap._node.hwloc_tree import Part
from rankmap._node.recorded import MAX_GPUS, MAX_MEMORY, MAX_THREADS, Recording, made_up_uuid
from rankmap._vendors import Vendor

_GPU_CLASSES = (0x0300, 0x0302, 0x0380, 0x1200)  # VGA, 3D, other display, accelerator
_MOST_NODES = 1024  # the kernel's own limit
_MAY_BE_ETHERNET = (0x0200, 0x0280)
_ACTIVE = "4"  # a port's state
_SLINGSHOT = ((0x17DB, 0x0501), (0x1590, 0x0371))
_SIZE_KEY = re.compile(r"(GlobalMemory|(?<!Visible)VRAM)Size$")

_SiteOf = Callable[[Part], Site]


class _Found(NamedTuple):
    """A GPU: its PCI device, or in a file with none its OS device, and all its OS devices."""

    part: Part
    devices: list[Part]
    tile: str = ""  # its number, if it is a tile of the last GPU before it that is none

    def info(self, key: str) -> str:
        return next(filter(None, (each.info.get(key) for each in (*self.devices, self.part))), "")

    def number(self, prefix: str) -> int | None:
        names = (_numbered(prefix, each) for each in self.devices)
        return next((number for number in names if number is not None), None)


def read(text: str) -> Recording:
    """The node that a file describes, with all of its memory free. A fault is a ValueError."""
    root = hwloc_tree.parse(text)
    version = hwloc_tree.number(root.get("version", "1").partition(".")[0], "its format version")
    if version > 3:
        raise ValueError(f"its format is {version}, newer than the 3 that this release reads")
    if (top := root.find("object")) is None:
        raise ValueError("it is XML, but not hwloc's: it has no objects")
    machine = Part(top, None)
    parts = list(machine.walk())
    cores = _cores(parts)
    online = frozenset(thread for core in cores for thread in core.threads)
    cpuset = (online & (machine.threads("allowed_cpuset") or online)) or online
    board = machine.info.get("DMIBoardName", "")
    site_of = partial(_site, board, online)

    vendor, found = _gpus(parts)
    gpus = _identities(vendor, found)
    sites = {gpu.uuid: site_of(each.part) for gpu, each in zip(gpus, found, strict=True)}
    sizes = [_size(each, vendor) for each in found]
    ram = sum(part.number("local_memory") for part in parts if _is_ram(part))
    ram = min(ram or machine.number("local_memory"), MAX_MEMORY)
    nics = _ports(parts, site_of)
    return Recording(
        node=Node(gpus, kind=vendor.kind),
        order=tuple(_order([each.number(vendor.signs.runtime_device) for each in found])),
        memory=tuple(Reading("", size, size, 0, "simulated") if size else None for size in sizes),
        status=tuple(GpuStatus(cpus=site.cpus) for site in sites.values()),
        host=(Reading("host 0", ram, ram, 0, "simulated RAM", "ram"),) if ram else (),
        topology=Topology(cores, cpuset, sites, nics, _links(root, parts, found, list(sites))),
        unsized=frozenset(place for place, size in enumerate(sizes) if not size),
        has_unsized_host=not ram,
    )


def _cores(parts: Sequence[Part]) -> tuple[Core, ...]:
    """The online cores, each with its socket and its NUMA node."""
    nodes = [part for part in parts if part.type == "NUMANode"]
    if len(nodes) > _MOST_NODES:
        raise ValueError(f"it has more than the limit of {_MOST_NODES} NUMA nodes")
    homes = {
        thread: node.number("os_index")
        for node in sorted(nodes, key=lambda node: len(node.near))[::-1]  # the narrowest wins
        for thread in node.near
    }
    online = parts[0].threads("online_cpuset")  # format 1 keeps the offline ones
    threads: dict[Part, set[int]] = defaultdict(set)
    for part in parts:
        if part.type == "PU" and (not online or part.number("os_index") in online):
            threads[part.nearest("Core") or part].add(part.number("os_index"))
    every = [thread for each in threads.values() for thread in each]
    if not every:
        raise ValueError("it is XML, but not hwloc's: it has no PU objects")
    if len(set(every)) < len(every) or max(every) >= MAX_THREADS:
        raise ValueError(f"a PU's os_index is repeated, or is not below {MAX_THREADS:,}")
    packages = [part for part in parts if part.type in ("Package", "Socket")]
    sockets = {each: n for n, each in enumerate(packages)}  # os_index may be missing or repeated
    if len({each.get("os_index") for each in packages} - {None}) == len(packages):
        sockets = {each: each.number("os_index") for each in packages}
    cores = []
    for part, own in threads.items():
        package = part.nearest("Package", "Socket")
        socket = sockets[package] if package else 0
        cores.append(Core(socket, homes.get(min(own), 0), tuple(sorted(own))))
    return tuple(sorted(cores))


def _site(board: str, online: frozenset[int], part: Part) -> Site:
    bridges = [each for each in part.above() if each.type == "Bridge"][::-1]
    names = (each.get("pci_busid") or f"pci{each.get('bridge_pci', '')}" for each in bridges)
    near = pci.wired_to(board, part.address, online) or (part.near & online)
    return Site(near, tuple(name[:100] for name in names), part.address)


def _is_ram(part: Part) -> bool:
    """A GPU's memory can be a NUMA node too: one with no cores, or with that subtype."""
    return part.type == "NUMANode" and bool(part.near) and part.get("subtype") != "GPUMemory"


def _numbered(prefix: str, device: Part) -> int | None:
    found = prefix and re.fullmatch(f"{prefix}([0-9]{{1,9}})", device.name)
    return int(found[1]) if found else None


def _named(prefix: str, devices: Sequence[Part]) -> list[Part]:
    """Those whose name is a number after `prefix`."""
    return [device for device in devices if _numbered(prefix, device) is not None]


def _order(numbers: Sequence[int | None]) -> list[int]:
    """Places by these numbers if all have one, or else as they are."""
    known = [number for number in numbers if number is not None]
    if len(known) < len(numbers):
        return list(range(len(numbers)))
    return sorted(range(len(known)), key=known.__getitem__)


def _gpus(parts: Sequence[Part]) -> tuple[Vendor, list[_Found]]:
    """The vendor that the node is for, and its GPUs as its tool lists them."""
    offers = [(vendor, list(_of_vendor(vendor, parts))) for vendor in _vendors.by_precedence()]

    def evidence(offer: tuple[Vendor, list[_Found]]) -> tuple[bool, bool, bool]:
        # A card that only drives a screen may sit beside another vendor's accelerators.
        cards = [each for each in offer[1] if not _is_integrated(each, offer[0])]
        return any(each.part.pci_ids[0] != 0x0300 for each in cards), bool(cards), bool(offer[1])

    vendor, found = max(offers, key=evidence)
    found.sort(key=lambda each: each.part.address.rjust(16, "0"))
    order = _order([each.number(vendor.signs.tool_device) for each in found])
    found = [found[place] for place in order]
    if vendor.signs.tiles:
        found = [each for card in found for each in _with_tiles(card, vendor)]
    if len(found) > MAX_GPUS:
        raise ValueError(f"it has more than the limit of {MAX_GPUS} GPUs")
    return vendor, found


def _is_integrated(found: _Found, vendor: Vendor) -> bool:
    return bool(found.part.address) and found.part.address == vendor.signs.integrated_at


def _with_tiles(card: _Found, vendor: Vendor) -> list[_Found]:
    """A card's tiles are side by side in it, or inside its one device, or known by its model."""
    listed = _named(vendor.signs.tool_device, card.part.children)
    if len(listed) > 1:
        card = card._replace(devices=[])
        tiles = [[device] for device in listed]
    else:
        tiles = [[inner] for device in listed or card.devices for inner in device.children]
        if not tiles and not listed:
            tiles = [[] for _ in range(vendor.signs.tiles.get(card.part.pci_ids[2], 0))]
    found = (_Found(card.part, devices, str(number)) for number, devices in enumerate(tiles))
    return [card, *found] if len(tiles) > 1 else [card]


def _of_vendor(vendor: Vendor, parts: Sequence[Part]) -> Iterator[_Found]:
    signs = vendor.signs
    for part in parts:
        kind, maker, model = part.pci_ids if part.type == "PCIDev" else (0, 0, 0)
        if kind in _GPU_CLASSES and maker == signs.pci_vendor and model not in signs.display_chips:
            listed = _named(signs.tool_device, part.children)
            if len(listed) > 1 and not signs.tiles:  # partitions
                yield from (_Found(part, [device]) for device in listed)
            elif listed or not signs.tiles or model in signs.tiles:
                yield _Found(part, [*listed, *part.children])
    # `lstopo --filter pci:none` leaves the OS devices, with nothing to say which are one GPU.
    loose = [part for part in parts if part.type == "OSDev" and not part.nearest("PCIDev")]
    for prefix in (signs.tool_device, signs.runtime_device):
        if named := _named(prefix, loose):
            yield from (_Found(part, [part]) for part in named)
            return


def _identities(vendor: Vendor, found: Sequence[_Found]) -> tuple[Gpu, ...]:
    gpus: dict[str, Gpu] = {}
    cards: list[Gpu] = []
    for index, each in enumerate(found):
        uuid = f"GPU-{each.info(vendor.signs.uuid_key).removeprefix('GPU-')}"
        if uuid in gpus or not re.fullmatch(r"GPU-[0-9a-fA-F-]{8,40}", uuid):
            uuid = made_up_uuid(index)
        if uuid in gpus:
            raise ValueError(f"two GPUs have the UUID {uuid}")
        name = each.info(vendor.signs.name_key) or each.info("PCIDevice")
        name = name or f"{vendor.labels.brand} device {each.part.pci_ids[2]:04x}"
        if each.tile:
            tile = cards[-1]._replace(uuid=uuid, parent=cards[-1].uuid, instance=each.tile)
            gpus[uuid] = vendor.completed(tile)
            continue
        bus_id = each.part.address.upper().rjust(16, "0") if each.part.address else ""
        gpu = Gpu(vendor.kind, len(cards), uuid, name, bus_id)
        inside = _is_integrated(each, vendor)
        model = each.part.pci_ids[2] if vendor.signs.tiles else 0
        gpus[uuid] = gpu._replace(unified=inside, integrated=inside, model=model)
        cards.append(gpus[uuid])
    return tuple(gpus.values())


def _size(found: _Found, vendor: Vendor) -> int:
    for key, value in (entry for device in found.devices for entry in device.info.items()):
        if _SIZE_KEY.search(key) or key in vendor.signs.size_keys:
            kib = hwloc_tree.number(value.removesuffix("KiB"), repr(key[:40]))
            return min(kib << 10, MAX_MEMORY)
    return 0


def _ports(parts: Sequence[Part], site_of: _SiteOf) -> tuple[Port, ...]:
    """The ports on the fabric: InfiniBand's and the like, and Slingshot's."""
    found, up = [], set()
    for part in parts:
        if part.type != "OSDev" or not part.parent:
            continue
        card = part.parent if part.parent.type == "PCIDev" else part
        name = part.name[:1000]
        states = {
            int(key[4:-5]): value
            for key, value in part.info.items()
            if re.fullmatch("Port[0-9]{1,3}State", key)
        }
        if states or "NodeGUID" in part.info or _is_openfabrics(part):
            number = min(states, key=lambda each: (states[each] != _ACTIVE, each), default=1)
            has_lid = part.info.get(f"Port{number}LID", "0x0").strip("0x") != ""
            port = Port(name, "verbs", f"{name}:{number}", site_of(card))
            found.append((port, card.pci_ids[0] in _MAY_BE_ETHERNET and not has_lid))
            if states.get(number) == _ACTIVE:
                up.add(port)
        elif part.get("subtype") == "Slingshot" or card.pci_ids[1:] in _SLINGSHOT:
            # Only a recent hwloc lists cxi0. The interface, hsn0 or hsi0, usually has its number.
            beside = card.children if card is not part else part.parent.children
            if name.startswith("cxi") or not any(d.name.startswith("cxi") for d in beside):
                handle = "cxi" + re.sub(r"^\D*", "", name)
                found.append((Port(name, "cxi", handle, site_of(card)), False))
    if len(found) > MAX_GPUS:
        raise ValueError(f"it has more than the limit of {MAX_GPUS} ports")
    # A port may have been down only when the file was made, so that just settles a card's twins.
    cabled = {port.site.address[:-1] for port in up} - {""}
    return pci.of_the_fabric(
        pair for pair in found if pair[0] in up or pair[0].site.address[:-1] not in cabled
    )


def _is_openfabrics(device: Part) -> bool:
    """Formats 1 and 2 number the types of OS devices, and format 3 makes them bits."""
    kind, is_storage = device.get("osdev_type", ""), device.name.startswith(("dax", "pmem", "mem"))
    return kind in ("32", "48") or (kind == "3" and not is_storage)


def _links(
    root: Element, parts: Sequence[Part], found: Sequence[_Found], uuids: Sequence[str]
) -> dict[tuple[str, str], int]:
    """`Topology.links`, from the matrices of bandwidths. A hive in common counts as 1."""
    owners = {
        part.get("gp_index"): uuid
        for each, uuid in zip(found, uuids, strict=True)
        for part in (each.part, *each.devices)
    }
    switches = {part.get("gp_index") for part in parts if part.type == "PCIDev"} - set(owners)
    direct: Counter[tuple[str, str]] = Counter()
    to_switches: Counter[str] = Counter()
    for one, other, speed in hwloc_tree.bandwidths(root):
        if one in owners and other in owners:
            direct[owners[one], owners[other]] = speed
        elif one in owners and other in switches:
            to_switches[owners[one]] += speed
    hives = [each.info("XGMIHiveID").strip("0") for each in found]
    links = {}
    for (a, a_hive), (b, b_hive) in permutations(zip(uuids, hives, strict=True), 2):
        if speed := max(direct[a, b], direct[b, a]) + min(to_switches[a], to_switches[b]):
            links[a, b] = speed
        elif a_hive and a_hive == b_hive:
            links[a, b] = 1
    return links
