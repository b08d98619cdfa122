"""The few values that a dry run takes for granted, since a usual model can't run without them."""

import re
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch

from rankmap.models._fake import frames

aten = torch.ops.aten
_DROPS_LAYERS = re.compile("layer_?drop|drop_?layer|stochastic_?depth|drop_?path", re.I)
_CHECKS = {
    "warn_if_padding_and_no_attention_mask": False,  # is there padding to warn of?
    "find_packed_sequence_indices": True,  # is each row one sequence?
}
_CHOOSES = aten.topk, aten.argmax, aten.max, aten.sort
_DRAWS = aten.rand, aten.uniform_
_SAMPLES = aten.random_, aten.randint, aten.randperm, aten.multinomial


class Assumed(NamedTuple):
    make: Callable[[], Any]  # the real values of the operation's last result
    note: str = ""


def about(function: Any, args: Any, result: Any) -> Assumed | None:
    """`result` is the last one, which for a choice holds the places."""
    kind, shape, dtype = function.overloadpacket, result.shape, result.dtype
    if kind in (aten.isnan, aten.isinf):
        return Assumed(lambda: torch.zeros(shape, dtype=dtype, device="cpu"))
    if kind in _SAMPLES and any(map(_is_a_loader, frames.callers())):
        return Assumed(lambda: _in_turn(shape, shape.numel(), dtype))
    if (
        kind in _DRAWS
        and shape.numel() == 1
        and any(map(_drops_layers, frames.outside_torch()[:1]))
    ):
        note = "Layer drop is taken to drop nothing, which is the worst case."
        return Assumed(lambda: torch.ones(shape, dtype=dtype, device="cpu"), note)
    if kind in _CHOOSES and dtype == torch.long and args[0].ndim > 1 and _is_routing(args[0]):
        experts = args[0].shape[-1]
        note = "Tokens are taken to go to the experts evenly."
        if shape[-1:] == (experts,) and kind is aten.sort:  # each row starts with another expert
            return Assumed(lambda: _rotated(shape), note)
        return Assumed(lambda: _in_turn(shape, experts, dtype), note)
    return None


def _in_turn(shape: Any, choices: int, dtype: Any) -> Any:
    return (torch.arange(shape.numel(), device="cpu") % choices).to(dtype).view(shape)


def _rotated(shape: Any) -> Any:
    places = torch.arange(shape.numel(), device="cpu")
    return ((places + places // shape[-1]) % shape[-1]).view(shape)


def _is_a_loader(frame: FrameType) -> bool:
    """Its seed and its order say nothing of sizes."""
    return bool(frame.f_globals.get("__name__", "").startswith("torch.utils.data."))


def _drops_layers(frame: FrameType) -> bool:
    code = frame.f_code
    names = code.co_name, type(_owner(frame)).__name__, *code.co_names, *code.co_varnames
    return any(map(_DROPS_LAYERS.search, names))


def _is_routing(scores: Any) -> bool:
    """Whether a module that has experts is running."""
    if not scores.is_floating_point():
        return False
    for frame in frames.outside_torch():
        owner = _owner(frame)
        if isinstance(owner, torch.nn.Module):
            names = type(owner).__name__, *owner._modules, *owner._parameters
            if any(re.search("(?i:expert|router)|MoE|Moe", name) for name in names):
                return True
    return False


def _owner(frame: FrameType) -> object:
    """The `self` of a method. Reading f_locals copies them, which would keep tensors alive."""
    if frame.f_code.co_varnames[:1] != ("self",):
        return None
    variables = frame.f_locals
    owner = variables.get("self")
    if isinstance(variables, dict):  # from Python 3.13 it is a view
        variables.clear()
    return owner


def usual_answer() -> bool | None:
    """Where transformers checks tokens or positions that are random, or too many to compute."""
    caller = next(iter(frames.outside_torch()), None)
    return _CHECKS.get(caller.f_code.co_name) if caller else None
