"""Test a solver on a machine that you don't have."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from rankmap import _machine
from rankmap._errors import whole_number
from rankmap._probe.recorded import RecordedMachine
from rankmap._rules import masks

__all__ = ["simulate"]


@contextmanager
def simulate(
    machine: str | os.PathLike[str], *, mask: str | None = None, used: int = 0
) -> Iterator[None]:
    """Answer every rankmap call in this process from a simulated machine, until the block ends.

    `machine` is a shorthand such as `"4x80GiB"`, or a file from `rankmap check --record`. The
    real masks are set aside, and `mask` takes the place of CUDA_VISIBLE_DEVICES. `used` more
    bytes are in use on each GPU.
    """
    if not isinstance(mask, str | None):
        raise TypeError(f"mask is {mask!r}; it must be a string such as '1,0', or None.")
    recording = _machine.load(machine).with_used(whole_number("used", used, 0))
    simulation = RecordedMachine(recording, {} if mask is None else {masks.CUDA: mask})
    _machine.simulations.append(simulation)
    try:
        yield
    finally:
        _machine.simulations.remove(simulation)
