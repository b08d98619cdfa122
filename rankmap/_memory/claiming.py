"""Choosing and claiming as one step, on all of a call's ranks or on none."""

import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import TypeVar

from rankmap._core.errors import DoesNotFitError
from rankmap._core.records import Gpu
from rankmap._core.text import host_name
from rankmap._job.signals import let_through
from rankmap._job.team import Team
from rankmap._memory import claims
from rankmap._memory.claims import Claim, Claims
from rankmap._memory.ledger import BIND
from rankmap._memory.reading import Caller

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
    lockers, mark = team.broadcast((set(leaders.values()), os.urandom(4).hex()))
    deadline = time.monotonic() + _LOCK_SECONDS
    for _ in range(_MOST_TRIES):
        with ExitStack() as locked, ExitStack() as tentative:
            if not _lock(team, team.rank in lockers, deadline, locked):
                _pause(0.05)
            before = {claim.name for claim in caller.claims.read()}
            outcome, levels = choose()
            if levels:
                claim = Claim(kind, is_open, levels, caller.job_key(), caller.local_rank)
                _publish(caller.claims, claim, mark, tentative)
            new = {claim.name for claim in caller.claims.read()} - before
            has_rivals = any(not name.endswith(mark) for name in new)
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
            is_leader and not claims.lock(locked), time.monotonic() > deadline
        )
        if is_late or not is_busy:
            return not is_busy
        locked.close()
        _pause(0.02)


def _publish(folder: Claims, claim: Claim, mark: str, undo: ExitStack) -> None:
    try:
        folder.publish(claim, mark, undo)
    except OSError as error:
        undo.close()
        warnings.warn(
            f"The claim can't be written to {claims.FOLDER} on {host_name()} "
            f"({error.strerror or error}), so other processes won't see it.",
            RuntimeWarning,
            stacklevel=2,
        )


def _drop_outdated(folder: Claims) -> None:
    """Withdraw this process's claims that a higher one covers, so that they don't pile up."""

    def covers(higher: Claim, lower: Claim) -> bool:
        is_alike = (higher.kind, higher.is_open) == (lower.kind, lower.is_open)
        return is_alike and all(higher.levels.get(gpu, -1) >= n for gpu, n in lower.levels.items())

    kept = folder.own()
    for claim in list(kept):
        if any(other is not claim and covers(other, claim) for other in kept):
            kept.remove(claim)
            folder.withdraw(claim.name)


def give_up(folder: Claims, gpus: Iterable[Gpu]) -> None:
    """Withdraw what `bind` has claimed on GPUs that this process has left."""
    uuids = {gpu.uuid for gpu in gpus}
    for claim in folder.own():
        if claim.kind == BIND and claim.levels.keys() <= uuids:
            folder.withdraw(claim.name)
