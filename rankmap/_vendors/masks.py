"""Which GPUs a process sees, given the node's GPUs and any vendor's masks."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rankmap._core.errors import NoDeviceError
from rankmap._core.records import Gpu, Labels, Node, VisibleGpus
from rankmap._core.text import count, plain, setting


class Mask(NamedTuple):
    """A variable that is set, and how its entries pick from the GPUs that are left."""

    variable: str
    value: str
    pick: Callable[[list[str], Sequence[Gpu], Node], list[Gpu]]
    hides_all: bool  # on purpose

    def nothing_visible(self) -> VisibleGpus:
        return VisibleGpus((), f"{setting(self.variable, self.value)} hides every GPU")


def without_looking(
    masks: Sequence[Mask], node: Node, host: str, labels: Labels
) -> VisibleGpus | None:
    """The answer, or the error, where no mask's entries matter."""
    for mask in masks:
        if mask.hides_all:
            return mask.nothing_visible()
    if node.fault:
        raise NoDeviceError(
            f"The GPU driver on {host} is installed but unusable: {node.fault}.\n"
            f"Have it repaired, or set {labels.hide_all} to run on the CPU."
        )
    return None if node.gpus else VisibleGpus((), "this machine has no GPU")


def apply_masks(
    masks: Sequence[Mask],
    node: Node,
    order: Sequence[Gpu],
    host: str,
    labels: Labels,
    answer: Sequence[Gpu] | None = None,
) -> VisibleGpus:
    """Apply the masks to `order`, the GPUs as the runtime numbers them when there is no mask.

    `answer` is the driver's own word on what the masks leave, where it was asked.
    """
    if nothing := without_looking(masks, node, host, labels):
        return nothing
    gpus = list(order)
    ignored = []
    applied: list[str] = []
    for variable, value, pick, _ in masks:
        entries = value.rstrip(",").split(",")
        offered = len(gpus)
        gpus = pick(entries, gpus, node) if answer is None else list(answer)
        shown = setting(variable, value)
        if not gpus:
            supply = f"{applied[0]} leaves" if applied else f"{host} has"
            raise NoDeviceError(
                f"{shown} hides every GPU: {_why_empty(entries, supply, offered, labels)}.\n"
                f'Correct the mask, or set it to "{labels.hiding}" to run on the CPU.'
            )
        if len(gpus) < len(entries):
            lost = len(entries) - len(gpus)
            ignored.append(f"{shown} has {len(entries)} entries, and the driver ignores {lost}")
        applied.append(shown)
    if not gpus:
        suspects = labels.tool
        if labels.sharing_daemon:
            suspects += f" and any {labels.sharing_daemon} daemon"
        raise NoDeviceError(
            f"{labels.runtime} can use none of the {count(len(node.gpus), 'GPU')} on {host}.\n"
            f"Check {suspects}, or set {labels.hide_all} to run on the CPU."
        )
    origin = f"in {' and '.join(applied)}" if applied else "with no mask"
    return VisibleGpus(tuple(gpus), origin, "; ".join(ignored))


def numbering(offered: int) -> str:
    return "numbered 0" if offered == 1 else f"numbered 0 to {offered - 1}"


def _why_empty(entries: list[str], supply: str, offered: int, labels: Labels) -> str:
    stock = f"{supply} {offered}, {numbering(offered)}"
    if not offered:
        stock = f"{supply} none that {labels.runtime} can use"
    first = entries[0].strip()
    if first.upper().startswith(labels.uuid_prefixes):
        if len(entries) > 1:
            return f"a GPU is repeated, or {plain(first)} starts no single UUID ({stock})"
        return f"{plain(first)} starts no single UUID ({stock})"
    number = leading_number(first)
    if number is None:
        return f"{first[:40]!r} is neither a number nor a UUID ({stock})"
    if 0 <= number < offered:
        return f"a repeated GPU or a badly formed entry empties the list ({stock})"
    return stock


def means_none(value: str) -> bool:
    """Whether a value is one of those that people and schedulers write to hide every GPU."""
    return not value.strip() or value.split(",")[0].strip() in ("-1", "NoDevFiles")


def leading_number(entry: str) -> int | None:
    """An entry as C's strtoul reads it in base 10."""
    digits = re.match(r"\s*([+-]?)0*([0-9]{1,18})", entry, re.ASCII)
    return int(digits[1] + digits[2]) if digits else None


def c_integer(text: str) -> int | None:
    """The number at the start of a text, as C reads it in base 0: 0x10 and 020 are both 16."""
    found = re.match(r"\s*([+-]?)(?:0x([0-9a-f]+)|(0[0-7]*)|([0-9]{1,21}))", text, re.I | re.ASCII)
    if not found:
        return None
    sign, hexadecimal, octal, decimal = found.groups()
    if hexadecimal:
        return int(sign + hexadecimal, 16)
    return int(sign + octal, 8) if octal else int(sign + decimal)


def numbered_gpu(number: int | None, gpus: Sequence[Gpu]) -> Gpu | None:
    return gpus[number] if number is not None and 0 <= number < len(gpus) else None


def only_match(matches: list[Gpu]) -> Gpu | None:
    return matches[0] if len(matches) == 1 else None
