"""The hooks of a run that uses the plugin."""

import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import Any

import pytest

from rankmap._budgets.budget import Budget, nbytes_avail_mapper
from rankmap._core.errors import RankmapError, describe_error
from rankmap._core.text import host_name, plain, size
from rankmap._placement.bind import bind
from rankmap._placement.device import Device
from rankmap._placement.process import PROCESS
from rankmap._pytest_plugin import marks
from rankmap._pytest_plugin.leaks import Holdings
from rankmap._pytest_plugin.ranks import OutOfStepError, Ranks
from rankmap.testing import simulate

_Wrapper = Generator[None, Any, Any]


class Run:
    def __init__(
        self, config: pytest.Config, is_used_by: Callable[[pytest.Item], bool], leaks: list[str]
    ) -> None:
        self._config, self._is_used_by, self._leaks = config, is_used_by, leaks
        self._ranks, self._holdings = Ranks(config), Holdings()
        self._undo = ExitStack()  # what the current test's marks did
        self._kept = False  # for the mark's next test, since a wider fixture has bound there
        self._expects_ranks = self._is_interrupted = False
        self._refused = self._skipped = self._has_failed = False

    def simulate_throughout(self, machine: str) -> None:
        undo = ExitStack()
        try:
            undo.enter_context(simulate(machine))
        except ValueError as error:
            raise pytest.UsageError(f"--rankmap-simulate: {error}") from None
        self._config.add_cleanup(undo.close)

    def expect_ranks(self) -> None:
        self._expects_ranks = True

    # The fixtures.

    def bound_device(self) -> Iterator[Device]:
        team: Any = self._ranks.at("rankmap_device")
        state = PROCESS.state()
        was_bound = state.binding() is not None
        with self._holdings.excusing(None):
            device = bind(team)
        yield device
        if not was_bound:
            state.forget_bindings()  # a later test may bind otherwise; the context stays open

    def budget(self) -> Budget:
        team: Any = self._ranks.at("rankmap_budget")
        with team.call("rankmap_budget"):
            marks.drop_garbage()
            return nbytes_avail_mapper(team)

    # The marks.

    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_setup")
    def pytest_around_set_up(self, item: pytest.Item) -> _Wrapper:
        if not self._is_used_by(item):
            return (yield)
        self._ranks.begin(item)
        try:
            yield
        except (Exception, pytest.skip.Exception, pytest.fail.Exception) as error:
            is_a_skip = isinstance(error, pytest.skip.Exception | pytest.xfail.Exception)
            failure = "" if is_a_skip else describe_error(error)
            self._or_refuse(item, self._ranks.end_set_up, failure)
            raise
        self._or_refuse(item, self._ranks.end_set_up)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """pytest calls this after it has read the marks that skip, and before any fixture."""
        if self._is_used_by(item) and (reason := self._or_refuse(item, self._apply_marks, item)):
            self._skipped = True
            pytest.skip(reason)

    def _apply_marks(self, item: pytest.Item) -> str:
        team = self._ranks.at("marks")
        with team.call("the set-up of a test"):
            if not self._kept:
                marks.open_simulation(item, self._undo)
            return marks.reason_to_skip(marks.needs_of(item), team)

    def _or_refuse(self, item: pytest.Item, step: Callable[..., Any], *arguments: Any) -> Any:
        """Run a step of the set-up. An error of rankmap's fails the test, with no traceback."""
        try:
            return step(*arguments)
        except (RankmapError, ValueError) as error:
            self._refused, cause = True, str(error)
            if isinstance(error, OutOfStepError):
                item.session.shouldfail = "rankmap: the ranks are out of step"
        pytest.fail(cause, pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> _Wrapper:
        report = yield
        if self._refused:
            report.outcome, report.rankmap_refused = "failed", True
            report.__dict__.pop("wasxfail", None)
        if self._skipped and isinstance(report.longrepr, tuple):  # it would point to this file
            report.longrepr = str(item.path), (item.location[1] or 0) + 1, report.longrepr[2]
        self._refused = self._skipped = False
        self._has_failed |= report.failed or hasattr(report, "wasxfail")
        return report

    def pytest_keyboard_interrupt(self, excinfo: Any) -> None:
        self._is_interrupted = not isinstance(excinfo.value, pytest.Session.Interrupted)

    def pytest_sessionfinish(self) -> None:
        if self._expects_ranks and not self._config.getoption("collectonly"):
            self._config.add_cleanup(self._leave)  # by then the failures have been shown

    def _leave(self) -> None:
        sys.stdout.flush()
        self._ranks.leave(self._is_interrupted)

    # Leaks.

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> _Wrapper:
        self._has_failed = False
        self._holdings.begin_test()
        mark = marks.simulation_of(item)
        try:
            result = yield
        finally:
            if not (self._kept and mark and nextitem and marks.simulation_of(nextitem) is mark):
                self._kept = False
                self._undo.close()
        self._ranks.end_test()
        # pytest keeps a failed test's frames, and all that they hold.
        if not self._has_failed and (nbytes := self._holdings.leaked()):
            rank, ranks = PROCESS.job.place()
            where = f" on rank {rank} ({host_name()})" if ranks > 1 else ""
            self._leaks.append(plain(f"{item.nodeid} left {size(nbytes)} held{where}"))
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> _Wrapper:
        try:
            return (yield)
        finally:
            self._holdings.end_call()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> _Wrapper:
        if fixturedef.scope == "function":
            return (yield)
        simulation = PROCESS.swapped[-1] if PROCESS.swapped else None
        with self._holdings.excusing(fixturedef):
            result = yield
        self._kept |= bool(simulation and simulation.binding())
        return result

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._holdings.release(fixturedef)
