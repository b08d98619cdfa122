"""Keeping the ranks of a pytest run in step, though one may skip, fail or stop alone."""

import math
import sys
import zlib
from contextlib import suppress
from importlib import import_module

import pytest

from rankmap._core.errors import RankFailedError, RankmapError
from rankmap._core.text import host_name
from rankmap._job.job import has_meeting_place, is_running
from rankmap._job.team import ALONE, GRACE_SECONDS, Team
from rankmap._placement.process import PROCESS

_END = "the end of its run"


class OutOfStepError(RankmapError):
    """The ranks are at different tests."""


class Ranks:
    """Each shared step of a test's set-up follows a roll call, and so does the set-up's end.

    Once the answers to one differ, each rank finishes that test's set-up alone.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._torchs: Team | None = None
        self._has_disbanded = self._have_met = False
        self._test = ""  # the one whose set-up the ranks are going through together
        self._have_parted = False

    def begin(self, item: pytest.Item) -> None:
        # A parameter's id may hold the rank.
        self._test, self._have_parted = item.nodeid.partition("[")[0], False

    def at(self, step: str, failure: str = "") -> Team:
        """All ranks if all have come to this step, or else this one. Another's failure raises."""
        team = ALONE if self._have_parted else self._team()
        if not self._test:  # a test's own body has asked for a fixture
            return team
        self._have_parted = True  # unless the roll call succeeds
        self._have_met |= team.size > 1
        with team.call("pytest"):
            same_test, same_step = self._roll_call(team, step)
            if not same_test:
                raise self._out_of_step(team)
            own = f"rank {team.rank} on {host_name()} failed in its set-up: {failure}"
            complaint = team.first_complaint(own if failure else "")
        if complaint and not failure:
            raise RankFailedError(complaint)
        self._have_parted = not same_step or team is ALONE
        return ALONE if self._have_parted else team

    def end_set_up(self, failure: str = "") -> None:
        try:
            self.at("ready", failure)
        finally:
            self._test = ""

    def end_test(self) -> None:
        self._have_parted = False

    def leave(self, is_interrupted: bool) -> None:
        """Answer the roll call that the others may be waiting in."""
        if is_interrupted and not self._have_met:
            return
        with suppress(RankmapError):
            self._test, team = _END, self._team()
            is_unsure = is_interrupted or not self._have_met
            with team.call("pytest", GRACE_SECONDS if is_unsure else math.inf):
                same_test, _ = self._roll_call(team, "")
                if not same_test:
                    self._out_of_step(team)

    def _roll_call(self, team: Team, step: str) -> tuple[bool, bool]:
        """Collective. Whether all ranks are at this test, and whether all are at this step."""
        answers = [zlib.crc32(each.encode(errors="replace")) for each in (self._test, step)]
        lowest, highest, _ = team.reduce(answers)
        return lowest[0] == highest[0], lowest[1] == highest[1]

    def _out_of_step(self, team: Team) -> OutOfStepError:
        self._has_disbanded = True
        first = team.broadcast(self._test)
        differs = team.first_rank(self._test != first) or 0
        other, host = team.broadcast((self._test, host_name()), differs)
        return OutOfStepError(
            f"The ranks are out of step: rank 0 is at {first}, and rank {differs} on {host} is at "
            f"{other}.\nEvery rank must run the same tests, in the same order."
        )

    def _team(self) -> Team:
        if self._has_disbanded:
            return ALONE
        launcher, option = PROCESS.job.launcher(), self._config.getoption
        # pytest-xdist's workers inherit the launcher's variables, but aren't its ranks.
        is_worker = hasattr(self._config, "workerinput")
        is_a_job = launcher and not is_worker and PROCESS.job.place()[1] > 1
        starts = launcher.starts if launcher and is_a_job and not launcher.is_copied else ""
        if starts == "torch":
            return self._over_torch()
        if starts == "mpi" or option("with_mpi", False) or option("only_mpi", False):
            import_module("mpi4py.MPI")
        mpi = sys.modules.get("mpi4py.MPI")
        return PROCESS.teams.of(mpi.COMM_WORLD) if mpi and is_running(mpi) else ALONE

    def _over_torch(self) -> Team:
        if self._torchs is None and has_meeting_place():
            import_module("torch.distributed")
            self._torchs = PROCESS.teams.over_torch.meet("pytest")
        return self._torchs or ALONE
