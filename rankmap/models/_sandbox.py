"""What a trial pass does differently, operation by operation. Importing this imports torch."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

# What every draw gives. A mask keeps all of its units.
_DRAWS = {
    **dict.fromkeys(("bernoulli", "bernoulli_"), 1.0),
    **dict.fromkeys(("rand", "rand_like", "uniform_", "randn", "randn_like", "normal_"), 0.75),
}


class Sandbox(TorchDispatchMode):
    """Keeps a pass from writing to the parameters, and makes its random draws constant.

    The parameters are too large to copy, and some modules change them as they run: RWKV rescales
    its weights, and an Embedding with `max_norm` its rows. Draws for a rank's part would differ
    from those for the whole, and so look like code that works across the features.
    """

    supports_higher_order_operators = True

    def __init__(self, parameters: Iterable[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._addresses = set(map(_address, parameters)) - {0}

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if not hasattr(function, "_schema"):  # such as flex attention
            return function(*args, **kwargs)
        for place, argument in enumerate(function._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                if place < len(args):
                    args[place] = self._expendable(args[place])
                elif argument.name in kwargs:
                    kwargs[argument.name] = self._expendable(kwargs[argument.name])
        if function._opname == "native_dropout":  # a GPU's, which draws and applies its mask
            return function(args[0], args[1], False)
        result = function(*args, **kwargs)
        if function._opname in _DRAWS and kwargs.get("generator") is None:
            result.fill_(_DRAWS[function._opname])
        return result

    def _expendable(self, written: Any) -> Any:
        def copied(tensor: Any) -> Any:
            return tensor.clone() if _address(tensor) in self._addresses else tensor

        return tree_map_only(torch.Tensor, copied, written)


def _address(tensor: Any) -> int:
    """Of its memory, which its views share. A sparse tensor has none."""
    if tensor.layout != torch.strided:
        return 0
    return int(tensor.untyped_storage().data_ptr())
