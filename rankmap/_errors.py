"""The errors that rankmap raises, and the check that its integer arguments share."""

import operator
from typing import Any


class RankmapError(Exception):
    """The base of rankmap's errors. A wrong argument is a ValueError or TypeError instead."""


class NoDeviceError(RankmapError):
    """A GPU was needed or expected, and this rank has none."""


class MemoryQueryError(RankmapError):
    """Nothing could say how much memory is free."""


class LauncherError(RankmapError):
    """The rank's place in its job is unknown, or the launcher and MPI disagree about it."""


class BindError(RankmapError):
    """The rank could not be put on its GPU."""


class DoesNotFitError(RankmapError):
    """Even the smallest form of the work needs more memory than there is."""


class RankFailedError(RankmapError):
    """Another rank failed in a collective call. That rank raises its own error."""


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
