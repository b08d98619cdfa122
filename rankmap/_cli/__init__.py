"""The `rankmap` command, and what its subcommands' parsers and output share."""

import argparse
import errno
import io
import os
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NoReturn, TextIO, cast

from rankmap._core.errors import byte_count
from rankmap._core.records import MIB, GpuCount
from rankmap._core.text import plain

_COMMANDS = {
    "check": "show every rank's GPU and share of memory, and what is wrong with the job",
    "exec": "start a program on its rank's GPU",
    "fit": "show which GPUs a model would be placed on",
    "report": "show what a job's memory logs say",
}


class GuardedOutput:
    """Keeps the first failure instead of raising it, so that no collective step is cut short."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()  # Python has none where the descriptor is closed
        self._is_closed = stream is None
        self.failure = ""
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

    def write(self, text: str) -> int:
        if self._is_closed and text:
            self.failure = os.strerror(errno.EBADF)
        elif not self.failure:
            self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        if not self.failure:
            self._attempt(self._stream.flush)

    def _attempt(self, action: Any, *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            self.failure = error.strerror or str(error)
            # Python flushes what is left when it exits, and would fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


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


class Parser(argparse.ArgumentParser):
    """Raises ValueError for a wrong call, so that a job can report it once."""

    def __init__(self, command: str, description: str, usage: str | None = None) -> None:
        # With abbreviations, any new flag could break a released call.
        super().__init__(f"rankmap {command}", usage, description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def gpu_count(text: str) -> GpuCount:
    """The type of --gpus."""
    if text != "all" and not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number from 0 up nor 'all'")
    return "all" if text == "all" else int(text)


def size_in(flag: str, text: str) -> int:
    """A size from the command line, where a scheduler's users may mean megabytes by a number."""
    bare = re.fullmatch(r"[0-9]{1,18}(\.[0-9]*)?", text.strip())
    if bare and 0 < float(bare[0]) < MIB:
        raise ValueError(
            f"{flag} is {bare[0]}, which as a number of bytes is under 1 MiB.\nAdd a unit, as in "
            f"{bare[0]}MiB or {bare[0]}GiB."
        )
    return byte_count(flag, text)


def check_picture(flag: str, path: str, draws: bool = True) -> None:
    if not path.lower().endswith((".svg", ".png")):
        raise ValueError(f"{flag} is {path!r}; the name must end in .svg or .png")
    if draws and not find_spec("matplotlib"):
        raise ValueError(f"{flag} needs matplotlib.\nInstall rankmap with its plot extra.")


def complain(command: str, problem: object, status: int) -> int:
    """Print a problem on standard error, and return the exit status."""
    text = "\n".join(map(plain, str(problem).split("\n")))
    sys.stderr.write(f"rankmap {command}: {text}\n")
    sys.stderr.flush()
    return status
