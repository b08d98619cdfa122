"""The errors that rankmap raises, and the checks of the arguments that users pass."""

import math
import operator
import re
from importlib import import_module
from numbers import Real
from os import PathLike, fsdecode
from typing import Any, SupportsFloat, SupportsIndex, TypeVar

Size = SupportsIndex | SupportsFloat | str  # as `byte_count` reads it
_Class = TypeVar("_Class", bound=type)


def public(kind: _Class) -> _Class:
    """Show a class as rankmap's own in tracebacks, `help` and pickles, wherever it is defined."""
    kind.__module__ = "rankmap"
    return kind


@public
class RankmapError(Exception):
    """The base of rankmap's errors. A wrong argument is a ValueError or TypeError instead."""


@public
class NoDeviceError(RankmapError):
    """A GPU was needed or expected, and this rank has none."""

    def __setstate__(self, state: dict[str, Any] | None) -> None:
        fields = dict(state or {})
        if fields.pop("_is_value_error", False):
            self.__class__ = NoSuchOrdinalError
        super().__setstate__(fields)


class NoSuchOrdinalError(NoDeviceError, ValueError):
    """Either the argument or the machine may be at fault, so callers may catch either."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle may name only public classes, so this one is stored as its base with a mark.
        return NoDeviceError, self.args, {**vars(self), "_is_value_error": True}


@public
class MemoryQueryError(RankmapError):
    """Nothing could say how much memory is free."""


@public
class LauncherError(RankmapError):
    """The rank's place in its job is unknown, or the launcher and MPI disagree about it."""


@public
class BindError(RankmapError):
    """The rank could not be put on its GPU."""


@public
class DoesNotFitError(RankmapError):
    """Even the smallest form of the work needs more memory than there is."""


@public
class CannotPredictError(RankmapError):
    """What was seen of a step doesn't tell how much memory it will need."""


@public
class RankFailedError(RankmapError):
    """Another rank failed in a collective call. That rank raises its own error."""


def describe_error(error: BaseException | None) -> str:
    """An error's type and text, short enough to send to every rank."""
    name = type(error).__name__
    try:
        return f"{name}: {str(error)[:2000]}"
    except Exception:  # an error that can't be printed must not strand the other ranks
        return name


def import_extra(name: str, extra: str, user: str) -> Any:
    """Import a module that one of rankmap's extras installs. `user` is the call that needs it."""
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


def whole_number(name: str, value: Any, least: int) -> int:
    """Return an argument as an int. numpy's and sympy's integers count; a bool does not."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(
            f"{name} is {value!r}, a {type(value).__name__}; it must be an integer."
        ) from None
    if number < least:
        limit = f"at least {least}" if least else "0 or more, not negative"
        raise ValueError(f"{name} is {number}; it must be {limit}.")
    return number


def byte_count(name: str, value: Any) -> int:
    """Return a size as an int. It is a number of bytes, or text such as "20GiB".

    A size says what will be taken, so a part of a byte is rounded up.
    """
    if isinstance(value, str):
        return _bytes_in(name, value)
    if getattr(value, "ndim", None) == 0:  # numpy's numbers, and its arrays of one
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real | SupportsIndex):
        raise TypeError(
            f"{name} is {value!r}, a {type(value).__name__}; it must be a number of bytes, or text "
            "such as '20GiB'."
        )
    if isinstance(value, SupportsIndex):
        return whole_number(name, value, 0)
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} is {value}; it must be a finite size, and not negative.")
    return math.ceil(float(value))


def _bytes_in(name: str, text: str) -> int:
    found = re.fullmatch(
        r"([0-9]{1,18})(\.[0-9]{1,9})? *(?:([KMGT])(?:i?B|i)?|B)?", text.strip(), re.I | re.A
    )
    if not found or (found[2] and not found[3]):
        raise ValueError(f"{name} is {text!r}; it must be a number of bytes, or such as '20GiB'.")
    # GB means GiB, as it does in the names of GPUs.
    whole, fraction, prefix = found.groups("")
    return int(whole) * unit_of(prefix) + math.ceil(float(fraction or 0) * unit_of(prefix))


def unit_of(prefix: str) -> int:
    """The bytes in a unit, by its first letter. With no letter it is a byte."""
    return 1 << 10 * ["", "K", "M", "G", "T", "P", "E"].index(prefix.upper())


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}; it must be a number of seconds.")
    if not float(value) >= 0:
        raise ValueError(f"{name} is {value}; it must be 0 or more seconds, not negative.")
    return float(value)


def folder_path(name: str, value: Any) -> str | None:
    if not isinstance(value, str | bytes | PathLike | None):
        raise TypeError(f"{name} is {value!r}; it must be the path of a folder.")
    return None if value is None else fsdecode(value)
