"""Handing a binding down to multiprocessing's spawn and forkserver workers.

It travels in the settings that multiprocessing pickles into each new process. The environment would
be too old in a forkserver's workers, and would reach the ranks of any job started below this one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from rankmap._core.records import Assignment
from rankmap._machine.machine import Machine
from rankmap._ranks import job
from rankmap._ranks.team import Team
from rankmap._rules import launcher_sets


class _Inheritance(NamedTuple):
    assignment: Assignment
    simulated: bool
    variables: list[str | None]  # the launchers', as this worker got them


_received: _Inheritance | None = None


class _Legacy:
    """Pickled each time a worker starts, so it says what holds at that moment."""

    def __init__(self, current: Callable[[], tuple[Assignment, bool] | None]) -> None:
        self._current = current

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._current(),)


def hand_down(current: Callable[[], tuple[Assignment, bool] | None]) -> None:
    import multiprocessing

    process: Any = multiprocessing.current_process()
    process._config["rankmap"] = _Legacy(current)


def _receive(parents: tuple[Assignment, bool] | None) -> _Legacy:
    global _received
    _received = parents and _Inheritance(*parents, _launcher_variables())
    return _Legacy(lambda: parents)


def _launcher_variables() -> list[str | None]:
    launchers, env = launcher_sets.LAUNCHERS, job.launcher_variables()
    return [env.get(name) for each in launchers for name in launcher_sets.variables_of(each)]


def inherited(machine: Machine) -> Assignment | None:
    """The parent's device, unless this worker has become a rank of a job of its own."""
    if _received is None or _received.simulated != machine.simulated:
        return None
    world = job.world_of(Team())
    is_in_a_job = (world and world.size > 1) or job.torchs_size() > 1
    if is_in_a_job or _received.variables != _launcher_variables():
        return None
    parents = _received.assignment
    ordinal = machine.ordinal(parents.gpu) if parents.gpu else 0
    if ordinal is None:
        return None
    found = ((gpu, machine.ordinal(gpu)) for gpu, _ in parents.further)
    return parents._replace(
        ordinal=ordinal,
        reason=f"its parent is bound to it: {parents.reason}",
        further=tuple((gpu, number) for gpu, number in found if number is not None),
        cores=frozenset(),  # it has inherited the pinning too
    )
