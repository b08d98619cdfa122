"""Choosing and claiming as one step, on all of a call's ranks or on none."""

import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import TypeVar

from rankmap._binding import tenants
from rankmap._binding.tenants import Tenants
from rankmap._core.errors import DoesNotFitError
from rankmap._core.records import Gpu, Launch
from rankmap._core.text import host_name
from rankmap._machine import claim_files
from rankmap._machine.machine import Machine
from rankmap._ranks.signals import let_through
from rankmap._ranks.team import Team

_T = TypeVar("_T")
_LOCK_SECONDS = 3
_MOST_TRIES = 50

# Collective. Given the claims as they are, an outcome and the level to claim on each GPU.
Choose = Callable[[Tenants], tuple[_T, Mapping[str, int]]]


def pause(most: float) -> None:
    """Of a random length, so that rivals fall out of step. The program's `random` is left alone."""
    with let_through():
        time.sleep(most * (1 + os.urandom(1)[0]) / 256)


def choose_and_claim(
    team: Team, machine: Machine, launch: Launch, kind: str, choose: Choose[_T], undo: ExitStack
) -> _T:
    """Collective. Closing `undo` withdraws the claim.

    The nodes' locks keep rivals apart, but one that is held for long is passed by. So each try also
    looks again after it has claimed, and of two rivals at least one then sees the other.
    """
    _drop_outdated(machine)
    # MPI's nodes won't do here: containers that it takes for several may have one folder.
    folders = team.gather("" if machine.simulated else claim_files.folder_key())
    leaders = {key: rank for rank, key in enumerate(folders) if key}
    lockers, mark = team.broadcast((set(leaders.values()), os.urandom(4).hex()))
    deadline = time.monotonic() + _LOCK_SECONDS
    for _ in range(_MOST_TRIES):
        with ExitStack() as locked, ExitStack() as tentative:
            if not _lock(team, team.rank in lockers, deadline, locked):
                pause(0.05)
            before = machine.claims()
            outcome, levels = choose(Tenants(machine, before, launch))
            if levels:
                machine.on_hardware(_publish, kind, levels, launch, mark, tentative)
            seen = {claim.name for claim in before}
            new = [c for c in machine.claims() if c.name not in seen and not c.name.endswith(mark)]
            if not team.on_any_rank(bool(levels and new))[0]:
                undo.push(tentative.pop_all())
                return outcome
    raise DoesNotFitError(
        f"Other processes made claims faster than they could be counted, on {host_name()} or "
        "another of the job's nodes.\nTry again."
    )


def _lock(team: Team, is_leader: bool, deadline: float, locked: ExitStack) -> bool:
    """Collective. No node's lock is kept while another's is waited for."""
    while True:
        is_busy, is_late = team.on_any_rank(
            is_leader and not claim_files.lock(locked), time.monotonic() > deadline
        )
        if is_late or not is_busy:
            return not is_busy
        locked.close()
        pause(0.02)


def _publish(
    kind: str, levels: Mapping[str, int], launch: Launch, mark: str, undo: ExitStack
) -> None:
    local_rank = -1 if launch.local_rank is None else launch.local_rank
    try:
        name = claim_files.publish(kind, levels, tenants.own_job(launch), local_rank, mark)
    except OSError as error:
        warnings.warn(
            f"The claim can't be written to {claim_files.FOLDER} on {host_name()} "
            f"({error.strerror or error}), so other processes won't see it.",
            RuntimeWarning,
            stacklevel=2,
        )
    else:
        undo.callback(claim_files.withdraw, name)


def _drop_outdated(machine: Machine) -> None:
    """Withdraw this process's claims that a higher one covers, so that they don't pile up."""
    own = [claim for claim in machine.claims() if claim.token == claim_files.own_token()]
    for claim in list(own):
        if any(
            other is not claim
            and other.kind == claim.kind
            and all(other.levels.get(uuid, -1) >= level for uuid, level in claim.levels.items())
            for other in own
        ):
            own.remove(claim)
            claim_files.withdraw(claim.name)


def give_up(machine: Machine, gpus: Iterable[Gpu]) -> None:
    """Withdraw what `bind` has claimed on GPUs that this process has left."""
    uuids = {gpu.uuid for gpu in gpus}
    for claim in machine.claims():
        if claim.kind.startswith(tenants.BIND) and set(claim.levels) <= uuids:
            claim_files.withdraw(claim.name)  # only if it is this process's
