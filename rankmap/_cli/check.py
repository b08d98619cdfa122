"""`rankmap check`: every rank's GPU and share of memory, and what is wrong with the job."""

import io
import json
import os
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from rankmap import _machine, _mpi
from rankmap._cli import survey
from rankmap._cli.arguments import Parser, complain
from rankmap._errors import LauncherError, RankmapError
from rankmap._probe import machine_file, recorded
from rankmap._rules import findings, launchers, policies
from rankmap._rules.findings import Survey
from rankmap._text import host_name

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

MAX_RANKS = 1_000_000
# A launcher ends the job when its first process fails, which must not be before rank 0 has spoken.
_GRACE_SECONDS = 3


def main(argv: list[str]) -> int:
    options, wrong = None, ""
    try:
        options = _prepare(argv)
    except (ValueError, RankmapError) as error:
        wrong = str(error)
    if options and options.ranks:
        return _preview(options)
    comm = None
    try:
        if _needs_mpi(options):
            comm = _start_mpi()
    except LauncherError as error:
        if options:
            failed = Survey(0, host_name(), 0, None, errors=(survey.as_finding(error),))
            return _finish(_mpi.ALONE, [failed], options, [])
    team = _mpi.team_of(comm)
    try:
        with team.call("check"):
            wrong = team.first_complaint(wrong)
            if not options or wrong:
                raise ValueError(wrong)
            team.require_same(policy=options.policy, allocate=options.allocate)
    except ValueError as error:  # raised on every rank
        with team.call("check"):
            if _speaks(team):
                complain("check", error, 2)
        return _leave(team, 2)
    try:
        return _run(comm, options)
    except Exception:
        if comm is not None and team.size > 1:
            # Nothing expected comes here, and the other ranks may be waiting for this one.
            traceback.print_exc()
            comm.Abort(1)
        raise


def _parser() -> Parser:
    parser = Parser("check", "Show every rank's GPU and share of memory, and what is wrong.")
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON document")
    add("--explain", action="store_true", help="print each rank's reason and arithmetic")
    add("--strict", action="store_true", help="fail on warnings too")
    add("--require-gpu", action="store_true", help="fail if a rank has no GPU")
    add("--policy", choices=policies.POLICIES, default="cyclic", help="how ranks get their GPUs")
    add("--allocate", action="store_true", help="bind, and hold every rank's whole share at once")
    add("--record", metavar="FILE", help="write rank 0's machine to FILE")
    add("--simulate", metavar="MACHINE", help="use a recorded file, or a shorthand such as 4x80GiB")
    add("--ranks", type=int, metavar="N", help="preview a simulated job of N ranks, with no MPI")
    add("--nodes", type=int, metavar="N", help="the preview's number of nodes (default: 1)")
    return parser


def _prepare(argv: list[str]) -> Namespace:
    """Parse the call, and do the parts of it that need no MPI."""
    parser = _parser()
    first = launchers.job_rank(os.environ) == 0
    with redirect_stdout(sys.stdout if first else io.StringIO()):  # --help prints once
        options = parser.parse_args(argv)
    if options.simulate is not None:
        recording = _machine.load(options.simulate)
        _machine.simulations.append(recorded.RecordedMachine(recording, os.environ))
    machine = _machine.current()
    options.simulated = machine.simulated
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
        try:
            machine_file.save(recorded.record(machine), options.record)
        except OSError as error:
            raise ValueError(f"can't write {options.record!r}: {error.strerror}") from None
    return options


def _needs_mpi(options: Namespace | None) -> bool:
    launcher = launchers.innermost(os.environ)
    if launcher or "PMI_SIZE" in os.environ or "PMIX_RANK" in os.environ:
        return not launcher or launcher.starts != "torch"
    return options is not None and not options.simulated


def _start_mpi() -> "Intracomm":
    try:
        import mpi4py

        mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
        from mpi4py import MPI
    except (ImportError, RuntimeError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise LauncherError(
            f"mpi4py finds no MPI library ({cause}).\nLoad the site's MPI module, set "
            "MPI4PY_LIBMPI, or install the mpich extra."
        ) from None
    if not MPI.Is_initialized():
        launchers.check_library(os.environ, MPI.Get_library_version())
        MPI.Init()
    return MPI.COMM_WORLD


def _run(comm: "Intracomm | None", options: Namespace) -> int:
    team = _mpi.team_of(comm)
    mine = survey.this_rank(team, _machine.current(), options.policy, options.require_gpu)
    remarks = []
    if comm is not None:
        name, version = sys.modules["mpi4py.MPI"].get_vendor()
        remarks.append(f"{name} {version[0]}.{version[1]}")
    else:
        mine = mine._replace(rank=launchers.job_rank(os.environ))
    if options.allocate:
        with team.call("check"):
            sound = team.lowest([not mine.errors])[0]
        if sound:
            mine = survey.allocate(comm, mine, options.policy)
    with team.call("check"):
        surveys = team.gather(mine)
    if options.allocate and not any(each.errors for each in surveys):
        remarks.append("every GPU share allocated")
    # Ranks know their node by its first rank.
    numbers = {leader: n for n, leader in enumerate(sorted({each.node for each in surveys}))}
    surveys = [each._replace(node=numbers[each.node]) for each in surveys]
    return _finish(team, surveys, options, remarks)


def _preview(options: Namespace) -> int:
    machine = _machine.current()
    surveys = survey.preview(
        machine, options.ranks, options.nodes, options.policy, options.require_gpu
    )
    own_host = machine.host()[0].key == "ram"
    return _finish(_mpi.ALONE, surveys, options, ["with this host's memory"] if own_host else [])


def _finish(
    team: _mpi.Team, surveys: Sequence[Survey], options: Namespace, remarks: list[str]
) -> int:
    with team.call("check"):
        found = findings.find(surveys)
        if _speaks(team):
            from rankmap._cli import report  # only the rank that prints pays for rich

            if options.json:
                document = report.document(surveys, found, options.simulated, bool(options.ranks))
                print(json.dumps(document))
            else:
                marks = ["simulated"] if options.simulated else []
                report.show(surveys, found, [*marks, *remarks], options.explain)
            sys.stdout.flush()
        failing = ("error", "warning") if options.strict else ("error",)
        status = team.broadcast(int(any(finding.severity in failing for finding in found)))
    return _leave(team, status)


def _speaks(team: _mpi.Team) -> bool:
    """Whether this process prints. Where MPI doesn't join the ranks, the launcher's first does."""
    if team.size > 1:
        return team.rank == 0
    launcher = launchers.innermost(os.environ)
    return bool(launcher and launcher.starts == "torch") or launchers.job_rank(os.environ) == 0


def _leave(team: _mpi.Team, status: int) -> int:
    if status and team.size == 1 and not _speaks(team):
        time.sleep(_GRACE_SECONDS)
    return status
