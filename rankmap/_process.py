"""Changes to this process's environment and cores. Each returns the way back."""

import os
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress

from rankmap._errors import BindError
from rankmap._probe import cpus
from rankmap._probe.machine import Machine
from rankmap._records import Choice, Launch
from rankmap._rules import launchers, policies
from rankmap._text import ranges


def set_variables(
    env: MutableMapping[str, str], settings: Mapping[str, str | None]
) -> Callable[[], object]:
    before = {name: env.get(name) for name in settings}
    for name, value in settings.items():
        if value is None:
            env.pop(name, None)
        else:
            env[name] = value
    return lambda: set_variables(env, before)


def usable_cores(machine: Machine, choice: Choice) -> frozenset[int]:
    """The cores near the GPU among those that this process was given, or else all of those."""
    near = machine.activity(choice.gpu).cpus if choice.gpu else frozenset()
    return policies.usable_cores(cpus.given(), near)


def own_cores(
    machine: Machine, choice: Choice, launch: Launch, others: Mapping[int, frozenset[int]]
) -> frozenset[int]:
    """This rank's part of its usable cores. `others` has those of the ranks that could be asked."""
    if len(others) < launch.local_size:
        near = [machine.activity(gpu).cpus for gpu in machine.view().gpus]
        policy = choice.spread.policy if choice.spread else "cyclic"
        assumed = policies.assumed_cores(cpus.given(), near, cpus.total(), launch, policy)
        others = {**assumed, **others}
    usable = cpus.by_core(usable_cores(machine, choice))
    return policies.part_of_cores(usable, launchers.local_rank_of(launch), others)


def pin(cores: frozenset[int]) -> Callable[[], None]:
    """Pin every thread: the kernel's call affects only one, and libraries start theirs early."""
    before: dict[int, set[int]] = {}

    def restore() -> None:
        for thread in _threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, before.get(thread) or given)

    given = cpus.given()
    try:
        for thread in _threads():
            with suppress(ProcessLookupError):
                before[thread] = os.sched_getaffinity(thread)
                os.sched_setaffinity(thread, cores)
    except OSError as error:
        with suppress(OSError):
            restore()
        raise BindError(
            f"Can't pin this process to cores {ranges(cores)}: {error.strerror}.\n"
            "Leave the pinning to the launcher."
        ) from None
    return restore


def _threads() -> list[int]:
    return [int(name) for name in os.listdir("/proc/self/task")]
