"""Waiting for the other ranks: saying so when it takes long, and giving up when it must."""

import logging
import math
import os
import time
from collections.abc import Callable

from rankmap._core.errors import RankFailedError
from rankmap._core.text import host_name, setting
from rankmap._job import signals

TIMEOUT = "RANKMAP_TIMEOUT"
WARNING_SECONDS = 60
GRACE_SECONDS = 5  # how long a rank that has to leave waits to tell the others in good order
_QUICK_LOOKS = 50
_BUSY_SECONDS, _LOOKING_SECONDS = 0.002, 0.05
_CAUSE = (
    "Some rank has probably not made this call: it took another branch, is slow, or has ended. "
    "Every rank of comm must make each collective call"
)


class GaveUpError(Exception):
    """This rank leaves in the middle of a step."""


def timeout() -> float:
    value = os.environ.get(TIMEOUT, "").strip()
    try:
        seconds = float(value or "inf")
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"{setting(TIMEOUT, value)} is not a number of seconds above 0.")
    return seconds


class WaitPolicy:
    """How one call waits for a step that needs the other ranks."""

    def __init__(self, call: str, rank: int, who_left: Callable[[], str], limit: float) -> None:
        self._call, self._rank, self._who_left = call, rank, who_left
        self.limit = limit
        self._has_warned = False

    def wait(self, is_done: Callable[[], object]) -> None:
        """RankFailedError if another rank has left, and GaveUpError if this one should."""
        for _ in range(_QUICK_LOOKS):
            if is_done():
                return
        start = time.monotonic()
        while not is_done():
            waited = time.monotonic() - start
            if waited < _BUSY_SECONDS:
                os.sched_yield()
                continue
            time.sleep(min(waited / 10, 0.01))
            if waited > _LOOKING_SECONDS:
                if (news := self._who_left()) and not is_done():
                    raise RankFailedError(news)
                self._consider(waited)

    def _consider(self, waited: float) -> None:
        interrupted = signals.interrupted_at()
        if interrupted and min(waited, time.monotonic() - interrupted) > GRACE_SECONDS:
            raise GaveUpError("was interrupted by a signal")
        if waited > self.limit:
            raise GaveUpError(f"waited {self.limit:g} s for the other ranks. {_CAUSE}")
        if waited > WARNING_SECONDS and not self._has_warned:
            self._has_warned = True
            warn(self._call, self._rank)


def warn(call: str, rank: int) -> None:
    logging.getLogger("rankmap").warning(
        f"rankmap: rank {rank} on {host_name()} has waited {WARNING_SECONDS} s for the other ranks "
        f"in {call}. {_CAUSE}. To raise instead, set {TIMEOUT} to some seconds."
    )
