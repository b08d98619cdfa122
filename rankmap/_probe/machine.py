"""What the rest of rankmap may ask of a machine, real or simulated."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, MutableMapping, Sequence

from rankmap._records import Activity, Choice, Gpu, Node, Reading, View


class Machine(ABC):
    """One node as this process sees it. Identity is cached; figures are read afresh."""

    simulated: bool

    def __init__(self, env: MutableMapping[str, str]) -> None:
        self.env = env  # where the masks are
        self.bound: Choice | None = None
        self.bound_options: frozenset[str] = frozenset()

    @abstractmethod
    def node(self) -> Node: ...

    @abstractmethod
    def order(self, env: Mapping[str, str]) -> Sequence[Gpu]:
        """The GPUs as the runtime numbers them with no mask, under `env`'s CUDA_DEVICE_ORDER."""

    @abstractmethod
    def view(self) -> View: ...

    @abstractmethod
    def memory(self, gpu: Gpu) -> Reading | None:
        """A GPU's own memory. None for a unified GPU that only the host limits."""

    @abstractmethod
    def activity(self, gpu: Gpu) -> Activity: ...

    @abstractmethod
    def has_context(self, gpu: Gpu) -> bool: ...

    @abstractmethod
    def uses_mps(self) -> bool: ...

    def host(self) -> Sequence[Reading]:
        """The RAM, then the cgroups with limits."""
        from rankmap._probe import host  # psutil is too slow an import for a GPU's first query

        return host.memory()

    def disk(self, scratch: str | None) -> Reading:
        from rankmap._probe import host

        return host.disk(scratch)

    def ordinal(self, gpu: Gpu) -> int | None:
        """The number that a GPU has in this process now, if it is visible."""
        for ordinal, visible in enumerate(self.view().gpus):
            if visible.uuid == gpu.uuid:
                return ordinal
        return None
