"""The pytest plugin. Every run of pytest loads this file, so the rest waits until it is used."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from rankmap._budget import Budget
    from rankmap._device import Device
    from rankmap._pytest_plugin.run import Run

_RUN, _LEAKS = "rankmap-run", "rankmap_leaks"
_MARKS = {
    "rankmap_simulate": "(machine, mask=None, used=0): run on a simulated machine",
    "rankmap_needs": "(gpus=1, memory=0): skip on all ranks, unless each sees that many GPUs and "
    "has a share of that size",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("rankmap").addoption(
        "--rankmap-simulate",
        metavar="MACHINE",
        help="run on a simulated machine, such as 2x80GiB or a file from rankmap check --record",
    )


def pytest_configure(config: pytest.Config) -> None:
    for name, rest in _MARKS.items():
        config.addinivalue_line("markers", name + rest)
    if (machine := config.getoption("rankmap_simulate")) is not None:
        _run(config).simulate_throughout(machine)


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(map(_is_used_by, session.items)):
        _run(session.config)


def _is_used_by(item: pytest.Item) -> bool:
    fixtures = getattr(item, "fixturenames", ())
    if "rankmap_device" in fixtures or "rankmap_budget" in fixtures:
        return True
    return any(mark.name in _MARKS for mark in item.iter_markers())


def _run(config: pytest.Config) -> "Run":
    from rankmap._pytest_plugin.run import Run

    if not isinstance(run := config.pluginmanager.get_plugin(_RUN), Run):
        run = Run(config, _is_used_by, _leaks(config))
        config.pluginmanager.register(run, _RUN)
    return run


@pytest.fixture
def rankmap_device(request: pytest.FixtureRequest) -> "Iterator[Device]":
    """This rank's device, which is bound for the length of the test."""
    yield from _run(request.config).bound_device()


@pytest.fixture
def rankmap_budget(request: pytest.FixtureRequest, rankmap_device: "Device") -> "Budget":
    """What `rankmap.nbytes_avail_mapper` gives this rank as the test starts."""
    return _run(request.config).budget()


# The hooks below run in pytest-xdist's controller too, which collects no tests.
_OWN_LEAKS = pytest.StashKey[list[str]]()


def _leaks(config: pytest.Config) -> list[str]:
    if hasattr(config, "workeroutput"):
        sent: list[str] = config.workeroutput.setdefault(_LEAKS, [])
        return sent
    return config.stash.setdefault(_OWN_LEAKS, [])


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    _leaks(node.config).extend(getattr(node, "workeroutput", {}).pop(_LEAKS, ()))


def pytest_report_teststatus(report: Any) -> tuple[str, str, str] | None:
    """A wrong mark shows during set-up, but it is the test's own failure."""
    is_ours = report.failed and getattr(report, "rankmap_refused", False)
    return ("failed", "F", "FAILED") if is_ours else None


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if lines := _leaks(config):
        terminalreporter.section("rankmap: tests that left GPU memory held", yellow=True)
        terminalreporter.write_line("\n".join(lines))
