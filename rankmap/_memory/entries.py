"""What the ledger is made of.

A *pool* is one limit: a GPU's memory, the RAM, a cgroup or a disk. An *entry* is someone's part
in one pool. The entries form a tree: a rank that has a claim is *under* that claim, and a claim
that was made inside `rankmap exec` is under the wrapper's.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from rankmap._core.records import CONTEXT, MARGIN, PAGE, Gpu, Kind

# Who makes a claim. `exec`'s is a wrapper's, which covers the process's descendants too.
BIND, WRAPPER, MODEL = "bind", "exec", "model"


def context_charge(has_context: bool, estimate: int = CONTEXT) -> int:
    """What a rank takes from a GPU besides its arrays."""
    return MARGIN if has_context else estimate


def whole_pages(nbytes: int) -> int:
    return max(0, nbytes - nbytes % PAGE)


class Pool(NamedTuple):
    key: str  # the same for all of a node's ranks that draw on it
    tier: str  # "device", "host" or "disk"
    kind: Kind
    # Who divides it: the ranks on one "gpu", on the "node" or on all "nodes"; or one "rank".
    scope: Literal["gpu", "node", "nodes", "rank"]
    free: int  # less all that is held in it, by whomever
    usable: int  # what would be free if no process held any
    spans: tuple[str, ...] = ()  # as in Reading
    is_the_jobs: bool = False  # other jobs don't draw on it, so their claims don't come off
    # By pid, what the driver listed along with `free`, of those that have no claim of their own.
    holders: Mapping[int, int] = {}

    @property
    def is_a_frameworks(self) -> bool:
        return self.kind in ("allocator", "preset")


class Shift(NamedTuple):
    """How far asking together has moved a rank's level from the one that all can work out."""

    nbytes: int = 0
    part: int = 0  # the equal part at that time. The shift grows and shrinks with that
    under: str = ""  # the claimant whose room was divided
    terms: tuple[int, ...] = ()  # how many shared it then, and what they had claimed


class Entry(NamedTuple):
    """Someone on a pool. A rank's own entries are called its draws.

    A "rank" is in the call. The job's others are a "member" where a record or the driver shows
    them, and else "assumed".
    """

    role: Literal["rank", "member", "assumed", "claimant"]
    pool: str
    gpu: str = ""  # the UUID of the GPU through which it draws
    under: str = ""  # the name of the claimant whose room it uses
    label: str = ""  # for people to read: a rank's source for the pool, or who a claimant is
    held: int = 0  # a claimant's has what those under it hold
    unseen: int = 0  # what it may hold besides, where the driver can't tell
    cached: int = 0  # the part of `held` that its frameworks keep for it, unused
    most: int | None = None  # how much more of the pool its frameworks' caps let it take
    promised: int = 0  # a claimant's unspent bytes, or what a placement has planned for a rank
    context: int = 0
    overhead: int = 0  # what else a rank takes before its first allocation, or `free` doesn't show
    ways: int = 1  # its GPU spreads each block over this many pools, and its figures are for one
    alike: int = 1  # it stands for this many ranks, and so takes this many equal parts
    pid: int = 0
    number: int = -1  # its local rank, if it is the job's and has one
    shift: Shift | None = None
    # Only a claimant has the rest.
    name: str = ""
    kinds: frozenset[str] = frozenset()  # of its claims
    claimed: int = 0  # all that it may hold by its claim
    ahead: int = 0  # the part of that which comes before the equal parts
    is_open: bool = False  # it has named no need, so it shares with ranks that have no claim
    is_of_job: bool = False
    has_ended: bool = False  # its job still runs, so it keeps its equal part

    @property
    def charges(self) -> int:
        """What its ranks must pay out of their levels before they allocate."""
        return (self.context + self.overhead) * self.alike


class Seat(NamedTuple):
    """What one rank draws on through one GPU, or would. With no GPU it is the host or the disk."""

    gpu: Gpu | None
    draws: tuple[Entry, ...]  # none if the GPU's memory can't be read
    holding: int = 0  # the least that a claim must cover: what the rank has spent, and its context
    capacity: int = 0  # the GPU's total as its runtime gives it, of which fractions are taken
    is_exclusive: bool = False
    taken_by: int | None = None  # the pid that has it, if it is exclusive

    @property
    def obstacle(self) -> str:
        """Why it can't be had now, whatever its room."""
        if not self.draws:
            return "its memory can't be read"
        return "" if self.taken_by is None else "it is in exclusive mode, and taken"

    @property
    def promised(self) -> int:
        return min(draw.promised * draw.ways for draw in self.draws)

    def promising(self, nbytes: int) -> "Seat":
        draws = (draw._replace(promised=-(-nbytes // draw.ways)) for draw in self.draws)
        return self._replace(draws=tuple(draws))
