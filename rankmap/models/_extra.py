"""Importing the packages of the `models` extra."""

from importlib import import_module
from typing import Any


def need(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"rankmap.models needs {error.name}, which isn't installed.\nInstall rankmap with its "
            'models extra: pip install ".[models]" in a checkout.',
            name=error.name,
        ) from None
