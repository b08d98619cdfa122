"""Putting a rank on its GPU."""

import os
import warnings
from typing import Literal

from rankmap import _binding, _budget, _machine, _ranks
from rankmap._binding import claiming, needs
from rankmap._binding.binding import Binding, followers, too_late_to_isolate
from rankmap._binding.foresight import refuse_what_would_fail
from rankmap._binding.planning import plan_own_part, with_its_cores
from rankmap._binding.tenants import BIND
from rankmap._core.errors import byte_count, whole_number
from rankmap._core.records import Assignment, GpuCount, Launch
from rankmap._device import Device, assignment_of, insist_on_gpu, visible_ordinal
from rankmap._machine.machine import Machine
from rankmap._ranks import Comm, job
from rankmap._ranks.signals import collective
from rankmap._ranks.team import Team
from rankmap._rules import policies
from rankmap._rules.policies import FREEST


class _Default(str):
    """Tells a policy that was left out from one that was asked for."""


_CYCLIC = _Default("cyclic")


@collective
def bind(
    comm: Comm = None,
    *,
    device: Device | None = None,
    policy: str = _CYCLIC,
    isolate: bool = False,
    limit_memory: bool = False,
    pin_cpus: bool = False,
    require_gpu: bool = False,
    gpus: int | Literal["all"] = 1,
    need: int | str | None = None,
    wait: float = 0,
) -> Device:
    """Make this rank's GPU current in the calling thread, and return it. Collective.

    A second call stays on that device unless it names another. A call that fails leaves the
    environment and the CPU affinity as they were.

    Args:
        comm: The ranks that bind together: an mpi4py communicator or a torch process group. With
            None no message is sent, so it works before MPI_Init.
        device: Bind to this, whatever the policy says.
        policy: How a node's ranks get its GPUs: "cyclic", "block", "nearest", "topology" or
            "freest". "topology" also pins each rank to cores near its GPU, in place of the
            launcher's pinning. "freest" claims the GPU with the most room, counting other jobs.
        isolate: Hide the other GPUs from this process and its children.
        limit_memory: Cap each imported framework at this rank's share.
        pin_cpus: Pin the process to its part of the cores near the GPU.
        require_gpu: Raise where the answer would be the CPU.
        gpus: How many GPUs this rank takes: 0, 1, more, or "all" to divide the node's among its
            ranks. Ranks may differ in this only with a `comm`.
        need: Device memory to claim on each of this rank's GPUs, such as "20GiB".
        wait: The seconds to wait for that much room.

    Returns:
        The device that this rank is now on: the first of `own_devices()`, or the CPU.

    Raises:
        BindError: The GPU can't be opened, a framework can't follow, or `isolate` comes too late.
        DoesNotFitError: Some rank's `need` isn't there in time. No rank then keeps its claim.
        NoDeviceError: The mask is wrong, or there are fewer GPUs than are required.
        LauncherError: This rank's place on its node is unknown.
        RankFailedError: Another rank failed.

    Example:
        >>> rankmap.bind(comm, policy="block").ordinal
        0
    """
    team, binding = _ranks.team_of(comm), None
    asked = {"isolate": isolate, "limit_memory": limit_memory, "pin_cpus": pin_cpus}
    try:
        with team.call("bind"):
            _check_policy(policy, team)
            wanted = _count_of(gpus, device)
            need = None if need is None else byte_count("need", need)
            wait = needs.seconds("wait", wait)
            machine, launch = _machine.current(), job.locate(team)
            earlier = Binding.in_force(machine)
            options = frozenset(name for name in asked if asked[name])
            binding, to_apply = _decide(team, machine, launch, device, policy, options, wanted)
            if require_gpu and not binding.assignment.abstains:
                insist_on_gpu(binding.assignment)
            _make_room(team, machine, launch, binding, policy, need, wait, to_apply)
            bound = _apply(team, machine, launch, binding, to_apply)
    except BaseException as error:
        if binding:
            binding.undo(error)
        raise
    if earlier and earlier.needs and earlier.thread == binding.thread and not binding.is_renewal:
        claiming.give_up(machine, set(earlier.assignment.gpus) - set(binding.assignment.gpus))
    for follow in list(followers):
        follow(machine, binding.assignment)
    return bound


def _check_policy(policy: str, team: Team) -> None:
    if policy not in (known := (*policies.POLICIES, FREEST)):
        raise ValueError(f"policy is {policy!r}; it must be one of {', '.join(known)}.")
    if policy == "nearest" and not team.has_comm:
        raise ValueError("The nearest policy compares the ranks' cores, so it needs comm.")
    team.require_same(policy=str(policy))


def _count_of(gpus: object, device: Device | None) -> GpuCount:
    if isinstance(gpus, str) and gpus != "all":
        raise ValueError(f'gpus is {gpus!r}; it must be an integer or "all".')
    wanted: GpuCount = "all" if isinstance(gpus, str) else whole_number("gpus", gpus, 0)
    if device is not None and wanted != 1:
        raise ValueError(f"gpus is {gpus!r}, but device names one device.\nPass only one of them.")
    return wanted


def _decide(
    team: Team,
    machine: Machine,
    launch: Launch,
    device: Device | None,
    policy: str,
    options: frozenset[str],
    gpus: GpuCount,
) -> tuple[Binding, frozenset[str]]:
    """The binding that this call makes or renews, and the options that it has to apply."""
    named = None if device is None else assignment_of(device, machine)
    earlier = Binding.in_force(machine)
    if earlier and device in (None, Device(earlier.assignment, machine.simulated)):
        _refuse_what_is_late(earlier, options, policy if named is None else _CYCLIC, gpus)
        # The others may need this rank's facts.
        plan_own_part(team, machine, launch, policy, fixed=earlier.assignment, gpus=earlier.gpus)
        return earlier.renewed(), options & earlier.options & {"limit_memory"}
    fixed = named and _binding.among_own(machine, launch, _as_seen_here(named, machine))
    if fixed is None and (handed := _binding.handed_down(machine, launch)):
        is_as_asked = gpus != 1 and gpus in ("all", len(handed.gpus))
        # Planning again from what a plan has left would only take some of it away.
        stands = policy is _CYCLIC or (policy == "topology" and handed.is_placed)
        stands = stands or (bool(handed.further) and policy != FREEST)
        fixed = handed if is_as_asked or (gpus == 1 and stands) else None
    if fixed:
        fixed = fixed._replace(cores=frozenset())
        gpus = 0 if fixed.abstains else len(fixed.gpus) or 1
    pins = "pin_cpus" in options
    policy = str(policy)
    mine = plan_own_part(team, machine, launch, policy, fixed=fixed, wants_cores=pins, gpus=gpus)
    binding = Binding(machine, mine, "" if fixed else policy, options, gpus)
    pins_anew = policy == "topology" and not (fixed and fixed.is_placed and named is None)
    return binding, options | {"pin_cpus"} if pins_anew else options


def _make_room(
    team: Team,
    machine: Machine,
    launch: Launch,
    binding: Binding,
    policy: str,
    need: int | None,
    wait: float,
    options: frozenset[str],
) -> None:
    mine = binding.assignment
    chooses = binding.policy == FREEST and not binding.is_renewal and mine.gpu is not None
    if need is not None and need <= binding.needs.get(os.getpid(), -1):
        need = None  # it has that already, and may have spent it
    if team.on_any_rank(need is not None or chooses)[0]:
        ask = needs.Ask(mine, need, chooses, wait)
        mine = needs.secure(team, machine, launch, ask, BIND, binding.changes)
        if need is not None or chooses:
            binding.needs[os.getpid()] = need or 0
    if policy == FREEST:
        mine = with_its_cores(team, machine, launch, mine, "pin_cpus" in options)
    binding.assignment = mine


def _apply(
    team: Team, machine: Machine, launch: Launch, binding: Binding, options: frozenset[str]
) -> Device:
    on_gpu = binding.assignment.gpu is not None
    isolates, limits = (on_gpu and name in options for name in ("isolate", "limit_memory"))
    binding.check_frameworks()
    if "pin_cpus" in options:
        binding.pin()
    if "isolate" in options:
        binding.isolate(launch)
    any_isolates, any_limits = team.on_any_rank(isolates, limits)
    if any_isolates:
        # The runtime reads its mask once, so an isolation can't be undone after this.
        refuse_what_would_fail(team, machine, binding.assignment)
        team.barrier()
    binding.make_current()
    if shortfall := binding.keep_frameworks_off_other_gpus(launch):
        warnings.warn(shortfall, RuntimeWarning, stacklevel=4)
    if any_limits:
        team.barrier()  # every context is open before any rank reads what is free
        shares = _budget.agree_on_shares(team, machine, launch, binding.assignment)
        if limits and (shortfall := binding.cap(shares.of_devices)):
            warnings.warn(shortfall, RuntimeWarning, stacklevel=4)
    bound = Device(binding.assignment, machine.simulated)
    team.barrier()  # inside another collective call, the block's end casts no vote
    return bound


def _as_seen_here(named: Assignment, machine: Machine) -> Assignment:
    if named.gpu is None:
        return named
    ordinal = visible_ordinal(machine, named)  # it may have come from another process
    return named._replace(gpu=machine.visible_gpus().gpus[ordinal], ordinal=ordinal)


def _refuse_what_is_late(
    earlier: Binding, options: frozenset[str], policy: str, gpus: GpuCount
) -> None:
    gpu = earlier.assignment.gpu
    in_force = earlier.options | ({"pin_cpus"} if earlier.policy == "topology" else set())
    late = sorted(options - in_force) if gpu else []
    if gpu and "isolate" in late:
        raise too_late_to_isolate(gpu)
    if policy is not _CYCLIC and policy != earlier.policy:
        late.append(f"policy={policy!r}")
    if gpus not in (1, earlier.gpus):
        late.append(f"gpus={gpus!r}")
    if late:
        warnings.warn(
            f"This rank is already bound, so {' and '.join(late)} has no effect. Pass it to the "
            "first call of bind.",
            RuntimeWarning,
            stacklevel=5,
        )
