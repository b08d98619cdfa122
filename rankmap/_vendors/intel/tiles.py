"""Cards and their tiles. A node lists each card, and after it its tiles if it has several.

A tile's `instance` is its number. A card that a mask leaves only some of its tiles has those
there, as in "0+2".
"""

from collections.abc import Collection

from rankmap._core.records import Gpu, Node

# Ponte Vecchio's PCI ids, with the tiles that each has.
PONTE_VECCHIO = {
    **dict.fromkeys((0x0BD4, 0x0BD5, 0x0BD6, 0x0BD7, 0x0BD8, 0x0B69), 2),
    **dict.fromkeys((0x0BD0, 0x0BD9, 0x0BDA, 0x0BDB, 0x0B6E), 1),
}


def cards(node: Node) -> list[Gpu]:
    return [gpu for gpu in node.gpus if not gpu.parent]


def of(node: Node, gpu: Gpu) -> tuple[Gpu, ...]:
    """The tiles that a device is made of. There are none if it is a tile, or a plain card."""
    every = (tile for tile in node.gpus if tile.parent == gpu.uuid and not gpu.parent)
    return tuple(t for t in every if not gpu.instance or t.instance in gpu.instance.split("+"))


def or_itself(node: Node, gpu: Gpu) -> tuple[Gpu, ...]:
    return of(node, gpu) or (gpu,)


def as_one_device(node: Node, card: Gpu, chosen: Collection[Gpu]) -> Gpu:
    every = or_itself(node, card)
    kept = [tile for tile in every if tile in chosen]
    if len(kept) == len(every):
        return card
    return kept[0] if len(kept) == 1 else card._replace(instance="+".join(t.instance for t in kept))
