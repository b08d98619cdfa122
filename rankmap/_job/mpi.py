"""The vote over an mpi4py communicator. Importing `mpi4py.MPI` here would start MPI."""

import atexit
import sys
import threading
from array import array
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from typing import Any

from rankmap._core.errors import LauncherError, RankFailedError
from rankmap._core.records import Launch
from rankmap._job.job import Job, is_running
from rankmap._job.launchers import World
from rankmap._job.nodes import Whereabouts, join_node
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
        self._abandoned: list[Any] = []  # the requests of the step that this rank gave up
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
        world = self._mpi.COMM_WORLD
        spanned = World(world.Get_size(), world.Get_rank()) if self.spans_world else None
        own = self._job.whereabouts(self.within_world, spanned)
        # Split blocks, so first see that every rank has come, and then that none has left since.
        self._finish([self._comm.Ibarrier()], wait)
        self._has_met = True
        if (first_to_leave := self._lowest(self._comm, self.size, wait)) < self.size:
            raise RankFailedError(f"rank {first_to_leave} left this call before the others came.")
        with ExitStack() as undo:
            # Unlike Dup, Split doesn't run the copy callbacks of the user's own attributes.
            split = partial(self._comm.Split, 0, self.rank)
            private = self._made(self._comm, split, wait, undo)
            self._node = self._this_node(private, own, wait, undo)
            self._all = private
            undo.pop_all()
        if spanned is None:
            return None
        here = self._world_ranks(self._node)
        seen = Launch(here.index(world.Get_rank()), len(here), True, spanned.size, "MPI")
        return spanned._replace(seen=seen)

    def _this_node(self, private: Any, own: Whereabouts, wait: Wait, undo: ExitStack) -> Any:
        """The ranks that can share memory are on one node, but a node may have several such groups.

        Some builds of MPICH and Open MPI leave each rank alone there. So a group takes its first
        rank's whereabouts, and those decide which groups join.
        """
        mine, groups = array("q", own), []
        share_memory = partial(private.Split_type, self._mpi.COMM_TYPE_SHARED, self.rank)
        with ExitStack() as passing:
            self._made(private, share_memory, wait, passing).Bcast(mine)

        def on_all(condition: bool) -> bool:
            return bool(self._lowest(private, condition, wait))

        def join(key: int) -> int:
            groups.append(self._made(private, partial(_split_by, private, key), wait, undo))
            return int(groups[-1].Get_size())

        join_node(Whereabouts(*mine), on_all, join)
        for group in groups[:-1]:
            group.Free()
        return groups[-1]

    def _made(self, parent: Any, make: Callable[[], Any], wait: Wait, undo: ExitStack) -> Any:
        """A new communicator, on every rank of `parent` or on none. Closing `undo` frees it."""
        made, handler = None, parent.Get_errhandler()
        parent.Set_errhandler(self._mpi.ERRORS_RETURN)  # the program's own may abort
        with suppress(self._mpi.Exception):
            made = make()
            undo.callback(lambda: made and made.Free())
        parent.Set_errhandler(handler)
        handler.Free()
        first_to_fail = self._lowest(parent, self.rank if made is None else self.size, wait)
        if first_to_fail < self.size:
            self._has_met = False
            raise RefusedError(
                f"MPI couldn't make a communicator for rankmap on rank {first_to_fail}. It has "
                "probably run out of communicators, of which MPICH has about 2,000.\nCall Free() "
                "on those that the program has finished with, since Python doesn't."
            )
        return made

    def _lowest(self, comm: Any, number: int, wait: Wait) -> int:
        lowest = array("q", [number])
        self._finish([comm.Iallreduce(self._mpi.IN_PLACE, lowest, self._mpi.MIN)], wait, lowest)
        return lowest[0]

    def _finish(self, requests: list[Any], wait: Wait, *buffers: object) -> None:
        try:
            wait(partial(self._mpi.Request.Testall, requests))
        except BaseException:
            self._is_stuck, self._abandoned = True, requests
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
            request = self._comm.Iallreduce(self._mpi.IN_PLACE, me, self._mpi.MIN)
            self._unfinished.append((request, me))

    def end_with_this_process(self) -> None:
        """MPI_Finalize would wait for ranks that are waiting for this one."""

        def abort_if_they_are_stuck() -> None:
            if is_running(self._mpi) and not self._mpi.Request.Testall(self._abandoned):
                import_module("mpi4py.run").set_abort_status(1)

        atexit.register(abort_if_they_are_stuck)

    def who_left(self) -> str:
        if self._all is None or not self._all.Iprobe():
            return ""
        text = array("B", bytes(_MOST_NEWS))
        self._all.Recv(text)
        return text.tobytes().rstrip(b"\0").decode(errors="replace")

    def free(self) -> None:
        if self._all is not None and not self._is_stuck and not self._mpi.Is_finalized():
            self._node.Free()
            self._all.Free()


def _split_by(comm: Any, key: int) -> Any:
    """A colour has 31 bits, of which two nodes of a large job might well have the same."""
    high, low = divmod(key, 1 << 31)
    coarse = comm.Split(high, comm.Get_rank())
    try:
        return coarse.Split(low, comm.Get_rank())
    finally:
        coarse.Free()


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
