"""Importing a package that one of rankmap's extras installs."""

from importlib import import_module
from typing import Any


def need(name: str, extra: str, user: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if extra == name and error.name != name:
            raise  # it is installed, but broken
        raise ModuleNotFoundError(
            f"{user} needs {error.name}, which isn't installed.\nInstall rankmap with its "
            f'{extra} extra: pip install ".[{extra}]" in a checkout.',
            name=error.name,
        ) from None
