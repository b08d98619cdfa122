"""Intel: Level Zero's Sysman for every query, asked in a helper process."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from rankmap._core import children
from rankmap._core.records import NOTE_VARIABLE, Gpu, Labels, Node, Reading, Signs, VisibleGpus
from rankmap._vendors.base import Vendor
from rankmap._vendors.intel import cards, visibility
from rankmap._vendors.intel.cards import Cards
from rankmap._vendors.masks import Mask


class Intel(Vendor):
    kind = "xpu"
    labels = Labels(
        brand="Intel",
        runtime="Level Zero",
        device_prefix="xpu",
        uuid_prefixes=("GPU-",),
        mask=visibility.MASK,
        hiding="-1",
        library="Level Zero's Sysman",
        tool="xpu-smi",
        name_prefix="Intel(R) ",
        mpi_queries=("MPIX_Query_ze_support",),
        collectives="xccl",
    )
    signs = Signs(
        pci_vendor=0x8086,
        tool_device="ze",
        uuid_key="LevelZeroUUID",
        name_key="LevelZeroModel",
        size_keys=("LevelZeroHBMSize", "LevelZeroDDRSize", "LevelZeroMemorySize"),
        tiles=visibility.PONTE_VECCHIO,
        integrated_at="0000:00:02.0",
    )
    layout_variables = visibility.HIERARCHY, visibility.BUS_ORDER
    has_a_current_gpu = False
    uuids_repeat = True
    is_skipped_when_hidden = True

    def __init__(self) -> None:
        self._cards = Cards()
        self._has_gpus = False
        self._already_read: dict[str, str] = {}

    def masks(self, env: Mapping[str, str]) -> list[Mask]:
        return visibility.masks(env)

    def under_masks(
        self, node: Node, order: Sequence[Gpu], env: Mapping[str, str], host: str
    ) -> VisibleGpus:
        return visibility.visible_gpus(node, env, host, self.labels)

    def isolating(
        self, gpus: Sequence[Gpu], node: Node, env: Mapping[str, str], has_daemon: bool
    ) -> dict[str, str | None]:
        return visibility.isolating(gpus, node, env)

    def once_isolated(
        self, gpus: Sequence[Gpu], node: Node, env: Mapping[str, str]
    ) -> Sequence[Gpu]:
        cards = [card.uuid for card in visibility.cards_in_order(node, env)]
        return sorted(gpus, key=lambda gpu: (cards.index(gpu.card), gpu.instance))

    def is_uuid_of(self, reported: bytes, gpu: Gpu) -> bool:
        # A tile that the mask leaves alone on its card has the card's.
        return reported.hex() in (uuid[4:].replace("-", "") for uuid in (gpu.uuid, gpu.parent))

    def parts(self, node: Node, gpu: Gpu) -> tuple[Gpu, ...]:
        return visibility.tiles_of(node, gpu)

    def dmem_region(self, gpu: Gpu) -> str:
        return f"vram{gpu.tile or 0}"

    def completed(self, gpu: Gpu) -> Gpu:
        return gpu._replace(tile=int(gpu.instance)) if gpu.instance.isdecimal() else gpu

    def counted_with(self, node: Node, gpu: Gpu) -> list[Gpu]:
        beside = (tile for tile in node.gpus if gpu.parent and tile.parent == gpu.parent)
        return [tile for tile in beside if tile.uuid != gpu.uuid]

    def may_be_here(self) -> bool:
        return cards.is_installed()

    def survey(self) -> Node | None:
        """Left to `last_resort`, since an integrated GPU often sits beside another's card."""
        return None

    def last_resort(self) -> Node | None:
        node = self._cards.survey() if self.may_be_here() else None
        self._has_gpus = bool(node and node.gpus)
        if node and node.fault and self._has_none_to_use():
            return None
        return node

    def _has_none_to_use(self) -> bool:
        """Whether the PCI bus shows that a working driver would leave this process on the CPU."""
        addresses = cards.gpus_on_the_bus()
        if addresses == [self.signs.integrated_at]:
            return not visibility.names_gpus(os.environ)
        # A driver that fails may have a GPU that is on no bus, as under WSL2.
        return not addresses and not children.can_start()

    def as_started(self, env: Mapping[str, str]) -> Mapping[str, str]:
        # Each is read once, so a later edit must not change our answer. The driver reads the
        # first two as it is loaded, and the others may be read as late as torch's start.
        names = [visibility.MASK, visibility.BUS_ORDER] if self.has_started() else []
        if cards.is_in_use_by_torch():
            names += [visibility.HIERARCHY, visibility.SELECTOR]
        for name in names:
            self._already_read.setdefault(name, env.get(name, ""))
        return {**env, **self._already_read} if names else env

    def visible_gpus(self, node: Node, env: Mapping[str, str]) -> VisibleGpus:
        has_only_integrated = bool(node.gpus) and all(gpu.integrated for gpu in node.gpus)
        is_hidden_anyway = has_only_integrated and not visibility.names_gpus(env)
        if not is_hidden_anyway and (cause := self.why_passed_over(env)):
            return VisibleGpus((), cause)
        return super().visible_gpus(node, env)

    def why_passed_over(self, env: Mapping[str, str]) -> str:
        """The usual builds of torch can't use these GPUs, which a desktop may well have."""
        version = getattr(sys.modules.get("torch"), "version", None)
        if version is None or getattr(version, "xpu", None):
            return ""
        if visibility.names_gpus(env) and NOTE_VARIABLE not in env:  # or the mask is rankmap's own
            return ""
        return "the imported torch is no XPU build, and so can't use this node's Intel GPU"

    def quiet_survey(self) -> Node | None:
        return self.last_resort()

    def memory(self, node: Node, gpu: Gpu) -> Reading | None:
        return None if gpu.unified else self._cards.memory(node, gpu)

    def holders(self, gpu: Gpu) -> dict[int, int] | None:
        return self._cards.holders(gpu)

    def has_started(self) -> bool:
        # MPI may have loaded the driver for an integrated GPU that nothing uses.
        return cards.is_in_use_by_torch() or (self._has_gpus and cards.has_loaded_a_driver())

    def has_context(self, node: Node, gpu: Gpu) -> bool:
        """Level Zero can't be asked, and sets a device up only as it is used."""
        return False

    def make_current(self, gpu: Gpu, ordinal: int, undo: ExitStack) -> None:
        """Level Zero has no current device: each framework keeps its own."""
