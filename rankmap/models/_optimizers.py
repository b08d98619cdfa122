"""Refusing an optimizer that holds the parameters which `shard` has replaced.

They get no more gradients, so it would pass over them in silence, and train only the whole ones.
"""

from functools import cache
from typing import Any

from rankmap.models._source import need

_REPLACED = "_rankmap_replaced"  # a parameter's attribute: the name that it had


def retire(name: str, parameter: Any) -> None:
    _watch_steps()
    parameter.grad = None
    setattr(parameter, _REPLACED, name)


@cache
def _watch_steps() -> None:
    need("torch.optim.optimizer").register_optimizer_step_pre_hook(_refuse_replaced)


def _refuse_replaced(optimizer: Any, args: Any, kwargs: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            # One that has a gradient is in use still, by a model that shared it.
            if hasattr(parameter, _REPLACED) and parameter.requires_grad and parameter.grad is None:
                raise ValueError(
                    f"This {type(optimizer).__name__} was made before shard, which replaced "
                    f"{getattr(parameter, _REPLACED)}, so it would leave that untrained.\n"
                    "Make the optimizer after shard."
                )
