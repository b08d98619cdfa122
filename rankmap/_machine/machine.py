"""What the rest of rankmap may ask of a machine and do to it, whether real or simulated."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import ExitStack

from rankmap import _vendors
from rankmap._core.records import (
    Claim,
    Cores,
    Gpu,
    GpuStatus,
    Host,
    Launch,
    Node,
    Reading,
    Site,
    Topology,
    VisibleGpus,
)
from rankmap._machine import cpus
from rankmap._machine.occupancy import Occupancy
from rankmap._vendors.base import Vendor


class Machine(ABC):
    """One node as this process sees it. Identity is cached; figures are read afresh."""

    simulated: bool

    def __init__(self, env: MutableMapping[str, str]) -> None:
        self.env = env  # where the masks are
        self.binding: object = None  # `Binding`'s place, so that it ends with a simulation

    # Looking.

    @abstractmethod
    def node(self) -> Node: ...

    def vendor(self) -> Vendor:
        return _vendors.of(self.node().kind)

    def possible_vendors(self) -> list[Vendor]:
        """Those that `vendor` may turn out to be, found without asking a driver."""
        return [self.vendor()]

    def parts(self, gpu: Gpu) -> tuple[Gpu, ...]:
        """As `Vendor.parts`."""
        return _vendors.of(gpu.kind).parts(self.node(), gpu)

    @abstractmethod
    def order(self, env: Mapping[str, str]) -> Sequence[Gpu]:
        """The GPUs as the runtime would number them under `env`, if it had no mask."""

    @abstractmethod
    def visible_gpus(self) -> VisibleGpus: ...

    def ordinal(self, gpu: Gpu) -> int | None:
        """The number that a GPU has in this process now, if it is visible."""
        for ordinal, visible in enumerate(self.visible_gpus().gpus):
            if visible.uuid == gpu.uuid:
                return ordinal
        return None

    @abstractmethod
    def memory(self, gpu: Gpu) -> Reading | None:
        """A GPU's own memory. None for a unified GPU that only the host limits."""

    @abstractmethod
    def card_memory(self, gpu: Gpu) -> Reading | None:
        """The memory of the card that a GPU is a partition of, where that is a further limit."""

    def device_readings(self, gpu: Gpu) -> list[Reading]:
        """Each pool of device memory that a GPU draws on."""
        if parts := self.parts(gpu):
            # Blocks are spread evenly, so each part limits the whole to a multiple of its room.
            ways = len(parts)
            return [
                r._replace(free=r.free * ways, source=f"{ways} x {part.number}, {r.source}")
                for part in parts
                if (r := self.memory(part))
            ]
        own = self.memory(gpu)
        if own and gpu.instance:
            own = _vendors.of(gpu.kind).pool_of_slice(self.node(), gpu, own)
        return [reading for reading in (own, self.card_memory(gpu)) if reading]

    def tightest_memory(self, gpu: Gpu | None) -> Reading:
        """A device's memory. For the CPU and for a unified GPU, the host's limits count too."""
        own = self.memory(gpu) if gpu else None
        if own and gpu and not gpu.unified:
            return own
        readings = [*self.host().readings, *filter(None, [own])]
        tightest = min(readings, key=lambda reading: reading.free)
        return tightest._replace(source=f"{tightest.source} (unified)") if gpu else tightest

    @abstractmethod
    def status(self, gpu: Gpu) -> GpuStatus: ...

    def occupancy(self, gpu: Gpu) -> Occupancy:
        return Occupancy(self.memory(gpu))

    def claims(self) -> Sequence[Claim]:
        """A simulated machine has none."""
        return ()

    def may_be_open(self, gpu: Gpu, ordinal: int) -> bool:
        return self.has_started(gpu) and _vendors.of(gpu.kind).may_be_open(ordinal)

    @abstractmethod
    def has_started(self, gpu: Gpu) -> bool:
        """Whether the GPU's runtime has started in this process, and so has read its masks."""

    @abstractmethod
    def has_context(self, gpu: Gpu) -> bool: ...

    @abstractmethod
    def has_sharing_daemon(self) -> bool: ...

    @abstractmethod
    def topology(self, gpus: Sequence[Gpu], launch: Launch | None = None) -> Topology:
        """With the sites of `gpus`, and without the two parts below, which take longer to read."""

    @abstractmethod
    def links(self) -> Mapping[tuple[str, str], int]:
        """`Topology.links`."""

    @abstractmethod
    def capability(self, gpu: Gpu) -> tuple[int, int] | None:
        """As `Vendor.capability`."""

    def unlisted(self, listed: Iterable[Site]) -> tuple[Site, ...]:
        """`Topology.unlisted`."""
        return ()

    def cores(self) -> Cores:
        """The launcher's pinning is the job's and not the node's, so it is never simulated."""
        return cpus.read()

    def host(self) -> Host:
        from rankmap._machine import host  # a GPU's first query doesn't wait for this

        return host.read()

    def has_own_host(self) -> bool:
        """False for a simulated machine that borrows the real one's RAM."""
        return True

    def has_own_cores(self) -> bool:
        """The same for its cores."""
        return True

    def disk(self, scratch: str | None) -> Reading:
        from rankmap._machine import disk

        return disk.read(scratch)

    # Acting. Each change pushes the way back on `undo`.

    @abstractmethod
    def on_hardware(self, action: Callable[..., object], *arguments: object) -> None:
        """Call something that changes the real process, unless this machine is simulated."""

    def make_current(self, gpu: Gpu, ordinal: int, undo: ExitStack) -> None:
        self.on_hardware(_vendors.of(gpu.kind).make_current, gpu, ordinal, undo)

    def cap(self, gpu: Gpu, more: int, loosen: bool) -> Callable[[], None] | None:
        """As `Framework.cap`, for a machine that has an allocator of its own."""
        return None

    def pin(self, cores: frozenset[int], undo: ExitStack) -> None:
        self.on_hardware(cpus.pin, cores, undo)

    def set_variables(self, settings: Mapping[str, str | None], undo: ExitStack) -> None:
        """None removes a variable."""
        undo.callback(update, self.env, {name: self.env.get(name) for name in settings})
        update(self.env, settings)


def update(env: MutableMapping[str, str], settings: Mapping[str, str | None]) -> None:
    for name, value in settings.items():
        if value is None:
            env.pop(name, None)
        else:
            env[name] = value
