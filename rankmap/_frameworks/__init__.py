"""The array libraries that the program has imported. Nothing here imports one."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankmap._frameworks.base import ArrayLibrary, Framework

# Each has a file of its name here, with an `Adapter`. That is imported only once the library is.
FRAMEWORKS = [
    "torch",
    "cupy",
    "jax",
]
_CPU_ONLY = ["numpy"]
_owners: "dict[type, ArrayLibrary]" = {}


def imported() -> "list[Framework]":
    """The imported libraries that can compute on a GPU."""
    return [_adapter(name) for name in FRAMEWORKS if name in sys.modules and _is_ready(name)]


def following(kind: str) -> "list[Framework]":
    """Those that `bind` puts on a GPU of that kind."""
    return [each for each in imported() if each.follows(kind)]


def adapters() -> "list[type[Framework]]":
    """Every framework's class, whether or not its library is imported or installed."""
    return [import_module(f"{__name__}.{name}").Adapter for name in FRAMEWORKS]


def able_to(method: str) -> list[str]:
    """The names of the frameworks that have this optional method."""
    return [adapter.name for adapter in adapters() if method in vars(adapter)]


def owner_of(array: object) -> "ArrayLibrary | None":
    """The library whose array this is."""
    # Without the cache a settled AutoBatch misses the benchmark's goal.
    if owner := _owners.get(type(array)):
        return owner
    libraries = (_adapter(name) for name in (*_CPU_ONLY, *FRAMEWORKS) if _is_ready(name))
    if owner := next((library for library in libraries if library.owns(array)), None):
        _owners[type(array)] = owner
    return owner


def _is_ready(name: str) -> bool:
    module = sys.modules.get(name)
    # Another thread may be partway through the import.
    return module is not None and not getattr(module.__spec__, "_initializing", False)


def _adapter(name: str) -> "Framework":
    path = f"{__name__}.{name}"
    adapter: Framework = import_module(path).Adapter(sys.modules[name])
    return adapter
