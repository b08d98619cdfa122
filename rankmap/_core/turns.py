"""Taking turns on a node, with no file and no daemon."""

import os
import socket
import time
from contextlib import suppress


class Turn:
    """A name in Linux's abstract socket namespace, which is free again once its holder is gone."""

    def __init__(self, name: str) -> None:
        self._name = f"\0rankmap-{os.getuid()}-{name}"
        self._socket: socket.socket | None = None

    def take(self, seconds: float = 0) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            with suppress(OSError):
                self._socket = self._socket or socket.socket(socket.AF_UNIX)
                self._socket.bind(self._name)
                return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.005)

    def give_back(self) -> None:
        if self._socket:
            self._socket.close()
