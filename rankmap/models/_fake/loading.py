"""`torch.load` in a dry run, which gives fake tensors where the real ones would be."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def load(
    outside_the_run: Callable[[], AbstractContextManager[None]],
    real_load: Any,
    /,
    f: Any,
    map_location: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Only the shapes are read, unless the file must say where each tensor was saved from."""
    saved_from: dict[int, str] = {}

    def emptied(storage: Any, location: str) -> Any:
        fake = torch.UntypedStorage(storage.nbytes(), device="meta")
        saved_from[fake._cdata] = location
        return fake

    def device_for(tensor: Any) -> Any:
        if isinstance(map_location, str | torch.device):
            return map_location
        with outside_the_run():
            location = saved_from.get(tensor.untyped_storage()._cdata, "cpu")
        if callable(map_location):  # it is meant for a storage, whose methods a tensor has too
            moved = map_location(torch.empty(0, device="cpu"), location)
            return location if moved is None else moved.device
        return (map_location or {}).get(location, location)

    def placed(value: Any) -> Any:
        if isinstance(value, torch.nn.Module):
            return value._apply(placed)
        return value.to(device_for(value))

    with outside_the_run():
        is_for_one_device = isinstance(map_location, str | torch.device)
        loaded = real_load(f, "meta" if is_for_one_device else emptied, *args, **kwargs)
    return tree_map_only((torch.Tensor, torch.nn.Module), placed, loaded)
