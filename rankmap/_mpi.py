"""Talking to the other ranks, so that a call returns on all of them or raises on all.

A collective call runs inside `with team.call(name)`. Every message there follows a vote, and all
votes have one shape. A rank that fails anywhere in the block casts one last vote on its way out,
which meets whichever vote the others reach next. So no rank is left waiting in a message.

rankmap never imports `mpi4py.MPI` itself: that would start MPI.
"""

import sys
import threading
from array import array
from collections.abc import Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from rankmap._errors import LauncherError, RankFailedError
from rankmap._records import Launch
from rankmap._text import host_name

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_T = TypeVar("_T")
_VOTE = 6  # numbers in a vote, besides the rank that failed
_ABSTAIN = [(1 << 63) - 1] * _VOTE

_keyval: int | None = None
_registry = threading.Lock()
world_split: Launch | None = None  # what Split_type showed, once a communicator spanned the world


class Team:
    """The ranks of a call. This base class is a process that sends no messages."""

    rank = 0
    size = 1
    has_comm = False
    spans_world = False
    within_world = True  # false where the ranks come from several worlds, as after Spawn

    def call(self, name: str) -> "Team":
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        pass

    def lowest(self, numbers: Sequence[int]) -> Sequence[int]:
        """Each number's minimum over the ranks."""
        return numbers

    def reduce(self, numbers: Sequence[int]) -> tuple[Sequence[int], ...]:
        """Each number's minimum, maximum and sum over the ranks."""
        return numbers, numbers, numbers

    def neighbours(self, numbers: list[int], width: int) -> list[Sequence[int]]:
        """The numbers of each rank on this node, perhaps padded with zeros to `width`."""
        return [numbers]

    def neighbour_objects(self, item: _T) -> list[_T]:
        return [item]

    def gather(self, item: _T) -> list[_T]:
        """Every rank's item on rank 0, and nothing on the others."""
        return [item]

    def broadcast(self, item: _T, root: int = 0) -> _T:
        return item

    def first_complaint(self, complaint: str) -> str:
        """The complaint of the lowest rank that has one, or "" if none has."""
        who = self.lowest([self.rank if complaint else self.size])[0]
        return self.broadcast(complaint, who) if who < self.size else ""

    def require_same(self, **arguments: object) -> None:
        """Raise ValueError on every rank unless all passed what rank 0 did."""
        first = self.broadcast(arguments)
        differs = self.lowest([self.size if arguments == first else self.rank])[0]
        if differs < self.size:
            other, host = self.broadcast((arguments, host_name()), differs)
            name = next(name for name in first if first[name] != other[name])
            raise ValueError(
                f"The ranks must pass the same {name}, but rank 0 passed {first[name]!r} and "
                f"rank {differs} on {host} passed {other[name]!r}."
            )


class _MpiTeam(Team):
    """A communicator's ranks. They talk on a private duplicate, made at the first call."""

    has_comm = True

    def __init__(self, comm: "Intracomm") -> None:
        self._mpi = sys.modules["mpi4py.MPI"]
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._comm: Any = comm
        self._all: Any = None
        self._node: Any = None
        self._lock = threading.RLock()
        self._name = ""
        self._depth = 0
        self._ended = False
        inside = len(self._world_ranks(comm))
        self.within_world = inside == self.size
        self.spans_world = inside == self._mpi.COMM_WORLD.Get_size()

    def _world_ranks(self, comm: Any) -> list[int]:
        ours, world = comm.Get_group(), self._mpi.COMM_WORLD.Get_group()
        ranks = self._mpi.Group.Translate_ranks(ours, range(ours.Get_size()), world)
        ours.Free()
        world.Free()
        return sorted(rank for rank in ranks if rank != self._mpi.UNDEFINED)

    def _connect(self) -> None:
        global world_split
        # Unlike Dup, Split doesn't run the copy callbacks of the user's own attributes.
        self._all = self._comm.Split(0, self.rank)
        self._node = self._all.Split_type(self._mpi.COMM_TYPE_SHARED, self.rank)
        self._node_size = self._node.Get_size()
        if self.spans_world:
            here, world = self._world_ranks(self._node), self._mpi.COMM_WORLD
            local_rank = here.index(world.Get_rank())
            world_split = Launch(local_rank, len(here), True, world.Get_size(), "Split_type")

    def free(self) -> None:
        if self._all is not None and not self._mpi.Is_finalized():
            self._node.Free()
            self._all.Free()

    def call(self, name: str) -> Team:
        if not self._depth:
            self._name = name
        return self

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            if self._all is None:
                self._connect()
        except BaseException:
            self._lock.release()
            raise
        if not self._depth:
            self._ended = False
        self._depth += 1

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        try:
            if self._depth == 1 and not self._ended:
                self._vote((), error)
        finally:
            self._depth -= 1
            self._lock.release()

    def _vote(self, numbers: Sequence[int], error: BaseException | None = None) -> Sequence[int]:
        mine = self.size if error is None else self.rank
        ballot = array("q", [mine, *numbers, *_ABSTAIN[len(numbers) :]])
        self._all.Allreduce(self._mpi.IN_PLACE, ballot, self._mpi.MIN)
        culprit = ballot[0]
        if culprit < self.size:
            self._ended = True
            host, cause = self._all.bcast((host_name(), story(error)), culprit)
            if error is None:
                raise RankFailedError(f"rank {culprit} on {host} failed in {self._name}: {cause}")
        return ballot[1 : len(numbers) + 1]

    def lowest(self, numbers: Sequence[int]) -> Sequence[int]:
        return self._vote(numbers)

    def reduce(self, numbers: Sequence[int]) -> tuple[Sequence[int], ...]:
        sums = array("q", numbers)
        extremes = self._vote([*numbers, *[-number for number in numbers]])
        self._all.Allreduce(self._mpi.IN_PLACE, sums, self._mpi.SUM)
        return extremes[: len(sums)], [-number for number in extremes[len(sums) :]], sums

    def neighbours(self, numbers: list[int], width: int) -> list[Sequence[int]]:
        mine = array("q", numbers)
        mine.frombytes(bytes(8 * (width - len(numbers))))
        rows = mine * self._node_size
        self._vote(())
        self._node.Allgather(mine, rows)
        return [rows[start : start + width] for start in range(0, len(rows), width)]

    def neighbour_objects(self, item: _T) -> list[_T]:
        return [self._mpi.pickle.loads(each) for each in self._node.allgather(self._sealed(item))]

    def gather(self, item: _T) -> list[_T]:
        return [self._mpi.pickle.loads(each) for each in self._all.gather(self._sealed(item)) or ()]

    def broadcast(self, item: _T, root: int = 0) -> _T:
        received: _T = self._mpi.pickle.loads(self._all.bcast(self._sealed(item), root))
        return received

    def _sealed(self, item: object) -> bytes:
        """Pickle, then vote: an item that can't be pickled must fail before the message."""
        data: bytes = self._mpi.pickle.dumps(item)
        self._vote(())
        return data


ALONE = Team()


def team_of(comm: "Intracomm | None") -> Team:
    """The team of a communicator. This sends no message."""
    global _keyval
    if comm is None:
        return ALONE
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(comm, mpi.Comm):
        raise TypeError(f"comm is {comm!r}; it must be an mpi4py communicator or None.")
    if not _is_running(mpi):
        state = (
            "MPI_Finalize has been called" if mpi.Is_finalized() else "MPI_Init hasn't been called"
        )
        raise LauncherError(
            f"comm can't be used, because {state}.\nPass comm=None to go by the launcher's "
            "variables."
        )
    if not comm:
        raise ValueError(
            "comm is the null communicator: it was freed, or this rank is not a member.\n"
            "Call rankmap only on the ranks of a live communicator."
        )
    # MPI reuses handles, so the team lives in an attribute and is freed with the communicator.
    with _registry:
        if _keyval is None:
            _keyval = mpi.Comm.Create_keyval(delete_fn=lambda comm, key, team: team.free())
        team: _MpiTeam | None = comm.Get_attr(_keyval)
        if team is None:
            if comm.Is_inter():
                raise ValueError(
                    "comm is an inter-communicator, whose two groups can't reduce together.\n"
                    "Pass comm.Merge()."
                )
            team = _MpiTeam(comm)
            comm.Set_attr(_keyval, team)
    return team


def world_size() -> int | None:
    """The size of COMM_WORLD, if MPI is running."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi.COMM_WORLD.Get_size() if mpi and _is_running(mpi) else None


def _is_running(mpi: Any) -> bool:
    return bool(mpi.Is_initialized() and not mpi.Is_finalized())


def story(error: BaseException | None) -> str:
    try:
        return f"{type(error).__name__}: {str(error)[:2000]}"
    except Exception:  # an error that can't be printed must not strand the other ranks
        return type(error).__name__
