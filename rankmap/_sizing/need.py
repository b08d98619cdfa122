"""What `measure` returns."""

import os
from typing import Any, NoReturn

from rankmap import _frameworks
from rankmap._core.errors import (
    CannotPredictError,
    DoesNotFitError,
    import_extra,
    whole_number,
)
from rankmap._core.records import MARGIN, PAGE
from rankmap._core.text import host_name, size
from rankmap._job.signals import always_collective
from rankmap._job.team import Team
from rankmap._job.teams import Comm
from rankmap._placement.own import own_assignment
from rankmap._placement.process import PROCESS
from rankmap._placement.sharers import shares_of
from rankmap._sizing.demand import NO_LIMIT, Demand, Room, ask_for_memray
from rankmap._sizing.explanation import explanation
from rankmap._sizing.lines import Lines


def room_of(team: Team) -> Room:
    """Collective."""
    state = PROCESS.state()
    machine, caller = state.machine, state.caller(team)
    mine = own_assignment(state, caller.launch)
    shares = shares_of(caller, mine)
    if mine.gpu is None or shares.unified:
        return Room(shares.nbytes["device"], shares.nbytes["host"], True, False)
    share = shares.of_gpus[0].fresh
    refusals = [
        each.usage(ordinal).under_cap
        for each, ordinal in _frameworks.allocators_on(machine, mine.gpu)
    ]
    is_capped = bool(refusals) and all(
        each is not None and each <= share + MARGIN for each in refusals
    )
    # Beside a neighbour nothing refuses a pool at its share: its cache takes the neighbour's bytes.
    has_it_all = not shares.is_shared and (
        machine.tightest_memory(mine.gpu).free <= share + MARGIN + PAGE
    )
    return Room(share, shares.nbytes["host"], False, is_capped or has_it_all or machine.simulated)


class _Partial(dict[str, int]):
    """A need that lacks what only memray could have told."""

    def __missing__(self, key: str) -> NoReturn:
        if key in ("device", "host"):
            ask_for_memray()
        raise KeyError(key)

    def __repr__(self) -> str:
        return f"<{super().__repr__()}, and the rest needs the measure extra>"

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in ("device", "host") else default


class Need:
    """The memory that a step needs at any size, as `rankmap.measure` returns it."""

    def __init__(self, demand: Demand, room: Room, lines: Lines, comm: Comm) -> None:
        self._demand, self._room, self._lines, self._comm = demand, room, lines, comm

    def __repr__(self) -> str:
        sizes = self._demand.sizes
        return f"<the need of a step, from {len(sizes)} trials at {sizes[0]} to {sizes[-1]}>"

    def __call__(self, n: int) -> dict[str, int]:
        """Return the bytes that `step(n)` adds on this rank. It sends no message.

        Each figure is to be held against the budget's of the same name. So where device and host
        are the same bytes, as on the CPU, both figures are the whole need.

        Args:
            n: A size. Below the smallest trial, the answer is that trial's.

        Returns:
            The bytes of "device" and of "host", with what the allocator keeps in its cache.

        Raises:
            ModuleNotFoundError: On reading a figure that needs the `measure` extra.

        Example:
            >>> need(4096)["device"] >> 20
            128
        """
        figures = self._demand.at(whole_number("n", n, 1), self._room)
        return figures if "host" in figures else _Partial(figures)

    @always_collective
    def largest(self, max_size: int | None = None) -> int:
        """Return the largest size that fits every rank's shares now. Collective.

        Args:
            max_size: The largest size that is of use.

        Returns:
            A size, which is the same on every rank.

        Raises:
            DoesNotFitError: Even the smallest trial wouldn't fit some rank's share.
            ModuleNotFoundError: The host's memory matters, and that needs the `measure` extra.
            RankFailedError: Another rank failed.

        Example:
            >>> need.largest(max_size=50_000)
            50000
        """
        team = PROCESS.teams.of(self._comm)
        with team.call("largest"):
            max_size = None if max_size is None else whole_number("max_size", max_size, 1)
            team.require_same(max_size=max_size)
            room, agreed = room_of(team), min(max_size or NO_LIMIT, NO_LIMIT)
            own = self._demand.largest(room, agreed)
            if complaint := team.first_complaint("" if own else self._shortfall(team, room)):
                raise DoesNotFitError(complaint)
            # A rank's cache may be cut up worse at another rank's smaller size than at its own.
            while (least := team.minimum([own])[0]) < agreed:
                agreed = least
                if own > agreed and not self._demand.fits(agreed, room):
                    own = self._demand.largest(room, agreed)
            if agreed == NO_LIMIT:
                raise CannotPredictError(
                    "No size is too large: by the trials, step's need stops growing.\nTry larger "
                    "sizes, or pass max_size."
                )
            return agreed

    def _shortfall(self, team: Team, room: Room) -> str:
        n = self._demand.sizes[0]
        need = self._demand.at(n, room)
        tier, share = "device", room.device
        if need.get("host", 0) > room.host:
            tier, share = "host", room.host
        where = f"rank {team.rank} on {host_name()}" if team.has_comm else host_name()
        return (
            f"Even the smallest trial doesn't fit on {where}: step({n}) needs "
            f"{size(need.get(tier, 0))} of the {tier}, and the share is {size(share)}.\nFree some "
            "memory, or run fewer ranks there."
        )

    def explain(self) -> str:
        """Show the lines that make the peak, and how each grows. It sends no message.

        Returns:
            A short table for the largest size that fitted this rank when it was measured, and the
            lines of the step that no trial ran.

        Example:
            >>> print(need.explain())
            At n = 10..., the largest that fits this rank, from trials at 500 to 1000:
            device: 79... GiB of a share of 79.4 GiB
            ...8·n²...
        """
        return explanation(self._demand, self._room, self._lines)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw this rank's need against the size, with the trials and the share.

        Args:
            path: The file to write. Its name ends in .svg or .png.

        Returns:
            Nothing.

        Raises:
            ModuleNotFoundError: The `plot` extra isn't installed.

        Example:
            >>> need.plot("need.svg")
        """
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path is {path!r}; it must be the name of a file.")
        if not os.fspath(path).lower().endswith((".svg", ".png")):
            raise ValueError(f"path is {os.fspath(path)!r}; the name must end in .svg or .png.")
        import_extra("matplotlib", "plot", "plot")
        from rankmap._sizing.plot import draw

        draw(self._demand, self._room, os.fspath(path))
