"""The vote over an mpi4py communicator. Importing `mpi4py.MPI` here would start MPI."""

import sys
import threading
from array import array
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from hashlib import blake2b
from typing import Any

from rankmap._core.errors import LauncherError, RankFailedError
from rankmap._core.records import Launch
from rankmap._job.job import Job, is_running
from rankmap._job.launchers import World
from rankmap._job.team import Message, RefusedError, Team, Transport, Wait
from rankmap._job.vote import VotingTeam

_MOST_NEWS = 1000


class MpiTransport(Transport):
    """The ranks talk on a private duplicate, made at the first call."""

    uses_mpi = True

    def __init__(self, comm: Any, job: Job, unfinished: list[object]) -> None:
        self._mpi = sys.modules["mpi4py.MPI"]
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._comm, self._job, self._unfinished = comm, job, unfinished
        self._all: Any = None
        self._node: Any = None
        self._has_met = self._is_stuck = False
        inside = len(self._world_ranks(comm))
        self.within_world = inside == self.size
        self.spans_world = inside == self._mpi.COMM_WORLD.Get_size()

    def _world_ranks(self, comm: Any) -> list[int]:
        ours, world = comm.Get_group(), self._mpi.COMM_WORLD.Get_group()
        ranks = self._mpi.Group.Translate_ranks(ours, range(ours.Get_size()), world)
        ours.Free()
        world.Free()
        return sorted(rank for rank in ranks if rank != self._mpi.UNDEFINED)

    def enter(self, wait: Wait) -> World | None:
        """At the first call, make the private communicators, for all ranks and for this node's."""
        if self._all is not None:
            return None
        node_key = self._job.node_key(is_one_launch=self.within_world)
        # Split blocks, so first see that every rank has come, and then that none has left since.
        self._finish([self._comm.Ibarrier()], wait)
        self._has_met = True
        first_to_leave = array("q", [self.size])
        self._finish([self._ask_for_the_lowest(first_to_leave)], wait, first_to_leave)
        if first_to_leave[0] < self.size:
            raise RankFailedError(
                f"rank {first_to_leave[0]} left this call before the others came."
            )
        with ExitStack() as undo:
            # Unlike Dup, Split doesn't run the copy callbacks of the user's own attributes.
            private = self._made(lambda: self._comm.Split(0, self.rank), wait, undo)
            self._node = self._this_node(private, node_key, wait, undo)
            self._all = private
            undo.pop_all()
        if not self.spans_world:
            return None
        here, world = self._world_ranks(self._node), self._mpi.COMM_WORLD
        rank, size = world.Get_rank(), world.Get_size()
        seen = Launch(here.index(rank), len(here), True, size, "MPI")
        return World(size, rank, True, seen)

    def _this_node(self, private: Any, node_key: str, wait: Wait, undo: ExitStack) -> Any:
        """The ranks that can share memory are on one node, but a node may have several such groups.

        Some builds of MPICH and Open MPI leave each rank alone there. So groups with one key join.
        """
        own = array("B", blake2b(node_key.encode(), digest_size=8).digest())
        with ExitStack() as passing:
            split = partial(private.Split_type, self._mpi.COMM_TYPE_SHARED, self.rank)
            self._made(split, wait, passing).Bcast(own)
        every = own * self.size
        private.Allgather(own, every)
        keys = array("q", every.tobytes())
        if len(set(keys)) == 1:
            return private
        return self._made(lambda: private.Split(keys.index(keys[self.rank]), self.rank), wait, undo)

    def _made(self, make: Callable[[], Any], wait: Wait, undo: ExitStack) -> Any:
        """A new communicator, on every rank or on none. Closing `undo` frees it."""
        made, handler = None, self._comm.Get_errhandler()
        self._comm.Set_errhandler(self._mpi.ERRORS_RETURN)  # the program's own may abort
        try:
            made = make()
            undo.callback(made.Free)
        except self._mpi.Exception:
            pass
        finally:
            self._comm.Set_errhandler(handler)
            handler.Free()
        first_to_fail = array("q", [self.rank if made is None else self.size])
        self._finish([self._ask_for_the_lowest(first_to_fail)], wait, first_to_fail)
        if first_to_fail[0] < self.size:
            self._has_met = False
            raise RefusedError(
                f"MPI couldn't make a communicator for rankmap on rank {first_to_fail[0]}. It has "
                "probably run out of communicators, of which MPICH has about 2,000.\nCall Free() "
                "on those that the program has finished with, since Python doesn't."
            )
        return made

    def _ask_for_the_lowest(self, answer: "array[int]") -> Any:
        return self._comm.Iallreduce(self._mpi.IN_PLACE, answer, self._mpi.MIN)

    def _finish(self, requests: list[Any], wait: Wait, *buffers: object) -> None:
        try:
            wait(partial(self._mpi.Request.Testall, requests))
        except BaseException:
            self._is_stuck = True
            self._unfinished.append((requests, buffers))
            raise

    def vote(self, ballot: "array[int]", message: Message | None, wait: Wait) -> Sequence[int]:
        request = self._all.Iallreduce(self._mpi.IN_PLACE, ballot, self._mpi.MIN)
        self._finish([request], wait, ballot)
        return ballot

    def deliver(self, message: Message, width: int, wait: Wait) -> list[bytes]:
        pattern, data = message.pattern, message.data.ljust(width, b"\0")
        if pattern in ("minimum", "reduce"):
            operations = [self._mpi.MIN, self._mpi.SUM] if pattern == "reduce" else [self._mpi.MIN]
            results = [array("q", data) for _ in operations]
            requests = map(partial(self._all.Iallreduce, self._mpi.IN_PLACE), results, operations)
            self._finish(list(requests), wait, results)
            return [numbers.tobytes() for numbers in results]
        mine = array("B", data)
        if pattern == "broadcast":
            self._finish([self._all.Ibcast(mine, message.root)], wait, mine)
            return [mine.tobytes()]
        if pattern == "scatter":
            part = array("B", bytes(width // self.size))
            self._finish([self._all.Iscatter(mine, part)], wait, mine, part)
            return [part.tobytes()]
        if pattern == "node":
            rows = mine * self._node.Get_size()
            self._finish([self._node.Iallgather(mine, rows)], wait, mine, rows)
        else:
            rows = mine * (0 if self.rank else self.size)
            self._finish([self._all.Igather(mine, rows)], wait, mine, rows)
        return [rows[start : start + width].tobytes() for start in range(0, len(rows), width)]

    def give_up(self, news: str) -> None:
        if self._all is not None:
            text = array("B", news.encode(errors="replace")[:_MOST_NEWS])
            others = (rank for rank in range(self.size) if rank != self.rank)
            self._unfinished.append(([self._all.Isend(text, rank) for rank in others], text))
        elif not self._has_met:
            me = array("q", [self.rank])
            self._unfinished.append((self._ask_for_the_lowest(me), me))

    def who_left(self) -> str:
        if self._all is None or not self._all.Iprobe():
            return ""
        text = array("B", bytes(_MOST_NEWS))
        self._all.Recv(text)
        return text.tobytes().rstrip(b"\0").decode(errors="replace")

    def free(self) -> None:
        if self._all is not None and not self._is_stuck and not self._mpi.Is_finalized():
            if self._node is not self._all:
                self._node.Free()
            self._all.Free()


class MpiTeams:
    """The team of each communicator."""

    def __init__(self, job: Job) -> None:
        self._job, self._lock = job, threading.Lock()
        self._keyval: int | None = None
        self._unfinished: list[object] = []  # a collective can't be cancelled, so its buffers stay

    def team_of(self, comm: Any) -> Team:
        """The team that is kept on `comm`, which is made at the first call. It sends no message."""
        mpi = sys.modules["mpi4py.MPI"]
        if not is_running(mpi):
            state = "MPI_Init hasn't been called"
            if mpi.Is_finalized():
                state = "MPI_Finalize has been called"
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
        with self._lock:
            if self._keyval is None:
                self._keyval = mpi.Comm.Create_keyval(
                    delete_fn=lambda comm, key, kept: kept[1].free()
                )
            kept: tuple[Team, MpiTransport] | None = comm.Get_attr(self._keyval)
            if kept is None:
                if comm.Is_inter():
                    raise ValueError(
                        "comm is an inter-communicator, whose two groups can't reduce together.\n"
                        "Pass comm.Merge()."
                    )
                transport = MpiTransport(comm, self._job, self._unfinished)
                kept = VotingTeam(transport, self._job.learn), transport
                comm.Set_attr(self._keyval, kept)
        return kept[0]
