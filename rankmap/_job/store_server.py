"""Who serves a torch store. It is asked beforehand, since a store that has gone can't say."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from rankmap._core.errors import RankFailedError
from rankmap._core.text import host_name, plain
from rankmap._job.store_steps import NOTHING, peek

_KEY = "rankmap/servers"


def tcp_store_under(store: Any) -> Any:
    """The TCPStore behind a store's prefixes, or None if it is of another kind, such as a file."""
    dist = sys.modules["torch.distributed"]
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, dist.TCPStore) else None


def own_connections() -> list[Any]:
    """This process's TCP sockets, where the kernel lists them."""
    with suppress(psutil.Error, OSError):
        return psutil.Process().net_connections("tcp")
    return []


class StoreServer:
    """The process behind one TCPStore: a rank, torchrun, or some other that the program started.

    All the process groups on that store share this, so what one has learnt serves the others.
    """

    def __init__(self, address: tuple[str, int] | None) -> None:
        """`address` is None for a store that nobody serves, such as a file."""
        self._host, self._port = address or ("", 0)
        self.is_here = False
        self._has_looked = self._all_have_looked = False
        self._rank: tuple[int, str] | None = None  # its number in the world, and its host

    def announce(self, store: Any, world_rank: int) -> None:
        """Before ranks meet: leave word if this one listens on the store's port."""
        if self._has_looked or not self._port:
            return
        self._has_looked = True
        listening = (each for each in own_connections() if each.status == psutil.CONN_LISTEN)
        self.is_here = any(each.laddr.port == self._port for each in listening)
        if self.is_here:
            tcp_store_under(store).append(_KEY, os.fsencode(f"{world_rank} {host_name()}\n"))

    def learn(self, store: Any, spans_world: bool) -> None:
        """Once they have met. Forked ranks all have their parent's socket, so several mean none."""
        if not self._port:
            return
        self._all_have_looked |= spans_world
        self._rank = None
        words = peek(tcp_store_under(store), _KEY)
        if words != NOTHING and len(lines := set(words.splitlines())) == 1:
            number, _, host = os.fsdecode(lines.pop()).partition(" ")
            self._rank = int(number), host

    @contextmanager
    def blamed(self, spans_world: bool) -> Iterator[None]:
        """Put a broken connection down to the server, and not to the rank that finds it broken."""
        try:
            yield
        except sys.modules["torch.distributed"].DistNetworkError as error:
            if not self._port:
                raise
            cause = str(error).partition("\n")[0]
            who = self._name("rank" if spans_world else "the world's rank")
            news = f"{who} torch's store at {self._host}:{self._port}, has ended"
            raise RankFailedError(plain(f"{news} or can't be reached ({cause}).")) from None

    def _name(self, rank: str) -> str:
        if self._rank:
            return f"{rank} {self._rank[0]} on {self._rank[1]}, which served"
        is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if is_torchruns and os.environ.get("MASTER_PORT") == str(self._port):
            return "torchrun, which served"
        if self._all_have_looked:
            return f"a process on {self._host}, which served"
        return f"{rank} 0 on {self._host}, which normally serves"
