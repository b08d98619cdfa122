"""The copies of experts' weights that transformers makes on a GPU, for a pass over few tokens.

By default it takes whichever of two ways it estimates to be quicker. One copies an expert for each
token that chooses it, and wins while the copies take less time than launching kernels does. So a
new token's pass can hold far more than the prompt's. On the meta device that way is never chosen.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_BANDWIDTH = 8e12  # bytes a second, on the fastest GPUs, which copy the most
# What transformers reckons the other way to cost, in seconds, besides reading each expert once.
_LAUNCHES, _LAUNCHES_PER_EXPERT = 1e-3, 17.5e-6


def watch(model: Any, batch: int, note: Callable[[int], None], hooks: ExitStack) -> None:
    """As each block of experts runs, note what it would copy for a new token in each sequence."""

    def enter(experts: Any, args: Any, kwargs: Any) -> None:
        choices = [*args, *kwargs.values()][1]  # after the tokens come the experts that each chose
        note(_copied(experts, batch * choices.shape[-1]))

    for module in model.modules():
        way = getattr(getattr(module, "config", None), "_experts_implementation", None)
        if way == "auto" and hasattr(module, "has_gate"):  # transformers sets that on its experts
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))


def _copied(experts: Any, choices: int) -> int:
    """The most bytes that are copied for up to so many choices."""
    up = experts.gate_up_proj if experts.has_gate else experts.up_proj
    expert = (up.nbytes + experts.down_proj.nbytes) // len(up)
    chosen = min(choices, len(up))
    seconds = _LAUNCHES + chosen * (_LAUNCHES_PER_EXPERT + expert / _BANDWIDTH)
    return int(min(choices * expert, seconds * _BANDWIDTH / 3))  # a copy is moved three times
