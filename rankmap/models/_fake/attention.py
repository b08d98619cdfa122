"""Which kernel `scaled_dot_product_attention` takes on a real device."""

from functools import cache
from typing import Any

import torch

aten = torch.ops.aten
_ALIGNMENT = 8  # of a mask's rows, in elements
# This release is known to fuse heads that share keys in float32, and inputs that have no batch.
_IS_RECENT = torch.__version__ >= "2.14"


def choose(
    tracer: Any,
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """After torch's sdp_utils.cpp. cuDNN's kernel, which some GPUs take, holds what these do."""
    if query.ndim == key.ndim == value.ndim == 3 and tracer.is_on_gpu(query) and _IS_RECENT:
        batch = query[None], key[None], value[None]
        return choose(tracer, *batch, mask, dropout, is_causal, **options).squeeze(0)
    are_plain = all(each.ndim == 4 and each.stride(-1) == 1 for each in (query, key, value))
    if are_plain and tracer.on_cpu and query.shape[-1] == value.shape[-1]:
        has_gaps = mask is not None and mask.stride(-1) != 1
        if _cpu_fuses(query.shape[1] != key.shape[1], has_gaps):
            return _on_the_cpu(query, key, value, mask)
    if are_plain and tracer.is_on_gpu(query) and len(query) == len(key):
        if mask is None and _suits_flash(tracer.capability, query, key, value, is_causal):
            return _flash(query, key, value, dropout, is_causal)
        if _suits_efficient(tracer.capability, query, key, value):
            mask = _as_a_bias(mask, query, key, tracer.knows_lengths)
            needs_sums = torch.is_grad_enabled() and any(
                each.requires_grad for each in (query, key, value)
            )
            fused = aten._scaled_dot_product_efficient_attention
            return fused(query, key, value, mask, needs_sums, dropout, is_causal)[0]
    return aten.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal, **options)


def _suits_flash(
    capability: tuple[int, int], query: Any, key: Any, value: Any, is_causal: bool
) -> bool:
    is_usable = torch.backends.cuda.flash_sdp_enabled() and capability >= (8, 0)
    is_square = query.shape[-2] == key.shape[-2]
    widths_suit = query.shape[-1] == value.shape[-1] <= 256
    return bool(
        is_usable and query.element_size() == 2 and widths_suit and (is_square or not is_causal)
    )


def _flash(query: Any, key: Any, value: Any, dropout: float, is_causal: bool) -> Any:
    width, inputs = query.shape[-1], [query, key, value]
    if width % 8:
        inputs = [torch.nn.functional.pad(each, (0, -width % 8)) for each in inputs]
    output = aten._scaled_dot_product_flash_attention(*inputs, dropout, is_causal)[0]
    return output[..., :width] if width % 8 else output


def _suits_efficient(capability: tuple[int, int], query: Any, key: Any, value: Any) -> bool:
    if not torch.backends.cuda.mem_efficient_sdp_enabled():
        return False
    if query.dtype == torch.float64 or (query.dtype == torch.bfloat16 and capability < (8, 0)):
        return False
    if query.shape[1] != key.shape[1] and not _IS_RECENT:
        return False
    unit = 16 // query.element_size()
    return not (query.shape[-1] % unit or value.shape[-1] % unit)


def _as_a_bias(mask: Any, query: Any, key: Any, knows_lengths: bool) -> Any:
    """The kernel takes a mask that is added to the scores, with aligned rows."""
    if mask is None:
        return None
    if mask.dtype == torch.bool:
        mask = query.new_empty(mask.shape)
    columns = mask.shape[-1]
    is_aligned = mask.stride(-1) == 1 and not any(n % _ALIGNMENT for n in mask.stride()[:-1])
    if not (is_aligned and knows_lengths):
        mask = torch.nn.functional.pad(mask, (0, -columns % _ALIGNMENT))[..., :columns]
    return mask.expand(*query.shape[:-1], key.shape[-2])


@cache
def _cpu_fuses(shares_keys: bool, mask_has_gaps: bool) -> bool:
    """That differs between releases of torch, so it is asked, with small real tensors."""
    with torch._C._DisableTorchDispatch():
        query = torch.zeros(1, 2, 4, 8, device="cpu")
        key = query[:, :1] if shares_keys else query
        mask = query[..., ::2] if mask_has_gaps else None
        choice = torch._fused_sdp_choice(query, key, key, mask, enable_gqa=shares_keys)
    return choice != torch.nn.attention.SDPBackend.MATH.value


def _on_the_cpu(query: Any, key: Any, value: Any, mask: Any) -> Any:
    """For a pass with no gradients."""
    batch, heads, tokens, _ = query.shape
    if mask is not None and mask.dtype == torch.bool:
        mask = query.new_empty(mask.shape)
    output = query.new_empty((batch, tokens, heads, value.shape[-1]))
    # Each row's log-sum-exp, and a tile of scores for each thread.
    rows, columns = min(tokens // 3 + 1, 256), min(key.shape[-2], 512)
    tile = rows * (columns + value.shape[-1])
    if query.element_size() == 2:  # the scores again, in the narrow type
        tile += rows * columns // 2
    query.new_empty(batch * heads * tokens + torch.get_num_threads() * tile, dtype=torch.float32)
    return output.transpose(1, 2)
