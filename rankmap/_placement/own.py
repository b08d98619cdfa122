"""The device that a rank has without choosing anew: bound, handed down, or the default one."""

import multiprocessing
from typing import Any

from rankmap._core.records import Assignment, Launch
from rankmap._job import launcher_table
from rankmap._job.job import torchs_size
from rankmap._node.machine import Machine
from rankmap._placement import narrowing
from rankmap._placement.plan import plan_node
from rankmap._placement.process import PROCESS, Inheritance, State
from rankmap._placement.requests import Request


def own_assignment(state: State, launch: Launch) -> Assignment:
    """What this thread, its process or its parent is bound to; or else the default policy's."""
    return given(state, launch) or by_default(state.machine, launch)


def given(state: State, launch: Launch) -> Assignment | None:
    binding = state.binding()
    return binding.assignment if binding else handed_down(state.machine, launch)


def by_default(machine: Machine, launch: Launch) -> Assignment:
    request = Request(machine.visible_gpus(), local_rank=launch.local_rank or 0)
    return plan_node("cyclic", launch, [request])[request.local_rank]


def handed_down(machine: Machine, launch: Launch) -> Assignment | None:
    """A parent's binding, or the part of a plan that `exec` left this rank."""
    if inherited := _inherited(machine):
        return inherited
    note = machine.env.get(narrowing.VARIABLE)
    return narrowing.left_to(machine.visible_gpus(), launch, note) if note else None


def among_own(state: State, launch: Launch, named: Assignment) -> Assignment:
    """Naming one of a rank's several GPUs puts that one first, and keeps the others."""
    own = given(state, launch) if named.gpu else None
    if named.gpu and own and len(own.gpus) > 1 and named.gpu.uuid in [g.uuid for g in own.gpus]:
        return own.starting_with(named.gpu)
    return named


# A binding reaches multiprocessing's spawn and forkserver workers in the settings that it pickles
# into each new process. The environment would be too old in a forkserver's workers, and would reach
# the ranks of any job started below this one.


class _Bequest:
    """Pickled each time a worker starts, so it says what holds at that moment."""

    def __reduce__(self) -> tuple[Any, ...]:
        state = PROCESS.state()
        binding = state.binding()
        mine = binding.assignment if binding else _inherited(state.machine)
        return _receive, (mine, state.machine.simulated)


def hand_down_to_workers() -> None:
    process: Any = multiprocessing.current_process()
    process._config["rankmap"] = _Bequest()


def _receive(parents: Assignment | None, simulated: bool) -> _Bequest:
    """In a worker, as it unpickles its settings. Its own workers inherit in turn."""
    if parents:
        PROCESS.inheritance = Inheritance(parents, simulated, _launcher_variables())
    return _Bequest()


def _launcher_variables() -> list[str | None]:
    env, launchers = PROCESS.job.variables(), launcher_table.LAUNCHERS
    return [env.get(name) for each in launchers for name in launcher_table.variables_of(each)]


def _inherited(machine: Machine) -> Assignment | None:
    """The parent's device, unless this worker has become a rank of a job of its own."""
    inheritance = PROCESS.inheritance
    if inheritance is None or inheritance.simulated != machine.simulated:
        return None
    world = PROCESS.job.world()
    is_in_a_job = (world and world.size > 1) or torchs_size() > 1
    if is_in_a_job or inheritance.variables != _launcher_variables():
        return None
    parents = inheritance.assignment
    seen = {gpu: n for gpu in parents.gpus if (n := machine.ordinal(gpu)) is not None}
    if parents.gpu and parents.gpu not in seen:
        return None
    return parents._replace(
        gpus=tuple(seen),
        ordinals=tuple(seen.values()),
        reason=f"its parent is bound to it: {parents.reason}",
        cores=frozenset(),  # it has inherited the pinning too
    )
