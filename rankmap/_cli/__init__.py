"""The `rankmap` command."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from typing import TextIO, cast

from rankmap._cli.stdout import GuardedOutput

_COMMANDS = {
    "check": "show every rank's GPU and share of memory, and what is wrong with the job",
    "exec": "start a program on its rank's GPU",
    "fit": "show which GPUs a model would be placed on",
    "report": "show what a job's memory logs say",
}


def main(argv: Sequence[str] | None = None) -> int:
    output = GuardedOutput(sys.stdout)
    with redirect_stdout(cast(TextIO, output)):
        try:
            status = _run(*(sys.argv[1:] if argv is None else argv))
        except SystemExit as ending:  # argparse's, after --help
            if ending.code:
                raise
            status = 0
        output.flush()
    if output.failure:
        print(f"rankmap: can't write to standard output: {output.failure}", file=sys.stderr)
        return status or 1
    return status


def _run(name: str = "", *arguments: str) -> int:
    if name in _COMMANDS:
        # Only the chosen command is imported: exec stands in the way of every rank's start.
        return int(import_module(f"rankmap._cli.{name}").main(list(arguments)))
    usage = "usage: rankmap COMMAND [--help]\n\n" + "\n".join(
        f"  {known:6} {purpose}" for known, purpose in _COMMANDS.items()
    )
    if name in ("-h", "--help"):
        print(usage)
        return 0
    problem = f"{name!r} is not a command" if name else "a command is needed"
    print(f"rankmap: {problem}.\n{usage}", file=sys.stderr)
    return 2
