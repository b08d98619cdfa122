"""What the plan of a node is made from: each rank's request."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rankmap._core.records import Assignment, Cores, GpuCount, Launch, Topology, VisibleGpus
from rankmap._memory.ledger import Ledger


class Request(NamedTuple):
    """What one rank asks for, and what it sees."""

    visible: VisibleGpus = VisibleGpus()
    gpus: GpuCount = 1
    fixed: Assignment | None = None  # a device that it has already, or that was picked by hand
    need: int | None = None  # the bytes to claim on each of its GPUs
    wants_cores: bool = False
    rank: int = 0  # in the call
    local_rank: int = 0  # 0 too if it is unknown
    # The rest takes long to read, so it is there only if the plan looks at it.
    near: Mapping[str, frozenset[int]] = {}  # the cores near each visible GPU, by UUID
    cores: Cores = Cores()
    topology: Topology = Topology()
    has_own_gpus: bool = False  # the scheduler shows each task other GPUs


class NodeRequests:
    """What a policy decides from.

    The launcher may count more ranks on the node than are in the call. Those are imagined to be
    like this one.
    """

    def __init__(self, launch: Launch, requests: Sequence[Request], ledger: Ledger) -> None:
        self.launch, self.requests, self.ledger = launch, requests, ledger
        self.own = requests[0]
        by_local_rank = {each.local_rank: each for each in reversed(requests)}
        self.known = dict(sorted(by_local_rank.items()))
        self.wants_cores = any(each.wants_cores for each in requests)

    def with_imagined(self, ranks: int, like: Request | None = None) -> dict[int, Request]:
        """The requests of a node of so many ranks, by local rank."""
        usual = next((each.gpus for each in self.known.values() if each.gpus), 0)
        imagined = (like or self.own)._replace(fixed=None, need=None, wants_cores=False, gpus=usual)
        return {**dict.fromkeys(range(ranks), imagined), **self.known}

    def everyone(self) -> dict[int, Request]:
        """With imagined ranks only if their number is known, and not just a bound on it."""
        return self.with_imagined(self.launch.local_size if self.launch.exact else 0)

    def to_plan(self) -> dict[int, Request]:
        """The ranks that a plan must hold. Imagined ones matter when the cores are divided."""
        return self.everyone() if self.wants_cores else self.known

    def launch_of(self, local_rank: int) -> Launch:
        if self.launch.local_rank is None:
            return self.launch
        return self.launch._replace(local_rank=local_rank)

    def topology(self) -> Topology:
        """This rank's, with the GPUs that only other ranks can see."""
        sites, links = dict(self.own.topology.sites), dict(self.own.topology.links)
        for request in self.known.values():
            sites.update(request.topology.sites)
            links.update(request.topology.links)
        return self.own.topology._replace(sites=sites, links=links)
