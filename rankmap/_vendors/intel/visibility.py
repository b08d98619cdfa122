"""Which of Intel's GPUs a process sees, and the settings that leave it only some.

The driver's mask applies first (execution_environment.cpp). SYCL, and so torch, then picks by
ONEAPI_DEVICE_SELECTOR.

A node lists each card, and after it its tiles if it has several. A tile's `instance` is its number.
A card that a mask leaves only some of its tiles has those there, as in "0+2".
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from rankmap._core.errors import BindError, NoDeviceError
from rankmap._core.records import Gpu, Labels, Node, VisibleGpus
from rankmap._core.text import setting
from rankmap._vendors.masks import Mask, c_integer, numbering, without_looking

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
_EVERY_GPU = "level_zero:gpu"
_DEVICE = re.compile(r"(\*|cpu|gpu|fpga|[0-9]{1,9})(?:\.(\*|[0-9]{1,9}))?(\.(?:\*|[0-9]{1,9}))?")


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


class _Term(NamedTuple):
    discards: bool
    is_for_level_zero: bool
    device: str
    tile: str | None


def masks(env: Mapping[str, str]) -> list[Mask]:
    found = []
    if (mask := mask_of(env)) is not None:
        hides = mask.strip().removesuffix(",") in ("-1", "NoDevFiles")
        found.append(Mask(MASK, mask, lambda _, __, node: pick(mask, node, env)[0], hides))
    if terms := env.get(SELECTOR, "").strip():
        found.append(Mask(SELECTOR, terms, partial(_pick_as_sycl, terms), _wants_no_gpu(terms)))
    return found


def names_gpus(env: Mapping[str, str]) -> bool:
    return bool(mask_of(env)) or _asks_for_level_zero(env.get(SELECTOR, ""))


def visible_gpus(node: Node, env: Mapping[str, str], host: str, labels: Labels) -> VisibleGpus:
    if answer := without_looking(masks(env), node, host, labels):
        return answer
    if not all(gpu.integrated for gpu in node.gpus):
        return _as_torch_counts(_under_masks(node, env, host, labels), node, env)
    # Most laptops have one, and the usual builds of the frameworks can't use it.
    if names_gpus(env):
        with suppress(NoDeviceError):
            return _under_masks(node, env, host, labels)
    if node.lost:
        raise NoDeviceError(
            f"The driver on {host} has lost a GPU, and only an integrated one is left.\nHave the "
            f"node reset, or set {MASK}=0 to use that one, or {labels.hide_all} to run on the CPU."
        )
    unset = f" and no {SELECTOR}" if env.get(SELECTOR) else ""
    return VisibleGpus((), f"the only GPU is integrated, and is used only with {MASK}=0{unset}")


def _as_torch_counts(visible: VisibleGpus, node: Node, env: Mapping[str, str]) -> VisibleGpus:
    """torch leaves out an integrated GPU that is beside a card, and Level Zero doesn't."""
    cards = tuple(gpu for gpu in visible.gpus if not gpu.integrated)
    if cards != visible.gpus[: len(cards)]:
        raise NoDeviceError(
            f"{setting(BUS_ORDER, env.get(BUS_ORDER, ''))} puts an integrated GPU before a card "
            f"({visible.origin}), so torch and Level Zero number that card differently.\n"
            f"Unset it, or set {MASK}={mask_for(cards, node, env)}."
        )
    return visible._replace(gpus=cards or visible.gpus)


def _under_masks(node: Node, env: Mapping[str, str], host: str, labels: Labels) -> VisibleGpus:
    """Apply the driver's mask and then the selector. One that leaves no GPU is an error."""
    gpus = unmasked(node, env)
    supply, applied = f"{host} has", []
    if not gpus:
        raise NoDeviceError(
            f"{labels.runtime} can use none of the GPUs on {host}: each is a tile of no card.\n"
            "Record the machine again."
        )
    for variable, value, pick, _ in masks(env):
        shown = setting(variable, value)
        way_out = f'set it to "{labels.hiding}"' if variable == MASK else f"set {labels.hide_all}"
        fix = f"Correct it, or {way_out} to run on the CPU."
        offered = gpus
        try:
            gpus = pick([], offered, node)
        except ValueError as error:
            reader = "Intel's driver would abort on it" if variable == MASK else "it can't be used"
            raise NoDeviceError(f"{shown} is wrong, and {reader}: {error}.\n{fix}") from None
        if not gpus:
            stock = f"{supply} {len(offered)}, {numbering(len(offered))}"
            raise NoDeviceError(
                f"{shown} hides every GPU: {stock}{_hint(variable, value, node, env)}.\n{fix}"
            )
        if variable == MASK or gpus != offered:
            applied.append(shown)
        supply = f"{shown} leaves"
    origin = f"in {' and '.join(applied)}" if applied else "with no mask"
    return VisibleGpus(tuple(gpus), origin, _ignored(node, env))


def _hint(variable: str, value: str, node: Node, env: Mapping[str, str]) -> str:
    if "." in value and is_flat(node, env):
        return f", and card.tile needs {HIERARCHY}=COMPOSITE"
    if variable == SELECTOR:
        return f", and torch uses only those that {_EVERY_GPU} names"
    return ""


def _ignored(node: Node, env: Mapping[str, str]) -> str:
    mask = mask_of(env)
    if not mask or not (skipped := pick(mask, node, env)[1]):
        return ""
    entries = ", ".join(repr(entry[:40]) for entry in skipped[:6])
    return f"The driver ignores {entries} in {setting(MASK, mask)}{_hint(MASK, mask, node, env)}"


def isolating(gpus: Sequence[Gpu], node: Node, env: Mapping[str, str]) -> dict[str, str | None]:
    changes: dict[str, str] = {}
    if any(gpu.parent for gpu in node.gpus) and not names_a_hierarchy(env):
        # The mask's numbers must mean the same to a program whose driver has another default.
        changes[HIERARCHY] = "FLAT" if is_flat(node, env) else "COMPOSITE"
    share_a_card = len({gpu.card for gpu in gpus}) < len(gpus)
    if share_a_card and not is_flat(node, env):
        if any(tiles_of(node, gpu) for gpu in gpus):
            raise BindError(
                f"{setting(SELECTOR, env.get(SELECTOR, ''))} gives this rank both cards and tiles, "
                "and no mask can leave it just those.\nSelect only cards, or only tiles."
            )
        # A selector has split these tiles, and the mask alone would join them again.
        changes[HIERARCHY] = "FLAT"
    if not _takes_all(env.get(SELECTOR, "")):
        changes[SELECTOR] = _EVERY_GPU  # its numbers would count within the new mask
    return {MASK: mask_for(gpus, node, {**env, **changes}), **changes}


def _written_terms(value: str) -> list[_Term]:
    terms = []
    for text in filter(None, value.lower().split(";")):
        backend, _, devices = text.strip().partition(":")
        if not devices.strip(","):
            raise ValueError(f"{text[:40]!r} is not of the form backend:devices")
        is_ours = backend.removeprefix("!") in ("level_zero", "*")
        for device in filter(None, devices.split(",")):
            if not (found := _DEVICE.fullmatch(device.strip())):
                raise ValueError(f"{device[:40]!r} names no device")
            if is_ours and found[3]:
                raise ValueError(f"{device!r} names parts of a tile, which rankmap can't follow")
            terms.append(_Term(backend.startswith("!"), is_ours, found[1], found[2]))
    return terms


def _terms(value: str) -> list[_Term]:
    terms = _written_terms(value)
    if all(term.discards for term in terms):  # they then discard from every device
        terms.append(_Term(discards=False, is_for_level_zero=True, device="*", tile=None))
    return terms


def _asks_for_level_zero(value: str) -> bool:
    with suppress(ValueError):
        return any(term.is_for_level_zero and not term.discards for term in _written_terms(value))
    return False


def _wants_no_gpu(value: str) -> bool:
    with suppress(ValueError):
        return all(term.discards or term.device in ("cpu", "fpga") for term in _terms(value))
    return False


def _takes_all(value: str) -> bool:
    """Whether it means the same under any mask."""
    ours = [t for t in _terms(value) if t.is_for_level_zero and t.device not in ("cpu", "fpga")]
    return not any(term.discards or term.tile or term.device.isdecimal() for term in ours)


def _pick_as_sycl(value: str, _: list[str], devices: Sequence[Gpu], node: Node) -> list[Gpu]:
    """The devices keep their order. A selector that can't be read is a ValueError."""
    terms = [term for term in _terms(value) if term.is_for_level_zero]

    def named(discards: bool) -> Iterator[Gpu]:
        for number, gpu in enumerate(devices):
            for term in terms:
                if term.discards != discards or not _matches(term.device, number):
                    continue
                if term.tile:
                    tiles = enumerate(tiles_of(node, gpu))
                    yield from (tile for place, tile in tiles if _matches(term.tile, place))
                else:
                    yield gpu

    gone = {gpu.uuid for gpu in named(discards=True)}
    return [gpu for gpu in dict.fromkeys(named(False)) if gone.isdisjoint((gpu.uuid, gpu.parent))]


def _matches(pattern: str, number: int) -> bool:
    return pattern in ("*", "gpu") or (pattern.isdecimal() and int(pattern) == number)
