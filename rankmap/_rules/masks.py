"""Which GPUs a process sees, given the node's GPUs and the vendors' masks."""

import re
from collections.abc import Callable, Mapping, Sequence

from rankmap._errors import NoDeviceError
from rankmap._records import Gpu, Node, View
from rankmap._text import count, plain, setting

CUDA = "CUDA_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
VARIABLES = (CUDA, HIP, ROCR, ORDER)

_FIRST_DRIVER_WITH_MANY_SLICES = 570
_USE_THE_CPU = 'set it to "" to run on the CPU.'

_Parser = Callable[[list[str], Sequence[Gpu], Node], list[Gpu]]


def hidden_on_purpose(mask: str | None) -> bool:
    return mask is not None and (
        not mask.strip() or mask.split(",")[0].strip() in ("-1", "NoDevFiles")
    )


def has_slices(node: Node) -> bool:
    return any(gpu.instance for gpu in node.gpus)


def order_is_plain(node: Node, env: Mapping[str, str]) -> bool:
    """Whether the runtime is sure to number the GPUs as `node` lists them, MPS aside."""
    if node.lost or has_slices(node):
        return False
    models = {gpu.name for gpu in node.gpus if gpu.kind == "cuda"}
    return len(models) <= 1 or env.get(ORDER) == "PCI_BUS_ID"


def names_cards(mask: str | None) -> bool:
    """Whether a mask goes by whole cards' UUIDs, so that their order doesn't matter."""
    return mask is not None and mask.lstrip().startswith("GPU-")


def view(
    node: Node,
    order: Sequence[Gpu],
    env: Mapping[str, str],
    host: str,
    answer: Sequence[Gpu] | None = None,
) -> View:
    """Apply the masks to `order`, the GPUs as the runtime numbers them when there is no mask.

    `answer` is the driver's own word on what the masks leave, where it was asked.
    """
    layers = _layers(node, env)
    for name, _ in layers:
        if hidden_on_purpose(env[name]):
            return View((), f"{setting(name, env[name])} hides every GPU")
    if node.fault:
        raise NoDeviceError(
            f"The GPU driver on {host} is installed but unusable: {node.fault}.\n"
            f'Have it repaired, or set {CUDA}="" to run on the CPU.'
        )
    if not node.gpus:
        return View((), "this machine has no GPU")

    gpus, ignored = list(order), []
    applied: list[str] = []
    for name, parse in layers:
        entries = env[name].rstrip(",").split(",")
        offered, gpus = gpus, parse(entries, gpus, node) if answer is None else list(answer)
        shown = setting(name, env[name])
        if not gpus:
            supply = f"{applied[0]} leaves" if applied else f"{host} has"
            raise NoDeviceError(
                f"{shown} hides every GPU: {_why_empty(entries, supply, len(offered))}.\n"
                f"Correct the mask, or {_USE_THE_CPU}"
            )
        if len(gpus) < len(entries):
            lost = len(entries) - len(gpus)
            ignored.append(f"{shown} has {len(entries)} entries, and the driver ignores {lost}")
        applied.append(shown)
    if not gpus:
        raise NoDeviceError(
            f"CUDA can use none of the {count(len(node.gpus), 'GPU')} on {host}.\n"
            f'Check nvidia-smi and any MPS daemon, or set {CUDA}="" to run on the CPU.'
        )
    origin = f"in {' and '.join(applied)}" if applied else "with no mask"
    return View(tuple(gpus), origin, "; ".join(ignored))


def narrowed(gpu: Gpu, node: Node) -> dict[str, str | None]:
    """The settings that leave only `gpu` visible. None removes a variable."""
    if gpu.kind == "cuda":
        return {CUDA: gpu.uuid}
    # A card's partitions share a UUID, so only a number is sure to mean one device.
    return {ROCR: str(node.gpus.index(gpu)), HIP: None, CUDA: None}


def _layers(node: Node, env: Mapping[str, str]) -> list[tuple[str, _Parser]]:
    layers: list[tuple[str, _Parser]] = [(CUDA, _cuda)]
    if node.driver.startswith("AMD"):
        layers = [(ROCR, _rocr), (HIP if HIP in env else CUDA, _hip)]
    return [layer for layer in layers if layer[0] in env]


def _why_empty(entries: list[str], supply: str, offered: int) -> str:
    numbers = "numbered 0" if offered == 1 else f"numbered 0 to {offered - 1}"
    stock = f"{supply} {offered}, {numbers}" if offered else f"{supply} none that CUDA can use"
    first = entries[0].strip()
    if first.upper().startswith(("GPU-", "MIG-")):
        if len(entries) > 1:
            return f"a GPU is repeated, or {plain(first)} starts no single UUID ({stock})"
        return f"{plain(first)} starts no single UUID ({stock})"
    number = _strtoul(first)
    if number is None:
        return f"{first[:40]!r} is neither a number nor a UUID ({stock})"
    if 0 <= number < offered:
        return f"a repeated GPU or a badly formed entry empties the list ({stock})"
    return stock


def _strtoul(entry: str) -> int | None:
    digits = re.match(r"\s*([+-]?)0*([0-9]{1,18})", entry, re.ASCII)
    return int(digits[1] + digits[2]) if digits else None


def _at(number: int | None, gpus: Sequence[Gpu]) -> Gpu | None:
    return gpus[number] if number is not None and 0 <= number < len(gpus) else None


def _only(matches: list[Gpu]) -> Gpu | None:
    return matches[0] if len(matches) == 1 else None


def _cuda(entries: list[str], order: Sequence[Gpu], node: Node) -> list[Gpu]:
    # The first entry settles whether the list is of numbers or of UUIDs.
    by_uuid = entries[0].lstrip().startswith(("GPU-", "MIG-"))
    gpus: list[Gpu] = []
    for entry in entries:
        gpu = _cuda_uuid(entry.strip(), order, node) if by_uuid else _at(_strtoul(entry), order)
        if gpu is None:
            break
        if gpu in gpus:
            return []
        gpus.append(gpu)
    slices = [gpu for gpu in gpus if gpu.instance]
    release = _strtoul(node.driver.rpartition(" ")[2])
    if slices and (release or 0) < _FIRST_DRIVER_WITH_MANY_SLICES:
        return slices[:1]
    return gpus


def _cuda_uuid(entry: str, order: Sequence[Gpu], node: Node) -> Gpu | None:
    if entry.startswith("MIG-GPU-"):
        card, _, instance = entry[4:].partition("/")
        slices = [gpu for gpu in node.gpus if gpu.instance and gpu.instance == instance]
        return _only([gpu for gpu in slices if gpu.parent.startswith(card)])
    if entry.startswith("MIG-"):
        return _only([gpu for gpu in node.gpus if gpu.uuid.startswith(entry)])
    if not entry.startswith("GPU-"):
        return None
    # A card that is cut into slices stands for its first one.
    first_slices = {gpu.parent: gpu for gpu in reversed(node.gpus) if gpu.instance}
    cards = first_slices | {gpu.uuid: gpu for gpu in order}
    return _only([gpu for uuid, gpu in cards.items() if uuid.startswith(entry)])


def _amd_uuid(gpu: Gpu) -> str:
    """The UUID that ROCm knows: the card's, and none where the card's id is 0."""
    uuid = gpu.parent or gpu.uuid
    return uuid if uuid[4:].strip("0") else ""


def _rocr(entries: list[str], order: Sequence[Gpu], node: Node) -> list[Gpu]:
    gpus: list[Gpu] = []
    for entry in (entry.strip().upper() for entry in entries):
        gpu = None
        if entry.startswith("GPU-") and len(entry) > 4:
            gpu = _only([gpu for gpu in order if _amd_uuid(gpu).upper().startswith(entry)])
        elif number := re.fullmatch(r"\+?(?:0X([0-9A-F]+)|(0[0-7]*)|([1-9][0-9]{0,17}))", entry):
            # As strtol reads it in base 0.
            base = 16 if number[1] else 8 if number[2] else 10
            gpu = _at(int(number[1] or number[2] or number[3], base), order)
        if gpu is None or gpu in gpus:
            break
        gpus.append(gpu)
    return gpus


def _hip(entries: list[str], order: Sequence[Gpu], node: Node) -> list[Gpu]:
    gpus: list[Gpu] = []
    for entry in entries:
        if entry.startswith("GPU-"):
            gpu = next((gpu for gpu in order if _amd_uuid(gpu).startswith(entry)), None)
        else:
            gpu = next((gpu for number, gpu in enumerate(order) if entry == str(number)), None)
        if gpu is None:
            break
        if gpu not in gpus:
            gpus.append(gpu)
    return gpus
