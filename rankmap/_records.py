"""The frozen records that probes fill in and rules decide from.

They are named tuples because importing `dataclasses` would take a fifth as long as a whole first
query.
"""

from typing import Any, NamedTuple

MIB = 1 << 20


class Gpu(NamedTuple):
    """The identity of a card, a MIG slice or an AMD partition."""

    kind: str
    physical_index: int
    uuid: str
    name: str
    pci_bus_id: str
    unified: bool = False
    parent: str = ""  # a slice's or partition's card, by UUID
    instance: str = ""  # a slice's "<gi>/<ci>"


class Node(NamedTuple):
    """The GPUs of one machine, whatever the masks say."""

    gpus: tuple[Gpu, ...] = ()
    driver: str = ""
    lost: tuple[int, ...] = ()
    fault: str = ""  # why a driver that is installed can't be used


class View(NamedTuple):
    """The GPUs that one process sees, by ordinal."""

    gpus: tuple[Gpu, ...]
    origin: str  # ends "2 GPUs ...", or says why there are none
    ignored: str = ""  # the mask entries that had no effect, as a sentence


class Reading(NamedTuple):
    """One look at a GPU's memory, the RAM, a cgroup or a file system."""

    key: str  # the same for all of a node's ranks that draw on it
    total: int
    free: int
    used: int
    source: str
    network: bool = False


class Holder(NamedTuple):
    """A process with memory on a GPU."""

    pid: int
    name: str
    nbytes: int


class Activity(NamedTuple):
    """What is known of a GPU besides its identity and its memory."""

    exclusive: bool = False
    cpus: frozenset[int] = frozenset()
    holders: tuple[Holder, ...] = ()


class Launch(NamedTuple):
    """A rank's place in its job."""

    local_rank: int | None
    local_size: int  # an upper bound unless `exact`
    exact: bool
    job_size: int
    source: str


class Spread(NamedTuple):
    """How a node's ranks are laid over their GPUs, and which of those GPUs is meant."""

    policy: str
    position: int
    gpus: int


class Choice(NamedTuple):
    """A rank's device: the CPU if `gpu` is None. A GPU picked by hand has no `spread`."""

    gpu: Gpu | None
    ordinal: int
    reason: str
    spread: Spread | None = None


class Pool(NamedTuple):
    """One rank's reading of one limit."""

    tier: str  # "device", "host" or "disk"
    key: str
    free: int
    overhead: int  # what this rank will take from it before its first allocation
    source: str
    scope: str  # who else draws on it: the ranks of this "gpu", "node" or "job", or no other "rank"
    contexts: bool = False  # whether other ranks' contexts come out of it


class Frozen:
    """The base of public results, which unlike the records above must not act as tuples."""

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} is read-only: can't set {name!r}")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"{type(self).__name__} is read-only: can't delete {name!r}")
