"""The private names that stored pickles ask for.

This module answers to the names of the modules that held them. Their records load as bare tuples,
which each public class's `__setstate__` turns into today's state.
"""

import sys
from importlib import import_module
from typing import Any

# `_memory` is a folder now, and passes such a request on.
_MODULES = "_autobatch", "_budget", "_device", "_errors", "_records"
_IN_FOLDERS = "_rules", "_rules.search", "_rules.shares", "models._hooks", "models._sampling"
_RECORDS = "Bracket", "Choice", "Gpu", "Pool", "Shares", "Spread", "Term"
_OF_SHARDED_MODELS = "Meshes", "_enter", "_leave", "_generate"  # in one that was saved whole


class _OldRecord(tuple[Any, ...]):
    def __new__(cls, *fields: Any) -> "_OldRecord":
        return super().__new__(cls, fields)


def _nothing(*arguments: Any) -> None:
    pass


def __getattr__(name: str) -> Any:
    if name in _RECORDS:
        return _OldRecord
    if name in _OF_SHARDED_MODELS:
        return getattr(import_module("rankmap.models._shard"), name)
    if name == "_finished":  # one more hook of such a model, which has nothing left to do
        return _nothing
    if name in sys.modules["rankmap"].__all__:
        return getattr(sys.modules["rankmap"], name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def register() -> None:
    for name in _MODULES + _IN_FOLDERS:
        sys.modules[f"rankmap.{name}"] = sys.modules[__name__]
