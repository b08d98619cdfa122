"""Keeping the files from before a dry run as they are.

A step's results are fake and its checkpoints are never written, so it mustn't overwrite, move or
delete real ones, as a loop does that keeps only its newest checkpoint. Files that it makes itself
are real, since libraries read back what they write.
"""

import os
import stat
import time
from collections.abc import Callable
from functools import partial
from typing import Any


def replacements() -> dict[str, Callable[..., Any]]:
    """For a run that starts now. Each gets the original function as its first argument."""
    start = time.time_ns()
    table: dict[str, Callable[..., Any]] = {}
    table |= dict.fromkeys(["builtins:open", "io:open"], partial(_open, start))
    table |= dict.fromkeys(["os:remove", "os:unlink", "shutil:rmtree"], partial(_delete, start))
    table |= dict.fromkeys(["os:rename", "os:replace", "shutil:move"], partial(_move, start))
    return table


def _is_older(start: int, path: Any) -> bool:
    """Whether a file, or any in a folder, has contents from before the start."""
    try:
        status = os.stat(path)
    except OSError:
        return False
    if stat.S_ISDIR(status.st_mode):
        names = (os.path.join(folder, each) for folder, _, own in os.walk(path) for each in own)
        return any(_is_older(start, name) for name in names)
    return stat.S_ISREG(status.st_mode) and status.st_size > 0 and status.st_mtime_ns <= start


def _open(start: int, open: Any, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    is_named = isinstance(file, str | bytes | os.PathLike)
    if is_named and set(mode) & set("wa") and os.path.isfile(file) and _is_older(start, file):
        file = os.devnull
    return open(file, mode, *args, **kwargs)


def _delete(start: int, delete: Any, /, path: Any, *args: Any, **kwargs: Any) -> None:
    """A path that isn't there may be that of a checkpoint which was never written."""
    is_inside_rmtree = kwargs.get("dir_fd") is not None
    if is_inside_rmtree or (os.path.lexists(path) and not _is_older(start, path)):
        delete(path, *args, **kwargs)


def _move(start: int, move: Any, /, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
    if os.path.lexists(src) and not _is_older(start, src) and not _is_older(start, dst):
        return move(src, dst, *args, **kwargs)
    return None
