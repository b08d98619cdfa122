"""`torch.load` in a dry run, which gives fake tensors where the real ones would be."""

import os
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from rankmap.models._fake.tracer import Tracer


def load(
    tracer: Tracer,
    outside_the_run: Callable[[], AbstractContextManager[None]],
    real_load: Any,
    /,
    f: Any,
    map_location: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A fake storage takes the place of each real one, which is at most read and dropped."""
    fakes: dict[int, tuple[Any, str]] = {}
    # torch loads a meta storage anew for each of its tensors. Mapped, its address shows ties.
    kwargs["mmap"] = isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f)

    def emptied(storage: Any, location: str) -> Any:
        key = storage.data_ptr() if kwargs["mmap"] else len(fakes)
        fake = torch.UntypedStorage(storage.nbytes(), device="meta")
        return fakes.setdefault(key, (fake, location))[0]

    with outside_the_run():
        loaded = real_load(f, emptied, *args, **kwargs)
    for fake, location in fakes.values():
        tracer.take_in(fake, torch.device(_mapped(map_location, location)).type)
    return loaded


def _mapped(map_location: Any, location: str) -> Any:
    if isinstance(map_location, str | torch.device):
        return map_location
    if callable(map_location):  # it is meant for a storage, whose methods a tensor has too
        moved = map_location(torch.empty(0, device="cpu"), location)
        return location if moved is None else moved.device
    return (map_location or {}).get(location, location)
