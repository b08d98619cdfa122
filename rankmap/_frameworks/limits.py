"""Caps that a library reads from the environment."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rankmap._core.text import setting


class Limit(NamedTuple):
    """A rank's share of one of its GPUs."""

    ordinal: int
    share: int
    total: int  # of which a library takes its fraction


def fraction_of(limits: Sequence[Limit]) -> float:
    """One fraction that keeps within every share. It is rounded down, so that it prints exactly."""
    return min(min(10**6, each.share * 10**6 // max(1, each.total)) for each in limits) / 10**6


def number_in(variable: str, value: str, text: str) -> float:
    """`text` is the part of a variable's value that holds the user's own cap."""
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(
            f"{setting(variable, value)} has no cap that can be read.\nCorrect it, or unset it."
        )
    return number
