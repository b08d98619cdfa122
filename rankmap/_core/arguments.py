"""Checking the numbers and the sizes that users pass."""

import operator
import re
from numbers import Real
from typing import Any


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
    """Return a size as an int. It is a number of bytes, or text such as "20GiB"."""
    if not isinstance(value, str):
        return whole_number(name, value, 0)
    found = re.fullmatch(
        r"([0-9]{1,18})(\.[0-9]{1,9})? *(?:([KMGT])(?:i?B|i)?|B)?", value.strip(), re.I
    )
    if not found or (found[2] and not found[3]):
        raise ValueError(f"{name} is {value!r}; it must be a number of bytes, or such as '20GiB'.")
    # GB means GiB, as it does in the names of GPUs.
    whole, fraction, prefix = found.groups("")
    return int(whole) * unit_of(prefix) + int(float(fraction or 0) * unit_of(prefix))


def unit_of(prefix: str) -> int:
    """The bytes in a unit, by its first letter. With no letter it is a byte."""
    return 1 << 10 * ["", "K", "M", "G", "T", "P", "E"].index(prefix.upper())


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}; it must be a number of seconds.")
    if not float(value) >= 0:
        raise ValueError(f"{name} is {value}; it must be 0 or more seconds, not negative.")
    return float(value)
