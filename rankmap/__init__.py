"""Tell every rank of a job which GPU is its own, and how much memory it may use.

Importing rankmap starts neither MPI nor CUDA, and imports neither torch nor cupy.
"""

from typing import TYPE_CHECKING, Any

from rankmap._device import Device, physical_device, visible_devices
from rankmap._errors import (
    BindError,
    DoesNotFitError,
    LauncherError,
    MemoryQueryError,
    NoDeviceError,
    RankFailedError,
    RankmapError,
)
from rankmap._memory import Memory, memory

if TYPE_CHECKING:
    from rankmap._autobatch import AutoBatch
    from rankmap._batch import max_batch_size
    from rankmap._bind import bind
    from rankmap._budget import Budget, nbytes_avail_mapper
    from rankmap._distributed import init_torch_distributed
    from rankmap._oom import is_oom

__version__ = "0.1.0"
__all__ = [
    "AutoBatch",
    "BindError",
    "Budget",
    "Device",
    "DoesNotFitError",
    "LauncherError",
    "Memory",
    "MemoryQueryError",
    "NoDeviceError",
    "RankFailedError",
    "RankmapError",
    "bind",
    "init_torch_distributed",
    "is_oom",
    "max_batch_size",
    "memory",
    "nbytes_avail_mapper",
    "physical_device",
    "visible_devices",
]

# Imported on first use, so that a first `memory()` doesn't wait for them.
_LAZY = {
    "AutoBatch": "_autobatch",
    "Budget": "_budget",
    "bind": "_bind",
    "init_torch_distributed": "_distributed",
    "is_oom": "_oom",
    "max_batch_size": "_batch",
    "nbytes_avail_mapper": "_budget",
}


def _load(name: str) -> Any:
    from importlib import import_module

    if name in ("models", "testing"):
        return import_module(f"rankmap.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'rankmap' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"rankmap.{_LAZY[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # a type checker would accept any misspelt name
    __getattr__ = _load
