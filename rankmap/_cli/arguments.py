"""What the commands' parsers share."""

import argparse
import sys
from importlib.util import find_spec
from typing import NoReturn

from rankmap._core.records import GpuCount
from rankmap._core.text import plain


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
