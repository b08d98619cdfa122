"""How CUDA reads its environment variables."""

import re
from collections.abc import Mapping, Sequence

from rankmap._core.errors import unit_of
from rankmap._core.records import Gpu, Node
from rankmap._vendors.masks import leading_number, numbered_gpu, only_match

MASK = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
MPS_PIPES = "CUDA_MPS_PIPE_DIRECTORY"
MPS_LIMIT = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"

_FIRST_RELEASE_WITH_MANY_SLICES = 570
_FIRST_LAZY_RELEASE, _FIRST_RELEASE_LAZY_BY_DEFAULT = 515, 535  # CUDA 11.7 and 12.2


def in_full(uuid: str) -> str:
    """A UUID with its prefix, which a Jetson's NVML leaves off."""
    return uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"


def has_slices(node: Node) -> bool:
    return any(gpu.instance for gpu in node.gpus)


def order_is_plain(node: Node, env: Mapping[str, str]) -> bool:
    """Whether CUDA is sure to number the GPUs as `node` lists them, MPS aside."""
    if node.lost or has_slices(node):
        return False
    return len({gpu.name for gpu in node.gpus}) <= 1 or env.get(ORDER) == "PCI_BUS_ID"


def loads_eagerly(node: Node, env: Mapping[str, str]) -> bool:
    """Whether a new context loads every kernel of the program's libraries, used or not."""
    mode = env.get("CUDA_MODULE_LOADING", "").strip().upper()
    first_lazy = _FIRST_LAZY_RELEASE if mode == "LAZY" else _FIRST_RELEASE_LAZY_BY_DEFAULT
    return mode == "EAGER" or 0 < node.release < first_lazy


def names_cards(mask: str) -> bool:
    """Whether a mask goes by whole cards' UUIDs, so that their order doesn't matter."""
    return mask.lstrip().startswith("GPU-")


def pick(entries: list[str], order: Sequence[Gpu], node: Node) -> list[Gpu]:
    # The first entry settles whether the list is of numbers or of UUIDs.
    by_uuid = entries[0].lstrip().startswith(("GPU-", "MIG-"))
    gpus: list[Gpu] = []
    for entry in entries:
        if by_uuid:
            gpu = _by_uuid(entry.strip(), order, node)
        else:
            gpu = numbered_gpu(leading_number(entry), order)
        if gpu is None:
            break
        if gpu in gpus:
            return []
        gpus.append(gpu)
    slices = [gpu for gpu in gpus if gpu.instance]
    if slices and node.release < _FIRST_RELEASE_WITH_MANY_SLICES:
        return slices[:1]
    return gpus


def _by_uuid(entry: str, order: Sequence[Gpu], node: Node) -> Gpu | None:
    if entry.startswith("MIG-GPU-"):
        card, _, instance = entry[4:].partition("/")
        slices = [gpu for gpu in node.gpus if gpu.instance and gpu.instance == instance]
        return only_match([gpu for gpu in slices if gpu.parent.startswith(card)])
    if entry.startswith("MIG-"):
        return only_match([gpu for gpu in node.gpus if gpu.uuid.startswith(entry)])
    if not entry.startswith("GPU-"):
        return None
    # A card that is cut into slices stands for its first one.
    first_slices = {gpu.parent: gpu for gpu in reversed(node.gpus) if gpu.instance}
    cards = first_slices | {in_full(gpu.uuid): gpu for gpu in order}
    return only_match([gpu for uuid, gpu in cards.items() if uuid.startswith(entry)])


def mps_limit(value: str, gpu: Gpu, ordinal: int) -> tuple[int | None, list[str]]:
    """The cap that a value such as `0=8G,1=512M` puts on one GPU, and its unreadable entries."""
    limit, unread = None, []
    for entry in filter(None, (part.strip() for part in value.split(","))):
        parsed = re.fullmatch(r"([0-9]{1,9}|(?:GPU|MIG)-[^=]+)=([0-9]{1,9}) *([MG])B?", entry, re.I)
        if not parsed:
            unread.append(entry)
            continue
        device, number, unit = parsed.groups()
        is_number = device.isdigit()
        is_meant = int(device) == ordinal if is_number else in_full(gpu.uuid).startswith(device)
        if is_meant:
            limit = int(number) * unit_of(unit)
    return limit, unread
