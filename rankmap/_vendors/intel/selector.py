"""ONEAPI_DEVICE_SELECTOR, by which SYCL, and so torch, picks from what the mask leaves."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from rankmap._core.records import Gpu, Node
from rankmap._vendors.intel import tiles

EVERY_GPU = "level_zero:gpu"
_DEVICE = re.compile(r"(\*|cpu|gpu|fpga|[0-9]{1,9})(?:\.(\*|[0-9]{1,9}))?(\.(?:\*|[0-9]{1,9}))?")


class _Term(NamedTuple):
    discards: bool
    is_for_level_zero: bool
    device: str
    tile: str | None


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
    return [*terms, _Term(False, True, "*", None)] if all(t.discards for t in terms) else terms


def asks_for_level_zero(value: str) -> bool:
    with suppress(ValueError):
        return any(term.is_for_level_zero and not term.discards for term in _written_terms(value))
    return False


def wants_no_gpu(value: str) -> bool:
    with suppress(ValueError):
        return all(term.discards or term.device in ("cpu", "fpga") for term in _terms(value))
    return False


def takes_all(value: str) -> bool:
    """Whether it means the same under any mask."""
    ours = [t for t in _terms(value) if t.is_for_level_zero and t.device not in ("cpu", "fpga")]
    return not any(term.discards or term.tile or term.device.isdecimal() for term in ours)


def pick(value: str, devices: Sequence[Gpu], node: Node) -> list[Gpu]:
    """The devices keep their order. A selector that can't be read is a ValueError."""
    terms = [term for term in _terms(value) if term.is_for_level_zero]

    def named(discards: bool) -> Iterator[Gpu]:
        for number, gpu in enumerate(devices):
            for term in terms:
                if term.discards == discards and _matches(term.device, number):
                    parts = enumerate(tiles.of(node, gpu))
                    tile = term.tile
                    yield from [t for n, t in parts if _matches(tile, n)] if tile else [gpu]

    gone = {gpu.uuid for gpu in named(discards=True)}
    return [gpu for gpu in dict.fromkeys(named(False)) if gone.isdisjoint((gpu.uuid, gpu.parent))]


def _matches(pattern: str, number: int) -> bool:
    return pattern in ("*", "gpu") or (pattern.isdecimal() and int(pattern) == number)
