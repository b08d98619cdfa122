"""The vote over torch.distributed's key-value store.

The store is there before any process group, and behind every one, whatever its backend. Using it
opens no context, and never meets the user's collectives.
"""

import math
import os
import pickle
import sys
import time
from array import array
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import psutil

from rankmap._core.children import OwnTimer
from rankmap._core.errors import LauncherError, RankFailedError
from rankmap._core.records import Launch
from rankmap._core.text import host_name
from rankmap._job import store_steps, vote
from rankmap._job.job import Job, has_meeting_place
from rankmap._job.launchers import World
from rankmap._job.nodes import Whereabouts, join_node
from rankmap._job.store_server import StoreServer, tcp_store_under
from rankmap._job.store_steps import NOTHING, peek
from rankmap._job.team import GRACE_SECONDS, Message, Team, Transport, Wait

_LONGEST_WAIT = 1800.0  # torch's own default. A store can't tell that another node's rank has died


class Stores:
    """What a process keeps of its stores. A later group may have the same one."""

    def __init__(self) -> None:
        self.old_words: set[bytes] = set()  # the news that has been heard
        self._servers: dict[tuple[str, int] | None, StoreServer] = {}

    def server_of(self, store: Any) -> StoreServer:
        tcp_store = tcp_store_under(store)
        address = None if tcp_store is None else (tcp_store.host, tcp_store.port)
        return self._servers.setdefault(address, StoreServer(address))


class StoreTransport(Transport):
    def __init__(
        self, store: Any, rank: int, size: int, spans_world: bool, own: Whereabouts, stores: Stores
    ) -> None:
        self._old_words, self._server = stores.old_words, stores.server_of(store)
        self.rank, self.size, self.spans_world = rank, size, spans_world
        self.longest_wait = max(_LONGEST_WAIT, store.timeout.total_seconds())
        self._prefixed = sys.modules["torch.distributed"].PrefixStore
        self._lobby = self._prefixed("rankmap", store)
        self._store: Any = None
        self._own, self._node = own, ""
        self._neighbours: dict[int, psutil.Process] = {}
        self._steps = self._calls = 0
        self._has_met = False
        self._given = store

    def fresh_store(self) -> Any:
        """Keys that are the same on every rank, and that nothing has used. Only after `enter`."""
        return self._prefixed("fresh", self._store)

    def enter(self, wait: Wait) -> World | None:
        if self._store is not None:
            return None
        with self._server.blamed(self.spans_world):
            self._server.announce(self._given, self._world_rank())
            self._store = self._prefixed(self._agree_on_a_name(wait), self._lobby)
        space, here = "", list[tuple[int, int, str]]()
        with suppress(OSError):
            space = os.readlink("/proc/self/ns/pid")
        me = Message("node", pickle.dumps((self.rank, os.getpid(), space)))

        def on_all(condition: bool) -> bool:
            return bool(self.vote(array("q", [condition]), None, wait)[0])

        def join(key: int) -> int:
            self._node = str(key)
            self.vote(array("q", [0]), me, wait)
            here[:] = map(pickle.loads, self.deliver(me, 0, wait))
            return len(here)

        join_node(self._own, on_all, join)
        self._has_met = True
        with self._server.blamed(self.spans_world):
            self._server.learn(self._given, self.spans_world)
        for rank, pid, their_space in here:
            if space and their_space == space:
                with suppress(psutil.Error):
                    self._neighbours[rank] = psutil.Process(pid)
        if not self.spans_world or self.size == 1:
            return None
        place = [rank for rank, _, _ in here].index(self.rank)
        seen = Launch(place, len(here), True, self.size, "torch.distributed")
        return World(self.size, self.rank, False, seen)

    def _world_rank(self) -> int:
        return self.rank if self.spans_world else int(sys.modules["torch.distributed"].get_rank())

    def _agree_on_a_name(self, wait: Wait) -> str:
        """A store outlives process groups, and under torchrun restarts too.

        So rank 0 names new keys, in an invitation that says how many knocks it has heard. One that
        counts a rank's own knock was written after it, and so can't be left over from earlier.
        """
        return self._join(wait) if self.rank else self._invite(wait)

    def _join(self, wait: Wait) -> str:
        own_knock, name = int(self._lobby.add("knocks", 1)), ""

        def is_invited() -> bool:
            nonlocal name
            name, _, heard = peek(self._lobby, "invitation").decode().partition(" ")
            return int(heard or 0) >= own_knock

        wait(is_invited)
        self._lobby.add(f"{name}/joined", 1)
        self._lobby.add("knocks", 1)  # so that rank 0 has only one key to poll
        return name

    def _invite(self, wait: Wait) -> str:
        name, heard, joined = os.urandom(8).hex(), 0, 0

        def all_have_joined() -> bool:
            nonlocal heard, joined
            if (knocks := self._lobby.add("knocks", 0)) > heard:
                heard = knocks
                self._lobby.set("invitation", f"{name} {heard}")
                joined = self._lobby.add(f"{name}/joined", 0)
            return joined >= self.size - 1

        wait(all_have_joined)
        return name

    def vote(self, ballot: "array[int]", message: Message | None, wait: Wait) -> Sequence[int]:
        """Post this rank's part. The last rank to do so answers all, and the others wait for it."""
        self._steps += 1
        outcome: Sequence[int] = []

        def has_come() -> bool:
            nonlocal outcome
            outcome = store_steps.outcome(self._store, self._steps)
            return bool(outcome)

        with self._server.blamed(self.spans_world):
            store_steps.post(self._store, self.rank, self._node, ballot, message)
            if self._store.add("posted", 1) == self._steps * self.size:
                return store_steps.conclude(self._store, self._steps, self.size)
            wait(has_come)
        return outcome

    def deliver(self, message: Message, width: int, wait: Wait) -> list[bytes]:
        with self._server.blamed(self.spans_world):
            return store_steps.collect(self._store, self._steps, self.rank, self._node, message)

    def leave(self) -> None:
        """A rank that may be serving the store stays until the others have read their answers."""
        self._calls += 1
        everyone = self._calls * self.size
        # The server may stop as soon as it has this rank's word.
        with suppress(RuntimeError, vote.GaveUpError):
            left = self._store.add("left", 1)
            if left < everyone and (self.rank == 0 or self._server.is_here):
                policy = vote.WaitPolicy(
                    "", self.rank, lambda: "", GRACE_SECONDS, asks_a_store=True
                )
                policy.wait(lambda: self._store.add("left", 0) >= everyone)

    def give_up(self, news: str) -> None:
        word = pickle.dumps((time.time(), news))
        self._old_words.add(word)
        with suppress(RuntimeError):  # the store may be what failed
            # Until this rank has met the others, it can't tell whether they have.
            for store in (None if self._has_met else self._lobby, self._store):
                if store is not None:
                    store.set("gone", word)
                    peek(store, "gone")  # it has arrived once this returns
            self._let_the_others_hear()

    def _let_the_others_hear(self) -> None:
        """This rank is about to raise. If its store ended with it, the news would be lost."""
        if self._server.is_here:
            time.sleep(3 * vote.STORE_PAUSE)

    def who_left(self) -> str:
        word = peek(self._store if self._has_met else self._lobby, "gone")
        if word != NOTHING and word not in self._old_words:
            self._old_words.add(word)
            when, news = pickle.loads(word)
            if when > psutil.Process().create_time():  # else it is from before a restart
                self._let_the_others_hear()
                return str(news)
        for rank, process in self._neighbours.items():
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    continue
            news = f"rank {rank} on {host_name()} has ended."
            self.give_up(news)
            return news
        return ""


class JobTeam(vote.VotingTeam):
    """All the ranks that a launcher started, which met where its variables say."""

    def __init__(self, transport: StoreTransport, job: Job) -> None:
        super().__init__(transport, job.learn)
        self.fresh_store = transport.fresh_store


class StoreTeams:
    """The team of each process group, and that of a torch job which has none yet."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._of_groups: WeakKeyDictionary[Any, Team] = WeakKeyDictionary()
        self._stores = Stores()

    def team_of(self, group: Any, dist: Any) -> Team:
        if group not in self._of_groups:
            try:
                store = dist.distributed_c10d._get_process_group_store(group)
            except KeyError:
                raise ValueError(
                    "comm is a process group that has been destroyed, or that torch.distributed "
                    "didn't make.\nPass group.WORLD, or a group from new_group."
                ) from None
            is_world = dist.get_process_group_ranks(group) == list(range(dist.get_world_size()))
            own = self._whereabouts(World(dist.get_world_size(), dist.get_rank(), False), is_world)
            rank, size = group.rank(), group.size()
            transport = StoreTransport(store, rank, size, is_world, own, self._stores)
            self._of_groups[group] = vote.VotingTeam(transport, self._job.learn)
        return self._of_groups[group]

    def meet(self, call: str, longest_wait: float = math.inf) -> JobTeam:
        """Collective. Bring the launcher's ranks together. torch.distributed must be imported."""
        dist, launch = sys.modules["torch.distributed"], self._job.locate()
        if launch.job_size == 1 and launch.exact:
            store, rank, size = dist.HashStore(), 0, 1
        elif has_meeting_place():
            store, rank, size = self._rendezvous(dist, call, min(longest_wait, vote.timeout()))
        else:
            raise LauncherError(
                f"This process is one of {launch.job_size} ranks, but MASTER_ADDR and MASTER_PORT "
                "don't say where they meet.\nPass comm=MPI.COMM_WORLD, or start the job with "
                "torchrun."
            )
        own = self._whereabouts(World(size, rank, False), spans_world=True)
        return JobTeam(StoreTransport(store, rank, size, True, own, self._stores), self._job)

    def _whereabouts(self, world: World, spans_world: bool) -> Whereabouts:
        is_one_launch = self._job.may_be_one_launch(world.size)
        return self._job.whereabouts(is_one_launch, world if spans_world else None)

    def _rendezvous(self, dist: Any, call: str, seconds: float) -> tuple[Any, int, int]:
        """torch's own, which blocks where no launcher serves the store."""
        rank, size = self._job.launchers_rank(), self._job.launchers_size()
        usual = dist.default_pg_timeout
        timeout = timedelta(seconds=min(seconds, usual.total_seconds()))
        warning = OwnTimer(vote.WARNING_SECONDS, vote.warn, (call, rank))
        warning.start()
        try:
            store, rank, size = next(dist.rendezvous("env://", rank, size, timeout=timeout))
        except dist.DistError as error:
            cause = str(error).partition("\n")[0]
            raise RankFailedError(
                f"In {call}, rank {rank} on {host_name()} couldn't meet the other ranks at "
                f"MASTER_ADDR and MASTER_PORT ({cause}).\nCheck those, and that all the job's "
                "ranks make this call."
            ) from None
        finally:
            warning.cancel()
        store.set_timeout(usual)
        return store, rank, size

    def hand_over(self, team: JobTeam, group: Any) -> None:
        """Let the team that started a group be that group's, since its ranks have met."""
        self._of_groups[group] = team
