"""What rankmap needs from an array library. Devices are given by ordinal."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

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


class Usage(NamedTuple):
    """An allocator's bytes on one device."""

    held: int = 0
    cached: int = 0  # the part of that which is unused
    peak: int | None = None  # the most that it has held, if it keeps count
    under_cap: int | None = None  # how much more its limit allows, if it has one


class ArrayLibrary(ABC):
    name: str

    def __init__(self, module: Any) -> None:
        self._module = module

    @abstractmethod
    def owns(self, array: object) -> bool: ...

    def join(self, parts: Sequence[Any]) -> Any:
        """Concatenate along the first dimension."""
        return self._module.concatenate(list(parts))

    def copy(self, array: Any) -> Any:
        return copy.copy(array)

    def home(self, array: Any) -> object | None:
        """The GPU that holds an array, or None if it is on the host."""
        return None

    def to_host(self, array: Any) -> Any:
        return array

    def to_home(self, array: Any, home: Any) -> Any:
        """The way back from `to_host`."""
        return array


class Framework(ArrayLibrary):
    """A library that computes on GPUs. It may lack whatever isn't abstract."""

    @abstractmethod
    def kind(self) -> str:
        """The `kind` of the GPUs that this build computes on, or `"cpu"`."""

    @abstractmethod
    def use(self, ordinal: int) -> None:
        """Make a device current in this thread."""

    def follows(self, kind: str) -> bool:
        """False if `bind` should pass it over. Otherwise a build of another kind is an error."""
        return True

    def keep_to(self, ordinals: Sequence[int], is_needed: bool, undo: ExitStack) -> str:
        """For a library that takes every GPU it sees: leave it only these. Return any warning.

        Unless `is_needed`, the process is alone on its node, and may have them all.
        """
        return ""

    def uuid(self, ordinal: int) -> bytes | None:
        """A device's UUID as its runtime gives it, if the library can say."""
        return None

    def cached(self, ordinal: int) -> int:
        """Bytes that the pool holds unused. Call it only on a device that may be open."""
        return self.usage(ordinal).cached

    def usage(self, ordinal: int) -> Usage:
        """Call it only on a device that may be open."""
        return Usage()

    def cap(self, ordinal: int, more: int, loosen: bool) -> Callable[[], None] | None:
        """Limit the pool to what it holds plus `more`. Return the way back, or None if it can't.

        A lower limit that is already there stays, unless `loosen`.
        """
        return None

    def hold_to(self, limits: Sequence[Limit], undo: ExitStack) -> str:
        """Cap it for good, as `limit_memory` asks. Return any warning."""
        for limit in limits:
            if not (lift := self.cap(limit.ordinal, limit.share, loosen=True)):
                return f"limit_memory can't cap {self.name}, which has no limit."
            undo.callback(lift)
        return ""

    @staticmethod
    def exported(limits: Sequence[Limit], env: Mapping[str, str], program: str) -> dict[str, str]:
        """The variables that cap it in a program that is about to start. A lower cap stays."""
        return {}

    def allocate(self, ordinal: int, nbytes: int) -> object | None:
        """Return a block that holds the bytes until it is dropped, or None if it can't."""
        return None

    def empty_cache(self) -> None:
        """Give back what the pools hold unused, without opening a device."""

    def synchronize(self) -> None:
        """Wait for the devices whose vendor can't. This raises if a fault has broken one."""
