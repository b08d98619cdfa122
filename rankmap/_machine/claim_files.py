"""Where a node's claims are kept. docs/claims.md gives the format.

Each is a file straight in a sticky folder, so no user can remove another's, and nothing is ever
opened for writing unless this process has just made it.
"""

import atexit
import fcntl
import json
import os
import re
import stat
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

from rankmap._core import files, processes
from rankmap._core.records import MOST_BYTES, Claim

FOLDER = "/dev/shm"
_PREFIX = "rankmap-claim-"
_NAME = re.compile(rf"{_PREFIX}(([0-9]{{1,20}})-([0-9]{{1,9}})-([0-9]{{1,20}}))-[0-9a-f]{{8}}")
_MOST_FILES, _LONGEST = 8192, 1 << 17
_FLOCK = "hhqqi4x"  # struct flock

# Closing any descriptor of a file drops this process's lock on it, so its own are never closed.
_own: dict[str, int] = {}
_empty_at = 0  # the folder's time of change, when it last had no claims


@cache
def _token_of(pid: int) -> str:
    namespace, me = 0, processes.look(pid)
    with suppress(OSError):
        namespace = os.stat("/proc/self/ns/pid").st_ino
    return f"{namespace}-{pid}-{me.born if me else 0}"


def own_token() -> str:
    """What tells this process from all others, also after it has become another program."""
    return _token_of(os.getpid())


def folder_key() -> str:
    """The same for all the processes that have this folder."""
    boot = files.read("/proc/sys/kernel/random/boot_id") or os.uname().nodename
    try:
        return f"{boot} {os.stat(FOLDER).st_dev}"
    except OSError:
        return ""


@contextmanager
def _folder() -> Iterator[int]:
    descriptor = os.open(FOLDER, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _names(folder: int) -> list[str]:
    return sorted(name for name in os.listdir(folder) if name.startswith(_PREFIX))[:_MOST_FILES]


def read() -> list[Claim]:
    """The claims of the processes that are alive."""
    global _empty_at
    try:
        # If the folder is listed every time, a repeat budget misses the benchmark's goal.
        if (changed := os.stat(FOLDER).st_ctime_ns) == _empty_at:
            return []
        is_settled = time.time_ns() - changed > 50_000_000  # the kernel's clock for files is coarse
        with _folder() as folder:
            names = _names(folder)
            _empty_at = changed if is_settled and not names else 0
            return [claim for name in names if (claim := _read(folder, name))]
    except OSError:
        return []


def _read(folder: int, name: str) -> Claim | None:
    if not (found := _NAME.fullmatch(name)):
        return None
    is_own = found[1] == own_token()
    try:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        file = _own[name] if is_own and name in _own else os.open(name, flags, dir_fd=folder)
    except OSError:
        return None
    try:
        status = os.fstat(file)
        if not stat.S_ISREG(status.st_mode) or (is_own and status.st_uid != os.geteuid()):
            return None
        pid = os.getpid() if is_own else _holder(file, found, status.st_uid)
        if pid is None:
            return None
        return _parse(json.loads(os.pread(file, _LONGEST, 0)), name, found[1], pid, status.st_uid)
    except (OSError, ValueError, RecursionError):
        return None
    finally:
        if is_own:
            _own.setdefault(name, file)
        else:
            os.close(file)


def _holder(file: int, name: "re.Match[str]", uid: int) -> int | None:
    """The claimant's pid, or 0 if it has none in this namespace. None if it has ended.

    A POSIX lock shows across containers and users, and isn't passed on by fork. The pid and the
    time of birth cover a program that closes descriptors which it didn't open.
    """
    asked = struct.pack(_FLOCK, fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0)
    kind, _, _, _, pid = struct.unpack(_FLOCK, fcntl.fcntl(file, fcntl.F_GETLK, asked))
    if kind == fcntl.F_WRLCK:
        return max(0, int(pid))
    is_here = name[2] == own_token().partition("-")[0]
    with suppress(OSError):
        if is_here and processes.is_running(int(name[3]), int(name[4])):
            return int(name[3]) if os.stat(f"/proc/{name[3]}").st_uid == uid else None
    return None


def _parse(fields: Any, name: str, token: str, pid: int, uid: int) -> Claim | None:
    kinds = {"version": int, "kind": str, "levels": dict, "job": str, "local_rank": int}
    if not isinstance(fields, dict) or any(type(fields.get(k)) is not t for k, t in kinds.items()):
        return None
    levels = fields["levels"]
    if fields["version"] != 1 or not all(
        type(level) is int and 0 <= level < MOST_BYTES >> 14 for level in levels.values()
    ):
        return None
    return Claim(fields["kind"], levels, fields["job"], fields["local_rank"], name, token, pid, uid)


def publish(kind: str, levels: Mapping[str, int], job: str, local_rank: int, mark: str) -> str:
    """Return the claim's name, which ends in the 8 hex digits of `mark`. It may raise OSError."""
    fields = {"version": 1, "kind": kind, "levels": levels, "job": job, "local_rank": local_rank}
    name, data = f"{_PREFIX}{own_token()}-{mark}", json.dumps(fields).encode()
    with _folder() as folder:
        _sweep(folder)
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        file = _own[name] = os.open(name, flags, 0o644, dir_fd=folder)
    try:
        file = _own[name] = files.above_the_streams(file)
        os.fchmod(file, 0o644)
        os.set_inheritable(file, True)
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.write(file, data) < len(data):
            raise OSError(f"{FOLDER} is full")
    except BaseException:
        withdraw(name)
        raise
    return name


def withdraw(name: str) -> None:
    if name.startswith(f"{_PREFIX}{own_token()}-"):  # a forked child leaves its parent's alone
        with suppress(OSError), _folder() as folder:
            os.unlink(name, dir_fd=folder)
        with suppress(KeyError, OSError):
            os.close(_own.pop(name))


@atexit.register
def _withdraw_all() -> None:
    for name in list(_own):
        withdraw(name)


def _sweep(folder: int) -> None:
    """Remove the files that this user's dead processes have left."""
    for name in filter(_NAME.fullmatch, _names(folder)):
        with suppress(OSError):
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
            is_ours = status.st_uid == os.geteuid() and stat.S_ISREG(status.st_mode)
            is_old = time.time() - status.st_mtime > 10  # a new one may not be locked yet
            if is_ours and is_old and not _is_held(folder, name):
                os.unlink(name, dir_fd=folder)


def _is_held(folder: int, name: str) -> bool:
    found = _NAME.fullmatch(name)
    if not found or found[1] == own_token():
        return True
    file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        return _holder(file, found, os.geteuid()) is not None
    finally:
        os.close(file)


def lock(held: ExitStack) -> bool:
    """Lock the folder itself until `held` closes. Any user can, and it needs no file.

    False only if another process has the lock.
    """
    try:
        folder = os.open(FOLDER, os.O_RDONLY | os.O_DIRECTORY)
        held.callback(os.close, folder)
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    held.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # a child that is forked meanwhile shares it
    return True
