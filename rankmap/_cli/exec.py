"""`rankmap exec`: narrow the mask to this rank's GPU, then become the program."""

import errno
import os
import signal
import sys
from argparse import REMAINDER, Namespace
from collections.abc import Mapping
from contextlib import ExitStack
from typing import NoReturn

from rankmap import _frameworks, _machine, _ranks
from rankmap._binding.binding import Binding, isolation, limits_of
from rankmap._binding.planning import plan_own_part, with_its_cores
from rankmap._cli.arguments import Parser, complain, gpu_count
from rankmap._core import files
from rankmap._core.errors import RankmapError, byte_count
from rankmap._core.records import Assignment, Launch
from rankmap._core.text import plain, ranges
from rankmap._machine.machine import Machine, update
from rankmap._ranks import job

_BYTES = "RANKMAP_DEVICE_BYTES"


def main(argv: list[str]) -> int:
    parser = Parser(
        "exec",
        "Start a program that sees only its rank's GPU.",
        "%(prog)s [OPTIONS] -- PROGRAM [ARGS...]",
    )
    parser.add_argument(
        "--policy",
        choices=("cyclic", "block", "topology", "freest"),
        default="cyclic",
        help="how ranks get their GPUs; topology also gives them cores, and sets up OpenMP",
    )
    parser.add_argument("--gpus", type=gpu_count, default=1, metavar="N|all", help="for each rank")
    parser.add_argument("--nic", action="store_true", help="with topology, use the nearest port")
    parser.add_argument("--pin-cpus", action="store_true", help="pin to cores near the GPU")
    parser.add_argument(
        "--limit-memory",
        action="store_true",
        help=f"export the rank's share as {_BYTES}, and as CuPy's, JAX's and torch's caps",
    )
    parser.add_argument("--need", metavar="SIZE", help="claim that much on each GPU, such as 20GiB")
    parser.add_argument("--wait", type=float, default=0, metavar="SECONDS", help="for the room")
    parser.add_argument("--log", metavar="DIR", help="log memory there, for rankmap report")
    parser.add_argument("--dry-run", action="store_true", help="print what would run, and stop")
    parser.add_argument("program", nargs=REMAINDER, help="the program and its arguments")
    try:
        options = parser.parse_args(argv)
        command = options.program[options.program[:1] == ["--"] :]
        if not command or not command[0]:
            parser.error("a program is needed after --")
        if options.nic and options.policy != "topology":
            parser.error("--nic needs --policy topology")
        if options.log == "":
            parser.error("--log needs a folder")
        machine, launch = _machine.current(), job.locate(_ranks.ALONE)
        mine = plan_own_part(
            _ranks.ALONE,
            machine,
            launch,
            options.policy,
            wants_cores=options.pin_cpus,
            gpus=options.gpus,
        )
        if options.need is not None or options.wait or options.policy == "freest":
            mine = _with_room(machine, launch, mine, options)
        settings = dict(isolation(machine, mine, launch))
        if options.policy == "topology":
            settings |= _placement(mine, options.nic)
        if options.limit_memory:
            settings |= _caps(machine, launch, mine, command[0])
        if options.dry_run:
            cores = frozenset() if machine.simulated or options.policy == "topology" else mine.cores
            sys.stdout.write(_as_shell(settings, cores, command, mine.reason))
            return 0
        Binding(machine, mine).pin()
    except (ValueError, RankmapError) as error:
        return complain("exec", error, 2 if isinstance(error, ValueError) else 1)
    except KeyboardInterrupt:
        return complain("exec", "interrupted", 130)

    if options.log is not None:
        from rankmap._watch import log, place

        log.Log(options.log, place.look(machine, mine), machine.simulated, is_wrapper=True)
    # Python sets LC_CTYPE in its own environment where the locale is C.
    env = files.environment("self") or dict(os.environ)
    update(env, settings)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        _become(command, env)
    except OSError as error:
        missing = isinstance(error, FileNotFoundError | NotADirectoryError)
        cause = "not found" if missing else error.strerror
        return complain("exec", f"{plain(command[0])}: {cause}", 127 if missing else 126)


def _with_room(
    machine: Machine, launch: Launch, mine: Assignment, options: Namespace
) -> Assignment:
    """A dry run neither claims nor waits."""
    from rankmap._binding import needs, tenants

    need = None if options.need is None else byte_count("--need", options.need)
    wait, chooses = needs.seconds("--wait", options.wait), options.policy == "freest"
    ask = needs.Ask(mine, need, chooses and bool(mine.gpu), 0 if options.dry_run else wait)
    kind = None if options.dry_run else tenants.WRAPPER
    mine = needs.secure(_ranks.ALONE, machine, launch, ask, kind, ExitStack())
    return (
        with_its_cores(_ranks.ALONE, machine, launch, mine, options.pin_cpus) if chooses else mine
    )


def _caps(machine: Machine, launch: Launch, mine: Assignment, program: str) -> dict[str, str]:
    """A variable holds for all of a rank's GPUs, so it has the least of their shares."""
    from rankmap import _budget

    shares = _budget.agree_on_shares(_ranks.ALONE, machine, launch, mine).of_devices
    own = [byte_count(_BYTES, value)] if (value := os.environ.get(_BYTES)) else []
    shares = [min([share, *own]) for share in shares]
    settings = {_BYTES: str(min(shares))}
    if mine.gpu:
        limits = limits_of(machine, mine, shares)
        for adapter in _frameworks.adapters():
            settings |= adapter.exported(limits, os.environ, program)
    return settings


def _placement(mine: Assignment, nic: bool) -> dict[str, str]:
    """The settings for a rank's cores and port, less those that the user has made."""
    from rankmap._rules import ports

    settings = {"OMP_NUM_THREADS": str(mine.whole_cores)}
    # OMP_PLACES would outrank the runtimes' own variables.
    if not {"GOMP_CPU_AFFINITY", "KMP_AFFINITY"} & set(os.environ):
        settings |= {"OMP_PLACES": "cores", "OMP_PROC_BIND": "spread"}
    if nic and mine.port:
        settings[ports.VARIABLES[mine.port.fabric]] = mine.port.handle
    return {name: value for name, value in settings.items() if name not in os.environ}


def _become(command: list[str], env: Mapping[str, str]) -> NoReturn:
    """As C's execvp, which unlike Python's gives a script with no #! to the shell."""
    name, faults = command[0], []
    for path in [name] if "/" in name else [os.path.join(d, name) for d in os.get_exec_path(env)]:
        try:
            os.execve(path, command, env)
        except OSError as error:
            if error.errno == errno.ENOEXEC:
                os.execve("/bin/sh", ["/bin/sh", path, *command[1:]], env)
            faults.append(error)
    raise next((f for f in faults if f.errno not in (errno.ENOENT, errno.ENOTDIR)), faults[-1])


def _as_shell(
    settings: Mapping[str, str | None], cores: frozenset[int], command: list[str], reason: str
) -> str:
    import shlex

    words = ["env"]
    for name, value in settings.items():
        if value is None and name in os.environ:
            words += ["-u", name]
    words += [f"{name}={value}" for name, value in settings.items() if value is not None]
    pinned = f"; pinned to cores {ranges(cores, most=len(cores))}" if cores else ""
    return plain(f"{shlex.join([*words, *command])}  # {reason}{pinned}") + "\n"
