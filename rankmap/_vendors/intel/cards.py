"""The node's Intel GPUs and their figures, from what Sysman says."""

import struct
from collections.abc import Iterator
from typing import Any

from rankmap._core.errors import MemoryQueryError
from rankmap._core.records import Gpu, Node, Reading
from rankmap._core.text import gpu_on_host, plain
from rankmap._vendors.base import joined
from rankmap._vendors.intel import tiles
from rankmap._vendors.intel.helper import Helper, SysmanError

KIND = "xpu"
_SOURCE = "Level Zero Sysman"
# The kernel itself always holds a little, so a count of nothing is no count.
_DOUBT = "the kernel calls all memory free, as i915 does without CAP_PERFMON"
_BY_ADDRESS = struct.Struct("<H4xHBBB5x")  # the UUID of a GPU that has no serial number to give


class Cards:
    def __init__(self) -> None:
        self._helper = Helper()
        self._places: dict[str, int] = {}  # in Sysman's list, by UUID

    def survey(self) -> Node | None:
        try:
            listed = self._helper.ask("cards")
        except SysmanError as error:
            listed = [{"fault": str(error)}]
        lost = [card for card in listed if "fault" in card]
        found = [card | {"address": _address(card)} for card in listed if "fault" not in card]
        if not found:
            self._helper.dismiss()
            return Node(fault=plain(lost[0]["fault"]), kind=KIND) if lost else None
        # Intel's current and legacy drivers may both list a card.
        found = list(
            {(_bus_id(card) or card["place"], card["uuid"]): card for card in found}.values()
        )
        found.sort(key=lambda card: (card["integrated"], card["address"]))
        gpus: list[Gpu] = []
        for index, card in enumerate(found):
            uuid = bytes.fromhex(card["uuid"])
            if not any(uuid) or _as_text(uuid) in (gpu.uuid for gpu in gpus):
                uuid = _BY_ADDRESS.pack(0x8086, *(card["address"] or (0xFFFF, index, 0, 0)))
            self._places[_as_text(uuid)] = card["place"]
            gpus += _card_and_tiles(index, uuid, card)
        driver = f"Intel driver {plain(found[0]['driver'])}".strip()
        return Node(tuple(gpus), driver, tuple(card["place"] for card in lost), kind=KIND)

    def _ask(self, name: str, gpu: Gpu) -> Any:
        if (place := self._places.get(gpu.parent or gpu.uuid)) is None:
            raise SysmanError(f"Sysman doesn't list {gpu.uuid}")
        return self._helper.ask(name, place)

    def memory(self, node: Node, gpu: Gpu) -> Reading:
        try:
            modules = self._ask("memory", gpu)
            readings = [_reading(node, part, modules) for part in tiles.or_itself(node, gpu)]
        except SysmanError as error:
            raise MemoryQueryError(
                f"Nothing gives the memory of {gpu_on_host(gpu)}: {error}.\nCheck xpu-smi there."
            ) from None
        return joined(gpu.uuid, readings, _SOURCE)

    def holders(self, gpu: Gpu) -> dict[int, int] | None:
        """What each process holds on the GPU's whole card."""
        try:
            return {pid: nbytes for pid, nbytes in self._ask("processes", gpu) if nbytes}
        except SysmanError:
            return None


def _address(card: dict[str, Any]) -> tuple[int, ...]:
    if card["address"] and card["address"][0] <= 0xFFFF and max(card["address"][1:]) <= 0xFF:
        return tuple(card["address"])
    vendor, *address = _BY_ADDRESS.unpack(bytes.fromhex(card["uuid"]))
    return tuple(address) if vendor == 0x8086 else ()


def _bus_id(card: dict[str, Any]) -> str:
    return "{:08X}:{:02X}:{:02X}.{:X}".format(*card["address"]) if card["address"] else ""


def _as_text(uuid: bytes) -> str:
    return "-".join(["GPU", *(part.hex() for part in struct.unpack("4s2s2s2s6s", uuid))])


def _card_and_tiles(index: int, uuid: bytes, card: dict[str, Any]) -> Iterator[Gpu]:
    name = card["name"] or f"Intel device {card['model']:04x}"
    whole = Gpu(KIND, index, _as_text(uuid), name, _bus_id(card), model=card["model"])
    yield (whole := whole._replace(unified=card["integrated"], integrated=card["integrated"]))
    reported = [each for each in card["tiles"] if each not in (None, card["uuid"])]
    are_usable = len(set(reported)) == len(card["tiles"]) and uuid.hex() == card["uuid"]
    for number in range(len(card["tiles"])) if len(card["tiles"]) > 1 else ():
        # The driver puts one more than the tile's number in its card's last byte, which is 0.
        derived = uuid[:15] + bytes([(uuid[15] + number + 1) % 256])
        own = bytes.fromhex(reported[number]) if are_usable else derived
        yield whole._replace(uuid=_as_text(own), parent=whole.uuid, instance=str(number))


def _reading(node: Node, gpu: Gpu, modules: list[tuple[int | None, int, int]]) -> Reading:
    """Of a tile, or of a card that has only one."""
    own = [each for each in modules if not gpu.parent or str(each[0]) == gpu.instance]
    ways = 1
    if not own and all(tile is None for tile, _, _ in modules):
        # Nothing says on which tile a card's bytes are, so all are charged to each.
        own, ways = modules, sum(tile.parent == gpu.parent for tile in node.gpus)
    if not (total := sum(size for _, size, _ in own) // ways):
        raise SysmanError("Sysman lists no memory for it")
    used = min(total, sum(max(0, size - free) for _, size, free in own))
    return Reading(gpu.uuid, total, total - used, used, _SOURCE, doubt="" if used else _DOUBT)
