"""The `rankmap` command."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

_COMMANDS = {
    "check": "show every rank's GPU and share of memory, and what is wrong with the job",
    "exec": "start a program on its rank's GPU",
    "fit": "show which GPUs a model would be placed on",
}


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = list(sys.argv[1:] if argv is None else argv) or [""]
    if name in _COMMANDS:
        # Only the chosen command is imported: exec stands in the way of every rank's start.
        command = import_module(f"rankmap._cli.{name}")
        try:
            return int(command.main(rest))
        except BrokenPipeError:  # as under `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
    usage = "usage: rankmap COMMAND [--help]\n\n" + "\n".join(
        f"  {known:6} {purpose}" for known, purpose in _COMMANDS.items()
    )
    if name in ("-h", "--help"):
        print(usage)
        return 0
    problem = f"{name!r} is not a command" if name else "a command is needed"
    print(f"rankmap: {problem}.\n{usage}", file=sys.stderr)
    return 2
