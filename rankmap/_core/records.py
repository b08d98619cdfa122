"""The frozen records that probes fill in and rules decide from."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

MIB = 1 << 20
MOST_BYTES = 1 << 60  # a limit of this or more is no limit
# An estimate of a context, above the 107 to 555 MiB that public reports give.
CONTEXT = 640 * MIB
EAGER_MODULES = 384 * MIB  # more, where CUDA loads every kernel at once. torch's take 362 MiB
# Not all free bytes can be allocated: public logs show gaps of up to 33 MiB, and torch's expandable
# segments round up by as much as 20. No context is as small as this.
MARGIN = 64 * MIB
PAGE = 2 * MIB  # drivers hand out device memory in these

# rankmap leaves a note beside a mask that it narrowed. With it, later calls know the rank's GPUs,
# and count their sharers as the policy laid them out.
NOTE_VARIABLE = "RANKMAP_NARROWED"

# What holds some bytes. "cap" and "rlimit" are limits on one process's device and host memory.
# "allocator" is a framework's own limit, and "preset" one of those that may never hold.
# "grant" is what a scheduler allows a node's ranks, and "network" is a whole job's file system.
# "unknown" holds the place of a size that a saved topology doesn't give.
Kind = Literal[
    "gpu", "cap", "allocator", "preset", "ram", "cgroup", "grant", "rlimit", "disk", "tmpfs",
    "network", "unknown"
]  # fmt: skip
GpuCount = int | Literal["all"]


class Gpu(NamedTuple):
    """The identity of a card, or of a slice, partition or tile of one."""

    kind: str  # its vendor's
    physical_index: int
    uuid: str
    name: str
    pci_bus_id: str
    unified: bool = False
    parent: str = ""  # a slice's, partition's or tile's card, by UUID
    instance: str = ""  # which part of that card it is, in its vendor's notation
    integrated: bool = False  # it is part of the CPU's package
    model: int = 0  # its PCI device id, where the vendor's rules need that
    tile: int | None = None  # its number on the card, where the vendor's tool shows one

    @property
    def number(self) -> str:
        """For people to read: `physical_index`, and after it a tile's own number."""
        if self.tile is None:
            return str(self.physical_index)
        return f"{self.physical_index}.{self.tile}"

    @property
    def card(self) -> str:
        """The UUID of the whole card."""
        return self.parent or self.uuid


class Node(NamedTuple):
    """The GPUs of one machine, whatever the masks say. A card may be listed beside its tiles."""

    gpus: tuple[Gpu, ...] = ()
    driver: str = ""  # for people to read
    lost: tuple[int, ...] = ()
    fault: str = ""  # why a driver that is installed can't be used
    kind: str = ""  # the vendor whose driver is installed
    release: int = 0  # that driver's major version, where it matters and is known
    tiles_are_devices: bool | None = None  # by default, where the driver had to be asked


class Labels(NamedTuple):
    """What a vendor calls things."""

    brand: str  # starts the driver's description
    runtime: str
    device_prefix: str  # as in torch's "cuda:0"
    uuid_prefixes: tuple[str, ...]
    mask: str  # the variable that can hide every GPU
    library: str  # what queries go to
    tool: str  # the command that lists the GPUs
    name_prefix: str = ""  # what a table leaves off a GPU's name
    sharing_daemon: str = ""  # lets processes share a GPU that is in exclusive mode
    bus_order: str = ""  # the setting that makes the runtime count as the tool does
    mpi_queries: tuple[str, ...] = ()  # the functions by which an MPI says that it knows the GPUs
    hiding: str = ""  # the value of `mask` that hides every GPU
    collectives: str = "nccl"  # torch's backend for its GPUs

    @property
    def hide_all(self) -> str:
        """The setting that puts a process on the CPU."""
        return f'{self.mask}="{self.hiding}"'


class Signs(NamedTuple):
    """How a vendor's GPUs show on the PCI bus and in hwloc's files."""

    pci_vendor: int = -1
    tool_device: str = ""  # as in hwloc's "nvml0", whose number is the tool's
    runtime_device: str = ""  # the same for the runtime's number
    uuid_key: str = ""
    display_chips: tuple[int, ...] = ()  # the PCI ids of its chips that compute nothing
    name_key: str = "GPUModel"
    size_keys: tuple[str, ...] = ()  # besides those of OpenCL's form, and the VRAM's
    device_file: str = ""  # exists where its kernel driver is loaded
    # For a vendor whose cards have tiles: how many, by PCI id. Its other chips count only if hwloc
    # lists a device of the tool's in them.
    tiles: Mapping[int, int] = {}
    integrated_at: str = ""  # the PCI address of its integrated GPUs


class VisibleGpus(NamedTuple):
    """The GPUs that one process sees, by ordinal."""

    gpus: tuple[Gpu, ...] = ()
    origin: str = ""  # ends "2 GPUs ...", or says why there are none
    ignored: str = ""  # the mask entries that had no effect, as a sentence
    by_ordinal: tuple[Gpu, ...] = ()  # all that it sees, where `gpus` is only some of them

    def assign(self, gpus: Sequence[Gpu], reason: str) -> "Assignment":
        """Give a rank some of these GPUs."""
        ordinals = map((self.by_ordinal or self.gpus).index, gpus)
        return Assignment(tuple(gpus), tuple(ordinals), reason)

    def for_policies(self) -> "VisibleGpus":
        """Those that a policy chooses from. An integrated GPU is far slower than any card."""
        cards = tuple(gpu for gpu in self.gpus if not gpu.integrated)
        if not cards or cards == self.gpus:
            return self
        origin = f"{self.origin}, not counting an integrated one"
        return self._replace(gpus=cards, origin=origin, by_ordinal=self.gpus)


class Reading(NamedTuple):
    """One look at a GPU's memory, the RAM, a cgroup or a file system."""

    key: str  # the same for all of a node's ranks that draw on it
    total: int
    free: int
    used: int
    source: str
    kind: Kind = "gpu"
    spans: tuple[str, ...] = ()  # the GPUs that draw on it, by UUID, if there may be several
    doubt: str = ""  # why `free` may be too high

    @classmethod
    def from_used(
        cls, key: str, total: int, used: int, source: str, kind: Kind = "gpu"
    ) -> "Reading":
        """All that isn't used is free. A use that is over the total counts as the total."""
        used = min(used, total)
        return cls(key, total, total - used, used, source, kind)

    @classmethod
    def from_free(cls, key: str, total: int, free: int, used: int | None, source: str) -> "Reading":
        """A driver's figures, made to fit in its total. With no `used`, all else is used.

        They are unsigned, so one that falls below 0 comes out as almost 2**64, as HAMi's do. Then
        the driver's count is broken, and it grants nothing.
        """
        if free >= MOST_BYTES:
            return cls(key, total, 0, total, source)
        used = max(0, total - free) if used is None else min(used, total)
        return cls(key, total, min(free, total - used), used, source)

    def withholding(self, nbytes: int) -> "Reading":
        """The same, less bytes that no process holds but that the driver won't hand out."""
        return self._replace(free=max(0, self.free - nbytes))

    def fuller_by(self, nbytes: int) -> "Reading":
        """The same, with that many of its free bytes used, or all of them if it has fewer."""
        nbytes = min(nbytes, self.free)
        return self._replace(free=self.free - nbytes, used=self.used + nbytes)

    def read_from(self, source: str) -> "Reading":
        """The same, with a source that owns up to any doubt."""
        if self.doubt:
            source += f"; free may be false: {self.doubt}"
        return self._replace(source=source)


class Host(NamedTuple):
    """The RAM, then every other limit on this process's host memory."""

    readings: Sequence[Reading]
    skipped: Sequence[str] = ()  # the limits that couldn't be read, and why


class Shards(NamedTuple):
    """Slurm has granted `own` of a GPU's `total`. Where those are unknown, `doubt` says why."""

    own: int = 0
    total: int = 0
    doubt: str = ""

    def part_of(self, nbytes: int) -> int:
        return nbytes * self.own // self.total


class GpuStatus(NamedTuple):
    """What is known of a GPU besides its identity and its memory."""

    exclusive: bool = False
    cpus: frozenset[int] = frozenset()


class Cores(NamedTuple):
    """The hardware threads that a process may run on, core by core."""

    given: tuple[tuple[int, ...], ...] = ()
    total: int = 0  # threads on the node

    @property
    def threads(self) -> frozenset[int]:
        return frozenset(thread for core in self.given for thread in core)

    @property
    def pinned(self) -> frozenset[int]:
        """Those that the process is held to; none if it may run anywhere."""
        return self.threads if len(self.threads) < self.total else frozenset()


class Core(NamedTuple):
    """Cores sort into the node's order."""

    socket: int
    numa: int
    threads: tuple[int, ...]


class Site(NamedTuple):
    """Where a GPU or a port is attached."""

    cpus: frozenset[int] = frozenset()  # the threads near it; none if that is unknown
    bridges: tuple[str, ...] = ()  # the PCI bridges above it, from the host's down
    address: str = ""


class Port(NamedTuple):
    """A port on the fabric."""

    name: str
    fabric: str  # a key of `pci.VARIABLES`
    handle: str  # what that variable calls it
    site: Site = Site()


class Topology(NamedTuple):
    """How a node is wired, and which of its cores a process may have."""

    cores: tuple[Core, ...] = ()
    cpuset: frozenset[int] = frozenset()
    sites: Mapping[str, Site] = {}  # by the GPUs' UUIDs
    ports: tuple[Port, ...] = ()
    links: Mapping[tuple[str, str], int] = {}  # about the MB/s between two GPUs, in both orders
    job_cpuset: frozenset[int] = frozenset()  # only where `cpuset` is one task's own
    may_be_shared: bool = False  # `cpuset` only seems to be that
    unlisted: tuple[Site, ...] = ()  # the GPUs that a device cgroup hides

    def site(self, gpu: Gpu) -> Site:
        return self.sites.get(gpu.uuid) or Site()

    def within(self, cpus: frozenset[int]) -> tuple[tuple[int, ...], ...]:
        """These threads, core by core, in the node's order."""
        parts = (tuple(each for each in core.threads if each in cpus) for core in self.cores)
        return tuple(filter(None, parts))


class Launch(NamedTuple):
    """A rank's place in its job."""

    local_rank: int | None
    local_size: int  # an upper bound unless `exact`
    exact: bool
    job_size: int
    source: str
    disagreement: str = ""  # between launchers' variables, if there is one
    in_doubt: bool = False  # on every rank alike: the transport should be asked


class PolicyPosition(NamedTuple):
    """The policy that laid a node's ranks over their GPUs, and which of those GPUs is meant."""

    policy: str
    place: int
    gpus: int


class Assignment(NamedTuple):
    """What a rank is given. With no GPUs it is on the CPU."""

    gpus: tuple[Gpu, ...] = ()  # the current one first
    ordinals: tuple[int, ...] = ()  # their numbers in this process
    reason: str = ""
    position: PolicyPosition | None = None  # None for a GPU that was picked by hand
    cores: frozenset[int] = frozenset()  # to pin it to, if any
    whole_cores: int = 0  # how many cores the threads in `cores` are on, under the topology policy
    port: Port | None = None
    # The local ranks on each GPU, by UUID, where `position` can't tell them.
    sharers: Mapping[str, tuple[int, ...]] = {}
    is_placed: bool = False  # by the topology policy, here or in a parent
    abstains: bool = False  # it asked for no GPU

    @property
    def gpu(self) -> Gpu | None:
        """The current GPU."""
        return self.gpus[0] if self.gpus else None

    @property
    def ordinal(self) -> int:
        return self.ordinals[0] if self.ordinals else 0

    def one_by_one(self) -> "list[Assignment]":
        """An assignment for each of its GPUs."""
        pairs = zip(self.gpus, self.ordinals, strict=True)
        return [self._replace(gpus=(gpu,), ordinals=(ordinal,)) for gpu, ordinal in pairs]

    def starting_with(self, first: Gpu) -> "Assignment":
        """The same GPUs, with another of them current."""
        pairs = zip(self.gpus, self.ordinals, strict=True)
        reordered = sorted(pairs, key=lambda pair: pair[0].uuid != first.uuid)
        gpus, ordinals = zip(*reordered, strict=True)
        return self._replace(gpus=gpus, ordinals=ordinals)


ABSTAINS = Assignment(reason="it asked for no GPU", abstains=True)
