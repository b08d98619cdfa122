"""Look: the live and the recorded machine. This file says which answers."""

import os
from typing import TYPE_CHECKING

from rankmap._core.errors import LauncherError
from rankmap._core.text import host_name
from rankmap._machine.live import LiveMachine
from rankmap._machine.machine import Machine
from rankmap._rules import launchers

if TYPE_CHECKING:
    from rankmap._machine.recorded import Recording

SIMULATE = "RANKMAP_SIMULATE"

overrides: list[Machine] = []  # such as the open `simulate` blocks, innermost last
LIVE = LiveMachine()
_machines: dict[str, Machine] = {"": LIVE}  # by the value of SIMULATE


def current() -> Machine:
    if overrides:
        return overrides[-1]
    name = os.environ.get(SIMULATE, "")
    if name not in _machines:
        from rankmap._machine.recorded import RecordedMachine

        try:
            recording = load(name)
        except ValueError as error:
            raise ValueError(f"{SIMULATE}: {error}") from None
        _machines.setdefault(name, RecordedMachine(recording, os.environ))
    return _machines[name]


def load(machine: str | os.PathLike[str]) -> "Recording":
    """A shorthand or a file. In a job of several nodes, each gets GPUs of its own."""
    from rankmap._machine import loading

    recording = loading.load(machine)
    try:
        launch = launchers.locate(os.environ)
    except LauncherError:
        return recording  # the query that needs the launcher reports this
    if launch.local_size == launch.job_size:
        return recording
    return recording.on_node(node_name())


def node_name() -> str:
    # Hydra can run several nodes on one host, and then only its own name for them differs.
    return os.environ.get("PMI_HOSTNAME") or host_name()
