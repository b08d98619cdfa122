"""CUDA's autocast, which passes over tensors that aren't really on a GPU.

torch says which operations it covers, but not what it does to each. That is from its header
ATen/autocast_mode.h, and the tests hold it against the real one.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from rankmap.models._fake.shapes import tensors_in

# These run in autocast's own type. Those that are in no list run in float32.
_NARROW = """
    _convolution convolution conv1d conv2d conv3d conv_tbc cudnn_convolution
    conv_transpose1d conv_transpose2d conv_transpose3d cudnn_convolution_transpose
    linear matmul mm mv bmm addmm addmv addr addbmm baddbmm einsum
    chain_matmul linalg_multi_dot linalg_vecdot prelu
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell
    scaled_dot_product_attention _scaled_dot_product_flash_attention
"""
# These give float32 unless they are told otherwise, and read their input as it is.
_GIVE_FLOAT32 = """
    sum prod cumsum cumprod softmax log_softmax linalg_vector_norm linalg_matrix_norm
"""
# These run in the widest type among their inputs.
_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put scatter_add tensordot
"""


def functions() -> Iterator[Any]:
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"):
        space, _, rest = name.partition("::")
        operation, _, overload = rest.partition(".")
        if space == "aten":
            yield getattr(getattr(torch.ops.aten, operation), overload or "default")


def call(tracer: Any, function: Any, kernel: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call the kernel of a function, with the arguments that autocast would give it."""
    if not torch.is_autocast_enabled("cuda") or not function.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.AutocastCUDA
    ):
        return kernel(*args, **kwargs)
    eligible = [each for each in tensors_in(args) if _is_eligible(tracer, each)]
    name, narrow = function._opname, torch.get_autocast_dtype("cuda")
    if name in _GIVE_FLOAT32.split():
        if eligible and eligible[0] is args[0]:
            args, kwargs = args[:1], _giving_float32(function, args, kwargs)
        return kernel(*args, **kwargs)
    dtype = torch.float32
    if name in _NARROW.split() or (
        name in _WIDEST.split() and all(each.dtype == narrow for each in eligible)
    ):
        dtype = narrow
    cast = [_cast(tracer, each, dtype) for each in reversed(args)]  # in C++'s order
    return kernel(*reversed(cast), **kwargs)


def _is_eligible(tracer: Any, tensor: Any) -> bool:
    is_narrower_float = tensor.is_floating_point() and tensor.dtype != torch.float64
    return bool(is_narrower_float and tracer.is_on_gpu(tensor))


def _giving_float32(function: Any, args: Any, kwargs: Any) -> Any:
    """The arguments after the first, by name."""
    names = [each.name for each in function._schema.arguments]
    given = dict(zip(names[1:], args[1:], strict=False)) | kwargs
    return given | {"dtype": given.get("dtype") or torch.float32}


def _cast(tracer: Any, value: Any, dtype: Any) -> Any:
    """A weight's narrow copy is kept until the outermost autocast ends."""
    if isinstance(value, list):
        return [_cast(tracer, each, dtype) for each in value]
    if not isinstance(value, torch.Tensor) or value.dtype == dtype:
        return value
    if not _is_eligible(tracer, value):
        return value
    is_weight = value.requires_grad and value.is_leaf and not value._is_view()
    if not (is_weight and value.dtype == torch.float32 and torch.is_autocast_cache_enabled()):
        return value.to(dtype)
    if id(value) not in tracer.casts:
        with torch.enable_grad():
            tracer.casts[id(value)] = value, value.to(dtype)
    return tracer.casts[id(value)][1]
