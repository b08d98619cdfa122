"""An AMD GPU's memory, from the kernel's files.

KFD's banks give the size of each partition, and for an APU that of the pool which it allocates
from. DRM's figures, and KFD's count of what is used, are those of a whole card.
"""

from typing import NamedTuple

from rankmap._core import files
from rankmap._core.errors import MemoryQueryError
from rankmap._core.records import Gpu, Reading
from rankmap._core.text import plain

_FRAME_BUFFER_HEAPS = (1, 2)


class Folders(NamedTuple):
    """Where a device's figures are, and how they are divided."""

    kfd: str
    drm: str  # its card's
    card: str  # the same for all of a card's partitions
    partitions: int
    may_have_more: bool  # a device cgroup hides some of the node's devices
    siblings: dict[str, str]  # the KFD folder of each partition that the job may open, by UUID
    gtt_users: int  # the cards over which the node's GTT is divided
    unified: bool


def bank_figures(kfd: str) -> tuple[int, int | None]:
    """The size of a device's banks, or 0, and what KFD counts as used in them, if it does."""
    banks = [f"{kfd}/mem_banks/{number}" for number in files.numbered_names(f"{kfd}/mem_banks")]
    figures = [
        (facts.get("size_in_bytes", 0), files.number(f"{bank}/used_memory"))
        for bank in banks
        if (facts := files.table(f"{bank}/properties")).get("heap_type") in _FRAME_BUFFER_HEAPS
    ]
    counts = [used for _, used in figures if used is not None]
    counted = figures and len(counts) == len(figures)
    return sum(size for size, _ in figures), sum(counts) if counted else None


def uses_carve_out(kfd: str, drm: str) -> bool:
    """Whether an APU allocates from RAM that the firmware set aside, which the host never sees."""
    vram, gtt = (files.number(f"{drm}/mem_info_{pool}_total") or 0 for pool in ("vram", "gtt"))
    if bank := bank_figures(kfd)[0]:
        return abs(bank - vram) < vram / 16
    return vram >= gtt > 0  # as amdgpu's apu_prefer_gtt decides


def of_device(gpu: Gpu, folders: Folders) -> Reading | None:
    """For a unified APU it is the part of the RAM that it may map, if that is known."""
    source = f"{folders.drm}/mem_info_{'gtt' if folders.unified else 'vram'}"
    whole, used = files.number(f"{source}_total"), files.number(f"{source}_used")
    bank, counted = bank_figures(folders.kfd)
    if folders.unified:  # KFD's count leaves GTT out
        part = (whole or 0) // (folders.gtt_users * folders.partitions)
        total, used = min(filter(None, (bank, part)), default=0), used or 0
    else:
        total = min(bank, whole or bank) or (whole or 0) // folders.partitions
        if counted is not None and (used is None or folders.partitions > 1):
            used, source = counted, f"{folders.kfd}/mem_banks"
    if total and used is not None:
        # Nothing says in which partition a card's bytes are, so all are charged to each.
        return _reading(gpu.uuid, total, used, source)
    if folders.unified:
        return None
    raise MemoryQueryError(
        f"Nothing gives the memory of GPU {gpu.physical_index} ({plain(gpu.name)}). Tried "
        f"{source}_total, {source}_used and {folders.kfd}/mem_banks.\n"
        "In a container, mount /sys/class/drm too."
    )


def of_card(folders: Folders) -> Reading | None:
    """The pool of a partitioned card. Its partitions' banks may overlap."""
    if folders.unified or (folders.partitions == 1 and not folders.may_have_more):
        return None
    source = f"{folders.drm}/mem_info_vram"
    total, used = files.number(f"{source}_total"), files.number(f"{source}_used")
    if not total or used is None:
        # Banks that are alike in size and use may all be the same memory. Where they are separate
        # ranges the last is a little smaller, as on a real MI308.
        figures = {bank_figures(kfd) for kfd in folders.siblings.values()}
        (total, used), source = figures.pop(), f"{folders.kfd}/mem_banks"
        if figures or len(folders.siblings) == 1 or not total or used is None:
            return None
    reading = _reading(folders.card, total, used, f"its whole card, in {source}")
    return reading._replace(spans=tuple(folders.siblings))


def _reading(key: str, total: int, used: int, source: str) -> Reading:
    return Reading(key, total, max(0, total - used), min(used, total), source)
