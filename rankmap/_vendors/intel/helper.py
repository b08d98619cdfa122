"""Asking Sysman, in a helper process that lasts as long as this one.

Intel's driver reads the mask as its library is loaded, and zesInit loads it. In the caller that
would make a later `isolate` do nothing, and would clash with a program's ZES_ENABLE_SYSMAN=1.
"""

import atexit
import json
import marshal
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

from rankmap._core import files
from rankmap._vendors.intel.settings import BUS_ORDER, HIERARCHY, LEGACY_SYSMAN, MASK

TIMEOUT: float = 30


class SysmanError(Exception):
    pass


class _Line(NamedTuple):
    """A helper's socket. The program may close the descriptor, and get its number for a file."""

    descriptor: int
    identity: os.stat_result

    def reopen(self) -> socket.socket | None:
        with suppress(OSError):
            if os.path.samestat(os.fstat(self.descriptor), self.identity):
                return socket.socket(fileno=self.descriptor)
        return None


class Helper:
    def __init__(self, settings: Mapping[str, str]) -> None:
        """`settings` are added to the helper's environment."""
        self._settings = settings
        self._idle: list[_Line] = []
        self._lock = threading.RLock()
        self.hung = ""
        os.register_at_fork(after_in_child=self._after_fork)
        atexit.register(self.dismiss)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self.dismiss()

    def dismiss(self) -> None:
        while self._idle:
            if line := self._idle.pop().reopen():
                line.close()

    def ask(self, name: str, *arguments: object) -> Any:
        """Call a method of `sysman._Sysman`. After one timeout, every call fails at once."""
        question = f"{json.dumps([TIMEOUT + 0.5, name, *arguments])}\n".encode()
        with self._lock:
            if self.hung:
                raise SysmanError(self.hung)
            # A scheduler's signal to the whole job may have ended the last helper.
            line = self._idle.pop().reopen() if self._idle else None
            reply = self._exchange(line, question) if line else b""
            reply = reply or self._exchange(_start(self._settings), _program() + question)
        if not reply:
            raise SysmanError("the process that asks Sysman ended with no answer")
        answer, error = json.loads(reply)
        if error:
            raise SysmanError(error)
        return answer

    def _exchange(self, line: socket.socket, message: bytes) -> bytes:
        """The reply, or nothing if the helper has ended. An interrupted line is never reused."""
        reply = b""
        try:
            line.settimeout(TIMEOUT)
            line.sendall(message, socket.MSG_NOSIGNAL)
            while not reply.endswith(b"\n") and (part := line.recv(65536)):
                reply += part
        except TimeoutError:
            self.hung = f"Sysman gave no answer in {TIMEOUT} s"
            raise SysmanError(self.hung) from None
        except ConnectionError:
            pass
        finally:
            if reply.endswith(b"\n"):
                identity = os.fstat(line.fileno())
                self._idle.append(_Line(line.detach(), identity))
            else:
                line.close()
        return reply if reply.endswith(b"\n") else b""


def can_start() -> bool:
    return bool(sys.executable) and not getattr(sys, "frozen", False)


def _program() -> bytes:
    """The code is sent, since in a zipapp it is no file."""
    spec: Any = find_spec(f"{__package__}.sysman")
    return marshal.dumps(spec.loader.get_code(spec.name))


def _start(settings: Mapping[str, str]) -> socket.socket:
    if not can_start():
        raise SysmanError("this program has no Python to start a process that asks Sysman")
    unwanted = MASK, HIERARCHY, BUS_ORDER, LEGACY_SYSMAN
    env = {name: value for name, value in os.environ.items() if name not in unwanted}
    # The fork leaves the rank, and any program that it becomes, no child that it didn't start.
    run = "import marshal, os, sys; os.fork() and os._exit(0); exec(marshal.load(sys.stdin.buffer))"
    try:
        near, far = socket.socketpair()
        with near, far:
            far.setblocking(True)  # whatever socket.setdefaulttimeout says
            subprocess.run(
                [sys.executable, "-I", "-S", "-c", run],
                env={**env, **settings},
                stdin=far.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                timeout=TIMEOUT,
            )
            return socket.socket(fileno=files.above_the_streams(near.detach()))
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SysmanError(f"no process could be started to ask Sysman ({error})") from None
