"""The device that a rank has without choosing anew: bound, handed down, current, or the default."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rankmap import _frameworks
from rankmap._core.errors import LauncherError
from rankmap._core.records import (
    ABSTAINS,
    NOTE_VARIABLE,
    Assignment,
    GpuCount,
    Launch,
    PolicyPosition,
    VisibleGpus,
)
from rankmap._core.text import seen_gpus
from rankmap._job import launcher_table
from rankmap._job.launcher_table import RAY, RAYS_DEVICE
from rankmap._node.machine import Machine
from rankmap._placement import ray
from rankmap._placement.plan import POLICIES, plan_node
from rankmap._placement.process import PROCESS, Inheritance, State
from rankmap._placement.requests import Request

# A note has the position, the local ranks on each GPU, and whose note it is. A part may be "-".
_NOTE = re.compile(r"(\w+|-) ([0-9]{1,9}) ([0-9]{1,9}) ([0-9,/]+|-) (.*)", re.DOTALL)


def own_assignment(state: State, launch: Launch) -> Assignment:
    """What the rank was given, or a lone process has made current; or else the default policy's."""
    return given(state, launch) or made_current(state, launch) or by_default(state.machine, launch)


def given(state: State, launch: Launch) -> Assignment | None:
    machine = state.machine
    return state.bound() or handed_down(machine, launch) or from_the_launcher(machine, launch)


def by_default(machine: Machine, launch: Launch) -> Assignment:
    request = Request(machine.visible_gpus().for_policies(), local_rank=launch.local_rank or 0)
    return plan_node("cyclic", launch, [request])[request.local_rank]


def handed_down(machine: Machine, launch: Launch) -> Assignment | None:
    """A parent's binding, or the part of a plan that `exec` left this rank."""
    if inherited := _inherited(machine):
        return inherited
    note = machine.env.get(NOTE_VARIABLE)
    return left_to(machine.visible_gpus(), launch, note) if note else None


def from_the_launcher(machine: Machine, launch: Launch, gpus: GpuCount = 1) -> Assignment | None:
    """The GPUs that Ray Train chose for this worker. Its mask shows the other workers' too."""
    env = PROCESS.job.variables()
    if RAYS_DEVICE not in env or RAY not in launcher_table.present(env):
        return None
    if NOTE_VARIABLE in machine.env:  # the mask has only this worker's by now
        return None
    if env[RAYS_DEVICE] == "cpu":
        return None if machine.simulated else Assignment(reason="Ray Train gave it no GPU")
    try:
        return ray.assignment(env, machine.visible_gpus(), launch, gpus)
    except LauncherError:
        if machine.simulated:  # it needn't have the real one's GPUs
            return None
        raise


def made_current(state: State, launch: Launch) -> Assignment | None:
    """The GPU that a lone process has put this thread on. Every thread starts on ordinal 0."""
    if launch.job_size > 1 or state.machine.simulated:
        return None
    visible = state.machine.visible_gpus()
    if len(visible.gpus) < 2 or not (ordinal := _chosen_ordinal(state)):
        return None
    reason = f"the program made it current, as ordinal {ordinal} of {seen_gpus(visible)}"
    return visible.assign(visible.gpus[ordinal : ordinal + 1], reason)


def _chosen_ordinal(state: State) -> int:
    ordinal = _frameworks.current_ordinal()
    return state.detour.get(ordinal, ordinal)


@contextmanager
def as_a_detour(state: State) -> Iterator[None]:
    """For code that leaves a GPU current which was meant only for that one call."""
    before = _chosen_ordinal(state)
    try:
        yield
    finally:
        state.detour = {_frameworks.current_ordinal(): before}


def among_own(state: State, launch: Launch, named: Assignment) -> Assignment:
    """Naming one of a rank's several GPUs puts that one first, and keeps the others."""
    own = given(state, launch) if named.gpu else None
    if named.gpu and own and len(own.gpus) > 1 and named.gpu.uuid in [g.uuid for g in own.gpus]:
        return own.starting_with(named.gpu)
    return named


# A binding reaches multiprocessing's spawn and forkserver workers in the settings that it pickles
# into each new process. The environment would be too old in a forkserver's workers, and would reach
# the ranks of any job started below this one.


class Bequest:
    """Pickled each time a worker starts, so it says what holds at that moment."""

    def __reduce__(self) -> tuple[Any, ...]:
        state = PROCESS.state()
        binding = state.binding()
        mine = binding.assignment if binding else _inherited(state.machine)
        return _receive, (mine, state.machine.simulated)


def _receive(parents: Assignment | None, simulated: bool) -> Bequest:
    """In a worker, as it unpickles its settings. Its own workers inherit in turn."""
    if parents:
        PROCESS.inheritance = Inheritance(parents, simulated, _launcher_variables())
    return Bequest()


def _launcher_variables() -> list[str | None]:
    env, launchers = PROCESS.job.variables(), launcher_table.LAUNCHERS
    return [env.get(name) for each in launchers for name in launcher_table.variables_of(each)]


def _inherited(machine: Machine) -> Assignment | None:
    """The parent's device, unless this worker has become a rank of a job of its own."""
    inheritance = PROCESS.inheritance
    if inheritance is None or inheritance.simulated != machine.simulated:
        return None
    world = PROCESS.job.world()
    if (world and world.size > 1) or inheritance.variables != _launcher_variables():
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


def note_for(mine: Assignment, launch: Launch) -> str:
    policy, place, gpus = mine.position or ("topology" if mine.is_placed else "-", 0, 0)
    sharers = "-"
    if mine.sharers and mine.gpu:
        sharers = "/".join(",".join(map(str, mine.sharers.get(gpu.uuid, ()))) for gpu in mine.gpus)
    return f"{policy} {place} {gpus} {sharers} {_owner(mine, launch)}"


def before_narrowing(mine: Assignment, launch: Launch, note: str | None) -> Assignment:
    """An assignment with the position and the sharers that it had before the mask was narrowed."""
    found = _NOTE.fullmatch(note) if note and mine.gpu else None
    if not found or not mine.gpu:
        return mine
    policy, place, gpus, lists, owner = found.groups()
    uuids, _, rank = owner.partition(" ")
    # Ranks of a job started below this one inherit the note, and they all share its GPUs.
    if mine.gpu.uuid not in uuids.split(",") or rank != _rank(launch):
        return mine
    of_each_gpu = lists.strip("-").split("/")
    ranks = [tuple(int(n[:9]) for n in each.split(",") if n) for each in of_each_gpu]
    is_known = policy in POLICIES and int(place) < int(gpus)
    return mine._replace(
        position=PolicyPosition(policy, int(place), int(gpus)) if is_known else None,
        sharers={uuid: each for uuid, each in zip(uuids.split(","), ranks, strict=False) if each},
    )


def left_to(visible: VisibleGpus, launch: Launch, note: str) -> Assignment | None:
    """All of the visible GPUs, if a plan that a number can't repeat left them to this rank."""
    if not visible.gpus:
        return ABSTAINS if note == note_for(ABSTAINS, launch) else None
    is_placed = note.startswith("topology ")
    if len(visible.gpus) == 1 and not is_placed:
        return None
    reason = f"rankmap left it {seen_gpus(visible)}"
    mine = visible.assign(visible.gpus, reason)._replace(is_placed=is_placed)
    return mine if note.endswith(f" {_owner(mine, launch)}") else None


def _owner(mine: Assignment, launch: Launch) -> str:
    return f"{','.join(gpu.uuid for gpu in mine.gpus)} {_rank(launch)}"


def _rank(launch: Launch) -> str:
    return f"{launch.source}={launch.local_rank}/{launch.job_size}"
