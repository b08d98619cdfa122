"""Generate a node's wiring as the kernel's files, complete enough for hwloc's `lstopo`."""

import os
import struct
from dataclasses import dataclass
from pathlib import Path

from tests.driver.hardware import numa_files, write_tree

GPU, AMD_GPU = (0x030200, 0x10DE, 0x2330), (0x038000, 0x1002, 0x7408)
INFINIBAND, ETHERNET = (0x020700, 0x15B3, 0x1021), (0x020000, 0x15B3, 0x101F)
SLINGSHOT, CONSOLE = (0x020000, 0x17DB, 0x0501), (0x030000, 0x1A03, 0x2000)


@dataclass
class Device:
    """Devices with the same `root` are behind one host bridge, on the buses that follow it."""

    model: tuple
    numa: int
    root: int
    bus: int
    name: str = ""  # a port's
    is_up: bool = True


def listed(cpus):
    return ",".join(map(str, sorted(cpus)))


def cpus_in(text):
    parts = (part.partition("-") for part in text.split(",") if part)
    return {cpu for first, _, last in parts for cpu in range(int(first), int(last or first) + 1)}


@dataclass
class Board:
    sockets: int = 2
    numa_nodes: int = 1  # in each socket
    cores: int = 4  # in each NUMA node
    threads: int = 2
    devices: tuple = ()
    siblings_adjacent: bool = False  # as on POWER; x86 numbers all the first threads first
    name: str = "Generated"

    @property
    def all_cores(self):
        return self.sockets * self.numa_nodes * self.cores

    def threads_of(self, *cores):
        step, stride = (self.threads, 1) if self.siblings_adjacent else (1, self.all_cores)
        return {core * step + n * stride for core in cores for n in range(self.threads)}

    def near(self, numa):
        return self.threads_of(*range(numa * self.cores, (numa + 1) * self.cores))

    def _mask(self, cpus):
        words, bits = range(-(-self.all_cores * self.threads // 32)), sum(1 << n for n in cpus)
        return ",".join(f"{bits >> 32 * word & 0xFFFFFFFF:08x}" for word in reversed(words))

    def write(self, root, cpuset=None):
        online = self.threads_of(*range(self.all_cores))
        nodes = range(self.sockets * self.numa_nodes)
        files = numa_files(*((listed(self.near(node)), 16, 8) for node in nodes))
        files |= {
            f"/sys/devices/system/node/node{n}/cpumap": self._mask(self.near(n)) for n in nodes
        }
        files |= {
            f"/sys/devices/system/cpu/{name}": listed(online) for name in ("online", "possible")
        }
        files |= {"/sys/class/dmi/id/board_name": self.name, "/proc/cpuinfo": ""}
        files["/affinity/cpuset"] = listed(cpuset or online)
        in_a_socket = self.numa_nodes * self.cores
        for core in range(self.all_cores):
            socket = core // in_a_socket
            package = self.threads_of(*range(socket * in_a_socket, (socket + 1) * in_a_socket))
            for cpu in self.threads_of(core):
                facts = {
                    "physical_package_id": socket,
                    "core_id": core % in_a_socket,
                    "thread_siblings_list": listed(self.threads_of(core)),
                    "thread_siblings": self._mask(self.threads_of(core)),
                    "core_siblings": self._mask(package),
                }
                files |= {
                    f"/sys/devices/system/cpu/cpu{cpu}/topology/{k}": v for k, v in facts.items()
                }
        write_tree(root, files)
        for folder in ("class/infiniband", "class/cxi", "bus/pci/devices"):
            Path(root, "sys", folder).mkdir(parents=True, exist_ok=True)
        for device in self.devices:
            self._attach(Path(root), device)

    def _attach(self, root, device):
        host = root / f"sys/devices/pci0000:{device.root:02x}"
        bridge = host / f"0000:{device.root:02x}:{device.bus - device.root:02x}.0"
        card = bridge / f"0000:{device.bus:02x}:00.0"
        for folder, (kind, vendor, model) in (
            (bridge, (0x060400, 0x1022, 0x153E)),
            (card, device.model),
        ):
            near = self.near(device.numa)
            facts = {"class": f"{kind:#08x}", "vendor": f"{vendor:#06x}", "device": f"{model:#06x}"}
            facts |= {"local_cpulist": listed(near), "local_cpus": self._mask(near)}
            write_tree(folder, facts | {"numa_node": device.numa})
            config = bytearray(64)
            struct.pack_into("<HH4xIxxB", config, 0, vendor, model, kind << 8, folder is bridge)
            config[0x18:0x1B] = device.root, device.bus, device.bus
            (folder / "config").write_bytes(config)
            _link(root / "sys/bus/pci/devices" / folder.name, folder)
        if device.name:
            kind = "cxi" if device.model == SLINGSHOT else "infiniband"
            port, is_ethernet = card / kind / device.name, device.model == ETHERNET
            facts = {
                "node_guid": "b8e9:2403:00ba:a4c8",
                "ports/1/state": "4: ACTIVE" if device.is_up else "1: DOWN",
                "ports/1/link_layer": "Ethernet" if is_ethernet else "InfiniBand",
                "ports/1/lid": "0x0" if is_ethernet else "0x17",
            }
            write_tree(port, facts if kind == "infiniband" else {"uevent": ""})
            _link(port / "device", card)
            _link(root / "sys/class" / kind / device.name, port)


def _link(path, target):
    path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def with_a_port_each(numa_of_gpus, **shape):
    """A board whose every GPU shares a host bridge with a port of its own."""
    devices = []
    for n, numa in enumerate(numa_of_gpus):
        root = 0x10 * (n + 1)
        devices += (
            Device(GPU, numa, root, root + 1),
            Device(INFINIBAND, numa, root, root + 2, f"mlx5_{n}"),
        )
    return Board(devices=tuple(devices), **shape)


def cpuset_files(member, groups, version=2):
    """A process in the cgroup `member`. `groups` maps folders to their cores."""
    mount = "/sys/fs/cgroup/cpuset" if version == 1 else "/sys/fs/cgroup"
    kind = "cgroup cgroup rw,cpuset" if version == 1 else "cgroup2 cgroup2 rw"
    name = "cpuset.effective_cpus" if version == 1 else "cpuset.cpus.effective"
    return {
        "/proc/self/cgroup": f"3:cpuset:/{member}" if version == 1 else f"0::/{member}",
        "/proc/self/mountinfo": f"30 20 0:99 / {mount} rw shared:4 - {kind}",
        **{f"{mount}/{folder}/{name}": listed(cpus) for folder, cpus in groups.items()},
    }
