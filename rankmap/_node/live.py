"""The real machine."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from rankmap import _vendors
from rankmap._core import processes
from rankmap._core.errors import MemoryQueryError
from rankmap._core.records import (
    MARGIN,
    MIB,
    Gpu,
    GpuStatus,
    Launch,
    Node,
    Reading,
    Shards,
    Site,
    Topology,
    VisibleGpus,
)
from rankmap._node import cpus, dmem, pci, shards
from rankmap._node.machine import Machine, Occupancy
from rankmap._vendors import Vendor

_UNLISTED = 8 * MIB  # of each context, about 7 MiB are charged to no process


class LiveMachine(Machine):
    """Its GPUs' vendor answers for them."""

    simulated = False

    def __init__(self) -> None:
        super().__init__(os.environ)
        self._node: Node | None = None
        self._others: Node | None = None  # a survey without the vendors whose GPUs are hidden

    def node(self) -> Node:
        if self._node is None:
            node = _vendors.survey()
            if node.fault:
                return node  # not kept, since it may be mended
            self._node = node
        return self._node

    def possible_vendors(self) -> list[Vendor]:
        return [self.vendor()] if self._node else _vendors.possible()

    def order(self, env: Mapping[str, str]) -> Sequence[Gpu]:
        node = self.node()
        return _vendors.of(node.kind).order(node, env)

    def visible_gpus(self) -> VisibleGpus:
        if self._node is None and (hidden := self._hidden()):
            return hidden
        node = self.node()
        return _vendors.of(node.kind).visible_gpus(node, self.env)

    def _hidden(self) -> VisibleGpus | None:
        """A driver whose GPUs are hidden isn't asked, since hiding is the way round a hung one."""
        if hidden := _vendors.hidden_from_all(self.env):
            return hidden
        if not (left_out := _vendors.left_out(self.env)):
            return None
        self._others = self._others or _vendors.survey(without=list(left_out))
        if self._others.fault:
            return None
        if self._others.gpus:
            self._node = self._others
            return None
        return next(iter(left_out.values()))

    def memory(self, gpu: Gpu) -> Reading | None:
        return _vendors.of(gpu.kind).memory(self.node(), gpu)

    def card_memory(self, gpu: Gpu) -> Reading | None:
        return _vendors.of(gpu.kind).card_memory(gpu)

    def limits(self, gpu: Gpu) -> list[Reading]:
        if gpu.unified or not (limits := list(dmem.limits(gpu))):
            return []
        if not gpu.parent or gpu.tile is not None:
            return limits
        # A card's slices or partitions have one region between them.
        spans = tuple(each.uuid for each in self.node().gpus if each.card == gpu.card)
        return [limit._replace(spans=spans) for limit in limits]

    def status(self, gpu: Gpu) -> GpuStatus:
        status = _vendors.of(gpu.kind).status(gpu)
        # A driver's own answer may be cut down to the cpuset, and knows no board's wiring.
        near = pci.near(pci.address_of(gpu.pci_bus_id), cpus.online_threads())
        return status._replace(cpus=near or status.cpus)

    def occupancy(self, gpu: Gpu) -> Occupancy:
        import psutil

        vendor = _vendors.of(gpu.kind)
        node = self._node or vendor.quiet_survey() or Node()
        if node.gpus:
            self._node = node
        # Asked first, since a list can't show a context that opens after it is read.
        has_context = bool(node.gpus) and vendor.has_context(node, gpu)
        reading = holders = None
        with suppress(MemoryQueryError):
            reading, holders = vendor.quiet_memory(node, gpu), vendor.holders(gpu)
        if holders is None or (has_context and os.getpid() not in holders):
            # A list that lacks this process has another namespace's pids, or gVisor's one for all.
            return Occupancy(reading)
        if None in holders.values():
            return Occupancy(reading, holders)
        if reading is None or reading.doubt or vendor.has_sharing_daemon(self.env):
            return Occupancy(reading, holders)
        # In a container the driver may list another namespace's pids, or none at all.
        are_here = all(map(psutil.pid_exists, holders))
        unlisted = reading.used - sum(filter(None, holders.values()))
        is_whole = are_here and unlisted < MARGIN + _UNLISTED * len(holders)
        return Occupancy(reading, holders, is_whole)

    def resident(self, pid: int) -> int:
        process: int | str = "self" if pid == os.getpid() else pid
        # gVisor gives only the sum, which has the mapped files too.
        return processes.own_bytes("RssAnon", process) or processes.own_bytes("VmRSS", process)

    def room_in_context(self, gpu: Gpu) -> int | None:
        return _vendors.of(gpu.kind).room_in_context(self.node(), gpu)

    def shards(self) -> Shards | None:
        return shards.granted(self.env)

    def topology(self, gpus: Sequence[Gpu], launch: Launch | None = None) -> Topology:
        online, sites = cpus.online_threads(), {}
        for gpu in gpus:
            address = pci.card_address(gpu)
            site = pci.site(f"{pci.DEVICES}/{address}", online) if address else Site()
            sites[gpu.uuid] = site if site.cpus else site._replace(cpus=self.status(gpu).cpus)
        return cpus.cores_and_cpuset(launch)._replace(sites=sites, ports=pci.fabric_ports(online))

    def capability(self, gpu: Gpu) -> tuple[int, int] | None:
        return _vendors.of(gpu.kind).capability(gpu)

    def links(self) -> Mapping[tuple[str, str], int]:
        return self.vendor().links(self.node())

    def unlisted(self, listed: Iterable[Site]) -> tuple[Site, ...]:
        others = pci.others_like({site.address for site in listed})
        online = cpus.online_threads()
        return tuple(pci.site(f"{pci.DEVICES}/{address}", online) for address in others)

    def has_sharing_daemon(self) -> bool:
        return self.vendor().has_sharing_daemon(self.env)
