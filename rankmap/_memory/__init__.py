"""Who draws on a node's memory, and how much room that leaves each rank."""

from typing import Any

from rankmap._core import old_pickles


def __getattr__(name: str) -> Any:
    """Stored pickles ask for `rankmap._memory.Memory`."""
    if name != "Memory":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return old_pickles.__getattr__(name)
