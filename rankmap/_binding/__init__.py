"""Act: apply this rank's part of the node's plan, remember it, and undo it."""

from rankmap._binding import workers
from rankmap._binding.binding import Binding
from rankmap._core.records import Assignment, Launch
from rankmap._machine.machine import Machine
from rankmap._rules import narrowing, policies

__all__ = ["Binding", "among_own", "handed_down", "own_assignment"]


def own_assignment(machine: Machine, launch: Launch) -> Assignment:
    """What this thread, its process or its parent is bound to; or else the default policy's."""
    if bound := Binding.in_force(machine):
        return bound.assignment
    return handed_down(machine, launch) or policies.by_local_rank(machine.visible_gpus(), launch)


def handed_down(machine: Machine, launch: Launch) -> Assignment | None:
    """A parent's binding, or the part of a plan that `exec` left this rank."""
    if inherited := workers.inherited(machine):
        return inherited
    note = machine.env.get(narrowing.VARIABLE)
    return narrowing.left_to(machine.visible_gpus(), launch, note) if note else None


def among_own(machine: Machine, launch: Launch, named: Assignment) -> Assignment:
    """Naming one of a rank's several GPUs puts that one first, and keeps the others."""
    if named.gpu:
        bound = Binding.in_force(machine)
        own = bound.assignment if bound else handed_down(machine, launch)
        if own and own.further and named.gpu.uuid in [gpu.uuid for gpu in own.gpus]:
            return own.starting_with(named.gpu)
    return named
