"""An attempt that may run out of memory, and clearing up after it."""

import gc
import sys
from collections.abc import Callable, Sequence
from typing import Any

from rankmap import _frameworks, _vendors
from rankmap._batching.oom import is_oom, is_size_limit, linked


def attempt(
    function: Callable[..., Any], arguments: Sequence[Any], smaller_ran: bool = False
) -> tuple[Any, Exception | None]:
    """Return the result, or the error if memory ran out. Any other error passes through.

    If a smaller size has run, a known limit on size is returned too.
    """
    try:
        return function(*arguments), None
    except Exception as error:
        # A device-side assert can surface as a failed allocation, and then nothing works again.
        if not (is_oom(error) or (smaller_ran and is_size_limit(error))) or not _devices_work():
            raise
        return None, error


def older_collections() -> int:
    """A number that grows whenever Python moves objects into its oldest generation."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


def clear_up(error: Exception | None = None, since: int | None = None) -> None:
    """Give back what an attempt left behind.

    `since` is `older_collections()` from before the attempt, and asks for only that attempt's
    garbage to be collected. With torch imported a full collection takes about a tenth of a second,
    and a settled AutoBatch probes a larger size again and again.
    """
    if error is not None:
        handling = sys.exc_info()[1]  # the caller's own, whose traceback isn't ours to drop
        keep = {id(each) for each in linked(handling, contexts=True)} if handling else set()
        for each in linked(error, contexts=True):
            if id(each) not in keep:
                each.__traceback__ = None
    gc.collect(1 if since == older_collections() else 2)
    for framework in _frameworks.imported():
        framework.empty_cache()


def is_on_a_gpu() -> bool:
    """Whether this process has opened a GPU."""
    return any(vendor.may_be_open() for vendor in _vendors.VENDORS)


def _devices_work() -> bool:
    try:
        # Through the driver: torch would open a context on its current device to wait for it.
        for vendor in _vendors.VENDORS:
            if vendor.can_synchronize:
                vendor.synchronize()
        for framework in _frameworks.imported():
            framework.synchronize()
    except Exception:
        return False
    return True
