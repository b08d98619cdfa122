"""Putting a rank on its GPU."""

import warnings
from contextlib import ExitStack
from typing import TYPE_CHECKING

from rankmap import _budget, _frameworks, _job, _machine, _mpi, _process, _runtimes
from rankmap._device import Device, choice_of, insist_on_gpu, visible_ordinal
from rankmap._errors import BindError
from rankmap._probe import cpus
from rankmap._probe.machine import Machine
from rankmap._records import Choice, Gpu, Launch, View
from rankmap._rules import policies

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


def bind(
    comm: "Intracomm | None" = None,
    *,
    device: Device | None = None,
    policy: str = "cyclic",
    isolate: bool = False,
    limit_memory: bool = False,
    pin_cpus: bool = False,
    require_gpu: bool = False,
) -> Device:
    """Make this rank's GPU current in the calling thread, and return it. Collective.

    `policy` is `"cyclic"`, `"block"` or `"nearest"`, and `device` overrides it. `isolate` hides
    the other GPUs, `limit_memory` caps the imported frameworks at this rank's share, and
    `pin_cpus` pins the process to its part of the cores near the GPU.

    A second call changes nothing unless it names another `device`. A call that fails leaves the
    environment and the CPU affinity as they were.
    """
    team = _mpi.team_of(comm)
    with ExitStack() as undo:
        with team.call("bind"):
            _check_policy(policy, team)
            machine, launch = _machine.current(), _job.locate(team)
            choice = _choose(team, machine, launch, device, policy)
            if require_gpu:
                insist_on_gpu(choice)
            asked = {"isolate": isolate, "limit_memory": limit_memory, "pin_cpus": pin_cpus}
            options = _new_options(machine, choice, {name for name in asked if asked[name]})
            # Ranks may differ in their options, but all must take the same collective steps.
            pins, limits = team.lowest([-("pin_cpus" in options), -("limit_memory" in options)])

            if pins:
                _pin(team, machine, choice, launch, "pin_cpus" in options, undo)
            if choice.gpu:
                choice = _move(machine, choice, launch, options, undo)
            if limits:
                share = _budget.share_out(team, machine, launch, choice).nbytes["device"]
                if "limit_memory" in options and not machine.simulated:
                    _limit(choice, share, undo)
            bound = Device(choice, machine.simulated)
            team.lowest(())  # inside another collective call, the block's end casts no vote
        undo.pop_all()
    return bound


def place(team: _mpi.Team, machine: Machine, launch: Launch, view: View, policy: str) -> Choice:
    """Apply a policy. For "nearest" this is a collective step."""
    if policy != "nearest":
        return policies.choose(view, launch, policy)
    ranks = dict(team.neighbour_objects((launch.local_rank or 0, (view, cpus.pinned()))))
    near = [machine.activity(gpu).cpus for gpu in view.gpus]
    return policies.choose_nearest(view, launch, ranks, near)


def _check_policy(policy: str, team: _mpi.Team) -> None:
    if policy not in policies.POLICIES:
        raise ValueError(f"policy is {policy!r}; it must be one of {', '.join(policies.POLICIES)}.")
    if policy == "nearest" and not team.has_comm:
        raise ValueError("The nearest policy compares the ranks' cores, so it needs comm.")
    team.require_same(policy=policy)


def _choose(
    team: _mpi.Team, machine: Machine, launch: Launch, device: Device | None, policy: str
) -> Choice:
    """The named device, else the bound one, else the policy's."""
    choice = machine.bound
    if device is not None:
        named = choice_of(device, machine)
        if not choice or choice.gpu != named.gpu:
            choice = named._replace(ordinal=visible_ordinal(machine, named)) if named.gpu else named
    if choice is None:
        return place(team, machine, launch, machine.view(), policy)
    if policy == "nearest":
        place(team, machine, launch, machine.view(), policy)  # the other ranks wait for this one
    return choice


def _new_options(machine: Machine, choice: Choice, asked: set[str]) -> frozenset[str]:
    """The options that this call has to apply."""
    if choice.gpu is None:
        return frozenset()
    if choice is not machine.bound:
        return frozenset(asked)
    late = asked - machine.bound_options
    if "isolate" in late:
        raise _too_late_to_isolate()
    if late:
        warnings.warn(
            f"This rank is already bound, so {' and '.join(sorted(late))} has no effect. Pass it "
            "to the first call of bind.",
            RuntimeWarning,
            stacklevel=3,
        )
    return frozenset()


def _too_late_to_isolate() -> BindError:
    return BindError(
        "isolate=True comes too late: CUDA has started in this process, and it reads the mask only "
        "once.\nCall bind before any GPU work and before MPI_Init, or start the program with "
        "`rankmap exec`."
    )


def _pin(
    team: _mpi.Team, machine: Machine, choice: Choice, launch: Launch, wanted: bool, undo: ExitStack
) -> None:
    mine = _process.usable_cores(machine, choice)
    others = dict(team.neighbour_objects((launch.local_rank or 0, mine)))
    if wanted and not machine.simulated:
        undo.callback(_process.pin(_process.own_cores(machine, choice, launch, others)))


def _move(
    machine: Machine, choice: Choice, launch: Launch, options: frozenset[str], undo: ExitStack
) -> Choice:
    """Isolate the GPU if asked, make it current everywhere, and remember it."""
    gpu = choice.gpu
    assert gpu
    frameworks = [] if machine.simulated else _frameworks.imported()
    for framework in frameworks:
        if framework.kind() != gpu.kind:
            build = "CPU-only" if framework.kind() == "cpu" else framework.kind().upper()
            raise BindError(
                f"The imported {framework.name} is a {build} build, which can't use "
                f"{_runtimes.label(gpu)}.\nInstall its {gpu.kind.upper()} build, or set "
                'CUDA_VISIBLE_DEVICES="" to run on the CPU.'
            )
    if "isolate" in options:
        if not machine.simulated and _runtimes.has_started(gpu):
            raise _too_late_to_isolate()
        settings = policies.narrowing(choice, machine.node(), launch, machine.env)
        undo.callback(_process.set_variables(machine.env, settings))
        choice = choice._replace(ordinal=0, reason=f"{choice.reason}, then isolated")
    if not machine.simulated:
        _runtimes.make_current(machine, gpu, choice.ordinal, undo)
    for framework in frameworks:
        _use(framework, gpu, choice.ordinal)
    if choice is not machine.bound:
        undo.callback(
            vars(machine).update, bound=machine.bound, bound_options=machine.bound_options
        )
        machine.bound, machine.bound_options = choice, options
    return choice


def _use(framework: _frameworks.Framework, gpu: Gpu, ordinal: int) -> None:
    try:
        _runtimes.confirm(framework.name, framework.uuid(ordinal), gpu, ordinal)
        framework.use(ordinal)
    except (RuntimeError, AssertionError) as error:
        raise BindError(f"{framework.name} can't use {_runtimes.label(gpu)}: {error}") from error


def _limit(choice: Choice, share: int, undo: ExitStack) -> None:
    frameworks = _frameworks.imported()
    if not frameworks:
        warnings.warn(
            "limit_memory has nothing to cap: import torch or cupy before calling bind.",
            RuntimeWarning,
            stacklevel=3,
        )
    for framework in frameworks:
        undo.callback(framework.cap(choice.ordinal, share, loosen=True))
