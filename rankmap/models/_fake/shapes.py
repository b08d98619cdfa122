"""Running one operation on meta tensors, which gives the shapes of its results."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch

aten = torch.ops.aten


def tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def written_by(function: Any, args: Any, kwargs: Any) -> list[Any]:
    """The tensors that an operation changes in place."""
    arguments = function._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    return list(tensors_in(given.get(each.name) for each in arguments if each.is_write))


class Shapes:
    """Most meta kernels are slow Python, and layers repeat, so their answers are kept."""

    def __init__(self) -> None:
        self._layouts: dict[Hashable, Any] = {}
        self._in_place: set[Hashable] = set()  # the calls that only return their first argument

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function._schema.is_mutable and not function._schema.returns:
            return None  # such as an optimizer's fused step, which may have no meta kernel
        key = function, _signature(args), _signature(list(kwargs.items()))
        if key in self._in_place:
            return args[0]
        if key in self._layouts:
            return _made(self._layouts[key])
        result = function(*args, **kwargs)
        if not function._schema.is_mutable:
            if _are_new(result, args):
                self._layouts[key] = _layout(result)
        elif args and result is args[0] and torch.Tag.inplace_view not in function.tags:
            self._in_place.add(key)
        return result


def _signature(value: Any) -> Any:
    """All of an argument that can change the layout of a result."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value  # 1 and 1.0 are equal, but give different dtypes


def _are_new(result: Any, args: Any) -> bool:
    """Whether each tensor of the result fills a storage of its own."""
    tensors = list(tensors_in([result]))
    if not tensors or not all(each.is_meta and each.layout == torch.strided for each in tensors):
        return False
    storages = {id(each.untyped_storage()) for each in tensors}
    storages -= {id(each.untyped_storage()) for each in tensors_in(args)}
    are_full = all(each.untyped_storage().nbytes() == each.nbytes for each in tensors)
    return are_full and len(storages) == len(tensors)


class _Layout:
    def __init__(self, tensor: Any) -> None:
        self.shape, self.strides, self.dtype = tensor.shape, tensor.stride(), tensor.dtype


def _layout(result: Any) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(map(_layout, result))
    return _Layout(result) if isinstance(result, torch.Tensor) else result


def _made(layout: Any) -> Any:
    if isinstance(layout, _Layout):
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="meta")
    if isinstance(layout, list | tuple):
        return type(layout)(map(_made, layout))
    return layout
