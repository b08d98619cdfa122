"""How Intel's driver orders its devices and reads its mask (execution_environment.cpp).

A node lists each card, and after it its tiles if it has several. A tile's `instance` is its number.
A card that a mask leaves only some of its tiles has those there, as in "0+2".
"""

import re
from collections.abc import Collection, Mapping, Sequence

from rankmap._core.records import Gpu, Node
from rankmap._vendors.masks import c_integer

MASK = "ZE_AFFINITY_MASK"
HIERARCHY = "ZE_FLAT_DEVICE_HIERARCHY"
LEGACY_SYSMAN = "ZES_ENABLE_SYSMAN"
SELECTOR = "ONEAPI_DEVICE_SELECTOR"
BUS_ORDER = "ZE_ENABLE_PCI_ID_DEVICE_ORDER"
# Ponte Vecchio's PCI ids, with the tiles that each has.
PONTE_VECCHIO = {
    **dict.fromkeys((0x0BD4, 0x0BD5, 0x0BD6, 0x0BD7, 0x0BD8, 0x0B69), 2),
    **dict.fromkeys((0x0BD0, 0x0BD9, 0x0BDA, 0x0BDB, 0x0B6E), 1),
}


def tiles_of(node: Node, gpu: Gpu) -> tuple[Gpu, ...]:
    """The tiles that a device is made of. There are none if it is a tile, or a plain card."""
    every = (tile for tile in node.gpus if tile.parent == gpu.uuid and not gpu.parent)
    return tuple(t for t in every if not gpu.instance or t.instance in gpu.instance.split("+"))


def tiles_or_itself(node: Node, gpu: Gpu) -> tuple[Gpu, ...]:
    return tiles_of(node, gpu) or (gpu,)


def mask_of(env: Mapping[str, str]) -> str | None:
    return None if env.get(MASK, "") in ("", "default") else env[MASK]


def names_a_hierarchy(env: Mapping[str, str]) -> bool:
    return env.get(HIERARCHY) in ("COMPOSITE", "FLAT", "COMBINED")


def is_flat(node: Node, env: Mapping[str, str]) -> bool:
    """Whether tiles are the devices. By default they are on Ponte Vecchio."""
    if names_a_hierarchy(env):
        return env[HIERARCHY] != "COMPOSITE"
    if node.tiles_are_devices is not None:
        return node.tiles_are_devices
    first = node.gpus[0]
    return first.model in PONTE_VECCHIO if first.model else bool(tiles_of(node, first))


def cards_in_order(node: Node, env: Mapping[str, str]) -> list[Gpu]:
    by_bus = re.match(r"\s*[+-]?0*[1-9]", env.get(BUS_ORDER, ""))
    cards = [gpu for gpu in node.gpus if not gpu.parent]
    if all(card.pci_bus_id for card in cards):
        return sorted(cards, key=lambda card: (card.integrated and not by_bus, card.pci_bus_id))
    # They are in the driver's default order already, and an integrated GPU is on the first bus.
    return sorted(cards, key=lambda card: card.integrated != bool(by_bus))


def unmasked(node: Node, env: Mapping[str, str]) -> list[Gpu]:
    cards = cards_in_order(node, env)
    if is_flat(node, env):
        return [tile for card in cards for tile in tiles_or_itself(node, card)]
    return cards


def pick(value: str, node: Node, env: Mapping[str, str]) -> tuple[list[Gpu], list[str]]:
    """The devices that a mask leaves, and the entries that are skipped.

    An entry on which the driver would abort is a ValueError.
    """
    devices, flat = unmasked(node, env), is_flat(node, env)
    chosen: set[Gpu] = set()
    skipped = []
    for entry in value.removesuffix(",").split(","):
        if named := _tiles_named(entry, devices, node, flat):
            chosen.update(named)
        else:
            skipped.append(entry)
    kept = [gpu for gpu in devices if chosen.intersection(tiles_or_itself(node, gpu))]
    return [_as_one_device(node, gpu, chosen) for gpu in kept], skipped


def _tiles_named(entry: str, devices: Sequence[Gpu], node: Node, flat: bool) -> Sequence[Gpu]:
    first, *rest = entry.removesuffix(".").split(".")
    if (number := _as_uint32(first)) >= len(devices) or (flat and rest):
        return ()
    every = tiles_or_itself(node, devices[number])
    if not rest:
        return every
    if (tile := _as_uint32(rest[0])) < len(every) and len(rest) > 2:
        raise ValueError(f"{entry[:40]!r} has too many parts")
    return every[tile : tile + 1] if len(rest) == 1 else ()


def _as_one_device(node: Node, card: Gpu, chosen: Collection[Gpu]) -> Gpu:
    """The device that a card becomes when a mask leaves it only the `chosen` tiles."""
    every = tiles_or_itself(node, card)
    kept = [tile for tile in every if tile in chosen]
    if len(kept) == len(every):
        return card
    return kept[0] if len(kept) == 1 else card._replace(instance="+".join(t.instance for t in kept))


def _as_uint32(text: str) -> int:
    """As std::stoul reads it in base 0, and then cut to 32 bits."""
    number = c_integer(text)
    if number is None or abs(number) >= 1 << 64:
        raise ValueError(f"{text[:40]!r} is not a number")
    return number & 0xFFFFFFFF


def mask_for(gpus: Sequence[Gpu], node: Node, env: Mapping[str, str]) -> str:
    if is_flat(node, env):
        return ",".join(str(number) for number, g in enumerate(unmasked(node, env)) if g in gpus)
    entries = []
    for number, card in enumerate(cards_in_order(node, env)):
        own = (gpu for gpu in gpus if card.uuid in (gpu.uuid, gpu.parent))
        for part in (part for gpu in own for part in gpu.instance.split("+")):
            entries.append(f"{number}.{part}".rstrip("."))
    return ",".join(entries)
