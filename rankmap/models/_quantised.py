"""An estimate of what quantised weights take, and whether they stay quantised."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from rankmap._core.errors import RankmapError
from rankmap._placement.own import own_assignment
from rankmap._placement.process import PROCESS
from rankmap.models._source import need

# From the `validate_environment` of transformers' quantizers.
_LEAST_CAPABILITY = {"fp8": (8, 9), "mxfp4": (7, 5)}


class Scheme(NamedTuple):
    bits: float
    group: int = 0  # the weights that share one scale; 0 means a row
    scale: float = 4  # bytes for each group
    # bitsandbytes converts only linear modules, so it leaves a block of fused experts as it is.
    experts: bool = False
    skip: tuple[str, ...] = ()

    def nbytes(self, weights: int, rows: int) -> int:
        groups = weights / self.group if self.group else rows
        return round(weights * self.bits / 8 + groups * self.scale)


def bitsandbytes(bits: int, double: bool = False) -> Scheme:
    scale = 1 + 4 / 256 if double else 4  # `double` quantises the scales too, in groups of 256
    return Scheme(4, 64, scale) if bits == 4 else Scheme(8)


def of_checkpoint(settings: Mapping[str, Any]) -> Scheme | None:
    """The scheme of a config's `quantization_config`, if its number of bits can be told."""
    lists = ("llm_int8_skip_modules", "modules_to_not_convert", "ignore")
    skip = tuple(str(name) for key in lists for name in settings.get(key) or ())
    method = settings.get("quant_method")
    for bits in (4, 8):
        if settings.get(f"load_in_{bits}bit"):
            double = bool(settings.get("bnb_4bit_use_double_quant"))
            return bitsandbytes(bits, double)._replace(skip=skip)
    if method in ("fp8", "fbgemm_fp8", "eetq"):
        return Scheme(8, experts=True, skip=skip)
    if method == "mxfp4":
        return Scheme(4, 32, 1, True, skip)
    # GPTQ, AWQ and their kin say it at the top, and compressed-tensors for each group of modules.
    groups = (settings.get("config_groups") or {}).items()
    for fields in (settings, *(_weights_of(*group) for group in groups)):
        width = fields.get("bits") or fields.get("num_bits")
        if isinstance(width, int | float):
            return Scheme(width, max(0, fields.get("group_size") or 0), 2 + width / 8, True, skip)
    return None


def _weights_of(name: str, group: Any) -> Mapping[str, Any]:
    if isinstance(group, list):  # only the targets of a preset, such as W4A16
        preset = re.match(r"(?:W|(?:NV|MX)?FP)([0-9])", name.upper())
        return {"bits": int(preset[1])} if preset else {}
    return group.get("weights") or {}


def sizes(module: Any, scheme: Scheme, kept: Iterable[str]) -> Iterator[tuple[int, int]]:
    """The id and the bytes of each parameter that the scheme would quantise."""
    torch = need("torch")
    named = list(module.named_parameters(remove_duplicate=False))
    owners = [(name, module.get_submodule(name.rpartition(".")[0]), p) for name, p in named]
    head = getattr(module, "get_output_embeddings", lambda: None)()
    # Embeddings stay whole, and so does whatever is tied to one.
    whole = {
        id(parameter)
        for _, owner, parameter in owners
        if owner is head
        or isinstance(owner, torch.nn.Embedding)
        or (owner is owners[-1][1] and owner is not module)
    }
    skipped = re.compile("|".join(map(_as_regex, (*scheme.skip, *kept))) or "(?!)")
    for name, owner, parameter in owners:
        if id(parameter) in whole or not parameter.is_floating_point() or skipped.search(name):
            continue
        is_transposed = type(owner).__name__ == "Conv1D"  # GPT-2's linear module
        if parameter.ndim == 2 and (type(owner) is torch.nn.Linear or is_transposed):
            rows = parameter.shape[1 if is_transposed else 0]
            yield id(parameter), scheme.nbytes(parameter.numel(), rows)
        elif parameter.ndim == 3 and scheme.experts and "expert" in name:
            yield id(parameter), scheme.nbytes(parameter.numel(), parameter.shape[:2].numel())


def _as_regex(pattern: str) -> str:
    """Names, globs and compressed-tensors' `re:` entries. Only their wildcards are honoured."""
    parts = re.split(r"\.?\*", pattern.removeprefix("re:").strip("^$").replace("\\", ""))
    return rf"(?:^|\.){'.*'.join(map(re.escape, parts))}(?:$|\.)"


def why_dequantised(settings: Mapping[str, Any]) -> str:
    """Why transformers would unpack a checkpoint's weights on this machine, or ""."""
    method = settings.get("quant_method")
    if settings.get("dequantize") or settings.get("run_compressed") is False:
        return "its config says so"
    if method == "metal":
        return "it is for Apple's GPUs"
    if method not in _LEAST_CAPABILITY:
        return ""
    # transformers asks torch, which would start CUDA here.
    state, gpu = PROCESS.state(), None
    machine = state.machine
    with suppress(RankmapError):
        gpu = own_assignment(state, state.job.locate()).gpu
    with suppress(RankmapError):
        gpu = gpu or next(iter(machine.visible_gpus().gpus), None)
    least = _LEAST_CAPABILITY[method]
    if gpu and (machine.capability(gpu) or least) < least:
        return f"{method} needs a GPU of compute capability {least[0]}.{least[1]}"
    if method == "fp8":
        return "" if gpu else "fp8 needs a GPU"
    utils = need("transformers.utils")
    least_triton = "3.4.0" if gpu else "3.5.0"
    if not (utils.is_triton_available(least_triton) and utils.is_kernels_available()):
        return "mxfp4 needs the packages triton and kernels"
    uses_hub = os.environ.get("USE_HUB_KERNELS", "YES").upper() in ("1", "ON", "YES", "TRUE")
    if not gpu and not uses_hub:
        return "mxfp4 needs USE_HUB_KERNELS on the CPU"
    return ""
