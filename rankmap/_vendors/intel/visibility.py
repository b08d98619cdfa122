"""Which of Intel's GPUs a process sees, and the settings that leave it only some."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from rankmap._core.errors import BindError, NoDeviceError
from rankmap._core.records import Gpu, Labels, Node, VisibleGpus
from rankmap._core.text import setting
from rankmap._vendors.intel import selector, settings, tiles
from rankmap._vendors.intel.settings import BUS_ORDER, HIERARCHY, MASK, SELECTOR
from rankmap._vendors.masks import Mask, numbering, without_looking


def masks(env: Mapping[str, str]) -> list[Mask]:
    found = []
    if (mask := settings.mask_of(env)) is not None:
        found.append(
            Mask(
                MASK,
                mask,
                lambda _, __, node: settings.pick(mask, node, env)[0],
                mask.strip().removesuffix(",") in ("-1", "NoDevFiles"),
            )
        )
    if terms := env.get(SELECTOR, "").strip():
        found.append(
            Mask(
                SELECTOR,
                terms,
                lambda _, devices, node: selector.pick(terms, devices, node),
                selector.wants_no_gpu(terms),
            )
        )
    return found


def names_gpus(env: Mapping[str, str]) -> bool:
    return bool(settings.mask_of(env)) or selector.asks_for_level_zero(env.get(SELECTOR, ""))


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
            f"Unset it, or set {MASK}={settings.mask_for(cards, node, env)}."
        )
    return visible._replace(gpus=cards or visible.gpus)


def _under_masks(node: Node, env: Mapping[str, str], host: str, labels: Labels) -> VisibleGpus:
    gpus, supply, applied = settings.unmasked(node, env), f"{host} has", []
    if not gpus:
        raise NoDeviceError(
            f"{labels.runtime} can use none of the GPUs on {host}: each is a tile of no card.\n"
            "Record the machine again."
        )
    for variable, value, pick, _ in masks(env):
        shown = setting(variable, value)
        way_out = f'set it to "{labels.hiding}"' if variable == MASK else f"set {labels.hide_all}"
        fix = f"Correct it, or {way_out} to run on the CPU."
        try:
            offered, gpus = gpus, pick([], gpus, node)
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
    if "." in value and settings.is_flat(node, env):
        return f", and card.tile needs {HIERARCHY}=COMPOSITE"
    if variable == SELECTOR:
        return f", and torch uses only those that {selector.EVERY_GPU} names"
    return ""


def _ignored(node: Node, env: Mapping[str, str]) -> str:
    mask = settings.mask_of(env)
    if not mask or not (skipped := settings.pick(mask, node, env)[1]):
        return ""
    entries = ", ".join(repr(entry[:40]) for entry in skipped[:6])
    return f"The driver ignores {entries} in {setting(MASK, mask)}{_hint(MASK, mask, node, env)}"


def isolating(gpus: Sequence[Gpu], node: Node, env: Mapping[str, str]) -> dict[str, str | None]:
    changes: dict[str, str] = {}
    if any(gpu.parent for gpu in node.gpus) and not settings.names_a_hierarchy(env):
        # The mask's numbers must mean the same to a program whose driver has another default.
        changes[HIERARCHY] = "FLAT" if settings.is_flat(node, env) else "COMPOSITE"
    share_a_card = len({gpu.card for gpu in gpus}) < len(gpus)
    if share_a_card and not settings.is_flat(node, env):
        if any(tiles.of(node, gpu) for gpu in gpus):
            raise BindError(
                f"{setting(SELECTOR, env.get(SELECTOR, ''))} gives this rank both cards and tiles, "
                "and no mask can leave it just those.\nSelect only cards, or only tiles."
            )
        # A selector has split these tiles, and the mask alone would join them again.
        changes[HIERARCHY] = "FLAT"
    if not selector.takes_all(env.get(SELECTOR, "")):
        changes[SELECTOR] = selector.EVERY_GPU  # its numbers would count within the new mask
    return {MASK: settings.mask_for(gpus, node, {**env, **changes}), **changes}
