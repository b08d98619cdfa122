"""The choices that torch makes by a tensor's device, before autograd sees an operation.

On the meta device, attention, dropout and RMS norm fall back on code that takes far more memory,
and autocast does nothing. They are made again here, at the level of torch's dispatcher, since
torch's own functions call them too. The dispatch key is one that no build of torch uses, and it is
switched on only in a thread that is being traced.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch

from rankmap.models._fake import attention, autocast

aten = torch.ops.aten
_KEY = torch._C.DispatchKey.AutocastIPU  # type: ignore[attr-defined]
_KEYS = torch._C.DispatchKeySet(_KEY)
_TRACER: ContextVar[Any] = ContextVar("tracer")


@contextmanager
def made_by(tracer: Any) -> Iterator[None]:
    _library()
    token = _TRACER.set(tracer)
    try:
        with (
            torch._C._IncludeDispatchKeyGuard(_KEY),
            torch._C._SetExcludeDispatchKeyGuard(_KEY, False),
        ):
            yield
    finally:
        _TRACER.reset(token)


def left_to_torch() -> Any:
    """A context in which torch chooses as it always does."""
    return torch._C._ExcludeDispatchKeyGuard(_KEYS)


def _dropout(tracer: Any, tensor: Any, p: float, train: bool) -> Any:
    """A GPU keeps a mask of one byte an element."""
    if tracer.is_on_gpu(tensor) and train and 0 < p < 1:
        return aten.native_dropout(tensor, p, train)[0]
    return aten.dropout(tensor, p, train)


def _linear(tracer: Any, rows: Any, weight: Any, bias: Any = None) -> Any:
    """Where the bias can't be part of the product, it is added in place."""
    if bias is not None and rows.ndim > 2 and not rows.is_contiguous():
        return aten.linear(rows, weight).add_(bias)
    return aten.linear(rows, weight, bias)


def _group_norm(tracer: Any, tensor: Any, *options: Any) -> Any:
    """A GPU has no kernel for channels that come last."""
    return aten.group_norm(tensor.contiguous() if tracer.is_on_gpu(tensor) else tensor, *options)


def _softmax(name: str, tracer: Any, scores: Any, dim: int, dtype: Any = None) -> Any:
    """A GPU widens float16 as it reads it."""
    if tracer.is_on_gpu(scores) and (scores.dtype, dtype) == (torch.float16, torch.float32):
        return getattr(aten, f"_{name}")(scores, dim, True)
    return getattr(aten, name)(scores, dim, dtype)


class _FusedNorm(torch.autograd.Function):
    """It keeps only its input and a figure for each row."""

    @staticmethod
    def forward(context: Any, tensor: Any, weight: Any, width: int) -> Any:
        rows = tensor.new_empty(tensor.numel() // width, dtype=torch.float32)
        context.save_for_backward(tensor, weight, rows)
        context.width = width
        return torch.empty_like(tensor)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        tensor, weight, _ = context.saved_tensors
        if not torch.is_grad_enabled():
            return *_gradients(context, [tensor, weight]), None
        # For a gradient that is differentiated in its turn, as forces are, torch has no kernel.
        rows, gradient = tensor.view(-1, context.width), gradient.reshape(-1, context.width)
        scale = rows.square().mean(1, keepdim=True).rsqrt()
        normed, of_weight = rows * scale, None
        if weight is not None:
            of_weight = (gradient * normed).sum(0).view_as(weight)
            gradient = gradient * weight.flatten()
        along = (gradient * normed).mean(1, keepdim=True)
        return ((gradient - normed * along) * scale).view_as(tensor), of_weight, None


def _rms_norm(tracer: Any, tensor: Any, shape: Any, weight: Any = None, eps: Any = None) -> Any:
    is_fused = hasattr(aten, "_fused_rms_norm_backward") and tracer.is_on_gpu(tensor)
    if is_fused and (weight is None or weight.dtype == tensor.dtype):
        return _FusedNorm.apply(tensor.contiguous(), weight, math.prod(shape))
    return aten.rms_norm(tensor, shape, weight, eps)


class _GroupedProduct(torch.autograd.Function):
    """Each row times its expert's matrix. The meta kernel refuses all types but bfloat16."""

    @staticmethod
    def forward(context: Any, rows: Any, matrices: Any) -> Any:
        context.save_for_backward(rows if matrices.requires_grad else None, matrices)
        return rows.new_empty((len(rows), matrices.shape[-1]))

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        _, matrices = context.saved_tensors
        of_rows = None
        if context.needs_input_grad[0]:
            of_rows = _GroupedProduct.apply(gradient, matrices.mT)
        return of_rows, torch.empty_like(matrices) if context.needs_input_grad[1] else None


def _grouped_mm(tracer: Any, rows: Any, matrices: Any, *options: Any, **named: Any) -> Any:
    if (rows.ndim, matrices.ndim) == (2, 3):
        return _GroupedProduct.apply(rows, matrices)
    return aten._grouped_mm(rows, matrices, *options, **named)


def _gradients(context: Any, tensors: Any) -> Iterator[Any]:
    for tensor, is_needed in zip(tensors, context.needs_input_grad, strict=False):
        yield torch.empty_like(tensor) if is_needed else None


_CHOICES: dict[str, Callable[..., Any]] = {
    "dropout": _dropout,
    "linear": _linear,
    "group_norm": _group_norm,
    "softmax": partial(_softmax, "softmax"),
    "log_softmax": partial(_softmax, "log_softmax"),
    "rms_norm": _rms_norm,
    "_grouped_mm": _grouped_mm,
    "scaled_dot_product_attention": attention.choose,
}


def _kernel(function: Any, *args: Any, **kwargs: Any) -> Any:
    tracer = _TRACER.get(None)
    with left_to_torch():
        if tracer is None:  # torch hands a thread's keys on to its own workers
            return function(*args, **kwargs)
        if choice := _CHOICES.get(function._opname):
            return autocast.call(tracer, function, partial(choice, tracer), args, kwargs)
        return autocast.call(tracer, function, function, args, kwargs)


@cache
def _library() -> tuple[Any, Any]:
    """The kernels stay registered for as long as these objects live."""
    others, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY.name)
    functions = {aten.dropout.default, aten.rms_norm.default, *autocast.functions()}
    if hasattr(aten, "_grouped_mm"):
        functions.add(aten._grouped_mm.default)
    for function in functions:
        own.impl(function, partial(_kernel, function), _KEY.name)
    return others, own
