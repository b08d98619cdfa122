"""Reading a call of `rankmap check`, and doing the parts of it that need no other rank."""

import io
import os
import sys
from argparse import Namespace
from contextlib import redirect_stdout, suppress

from rankmap import _machine
from rankmap._cli.arguments import Parser, check_picture, gpu_count
from rankmap._cli.impatient import ImpatientMachine
from rankmap._core.errors import LauncherError
from rankmap._core.records import Launch
from rankmap._machine import machine_file, recorded
from rankmap._machine.machine import Machine
from rankmap._ranks import ALONE, job
from rankmap._rules import policies

MAX_RANKS = 1_000_000


def _parser() -> Parser:
    parser = Parser("check", "Show every rank's GPU and share of memory, and what is wrong.")
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON document")
    add("--explain", action="store_true", help="print each rank's reason and arithmetic")
    add("--strict", action="store_true", help="fail on warnings too")
    add("--require-gpu", action="store_true", help="fail if a rank has no GPU")
    add("--policy", choices=policies.POLICIES, default="cyclic", help="how ranks get their GPUs")
    add("--gpus", type=gpu_count, default=1, metavar="N|all", help="how many each rank takes")
    add("--draw", metavar="FILE", help="draw rank 0's node, as .svg or .png")
    add("--allocate", action="store_true", help="bind, and hold every rank's whole share at once")
    add("--record", metavar="FILE", help="write rank 0's machine to FILE")
    add("--simulate", metavar="MACHINE", help="use a recording, hwloc's XML, or such as 4x80GiB")
    add("--ranks", type=int, metavar="N", help="preview a simulated job of N ranks, with no MPI")
    add("--nodes", type=int, metavar="N", help="the preview's number of nodes (default: 1)")
    return parser


def prepare(argv: list[str]) -> Namespace:
    parser = _parser()
    first = job.launchers_rank() == 0
    with redirect_stdout(sys.stdout if first else io.StringIO()):  # --help prints once
        options = parser.parse_args(argv)
    recording = None
    if options.simulate is not None:
        recording = _machine.load(options.simulate)
    elif isinstance(named := _machine.current(), recorded.RecordedMachine):
        recording = named.recording
    machine: Machine = ImpatientMachine()
    if recording:
        machine = recorded.RecordedMachine(recording, os.environ, shows_gaps=True)
    _machine.overrides.append(machine)
    options.cores = None
    with suppress(Exception):  # the fault comes again once the other ranks can be told of it
        options.cores = machine.cores()  # importing torch may let OpenMP pin this thread
    if options.draw is not None:
        check_picture("--draw", options.draw, first)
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
            machine_file.save(recorded.record(machine, _launch()), options.record)
        except OSError as error:
            raise ValueError(f"can't write {options.record!r}: {error.strerror}") from None
    return options


def _launch() -> Launch | None:
    try:
        return job.locate(ALONE)
    except LauncherError:
        return None  # the check itself reports this
