"""This process's place in its job: the evidence, for the rules to weigh."""

import os
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

from rankmap._core import files
from rankmap._core.records import Launch
from rankmap._ranks.team import Team
from rankmap._rules import launcher_sets, launchers
from rankmap._rules.launcher_sets import Launcher
from rankmap._rules.launchers import Starter, World

# What each transport showed, once the ranks of a call spanned its world.
seen_by_mpi: Launch | None = None
seen_by_torch: World | None = None
# The launcher variables that rankmap itself has set, with the values that they had before.
_overwritten: dict[str, str | None] = {}
_last: tuple[object, Launch] | None = None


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


def locate(team: Team) -> Launch:
    """What is known without a message. Inside a collective call, the transport has been asked."""
    global _last
    # If the same evidence is weighed again, a repeat budget misses the benchmark's goal.
    raw = getattr(os.environ, "_data", os.environ)
    world, torchs, last = world_of(team), torchs_size(), _last
    if last is None or last[0] != (raw, _overwritten, world, torchs, team.uses_mpi):
        evidence = dict(raw), dict(_overwritten), world, torchs, team.uses_mpi
        env = launcher_variables()
        if torchs and "LOCAL_RANK" in env:  # Lightning sets WORLD_SIZE only at times
            env = {"WORLD_SIZE": str(torchs), **env}
        last = _last = evidence, launchers.locate(env, world, _starter, team.uses_mpi)
    return last[1]


def torchs_size() -> int:
    """The size of torch's default group, or 0 if there is none."""
    dist = sys.modules.get("torch.distributed")
    is_started = getattr(dist, "is_initialized", None)  # a build or an import may lack it
    return dist.get_world_size() if dist and is_started and is_started() else 0


def world_of(team: Team) -> World | None:
    mpi, world = sys.modules.get("mpi4py.MPI"), None
    if mpi and is_running(mpi):
        world = World(mpi.COMM_WORLD.Get_size(), mpi.COMM_WORLD.Get_rank(), True, seen_by_mpi)
        if world.size > 1:
            return world
    if team.spans_world and not team.uses_mpi and not seen_by_torch:
        return World(team.size, team.rank, False)
    return seen_by_torch or world


def is_running(mpi: Any) -> bool:
    return bool(mpi.Is_initialized() and not mpi.Is_finalized())


def launcher() -> Launcher | None:
    return launchers.likeliest(launcher_variables(), _starter)


def launchers_rank() -> int:
    return launchers.job_rank(launcher_variables(), launcher())


def place() -> tuple[int, int]:
    """This process's rank in the whole job, and the job's size, as well as is known unasked."""
    world = world_of(Team())
    if world and world.size > 1 and world.rank is not None:
        return world.rank, world.size
    if torchs_size() > 1:
        return sys.modules["torch.distributed"].get_rank(), torchs_size()
    size = launcher_sets.plain_number(launcher_variables(), getattr(launcher(), "job_size", ""))
    rank, size = launchers_rank(), size or locate(Team()).job_size
    return (rank, size) if rank < size else (0, 1) if size == 1 else (rank, rank + 1)


@cache
def _starter() -> Starter | None:
    """Asked only where launchers disagree. A container may hide the processes above it."""
    child = "self"
    for process, name in files.ancestors():
        if name in launcher_sets.DAEMONS:
            env = files.environment(child)
            return Starter(name, env) if env else None
        child = process
    return None
