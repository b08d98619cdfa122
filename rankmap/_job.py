"""This process's place in its job, from the launcher or else from MPI."""

import os
from collections.abc import Mapping

from rankmap import _mpi
from rankmap._records import Launch
from rankmap._rules import launchers

# The launcher variables that rankmap itself has set, with the values that they had before.
_overwritten: dict[str, str | None] = {}


def launcher_variables() -> Mapping[str, str]:
    if not _overwritten:
        return os.environ
    merged = {**os.environ, **_overwritten}
    return {name: value for name, value in merged.items() if value is not None}


def export(variables: Mapping[str, str]) -> None:
    """Set launcher variables for other libraries, without later taking them for a launcher's."""
    for name, value in variables.items():
        _overwritten.setdefault(name, os.environ.get(name))
        os.environ[name] = value


def locate(team: _mpi.Team) -> Launch:
    """What is known without a message. Inside a collective call, Split_type has been asked."""
    return launchers.locate(
        launcher_variables(), _mpi.world_size(), _mpi.world_split, team.has_comm
    )
