"""`rankmap check`: every rank's GPU and share of memory, and what is wrong with the job."""

import io
import json
import os
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout, suppress

from rankmap._cli import Parser, check_picture, complain, gpu_count, survey
from rankmap._cli.findings import Finding, find
from rankmap._cli.meeting import GuardedMachine, Meeting, meet
from rankmap._cli.reports import RankReport, by_node, with_ports
from rankmap._core.errors import LauncherError, RankmapError
from rankmap._core.text import host_name
from rankmap._job.signals import always_collective
from rankmap._job.team import ALONE, Team
from rankmap._node import machine_file, recorded
from rankmap._node.machine import Machine
from rankmap._placement.plan import POLICIES
from rankmap._placement.process import PROCESS, load

# A launcher ends the job when its first process fails, which must not be before rank 0 has spoken.
_GRACE_SECONDS = 3
MAX_RANKS = 1_000_000


def main(argv: list[str]) -> int:
    """A rank whose arguments are wrong still meets the others, so that none waits for it."""
    with ExitStack() as stack:
        options, complaint = None, ""
        try:
            options = _prepare(argv, stack)
        except (ValueError, RankmapError) as error:
            complaint = str(error)
        if options and options.ranks:
            return _preview(options)
        try:
            meeting = meet(lone_needs_mpi=options is not None and not options.simulated)
        except LauncherError as error:
            if options:
                failed = RankReport(0, host_name(), 0, None, errors=(survey.as_finding(error),))
                return _finish(ALONE, [failed], options, [])
            meeting = Meeting()
        try:
            return _run_together(meeting, options, complaint)
        except Exception as error:
            return _abort(meeting.team, error)


def _abort(team: Team, error: Exception) -> int:
    """Show this rank's error and end the job, since the other ranks may be waiting for it."""
    if isinstance(error, RankmapError):
        complain("check", error, 1)
    else:
        print(traceback.format_exc(), end="", file=sys.stderr, flush=True)
    if team.uses_mpi and team.size > 1:
        time.sleep(0.2)  # on an abort, a launcher drops the output that it has not passed on
        sys.modules["mpi4py.MPI"].COMM_WORLD.Abort(1)
    return 1


@always_collective
def _run_together(meeting: Meeting, options: Namespace | None, complaint: str) -> int:
    """Collective. If any rank's arguments are wrong, one rank says so and nothing is checked."""
    team = meeting.team
    try:
        with team.call("check"):
            complaint = team.first_complaint(complaint)
            if not options or complaint:
                raise ValueError(complaint)
            team.require_same(policy=options.policy, allocate=options.allocate)
    except ValueError as error:  # raised on every rank
        with team.call("check"):
            if _speaks(team):
                complain("check", error, 2)
        return _leave(team, 2)
    return _run(meeting, options)


def _run(meeting: Meeting, options: Namespace) -> int:
    """Collective. Survey every rank, gather what they found, and report it."""
    team = meeting.team
    mine = survey.this_rank(team, PROCESS.state(), options)
    if not team.has_comm:
        mine = mine._replace(rank=PROCESS.job.launchers_rank())
    if meeting.no_mpi:
        note = "no-mpi", f"Only this process was checked, because {meeting.no_mpi}"
        mine = mine._replace(remarks=(*mine.remarks, note))
    if options.allocate:
        with team.call("check"):
            (has_errors,) = team.on_any_rank(bool(mine.errors))
        if not has_errors:
            mine = survey.allocate(team, mine, options)
    with team.call("check"):
        reports = team.gather(mine)
    remarks = [meeting.over] if meeting.over else []
    if options.allocate and not any(each.errors for each in reports):
        remarks.append("every GPU share allocated")
    # Ranks know their node by its first rank.
    numbers = {leader: n for n, leader in enumerate(sorted({each.node for each in reports}))}
    reports = [each._replace(node=numbers[each.node]) for each in reports]
    reports = sorted(each for node in by_node(reports) for each in with_ports(node))
    return _finish(team, reports, options, remarks)


def _preview(options: Namespace) -> int:
    reports, recording = survey.preview(PROCESS.state(), options), options.recording
    borrowed = [] if recording.host or recording.has_unsized_host else ["memory"]
    has_cores = recording.topology or any(each.cpus for each in recording.status)
    if options.policy == "topology" and not has_cores:
        borrowed.append("cores")
    remarks = [f"with this host's {' and '.join(borrowed)}"] if borrowed else []
    if options.policy == "nearest" and any(each.is_pinned for each in reports):
        remarks.append("with ranks pinned to cores in order")
    return _finish(ALONE, reports, options, remarks)


def _finish(
    team: Team, reports: Sequence[RankReport], options: Namespace, remarks: list[str]
) -> int:
    """Collective. One rank prints the report, and all return the same exit status."""
    with team.call("check"):
        found, status = find(reports), 0
        if _speaks(team):
            _print(reports, found, options, remarks)
            if options.draw is not None:
                status = _draw(by_node(reports)[0], options)
        failing = ("error", "warning") if options.strict else ("error",)
        status = team.broadcast(status or int(any(each.severity in failing for each in found)))
    return _leave(team, status)


def _print(
    reports: Sequence[RankReport], found: Sequence[Finding], options: Namespace, remarks: list[str]
) -> None:
    from rankmap._cli import check_report  # only the rank that prints pays for rich

    if options.json:
        document = check_report.document(reports, found, options.simulated, bool(options.ranks))
        print(json.dumps(document))
    else:
        if options.simulated:
            remarks = ["simulated", *remarks]
        positions = (each.assignment.position for each in reports if each.assignment)
        if any(position.policy != options.policy for position in positions if position):
            remarks = [*remarks, f"cyclic, not {options.policy} (--explain says why)"]
        check_report.show(reports, found, remarks, options.explain)
    sys.stdout.flush()


def _draw(node: Sequence[RankReport], options: Namespace) -> int:
    try:
        from rankmap._cli import drawing

        drawing.draw(node, f"{node[0].host}, {options.policy} policy", options.draw)
    except (OSError, ImportError) as error:
        cause = getattr(error, "strerror", None) or error
        return complain("check", f"can't write {options.draw!r}: {cause}", 2)
    return 0


def _speaks(team: Team) -> bool:
    """Whether this process prints. Where nothing joins the ranks, the launcher's first does."""
    if team.size > 1:
        return team.rank == 0
    launcher = PROCESS.job.launcher()
    return bool(launcher and launcher.starts == "torch") or PROCESS.job.launchers_rank() == 0


def _leave(team: Team, status: int) -> int:
    if status and team.size == 1 and not _speaks(team):
        time.sleep(_GRACE_SECONDS)
    return status


def _parser() -> Parser:
    parser = Parser("check", "Show every rank's GPU and share of memory, and what is wrong.")
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON document")
    add("--explain", action="store_true", help="print each rank's reason and arithmetic")
    add("--strict", action="store_true", help="fail on warnings too")
    add("--require-gpu", action="store_true", help="fail if a rank has no GPU")
    policies = [name for name, policy in POLICIES.items() if not policy.reads_ledger]
    add("--policy", choices=policies, default="cyclic", help="how ranks get their GPUs")
    add("--gpus", type=gpu_count, default=1, metavar="N|all", help="how many each rank takes")
    add("--draw", metavar="FILE", help="draw rank 0's node, as .svg or .png")
    add("--allocate", action="store_true", help="bind, and hold every rank's whole share at once")
    add("--record", metavar="FILE", help="write rank 0's machine to FILE")
    add("--simulate", metavar="MACHINE", help="use a recording, hwloc's XML, or such as 4x80GiB")
    add("--ranks", type=int, metavar="N", help="preview a simulated job of N ranks, with no MPI")
    add("--nodes", type=int, metavar="N", help="the preview's number of nodes (default: 1)")
    return parser


def _prepare(argv: list[str], stack: ExitStack) -> Namespace:
    """Read the call, and do what needs no other rank. Until `stack` closes, its machine answers."""
    parser = _parser()
    first = PROCESS.job.launchers_rank() == 0
    with redirect_stdout(sys.stdout if first else io.StringIO()):  # --help prints once
        options = parser.parse_args(argv)
    recording = None
    if options.simulate is not None:
        recording = load(options.simulate)
    elif isinstance(named := PROCESS.state().machine, recorded.RecordedMachine):
        recording = named.recording
    machine: Machine = GuardedMachine()
    if recording:
        machine = recorded.RecordedMachine(recording, os.environ, shows_gaps=True)
    stack.enter_context(PROCESS.on(machine))
    options.cores = None
    with suppress(Exception):  # the fault comes again once the other ranks can be told of it
        options.cores = machine.cores()  # importing torch may let OpenMP pin this thread
    if options.draw is not None:
        check_picture("--draw", options.draw, first)
    options.simulated, options.recording = machine.simulated, recording
    if options.allocate and machine.simulated:
        parser.error("--allocate needs real GPUs, and this machine is simulated")
    if options.ranks is not None or options.nodes is not None:
        if not machine.simulated or options.ranks is None:
            parser.error("a preview needs both --simulate and --ranks")
        options.nodes = 1 if options.nodes is None else options.nodes
        if not 1 <= options.ranks <= MAX_RANKS:
            parser.error(f"--ranks is {options.ranks}; it must be from 1 to {MAX_RANKS:,}")
        if not 1 <= options.nodes <= options.ranks:
            parser.error(f"--nodes is {options.nodes}; it must be from 1 to the number of ranks")
    if options.record is not None and first:
        launch = None
        with suppress(LauncherError):  # the check itself reports this
            launch = PROCESS.job.locate()
        try:
            machine_file.save(recorded.record(machine, launch), options.record)
        except OSError as error:
            raise ValueError(f"can't write {options.record!r}: {error.strerror}") from None
    return options
