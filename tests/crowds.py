"""One real rank of a large torch group, on a real TCPStore. scripts/benchmark uses this too."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch.distributed as dist

import rankmap
from rankmap._job import store_steps
from rankmap._job.nodes import Whereabouts
from rankmap._job.store import Stores, StoreTransport
from rankmap._job.vote import VotingTeam
from rankmap._placement.process import PROCESS

CALLS = {
    "a budget": rankmap.nbytes_avail_mapper,
    "split": lambda team: rankmap.split(1000 * team.size, "1KiB", team),
}
RANKS_ON_A_NODE = 8


class Counted:
    """A store that notes the time and the bytes of each request."""

    def __init__(self, store, requests):
        self.store, self.requests = store, requests

    def __getattr__(self, name):
        def request(*arguments):
            moment, result = time.monotonic(), getattr(self.store, name)(*arguments)
            data = [each for each in (*arguments, result) if isinstance(each, bytes | str)]
            self.requests.append((moment, sum(map(len, data))))
            return result

        return request


class Rank(StoreTransport):
    def __init__(self, store, rank, size):
        super().__init__(store, rank, size, True, Whereabouts(0), Stores())
        self.requests = []
        self._lobby = Counted(self._lobby, self.requests)
        self._prefixed = lambda name, on: Counted(dist.PrefixStore(name, on.store), self.requests)
        self.team = VotingTeam(self, PROCESS.job.learn)


def serve():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


class Crowd(Rank):
    """Rank 0, which comes last to every step. The others, on other nodes, post what it does."""

    def __init__(self, size):
        super().__init__(serve(), 0, size)
        self.posting = 0.0

    def _invite(self, wait):
        def others_join(all_have_joined):
            lobby = self._lobby.store
            lobby.add("knocks", self.size - 1)
            assert not all_have_joined()
            name = lobby.get("invitation").split()[0].decode()
            lobby.add(f"{name}/joined", self.size - 1)
            lobby.add("knocks", self.size - 1)
            wait(all_have_joined)

        return super()._invite(others_join)

    def vote(self, ballot, message, wait):
        start, store, posted = time.perf_counter(), self._store.store, []
        notebook = SimpleNamespace(append=lambda key, data: posted.append(data))
        theirs = message
        if message and message.pattern == "broadcast":
            theirs = message._replace(data=pickle.dumps(None))
        if message and message.pattern == "scatter":
            theirs = message._replace(data=b"")
        for rank in range(1, self.size):
            store_steps.post(notebook, rank, f"node {rank // RANKS_ON_A_NODE}", ballot, theirs)
        for first in range(0, len(posted), 256):
            store.append("parts", b"".join(posted[first : first + 256]))
        posted.clear()
        store.add("posted", self.size - 1)
        self.posting += time.perf_counter() - start
        return super().vote(ballot, message, wait)

    def leave(self):
        self._store.store.add("left", self.size - 1)
        super().leave()

    def call(self, function):
        """This rank's seconds, requests and bytes in a collective call."""
        self.requests.clear()
        self.posting, start = 0.0, time.perf_counter()
        function(self.team)
        seconds = time.perf_counter() - start - self.posting
        return seconds, len(self.requests), sum(nbytes for _, nbytes in self.requests)

    def meet(self):
        return self.call(empty_call)


def empty_call(team):
    with team.call("a test"):
        pass


def polls(seconds):
    """For each way to wait, the most requests in any second after the first."""

    def wait_at(waiter, steps_before, method):
        server = serve()
        ranks = [Rank(dist.TCPStore("127.0.0.1", server.port), rank, 2) for rank in range(2)]
        late, began, ended = ranks[1 - waiter], [], []
        on_time, waiting = getattr(late, method), getattr(ranks[waiter], method)

        def noting_when(*arguments):
            if ranks[waiter]._steps == steps_before:
                began.append(time.monotonic())
            return waiting(*arguments)

        def after_a_while(*arguments):
            if late._steps == steps_before:
                while not began:
                    time.sleep(0.01)
                time.sleep(seconds)
                ended.append(time.monotonic())
            return on_time(*arguments)

        setattr(ranks[waiter], method, noting_when)
        setattr(late, method, after_a_while)
        list(ThreadPoolExecutor(2).map(empty_call, [each.team for each in ranks]))
        moments = [moment for moment, _ in ranks[waiter].requests if began[0] < moment < ended[0]]
        later = [moment for moment in moments if moment >= moments[2] + 1]  # two post its part
        return max(sum(start <= each < start + 1 for each in later) for start in later)

    waits = {
        "rank 0, for the others to come": (0, 0, "enter"),
        "another, for rank 0 to come": (1, 0, "enter"),
        "in the first step": (1, 0, "vote"),
        "in a later step": (0, 3, "vote"),
        "rank 0, for the others to leave": (0, 4, "leave"),
    }
    with ThreadPoolExecutor(len(waits)) as pool:
        return dict(zip(waits, pool.map(lambda how: wait_at(*how), waits.values()), strict=True))
