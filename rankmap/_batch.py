"""The largest batch that fits on every rank at once."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from rankmap import _budget, _frameworks, _job, _machine, _mpi, _retry
from rankmap._device import own_choice
from rankmap._errors import DoesNotFitError, whole_number
from rankmap._records import Choice
from rankmap._rules.search import Bracket
from rankmap._text import host_name

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


def max_batch_size(
    trial: Callable[[int], object],
    comm: "Intracomm | None" = None,
    *,
    start: int = 1,
    max_size: int | None = None,
) -> int:
    """Return a size within 5% of the largest at which `trial(size)` runs on all ranks. Collective.

    `trial` must not communicate. Ranks that share a GPU are held to their shares meanwhile. On
    the CPU device `max_size` is required.
    """
    team = _mpi.team_of(comm)
    with team.call("max_batch_size"), ExitStack() as restore:
        if not callable(trial):
            raise TypeError(f"trial is {trial!r}; it must be a function that takes a size.")
        start = whole_number("start", start, 1)
        max_size = None if max_size is None else whole_number("max_size", max_size, 1)
        team.require_same(start=start, max_size=max_size)
        hold = _holder(team, restore, max_size is not None)

        bracket, ceiling = Bracket(), max_size or _retry.NO_CEILING
        while size := bracket.next_size(start, ceiling):
            hold()
            bracket = bracket.after(size, _fits_everywhere(team, trial, size))
        if max_size is None and not bracket.fails:
            raise ValueError(
                f"trial({bracket.fits}) didn't run out of memory, so it can't be using its size.\n"
                "Make it allocate a batch of that size, or pass max_size."
            )
        return bracket.fits


def _holder(team: _mpi.Team, restore: ExitStack, bounded: bool) -> Callable[[], None]:
    """Take a budget, and return a function that holds the frameworks imported so far to it."""
    machine, launch = _machine.current(), _job.locate(team)
    choice = own_choice(machine, launch)
    if choice.gpu is None and not bounded:
        raise ValueError(
            f"max_size is required on the CPU device ({choice.reason}), because there the kernel "
            "kills a process that runs out.\nPass a size that is safe to try."
        )
    _retry.clear_up()
    team.lowest(())  # every cache is empty before any rank reads what is free
    shares = _budget.share_out(team, machine, launch, choice)
    # On unified memory the kernel may kill before the allocator refuses.
    needed = not machine.simulated and (shares.sharers["device"] > 1 or shares.unified)
    held: set[str] = set()

    def hold() -> None:
        for framework in _frameworks.imported() if needed else ():
            if framework.name not in held and _computes_on(framework, choice):
                held.add(framework.name)
                restore.callback(framework.cap(choice.ordinal, shares.nbytes["device"], False))

    return hold


def _computes_on(framework: _frameworks.Framework, choice: Choice) -> bool:
    return choice.gpu is not None and framework.kind() == choice.gpu.kind


def _fits_everywhere(team: _mpi.Team, trial: Callable[[int], object], size: int) -> bool:
    team.lowest(())  # no rank starts while another still holds the last trial's memory
    before = _retry.sweeps()
    result, error = _retry.attempt(trial, [size])
    # Nothing is given back before the vote, or ranks could take turns with the same bytes.
    short = team.lowest([team.size if error is None else team.rank])[0]
    del result
    if short < team.size and size == 1:
        host, cause = team.broadcast((host_name(), _mpi.story(error)), short)
        where = f"rank {short} on {host}" if team.has_comm else host
        raise DoesNotFitError(
            f"A batch of 1 doesn't fit on {where}: {cause}\nUse a smaller model, free the GPU, or "
            "run fewer ranks on it."
        ) from error
    _retry.clear_up(error, before if error is None else None)
    return short == team.size
