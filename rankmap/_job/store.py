"""The vote over torch.distributed's key-value store.

The store is there before any process group, and behind every one, whatever its backend. Using it
opens no context, and never meets the user's collectives. In each step every rank posts its part,
and the last to do so works out every rank's answer.
"""

import io
import math
import os
import pickle
import sys
import threading
import time
from array import array
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import psutil

from rankmap._core import files
from rankmap._core.errors import LauncherError, RankFailedError
from rankmap._core.records import Launch
from rankmap._core.text import host_name, node_name
from rankmap._job import vote
from rankmap._job.job import Job, has_meeting_place
from rankmap._job.launchers import World
from rankmap._job.team import Message, Team, Transport, Wait

Part = tuple[list[int], str, Message | None]  # a rank's ballot, its node and its message
Answer = tuple[list[int], list[bytes]]  # the vote's outcome, and what the message brings

_NOTHING = b"-"
_LONGEST_WAIT = 1800.0  # torch's own default. A store can't tell that another node's rank has died


def _peek(store: Any, key: str) -> bytes:
    """A value, or _NOTHING. Unlike `get` this never blocks, and takes one round trip."""
    return bytes(store.compare_set(key, _NOTHING, _NOTHING))


class StoreTransport(Transport):
    def __init__(
        self, store: Any, rank: int, size: int, spans_world: bool, old_words: set[bytes]
    ) -> None:
        """`old_words` has the news that was heard before. A later group may have the same store."""
        self._old_words = old_words
        self.rank, self.size, self.spans_world = rank, size, spans_world
        self.longest_wait = max(_LONGEST_WAIT, store.timeout.total_seconds())
        self._prefixed = sys.modules["torch.distributed"].PrefixStore
        self._lobby = self._prefixed("rankmap", store)
        self._store: Any = None
        boot = files.read("/proc/sys/kernel/random/boot_id")
        self._node = f"{node_name()} {boot}"  # separate hosts may all be "localhost"
        self._neighbours: dict[int, psutil.Process] = {}
        self._steps = self._calls = 0
        self._delivery: list[bytes] = []

    def fresh_store(self) -> Any:
        """Keys that are the same on every rank, and that nothing has used. Only after `enter`."""
        return self._prefixed("fresh", self._store)

    def enter(self, wait: Wait) -> World | None:
        if self._store is not None:
            return None
        self._store = self._prefixed(self._agree_on_a_name(wait), self._lobby)
        space = ""
        with suppress(OSError):
            space = os.readlink("/proc/self/ns/pid")
        me = Message("node", pickle.dumps((self.rank, os.getpid(), space)))
        self.vote(array("q", [0]), me, wait)
        here = [pickle.loads(each) for each in self._delivery]
        for rank, pid, their_space in here:
            if space and their_space == space:
                with suppress(psutil.Error):
                    self._neighbours[rank] = psutil.Process(pid)
        if not self.spans_world or self.size == 1:
            return None
        place = [rank for rank, _, _ in here].index(self.rank)
        seen = Launch(place, len(here), True, self.size, "torch.distributed")
        return World(self.size, self.rank, False, seen)

    def _agree_on_a_name(self, wait: Wait) -> str:
        """A store outlives process groups, and under torchrun restarts too.

        So rank 0 names new keys, in reply to greetings that can't be left over from earlier.
        """
        lobby, name = self._lobby, os.urandom(8).hex()
        if self.rank:
            lobby.set(f"greeting/{self.rank}", name)
            wait(lambda: lobby.check([f"reply/{name}"]))
            agreed: str = lobby.get(f"reply/{name}").decode()
            lobby.set(f"{agreed}/joined/{self.rank}", "yes")
            return agreed
        missing = set(range(1, self.size))

        def all_have_joined() -> bool:
            for rank in list(missing):
                greeting = _peek(lobby, f"greeting/{rank}")
                if lobby.check([f"{name}/joined/{rank}"]):
                    missing.remove(rank)
                elif greeting != _NOTHING:
                    lobby.set(f"reply/{greeting.decode()}", name)
            return not missing

        wait(all_have_joined)
        return name

    def vote(self, ballot: "array[int]", message: Message | None, wait: Wait) -> Sequence[int]:
        """Post this rank's part. The last rank to do so answers all, and the others wait for it."""
        store, key = self._store, f"answer/{self.rank}"
        self._steps += 1
        label = b"%d:" % self._steps
        store.append("parts", pickle.dumps((self.rank, (list(ballot), self._node, message))))
        if store.add("posted", 1) == self._steps * self.size:
            posted = io.BytesIO(_peek(store, "parts"))
            parts = dict(pickle.load(posted) for _ in range(self.size))
            in_order = [parts[rank] for rank in sorted(parts)]
            replies = [label + pickle.dumps(answer) for answer in _answers(in_order)]
            # Apart, since the server begins a multi_set anew as each piece of it arrives. That
            # would wipe the next part of a rank that already has its answer.
            store.set("parts", b"")
            store.multi_set([f"answer/{rank}" for rank in sorted(parts)], replies)
            reply = replies[self.rank]
        else:
            reply = b""

            def has_come() -> bool:
                nonlocal reply
                reply = _peek(store, key)
                return reply.startswith(label)

            wait(has_come)
        outcome, self._delivery = pickle.loads(reply[len(label) :])
        return list(outcome)

    def deliver(self, message: Message, width: int, wait: Wait) -> list[bytes]:
        return self._delivery

    def leave(self) -> None:
        """Rank 0 may be serving the store, so it stays until the others have read their answers."""
        self._calls += 1
        deadline = time.monotonic() + vote.GRACE_SECONDS
        with suppress(RuntimeError):  # it may stop serving as soon as it has this rank's word
            left = self._store.add("left", 1)
            while self.rank == 0 and left < self._calls * self.size and time.monotonic() < deadline:
                left = self._store.add("left", 0)

    def give_up(self, news: str) -> None:
        word = pickle.dumps((time.time(), news))
        self._old_words.add(word)
        store = self._lobby if self._store is None else self._store
        with suppress(RuntimeError):  # the store may be what failed
            store.set("gone", word)
            _peek(store, "gone")  # it has arrived once this returns

    def who_left(self) -> str:
        for store in (self._lobby, self._store):
            word = _NOTHING if store is None else _peek(store, "gone")
            if word != _NOTHING and word not in self._old_words:
                self._old_words.add(word)
                when, news = pickle.loads(word)
                if when > psutil.Process().create_time():  # else it is from before a restart
                    return str(news)
        for rank, process in self._neighbours.items():
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    continue
            news = f"rank {rank} on {host_name()} has ended."
            self.give_up(news)
            return news
        return ""


def _answers(parts: Sequence[Part]) -> list[Answer]:
    """Work out a whole step from every rank's part in it."""
    ballots, nodes, messages = zip(*parts, strict=True)
    outcome = list(map(min, zip(*ballots, strict=True)))
    if None in messages or len({message.pattern for message in messages}) > 1:
        return [(outcome, [])] * len(parts)
    pattern, root = messages[0].pattern, messages[0].root
    data = [message.data for message in messages]
    if pattern == "node":
        by_node = defaultdict(list)
        for node, each in zip(nodes, data, strict=True):
            by_node[node].append(each)
        return [(outcome, by_node[node]) for node in nodes]
    if pattern == "gather":
        return [(outcome, [] if rank else data) for rank in range(len(parts))]
    if pattern == "broadcast":
        return [(outcome, [data[root]])] * len(parts)
    # Ranks in different calls may send different lengths. Their vote fails, so nothing is read.
    columns = list(zip(*(array("q", each) for each in data), strict=False))
    operations = (min, sum) if pattern == "reduce" else (min,)
    reduced = [array("q", map(each, columns)).tobytes() for each in operations]
    return [(outcome, reduced)] * len(parts)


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
        self._old_words: set[bytes] = set()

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
            transport = StoreTransport(store, group.rank(), group.size(), is_world, self._old_words)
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
        return JobTeam(StoreTransport(store, rank, size, True, self._old_words), self._job)

    def _rendezvous(self, dist: Any, call: str, seconds: float) -> tuple[Any, int, int]:
        """torch's own, which blocks where no launcher serves the store."""
        rank, size = self._job.launchers_rank(), self._job.launchers_size()
        usual = dist.default_pg_timeout
        timeout = timedelta(seconds=min(seconds, usual.total_seconds()))
        warning = threading.Timer(vote.WARNING_SECONDS, vote.warn, (call, rank))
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
