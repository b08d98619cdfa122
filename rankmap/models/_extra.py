"""Importing the packages of the `models` extra."""

from typing import Any

from rankmap._core.errors import import_extra


def need(name: str) -> Any:
    return import_extra(name, "models", "rankmap.models")
