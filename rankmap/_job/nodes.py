"""Which ranks of a call are on one node."""

from collections.abc import Callable
from typing import NamedTuple


class Whereabouts(NamedTuple):
    """What a rank can tell of its node without a message. A name is given by its digest."""

    kernel: int  # the running kernel's, which its containers share
    host: int = 0  # the host name's, which they may not
    daemon: int = 0  # the pid of the MPI launcher's daemon above it, if it sees one
    local_size: int = 0  # how many of the call's ranks its launcher says are there, if it says


def join_node(own: Whereabouts, on_all: Callable[[bool], bool], join: Callable[[int], int]) -> None:
    """Collective. The last call of `join` puts this rank with the others on its node.

    Those are the ranks of one kernel and host name. An MPI launcher starts one daemon for each of
    a job's nodes, and numbers the local ranks under it, so its daemons divide them further. But the
    launcher's own count stands against any division that leaves a node fewer.

    Args:
        own: This rank's.
        on_all: Tells whether a condition holds on every rank.
        join: Groups the ranks that pass the same 62-bit number, and returns the group's size.
    """
    daemon = own.daemon if on_all(own.daemon != 0) else 0
    size = join((own.kernel + own.host + daemon) % (1 << 62))
    if not on_all(size >= own.local_size):
        join(own.kernel)
