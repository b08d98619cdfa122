"""The real machine. Its GPUs' vendor answers for them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import psutil

from rankmap import _vendors
from rankmap._core.errors import MemoryQueryError
from rankmap._core.records import (
    MARGIN,
    Gpu,
    GpuStatus,
    Launch,
    Node,
    Reading,
    Site,
    Topology,
    VisibleGpus,
)
from rankmap._node import cpus, pci
from rankmap._node.machine import Machine, Occupancy
from rankmap._vendors import Vendor


class LiveMachine(Machine):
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

    def status(self, gpu: Gpu) -> GpuStatus:
        status = _vendors.of(gpu.kind).status(gpu)
        # A driver's own answer may be cut down to the cpuset, and knows no board's wiring.
        near = pci.near(pci.address_of(gpu.pci_bus_id), cpus.online_threads())
        return status._replace(cpus=near or status.cpus)

    def occupancy(self, gpu: Gpu) -> Occupancy:
        vendor = _vendors.of(gpu.kind)
        node = self._node or vendor.quiet_survey() or Node()
        if node.gpus:
            self._node = node
        reading = holders = None
        with suppress(MemoryQueryError):
            reading, holders = vendor.quiet_memory(node, gpu), vendor.holders(gpu)
        if holders is None or None in holders.values():
            return Occupancy(reading, holders or {})
        if reading is None or vendor.has_sharing_daemon(self.env):
            return Occupancy(reading, holders)
        # In a container the driver may list another namespace's pids, or none at all.
        are_here = all(map(psutil.pid_exists, holders))
        unlisted = reading.used - sum(filter(None, holders.values()))
        return Occupancy(reading, holders, are_here and unlisted < MARGIN)

    def topology(self, gpus: Sequence[Gpu], launch: Launch | None = None) -> Topology:
        online, sites = cpus.online_threads(), {}
        for gpu in gpus:
            # A partition has a function's number, but only its card is on the bus.
            address = pci.address_of(gpu.pci_bus_id)
            if address and gpu.parent:
                address = f"{address[:-1]}0"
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
