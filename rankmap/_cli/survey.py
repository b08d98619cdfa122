"""Collecting what `check` reports from a running job."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import cast

from rankmap import _budget, _frameworks, _ranks, _vendors
from rankmap._bind import bind
from rankmap._binding.planning import plan_own_part
from rankmap._cli import mpi_support
from rankmap._cli.impatient import SECONDS, or_else_exit
from rankmap._core.errors import LauncherError, MemoryQueryError, RankFailedError, RankmapError
from rankmap._core.records import Assignment, GpuStatus, Launch, Reading, Topology, VisibleGpus
from rankmap._core.text import host_name, size
from rankmap._device import insist_on_gpu
from rankmap._machine.machine import Machine
from rankmap._ranks import Comm, job
from rankmap._ranks.team import Team
from rankmap._rules import launcher_sets, policies, ports
from rankmap._rules.reports import RankReport

Errors = list[tuple[str, str]]
_NO_GPUS = VisibleGpus((), "")
_NO_DEVICE = Assignment(None, 0, "")
_NO_LAUNCH = Launch(None, 1, False, 1, "")


def as_finding(error: RankmapError) -> tuple[str, str]:
    code = {LauncherError: "launcher-mismatch", MemoryQueryError: "no-memory"}.get(type(error))
    return code or "no-device", str(error).replace("\n", " ")


@contextmanager
def noting(errors: Errors) -> Iterator[None]:
    try:
        yield
    except RankFailedError:
        pass  # the rank at fault reports it
    except RankmapError as error:
        errors.append(as_finding(error))


def this_rank(team: Team, machine: Machine, options: Namespace) -> RankReport:
    """Collective. A rank with a fault takes part as one on the CPU, so the others get answers."""
    errors: Errors = []
    launch, visible, mine = _NO_LAUNCH, _NO_GPUS, _NO_DEVICE
    with team.call("check"):
        leader = team.neighbour_objects(team.rank)[0]
        (counts_differ,) = team.on_any_rank(options.gpus != 1)
    with noting(errors):
        launch = job.locate(team)
        visible = machine.visible_gpus() if options.gpus else visible
    # Where the plan needs no messages, one rank's fault is no other's.
    is_by_number = options.policy in policies.BY_NUMBER and not counts_differ
    planners = _ranks.ALONE if is_by_number else team
    gpus = 1 if errors else options.gpus
    with noting(errors), planners.call("check"):
        planned = plan_own_part(
            planners, machine, launch, options.policy, visible=visible, gpus=gpus
        )
        mine = _NO_DEVICE if errors else planned
    report = RankReport(team.rank, host_name(), leader, launch.local_rank, os.getpid())
    if launch.disagreement and not errors:
        advice = "Unset the stale variables, or export them in each rank."
        remark = "launchers-disagree", f"{launch.disagreement.rstrip('.')}. {advice}"
        report = report._replace(remarks=(remark,))
    if mine is not _NO_DEVICE:
        report = with_device(report, machine, visible, mine, options.require_gpu, errors)
    with noting(errors), team.call("check"):
        counted = mine if report.memory else _NO_DEVICE
        shares = _budget.agree_on_shares(team, machine, launch, counted, disk=machine.disk(None))
        report = report._replace(shares=shares if report.memory else None)
    with noting(errors):
        topology = machine.topology(report.machine.gpus, launch)
        cores = ("torch" in sys.modules and options.cores) or machine.cores()
        report = with_place(report, topology, cores.pinned, team.rank == leader)
        threads = {"threads": os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()}
        report = report._replace(
            threads=launcher_sets.plain_number(threads, "threads") or 1,
            port=ports.named_in(os.environ, topology.ports) or report.port,
        )
    if team.uses_mpi and team.size > 1 and report.labels:
        report = mpi_support.added_to(report, report.labels)
    return report._replace(errors=tuple(dict.fromkeys(errors)))


def with_place(
    report: RankReport, topology: Topology, pinned: frozenset[int], is_first: bool
) -> RankReport:
    """Add a rank's cores and port: the plan's, if that gives any."""
    mine = report.assignment or _NO_DEVICE
    cpus = mine.cores or pinned or topology.cpuset
    return report._replace(
        cpus=cpus,
        is_pinned=bool(mine.cores) or cpus != (topology.job_cpuset or topology.cpuset),
        cpuset=topology.cpuset,
        topology=topology if is_first else report.topology,
        sites=tuple(map(topology.site, mine.gpus)),
        port=mine.port,
    )


def with_device(
    report: RankReport,
    machine: Machine,
    visible: VisibleGpus,
    mine: Assignment,
    require_gpu: bool,
    errors: Errors,
) -> RankReport:
    """Add what the machine says of a rank's device."""
    report = report._replace(assignment=mine, origin=visible.origin, ignored=visible.ignored)
    with noting(errors):
        if require_gpu and not mine.abstains:
            insist_on_gpu(mine)
    with noting(errors):
        report = report._replace(memory=machine.tightest_memory(mine.gpu))
    if mine.gpu:
        node, vendor = machine.node(), _vendors.of(mine.gpu.kind)
        daemon = machine.has_sharing_daemon()
        report = report._replace(machine=node, labels=vendor.labels, sharing_daemon=daemon)
        with noting(errors):
            report = report._replace(status=machine.status(mine.gpu))
        for gpu, _ in mine.further:
            figures: tuple[Reading | None, GpuStatus] = None, GpuStatus()
            with noting(errors):
                figures = machine.tightest_memory(gpu), machine.status(gpu)
            report = report._replace(further=(*report.further, figures))
        if vendor.may_count_otherwise(node):
            with noting([]):  # a mask of UUIDs works even where the driver won't give the order
                order = machine.order(machine.env)
                report = report._replace(order=tuple(gpu.physical_index for gpu in order))
    return report


def allocate(team: Team, report: RankReport, options: Namespace) -> RankReport:
    """Collective. Bind, then hold the whole device share while the other ranks hold theirs."""
    errors: Errors = []
    comm = cast(Comm, team)
    with noting(errors):
        with team.call("check --allocate"):
            if report.assignment and report.assignment.gpu:
                _import_framework()
        stuck = f"{host_name()} waited {SECONDS} s for the ranks to bind: a GPU driver hangs."
        with or_else_exit(SECONDS, stuck):
            bind(comm, policy=options.policy, gpus=options.gpus)
        shares = _budget.nbytes_avail_mapper(comm).devices
        held: list[object] = []
        with team.call("check --allocate"):  # no rank leaves this block before all have allocated
            for device, share in shares.items():
                held.append(_hold(device.ordinal, share))
    return report._replace(errors=(*report.errors, *errors))


def _hold(ordinal: int, share: int) -> object:
    for framework in _frameworks.imported():
        try:
            if (block := framework.allocate(ordinal, share)) is not None:
                return block
        except (RuntimeError, MemoryError) as error:
            raise MemoryQueryError(
                f"{framework.name} could not allocate the share of {size(share)}: {error}\n"
                "Look for other processes on the GPU, or keep some back with reserve=."
            ) from None
    raise _no_framework("the imported ones can't allocate")


def _import_framework() -> None:
    names = _frameworks.able_to("allocate")
    try:
        import_module(next(filter(find_spec, names), names[0]))
    except (ImportError, OSError) as error:
        raise _no_framework(error) from None


def _no_framework(cause: object) -> RankmapError:
    names = " or ".join(_frameworks.able_to("allocate"))
    return RankmapError(f"--allocate needs {names} ({cause}).\nInstall rankmap's {names} extra.")
