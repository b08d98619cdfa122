"""The private names that stored pickles ask for.

This module answers to the names of the modules that held them. Their records load as bare tuples,
which each public class's `__setstate__` turns into today's state.
"""

import sys
from typing import Any

# `_memory` is a folder now, and passes such a request on.
_MODULES = "_autobatch", "_budget", "_device", "_errors", "_records"
_RULES = "_rules", "_rules.search", "_rules.shares"
_RECORDS = "Bracket", "Choice", "Gpu", "Pool", "Shares", "Spread", "Term"


class _OldRecord(tuple[Any, ...]):
    def __new__(cls, *fields: Any) -> "_OldRecord":
        return super().__new__(cls, fields)


def __getattr__(name: str) -> Any:
    if name in _RECORDS:
        return _OldRecord
    if name in sys.modules["rankmap"].__all__:
        return getattr(sys.modules["rankmap"], name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def register() -> None:
    sys.modules.update({f"rankmap.{name}": sys.modules[__name__] for name in _MODULES + _RULES})
