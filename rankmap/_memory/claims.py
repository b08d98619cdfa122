"""A node's claims, and the folder in which they are kept. docs/claims.md gives the format.

Each is a file straight in a sticky folder, so no user can remove another's, and nothing is ever
opened for writing unless this process has just made it.
"""

import atexit
import fcntl
import json
import os
import pwd
import re
import stat
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from rankmap._core import files, processes
from rankmap._core.fields import Field
from rankmap._core.records import MOST_BYTES
from rankmap._core.text import host_name, plain

FOLDER = "/dev/shm"
_PREFIX = "rankmap-claim-"
_TOKEN = "(?P<namespace>[0-9]{1,20})-(?P<pid>[0-9]{1,9})-(?P<born>[0-9]{1,20})"
_NAME = re.compile(f"{_PREFIX}(?P<token>{_TOKEN})-[0-9a-f]{{8}}")
_OPEN = " open"  # in a file, this follows the kind of a claim that names no need
_MOST_FILES, _LONGEST = 8192, 1 << 17
_HIGHEST_LEVEL = MOST_BYTES >> 14
_FLOCK = "hhqqi4x"  # struct flock
_READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


class Claim(NamedTuple):
    """A live process's word that it is on some GPUs."""

    kind: str  # the ledger's BIND, WRAPPER or MODEL
    is_open: bool  # it names no need
    levels: Mapping[str, int]  # by UUID, what the process may hold in all, with its context
    job: str  # "" for a lone process
    local_rank: int
    # The rest comes from its file.
    name: str = ""
    token: str = ""  # the same for all of a process's claims
    pid: int = 0  # 0 if it has none in this namespace
    uid: int = 0


def who(pid: int, uid: int | None = None) -> str:
    """Such as `pid 4187 (python, user ada)`."""
    words = [name] if pid and (name := processes.name_of(pid)) else []
    if uid is not None and uid != os.geteuid():
        try:
            words.append(f"user {pwd.getpwuid(uid).pw_name}")
        except KeyError:
            words.append(f"user {uid}")
    process = f"pid {pid}" if pid else "a process in another container"
    return plain(f"{process} ({', '.join(words)})" if words else process)


class Claims:
    """The claims of a simulated machine, which neither makes nor sees one."""

    def key(self) -> str:
        """The same for all the processes that see the same claims, or "" if there is no folder."""
        return ""

    def read(self) -> list[Claim]:
        """The claims of the processes that are alive."""
        return []

    def own(self) -> list[Claim]:
        return [claim for claim in self.read() if claim.pid == os.getpid()]

    def publish(self, claim: Claim, mark: str, undo: ExitStack) -> None:
        """Make a claim whose name ends in the 8 hex digits of `mark`. It may raise OSError."""

    def withdraw(self, name: str) -> None:
        """End one of this process's claims."""


class ClaimFolder(Claims):
    def __init__(self) -> None:
        # Closing any descriptor of a file drops this process's lock on it, so its own stay open.
        self._files: dict[str, int] = {}
        atexit.register(self._withdraw_all)

    def key(self) -> str:
        boot = files.read("/proc/sys/kernel/random/boot_id") or host_name()
        try:
            return f"{boot} {os.stat(FOLDER).st_dev}"
        except OSError:
            return ""

    def read(self) -> list[Claim]:
        try:
            with _folder() as folder:
                names = _names(folder)
                token = _own_token() if names else ""
                return [claim for name in names if (claim := self._read(folder, name, token))]
        except OSError:
            return []

    def _read(self, folder: int, name: re.Match[str], own_token: str) -> Claim | None:
        """None for a file that is damaged, or whose process has ended."""
        is_own = name["token"] == own_token
        with suppress(OSError, ValueError, RecursionError), ExitStack() as opened:
            if is_own and name[0] in self._files:
                file = self._files[name[0]]
            else:
                file = os.open(name[0], _READING, dir_fd=folder)
                if is_own:  # the process made it before it became this program
                    self._files[name[0]] = file
                else:
                    opened.callback(os.close, file)
            status = os.fstat(file)
            if not stat.S_ISREG(status.st_mode) or (is_own and status.st_uid != os.geteuid()):
                return None
            namespace = own_token.partition("-")[0]
            pid = os.getpid() if is_own else _holder(file, name, status.st_uid, namespace)
            if pid is not None:
                claim = _parse(Field(json.loads(os.pread(file, _LONGEST, 0))))
                return claim._replace(name=name[0], token=name["token"], pid=pid, uid=status.st_uid)
        return None

    def publish(self, claim: Claim, mark: str, undo: ExitStack) -> None:
        kind = claim.kind + _OPEN if claim.is_open else claim.kind
        fields = {"version": 1, "kind": kind, "levels": claim.levels, "job": claim.job}
        data = json.dumps({**fields, "local_rank": claim.local_rank}).encode()
        name = f"{_PREFIX}{_own_token()}-{mark}"
        with _folder() as folder:
            _sweep(folder)
            file = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder)
        undo.callback(self.withdraw, name)
        file = self._files[name] = files.above_the_streams(file)
        os.fchmod(file, 0o644)
        os.set_inheritable(file, True)
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.write(file, data) < len(data):
            raise OSError(f"{FOLDER} is full")

    def withdraw(self, name: str) -> None:
        if name.startswith(f"{_PREFIX}{_own_token()}-"):  # a forked child leaves its parent's alone
            with suppress(OSError), _folder() as folder:
                os.unlink(name, dir_fd=folder)
            with suppress(KeyError, OSError):
                os.close(self._files.pop(name))

    def _withdraw_all(self) -> None:
        for name in list(self._files):
            self.withdraw(name)


def _own_token() -> str:
    """What tells this process from all others, also after it has become another program."""
    namespace, life = 0, processes.life_of(os.getpid())
    with suppress(OSError):
        namespace = os.stat("/proc/self/ns/pid").st_ino
    return f"{namespace}-{os.getpid()}-{life.born if life else 0}"


@contextmanager
def _folder() -> Iterator[int]:
    descriptor = os.open(FOLDER, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _names(folder: int) -> list[re.Match[str]]:
    return list(filter(None, map(_NAME.fullmatch, sorted(os.listdir(folder)))))[:_MOST_FILES]


def _holder(file: int, name: "re.Match[str]", uid: int, namespace: str) -> int | None:
    """The claimant's pid, or 0 if it has none in this namespace. None if it has ended.

    A POSIX lock shows across containers and users, and isn't passed on by fork. The pid and the
    time of birth cover a program that closes descriptors which it didn't open.
    """
    import psutil

    asked = struct.pack(_FLOCK, fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0)
    kind, _, _, _, pid = struct.unpack(_FLOCK, fcntl.fcntl(file, fcntl.F_GETLK, asked))
    if kind == fcntl.F_WRLCK:
        return max(0, int(pid))
    pid, born = int(name["pid"]), int(name["born"])
    with suppress(psutil.Error):
        if name["namespace"] == namespace and processes.is_running(pid, born):
            return pid if psutil.Process(pid).uids().effective == uid else None
    return None


def _parse(document: Field) -> Claim:
    document["version"].number(least=1, most=1)
    kind, levels = document["kind"].name(), document["levels"].entries()
    return Claim(
        kind.removesuffix(_OPEN),
        kind.endswith(_OPEN),
        {uuid: level.number(_HIGHEST_LEVEL) for uuid, level in levels.items()},
        document["job"].name(),
        document["local_rank"].number(least=-1),
    )


def _sweep(folder: int) -> None:
    """Remove the files that this user's dead processes have left."""
    own_token = _own_token()
    for name in _names(folder):
        with suppress(OSError), ExitStack() as opened:
            status = os.stat(name[0], dir_fd=folder, follow_symlinks=False)
            is_ours = status.st_uid == os.geteuid() and stat.S_ISREG(status.st_mode)
            is_old = time.time() - status.st_mtime > 10  # a new one may not be locked yet
            if is_ours and is_old and name["token"] != own_token:
                file = os.open(name[0], _READING, dir_fd=folder)
                opened.callback(os.close, file)
                if _holder(file, name, os.geteuid(), own_token.partition("-")[0]) is None:
                    os.unlink(name[0], dir_fd=folder)


def lock(held: ExitStack) -> bool:
    """Lock the folder itself until `held` closes. Any user can, and it needs no file.

    False only if another process has the lock.
    """
    try:
        folder = held.enter_context(_folder())
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    held.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # a child that is forked meanwhile shares it
    return True
