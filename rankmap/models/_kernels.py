"""What a real device's kernels allocate, where those of the meta device differ."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

aten = torch.ops.aten


class Fused(TorchFunctionMode):
    """On the meta device these fall back on code that takes far more memory."""

    def __init__(self, on_cpu: bool) -> None:
        super().__init__()
        self._on_cpu = on_cpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            given = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
            query, key, value = given["query"], given["key"], given["value"]
            if self._can_fuse(query, key, value):
                return self._attention(query, key, value, given.get("attn_mask"))
        if "grouped_mm" in getattr(func, "__name__", ""):
            return args[0].new_empty((args[0].shape[0], args[1].shape[-1]))
        return func(*args, **kwargs)

    def _can_fuse(self, query: Any, key: Any, value: Any) -> bool:
        if any(each.ndim != 4 or each.stride(-1) != 1 for each in (query, key, value)):
            return False
        if self._on_cpu:
            return bool(query.shape[-1] == value.shape[-1])
        return bool(query.dtype != torch.float64)

    def _attention(self, query: Any, key: Any, value: Any, mask: Any) -> Any:
        batch, heads, tokens, _ = query.shape
        if mask is not None and mask.dtype == torch.bool:
            mask = query.new_empty(mask.shape)  # the kernels take one that is added to the scores
        if mask is not None and not self._on_cpu:
            # A GPU's copies it to align its rows, unless the prompt's length is a multiple of 8.
            mask = query.new_empty(mask.shape)
        output = query.new_empty((batch, tokens, heads, value.shape[-1]))
        if self._on_cpu:  # each row's log-sum-exp, and a tile of scores for each thread
            rows, columns = min(tokens // 3 + 1, 256), min(key.shape[-2], 512)
            tile = rows * (columns + value.shape[-1])
            if query.element_size() == 2:  # the scores again, in the narrow type
                tile += rows * columns // 2
            floats = batch * heads * tokens + torch.get_num_threads() * tile
            query.new_empty(floats, dtype=torch.float32)
        return output.transpose(1, 2)


def scratch(function: Any, args: Any, result: Any, on_cpu: bool) -> int:
    """The bytes that an operation holds while it runs, besides its arguments and its result."""
    kind = function.overloadpacket
    if kind is aten._safe_softmax:  # it marks the scores that are masked
        return int(result.numel())
    if kind is aten.logsumexp or (kind is aten._softmax and not args[0].is_contiguous()):
        return int(args[0].nbytes)
    if kind is aten.convolution:  # it works in a layout of its own
        return int(args[0].nbytes + result.nbytes)
    if not on_cpu:
        return 0
    # A GPU converts each element as it reads it, but the CPU converts whole tensors first.
    if kind is aten.cat:
        return _converted(args[0], result.dtype)
    if kind is aten.mean and result.is_floating_point() and result.element_size() < 4:
        return _converted([args[0], result], torch.float32)
    if kind in (aten.gather, aten.scatter_add, aten.scatter_add_) and result.element_size() == 2:
        return _converted([result], torch.float32)
    is_binary = len(args) == 2 and all(isinstance(x, torch.Tensor | int | float) for x in args)
    if is_binary and torch.Tag.pointwise in function.tags:
        written = [result] if function._schema.is_mutable else []
        return _converted([*args, *written], torch.result_type(*args))
    return 0


def _converted(values: Iterable[Any], dtype: Any) -> int:
    """The bytes of copies in `dtype`, of the tensors that have another."""
    tensors = (each for each in values if isinstance(each, torch.Tensor))
    return sum(each.numel() * dtype.itemsize for each in tensors if each.dtype != dtype)
