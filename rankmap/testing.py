"""Test a solver on a machine that you don't have."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from rankmap import _machine
from rankmap._core.errors import whole_number
from rankmap._machine.recorded import RecordedMachine

__all__ = ["simulate"]


@contextmanager
def simulate(
    machine: str | os.PathLike[str], *, mask: str | None = None, used: int = 0
) -> Iterator[None]:
    """Answer every rankmap call in this process from a simulated machine, until the block ends.

    Args:
        machine: A shorthand such as "4x80GiB", a file from `rankmap check --record`, or the XML
            of hwloc's `lstopo`.
        mask: Takes the place of CUDA_VISIBLE_DEVICES. The real masks are set aside.
        used: How many more bytes are in use on each GPU.

    Returns:
        A context manager.

    Raises:
        ValueError: `machine` is neither a shorthand nor a machine file.

    Example:
        >>> with rankmap.testing.simulate("4x16GiB", mask="3,1"):
        ...     rankmap.physical_device().physical_index
        3
    """
    if not isinstance(mask, str | None):
        raise TypeError(f"mask is {mask!r}; it must be a string such as '1,0', or None.")
    recording = _machine.load(machine).with_used(whole_number("used", used, 0))
    simulation = RecordedMachine(recording, {})
    if mask is not None:
        simulation.env[simulation.vendor().labels.mask] = mask
    _machine.overrides.append(simulation)
    try:
        yield
    finally:
        _machine.overrides.remove(simulation)
