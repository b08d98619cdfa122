"""Choosing and claiming as one step, on all of a call's ranks or on none."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import TypeVar

from rankmap._core import processes
from rankmap._core.errors import BindError, DoesNotFitError
from rankmap._core.records import Gpu
from rankmap._core.text import host_name
from rankmap._job.signals import let_through
from rankmap._job.team import Team
from rankmap._memory import folder
from rankmap._memory.caller import Caller
from rankmap._memory.claims import Claim, Claims, Record
from rankmap._memory.entries import BIND

_T = TypeVar("_T")
_LOCK_SECONDS = 3
_MOST_TRIES = 50


def choose_and_claim(
    caller: Caller,
    choose: Callable[[], tuple[_T, Mapping[str, int]]],
    kind: str,
    is_open: bool,
    undo: ExitStack,
) -> _T:
    """Collective. Closing `undo` withdraws the claim.

    `choose` is collective too. It reads the ledger, and returns an outcome with the level to claim
    on each GPU. The nodes' locks keep rivals apart, but one that is held for long is passed by. So
    each try also looks again after it has claimed, and of two rivals at least one sees the other.
    """
    team = caller.team
    _drop_outdated(caller.claims)
    # MPI's nodes won't do here: containers that it takes for several may have one folder.
    leaders = {key: rank for rank, key in enumerate(team.gather(caller.claims.key())) if key}
    lockers = team.broadcast(set(leaders.values()))
    deadline = time.monotonic() + _LOCK_SECONDS
    for _ in range(_MOST_TRIES):
        # No name is used twice, or a rival could take this try's claim for one that it has counted.
        mark = team.broadcast(os.urandom(4).hex())
        with ExitStack() as locked, ExitStack() as tentative:
            if not _lock(team, team.rank in lockers, deadline, locked):
                _pause(0.05)
            before = caller.claims.read()
            outcome, levels = choose()
            if levels:
                _publish(caller, kind, is_open, levels, mark, tentative)
            new = (each for each in caller.claims.read() if each not in before)
            has_rivals = any(not (each.has_ended or each.name.endswith(mark)) for each in new)
            if not team.on_any_rank(bool(levels) and has_rivals)[0]:
                undo.push(tentative.pop_all())
                return outcome
    raise DoesNotFitError(
        f"Other processes made claims faster than they could be counted, on {host_name()} or "
        "another of the job's nodes.\nTry again."
    )


def _pause(most: float) -> None:
    """For a random time, so that rivals fall out of step. It leaves `random`'s state alone."""
    with let_through():
        time.sleep(most * (1 + os.urandom(1)[0]) / 256)


def _lock(team: Team, is_leader: bool, deadline: float, locked: ExitStack) -> bool:
    """Collective. No node's lock is kept while another's is waited for."""
    while True:
        is_busy, is_late = team.on_any_rank(
            is_leader and not folder.lock(locked), time.monotonic() > deadline
        )
        if is_late or not is_busy:
            return not is_busy
        locked.close()
        _pause(0.02)


def _publish(
    caller: Caller, kind: str, is_open: bool, levels: Mapping[str, int], mark: str, undo: ExitStack
) -> None:
    relatives = caller.relatives
    ahead = dict(levels)
    if record := caller.claims.own_record(relatives.key):
        ahead.update((uuid, 0) for uuid in record.gpus if uuid in levels)
    for earlier in caller.claims.own():
        ahead.update((uuid, nbytes) for uuid, nbytes in earlier.ahead.items() if uuid in levels)
    claim = Claim(kind, is_open, levels, ahead, relatives.key, relatives.number_when_bound)
    try:
        caller.claims.publish(claim, mark, undo)
    except OSError as error:
        raise BindError(
            f"The claim can't be written to {folder.PATH} on {host_name()}: "
            f"{error.strerror or error}. No other process would see it.\nMake room in that folder "
            "or make it writable, or do without the claim."
        ) from None


def _drop_outdated(claims: Claims) -> None:
    """Withdraw this process's claims that a higher one covers, so that they don't pile up."""

    def covers(higher: Claim, lower: Claim) -> bool:
        is_alike = (higher.kind, higher.is_open) == (lower.kind, lower.is_open)
        return is_alike and all(higher.levels.get(gpu, -1) >= n for gpu, n in lower.levels.items())

    kept = claims.own()
    for claim in list(kept):
        if any(other is not claim and covers(other, claim) for other in kept):
            kept.remove(claim)
            claims.withdraw(claim.name)


def give_up(claims: Claims, gpus: Iterable[Gpu]) -> None:
    """Withdraw what `bind` has claimed on GPUs that this process has left."""
    uuids = {gpu.uuid for gpu in gpus}
    for claim in claims.own():
        if claim.kind == BIND and claim.levels.keys() <= uuids:
            claims.withdraw(claim.name)


def leave_record(
    caller: Caller, uuids: Iterable[str], undo: ExitStack, is_wrapper: bool = False
) -> None:
    """Tell the job's other processes which GPUs this one is on."""
    if not caller.machine.simulated:
        relatives = caller.relatives
        gpus, number = tuple(sorted(set(uuids))), relatives.number_when_bound
        inherited = caller.machine.resident(os.getpid()) if processes.pools_parent() else 0
        record = Record(gpus, relatives.key, number, relatives.is_worker, is_wrapper, inherited)
        caller.claims.leave(record, undo)
        relatives.pass_on()
