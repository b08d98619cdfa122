"""Word of a failure through torch's store, since srun or another node's torchrun may wait."""

import atexit
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from rankmap._core.children import OwnThread
from rankmap._job.store_server import own_connections, tcp_store_under
from rankmap._watch import ending

_POLL_SECONDS = 0.5
# At exit: how long a store may take to answer, and how long the listener may then take to end.
_ANSWER_SECONDS, _LONGEST_SECONDS = 2, 30


class Alarm:
    """A thread listens for the word. It must be gone before Python exits.

    Python ends a daemon thread when that next wants the GIL, by unwinding its stack, and inside one
    of torch's calls that aborts the process. No call to a store has a timeout that holds while the
    server is stalled, so at exit the listener's connection is cut if need be.
    """

    def __init__(self) -> None:
        self._key = f"rankmap/failed/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._store = sys.modules["torch.distributed"].distributed_c10d._get_default_store()
        self._connections: set[Any] = set()  # the listener's
        self._is_over = threading.Event()
        self._listener = OwnThread(target=self._listen, daemon=True, name="rankmap watch")
        atexit.register(self._see_the_listener_out)
        self._listener.start()

    def _listen(self) -> None:
        store = None
        with suppress(Exception):  # the rank that served the store has finished
            while not self._is_over.wait(_POLL_SECONDS):
                if store is None:
                    store = self._connect()
                if store.check([self._key]) and not self._is_over.wait(0.2):
                    ending.die_within(2)
                    ending.flush()
                    ending.leave(1)

    def _connect(self) -> Any:
        """On the program's own connection, a call that waits would hold ours up."""
        if not hasattr(self._store, "clone"):
            return self._store
        server = tcp_store_under(self._store)
        if server is None:
            return self._store.clone()
        # If the server has gone, torch would go on trying for the store's whole timeout.
        with suppress(TimeoutError):
            socket.create_connection((server.host, server.port), _ANSWER_SECONDS).close()
        before = _connections_to(server.port)
        store = self._store.clone()
        self._connections = _connections_to(server.port) - before
        return store

    def stop(self) -> None:
        """The program doesn't wait here for a store that is slow."""
        self._is_over.set()
        self._listener.join(0.1)
        if not self._listener.is_alive():
            atexit.unregister(self._see_the_listener_out)

    def _see_the_listener_out(self) -> None:
        self._is_over.set()
        self._listener.join(_ANSWER_SECONDS)
        if self._listener.is_alive():
            for connection in self._connections.intersection(own_connections()):
                with suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as end:
                    end.shutdown(socket.SHUT_RDWR)
            self._listener.join(_LONGEST_SECONDS)

    def ring(self) -> None:
        with suppress(Exception):
            self._store.set(self._key, "1")
        time.sleep(2.5 * _POLL_SECONDS)  # this rank may be the one that serves the store


def _connections_to(port: int) -> set[Any]:
    return {each for each in own_connections() if each.raddr and each.raddr.port == port}
