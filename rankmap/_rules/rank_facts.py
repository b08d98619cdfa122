"""What the plan of a node needs to know of each rank."""

from collections.abc import Mapping
from typing import NamedTuple

from rankmap._core.records import Assignment, Cores, GpuCount, Topology, VisibleGpus


class RankFacts(NamedTuple):
    """Only `nearest` and pinning look at `near` and `cores`."""

    visible: VisibleGpus
    near: Mapping[str, frozenset[int]] = {}  # the cores near each visible GPU, by UUID
    cores: Cores = Cores()
    fixed: Assignment | None = None  # a device that it has already, or that was picked by hand
    wants_cores: bool = False
    gpus: GpuCount = 1
    topology: Topology = Topology()  # read only for that policy, and for several GPUs
    has_own_gpus: bool = False  # the scheduler shows each task other GPUs
