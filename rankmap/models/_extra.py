"""Importing the packages of the `models` extra."""

from typing import Any

from rankmap._core import extras


def need(name: str) -> Any:
    return extras.need(name, "models", "rankmap.models")
