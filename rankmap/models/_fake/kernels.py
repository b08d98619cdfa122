"""What a real device's kernels hold while they run, besides their arguments and their results."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from rankmap._frameworks.pools import round_up
from rankmap.models._fake.shapes import tensors_in

aten = torch.ops.aten
# These go to cuBLAS.
PRODUCTS = {aten.mm, aten.addmm, aten.addmm_, aten.mv, aten.addmv, aten.dot}
PRODUCTS |= {aten.bmm, aten.baddbmm, aten.baddbmm_, aten.addbmm}
_LOSSES = aten.mse_loss, aten.smooth_l1_loss
_NEED_CONTIGUOUS = {aten._log_softmax, aten._log_softmax_backward_data}
_NEED_CONTIGUOUS |= {aten.native_layer_norm, aten.native_layer_norm_backward}
_NEED_CONTIGUOUS |= {aten.native_group_norm_backward}
_NEED_CONTIGUOUS |= {aten.upsample_bilinear2d_backward, aten.max_pool2d_with_indices_backward}
_PUTS = aten.index_put, aten.index_put_, aten._index_put_impl_
PROCESSORS = 132  # of an H100. A smaller GPU takes less for a reduction
_THREADS = PROCESSORS * 2048


def in_order(function: Any, results: list[Any]) -> list[tuple[int, Any]]:
    """An operation's results with their numbers, as its kernel allocates them."""
    numbered = list(enumerate(results))
    return numbered[::-1] if function is aten.native_dropout.default else numbered


def bytes_of(function: Any, args: Any, number: int, result: Any, on_cpu: bool) -> int:
    """The block of one of an operation's results."""
    if function.overloadpacket in _LOSSES:  # the mean stays in the block of all the elements
        return int(max(each.nbytes for each in args[:2]))
    if function is aten.log_sigmoid_forward.default and number == 1 and not on_cpu:
        return 0  # a buffer that only the CPU uses
    return int(result.untyped_storage().nbytes())


def scratch(function: Any, args: Any, result: Any, on_cpu: bool) -> list[int]:
    """The bytes of each block. Their number doesn't depend on the sizes, so some may be 0."""
    kind = function.overloadpacket
    if kind is aten._safe_softmax:  # it marks the scores that are masked
        return [result.numel()]
    if kind is aten.logsumexp or (kind is aten._softmax and not args[0].is_contiguous()):
        return [args[0].nbytes]
    if kind is aten.convolution:  # it works in a layout of its own
        return [args[0].nbytes + result.nbytes]
    if kind is aten.convolution_backward:
        return [args[0].nbytes + args[1].nbytes]
    if kind in _LOSSES and result.ndim == 0:
        return [max(each.nbytes for each in args[:2])]
    if kind is aten.roll and len(args[1]) > 1:  # one dimension at a time
        return [result.nbytes]
    return _on_the_cpu(function, args, result) if on_cpu else _on_a_gpu(kind, args, result)


def _on_the_cpu(function: Any, args: Any, result: Any) -> list[int]:
    """A GPU converts each element as it reads it, but the CPU converts whole tensors first."""
    kind = function.overloadpacket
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
    return []


def _converted(values: Iterable[Any], dtype: Any) -> list[int]:
    """The copies in `dtype` of the tensors that have another."""
    tensors = (each for each in values if isinstance(each, torch.Tensor))
    return [each.numel() * dtype.itemsize for each in tensors if each.dtype != dtype]


def _on_a_gpu(kind: Any, args: Any, result: Any) -> list[int]:
    """After the kernels in torch's aten/src/ATen/native/cuda and its transformers folder."""
    if kind in PRODUCTS:
        matrices = (each for each in args[-2:] if each.ndim > 1)
        return [each.nbytes for each in matrices if not _suits_cublas(each)]
    if kind is aten._softmax_backward_data:  # the product of the gradient and the output
        return [args[0].nbytes]
    if kind in _NEED_CONTIGUOUS:
        return _made_contiguous(args[0])
    if kind is aten.sum and not result.is_floating_point() and args[0].dtype != result.dtype:
        return _converted(args[:1], result.dtype)  # as for a count of what is true
    if kind in _PUTS and len(args) > 3 and args[3]:  # it accumulates, as for an index's gradient
        return _of_a_sorted_sum(list(tensors_in(args[1])), args[2])
    if kind is aten._cdist_backward:  # each pair's own gradient
        return [args[0].nbytes * args[1].shape[-1]]
    if kind in (aten.sum, aten.mean) and len(args) > 1 and args[1]:
        return _of_a_reduction(args[0], args[1], result)
    if kind is aten.embedding_dense_backward:
        return _of_an_embedding(*args[:3])
    if kind is aten._scaled_dot_product_flash_attention_backward:
        return _of_attention(*args[:4])
    if kind is aten._scaled_dot_product_efficient_attention_backward:
        return _of_attention(*args[:4])
    if kind is aten.sort:  # rows of over 4,096 go through second buffers
        values, places = result
        is_long = values.ndim and values.shape[args[1] if len(args) > 1 else -1] > 4096
        return [values.nbytes + 2 * places.nbytes if is_long else 0]
    return []


def _suits_cublas(matrix: Any) -> bool:
    """It takes rows or columns that are contiguous, and that don't overlap."""
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    return bool((across == 1 and down >= columns) or (down == 1 and across >= rows)) or (
        1 in (rows, columns)
    )


def _made_contiguous(tensor: Any) -> list[int]:
    return [] if tensor.is_contiguous() else [tensor.nbytes]


def made_dense(tensor: Any) -> list[int]:
    """A tensor with gaps is packed on the GPU before it is copied to the host."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return [] if last + 1 == tensor.numel() else [tensor.nbytes]


def _of_a_sorted_sum(indices: list[Any], values: Any) -> list[int]:
    """The places and their numbers are sorted, with a second buffer for each. After Indexing.cu."""
    count = math.prod(torch.broadcast_shapes(*(each.shape for each in indices)))
    return [8 * count] * 4 + [16 * count, *_made_contiguous(values)]


def _of_a_reduction(tensor: Any, dims: Iterable[int], result: Any) -> list[int]:
    """A sum over many rows, as for a bias's gradient, is split among blocks of threads.

    Each block leaves its part in a buffer, which can be larger than the tensor. After Reduce.cuh.
    """
    outputs = result.numel()
    if not tensor.numel() or any(tensor.stride(dim) == 1 < tensor.shape[dim] for dim in dims):
        return [0]
    vector = next(each for each in (4, 2, 1) if outputs % each == 0)
    threads = 512 // vector
    across = min(32, 1 << (outputs // vector).bit_length() - 1)
    per_thread = math.ceil(tensor.numel() // outputs / (threads // across))
    blocks, most_blocks = math.ceil(outputs / vector / across), _THREADS // threads
    if per_thread < 256 or blocks > most_blocks:
        return [0]
    parts = min(math.ceil(most_blocks / blocks), math.ceil(per_thread / 16))
    parts = max(parts, math.ceil(per_thread / 256))
    return [max(4, result.element_size()) * outputs * parts * across * vector * (parts > 1)]


def _of_an_embedding(gradient: Any, indices: Any, rows: int) -> list[int]:
    """Over 3,072 indices are sorted, and each row's are summed in float32, in runs of 10."""
    count = indices.numel()
    if count <= 3072:
        return [0, 0]
    runs = count // 10 + min(count, rows)
    return [4 * indices.nbytes, runs * gradient.shape[-1] * max(4, gradient.element_size())]


def _of_attention(gradient: Any, query: Any, key: Any, value: Any) -> list[int]:
    """The query's gradient is summed in float32. Shared keys get one for each head at first."""
    batch, heads, tokens, width = query.shape
    rows = batch * heads * round_up(tokens, 128)
    sizes = [*_made_contiguous(gradient.transpose(1, 2)), 4 * rows, 4 * rows * round_up(width, 32)]
    groups = heads // key.shape[1]
    if groups > 1:
        sizes += [key.nbytes * groups, value.nbytes * groups]
    return sizes
