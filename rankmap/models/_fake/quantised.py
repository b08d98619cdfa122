"""A stand-in for bitsandbytes' linear modules, which allocates as they do and computes nothing.

The real ones would start CUDA, and a plan must be possible where they aren't installed.
"""

import math
from typing import Any

import torch

from rankmap.models._size import Sized


class _Product(torch.autograd.Function):
    """Each pass unpacks the whole weight, and drops it again. The input isn't kept."""

    @staticmethod
    def forward(context: Any, rows: Any, shape: tuple[int, int]) -> Any:
        context.shape = shape
        return torch.nn.functional.linear(rows, rows.new_empty(shape))

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient @ gradient.new_empty(context.shape), None


class _ProductIn8Bits(_Product):
    """It keeps its input, and the product is of 8-bit copies, in 32-bit integers."""

    @staticmethod
    def forward(context: Any, rows: Any, shape: tuple[int, int]) -> Any:
        context.shape, context.kept = shape, rows
        narrow = rows.to(torch.float16).to(torch.int8)
        return narrow.new_empty((*rows.shape[:-1], shape[0]), dtype=torch.int32).to(rows.dtype)


class QuantisedLinear(torch.nn.Linear):
    """It is a Linear, so that peft adapts it."""

    def __init__(self, shape: tuple[int, int], nbytes: int, bias: Any, dtype: Any) -> None:
        super().__init__(shape[1], shape[0], bias=False, device="meta")
        packed = torch.empty((nbytes, 1), dtype=torch.uint8, device="meta")
        self.weight, self.bias = torch.nn.Parameter(packed, requires_grad=False), bias
        self.compute_dtype = dtype

    def forward(self, rows: Any) -> Any:
        shape = self.out_features, self.in_features
        if self.weight.numel() >= math.prod(shape):
            return _ProductIn8Bits.apply(rows, shape)
        product = _Product.apply(rows.to(self.compute_dtype), shape)
        return product.to(rows.dtype)


def convert(model: Any, sized: Sized) -> None:
    """Give each weight the bytes that `sized` has for it."""
    plain = dict(sized.module.named_parameters())
    for name, weight in list(model.named_parameters()):
        nbytes = sized.nbytes[id(plain[name])] if name in plain else weight.nbytes
        path, _, attribute = name.rpartition(".")
        owner = model.get_submodule(path)
        if nbytes == 4 * weight.numel() != weight.nbytes:  # transformers keeps some in float32
            weight.data = weight.data.float()
        elif sized.is_quantised and nbytes < weight.nbytes:
            is_transposed = type(owner).__name__ == "Conv1D"  # GPT-2's linear module
            if attribute != "weight" or not (is_transposed or isinstance(owner, torch.nn.Linear)):
                raise ValueError(
                    f"{name} is quantised, and training through it needs kernels that rankmap "
                    "doesn't know.\nPlan with the model that this one was made from."
                )
            shape = tuple(weight.shape[::-1] if is_transposed else weight.shape)
            model.set_submodule(path, QuantisedLinear(shape, nbytes, owner.bias, weight.dtype))
