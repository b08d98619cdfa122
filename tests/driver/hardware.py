"""Describe a machine to the stand-in libraries."""

import hashlib
import uuid
from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20
GIB = 1 << 30
# For `Cluster.files`: no process's status has VmHWM, VmPeak, RssAnon or RssFile. gVisor's NVML is
# the driver's option processes="pid1".
GVISOR_FILES = {"/gvisor": ""}


@dataclass
class Card:
    total: int = 8 * GIB  # as CUDA gives it
    used: int = 0
    reserved: int = 479 * MIB  # NVML's total has this besides, as on an H100
    name: str = "NVIDIA H100"
    speed: int = 0
    cpus: tuple = ()
    lost: bool = False
    exclusive: bool = False
    unified: bool = False
    slices: tuple = ()  # the sizes of its MIG GPU instances
    compute_instances: int = 1  # in each of those, whose memory they share
    numa: int = -1  # the NUMA node that NVML says its memory is
    jetson: bool = False  # its UUID has no prefix, and it has no PCI address
    bus: int = 0  # by default 0x1A and up


@dataclass
class IntelCard:
    tiles: int = 2
    total: int = 64 * GIB  # of each tile
    used: tuple = ()  # by tile. The kernel itself always holds a little
    name: str = "Intel(R) Data Center GPU Max 1550"
    model: int = 0x0BD6
    integrated: bool = False
    lost: bool = False
    bus: int = 0  # by default 0x18 and up

    def as_lines(self, index):
        """Its tiles, as level_zero.c reads them."""
        facts = {"name": self.name, "speed": self.model, "bus": self.bus or 0x18 + index}
        facts |= {"unified": self.integrated, "lost": self.lost}
        return [Card(self.total, used, 0, **facts) for used in self.used or [32 * MIB] * self.tiles]


ARC = IntelCard(1, 16 * GIB, name="Intel(R) Arc(TM) A770 Graphics", model=0x56A0)
IRIS = IntelCard(1, name="Intel(R) Iris(R) Xe Graphics", model=0x46A6, integrated=True, bus=2)


def uuid_of(index, node="", prefix="GPU"):
    """The UUID of a card, or with prefix="MIG" of the node's slice of that number."""
    digest = hashlib.sha256(f"{node} {prefix} {index}".encode()).digest()
    return f"{prefix}-{uuid.UUID(bytes=digest[:16])}"


def write_node(folder, cards, options, uuids):
    """`options` are those that the C files look up with `option`."""

    def line(identity, card, index, memory, parent=-1):
        identity = identity.removeprefix("GPU-") if card.jetson else identity
        flags = card.lost, card.exclusive, card.unified, bool(card.slices)
        cpus = sum(1 << cpu for cpu in card.cpus)
        numbers = card.total + card.reserved, card.reserved, card.used, cpus
        fields = identity, *numbers, card.bus or 0x1A + index, card.speed, *map(int, flags), parent
        return " ".join(map(str, (*fields, memory, card.numa, card.name))) + "\n"

    lines = [line(uuids[index], card, index, index) for index, card in enumerate(cards)]
    slices = [(index, total) for index, card in enumerate(cards) for total in card.slices]
    for index, total in slices:
        part = Card(total, reserved=0, name=f"{cards[index].name} MIG {total // GIB}gb")
        first = len(lines)
        for _ in range(cards[index].compute_instances):
            identity = uuid_of(len(lines) - len(cards), prefix="MIG")
            lines.append(line(identity, part, index, first, parent=index))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "gpus").write_text("".join(lines), errors="surrogateescape")
    (folder / "options").write_text("".join(f"{key} {value}\n" for key, value in options.items()))
    (folder / "log").write_text("")
    (folder / "ledger").unlink(missing_ok=True)


def write_tree(root, files):
    for name, text in files.items():
        path = Path(root, name.lstrip("/"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n", errors="surrogateescape")


def host_files(available=64 * GIB):
    """A host with this much RAM available, in no cgroup."""
    figures = {"MemTotal": 128 * GIB, "MemFree": GIB, "MemAvailable": available}
    figures |= dict.fromkeys(["Buffers", "Cached", "Shmem", "Active", "Inactive"], 0)
    meminfo = "\n".join(f"{name}: {nbytes >> 10} kB" for name, nbytes in figures.items())
    return {"/proc/meminfo": meminfo, "/proc/self/cgroup": ""} | numa_files(("0-63", 128, 64))


def numa_files(*nodes):
    """Each node is its cores, and its total and its free GiB."""
    folder = "/sys/devices/system/node"
    files = {f"{folder}/online": f"0-{len(nodes) - 1}"}
    for number, (cores, total, free) in enumerate(nodes):
        figures = {"MemTotal": total, "MemFree": free, "Active(file)": 0, "Inactive(file)": 0}
        lines = (f"Node {number} {name}: {gib << 20:14} kB" for name, gib in figures.items())
        files[f"{folder}/node{number}/meminfo"] = "\n".join(lines)
        files[f"{folder}/node{number}/cpulist"] = cores
    return files


def cgroup_files(version, member, groups, root="/"):
    """A process in `member`. `groups` maps folders to GiB: the limit, the usage and the cache."""
    mount = "/sys/fs/cgroup/memory" if version == 1 else "/sys/fs/cgroup"
    kind = "cgroup cgroup rw,memory" if version == 1 else "cgroup2 cgroup2 rw"
    files = {
        "/proc/self/cgroup": f"4:memory:/{member}\n0::/" if version == 1 else f"0::/{member}",
        "/proc/self/mountinfo": f"30 20 0:99 {root} {mount} rw shared:4 - {kind}",
    }
    for folder, (limit, usage, *cache) in ({"": (None, 0)} | groups).items():
        half = sum(cache) * GIB // 2
        stat = {"active_file": half, "inactive_file": half, "shmem": GIB}
        if version == 1:
            figures = {"limit_in_bytes": limit * GIB if limit else 2**63 - 4096}
            figures["usage_in_bytes"] = usage * GIB
            stat = {"inactive_file": 0} | {f"total_{name}": n for name, n in stat.items()}
        else:
            figures = {
                "max": limit * GIB if limit else "max",
                "high": "max",
                "current": usage * GIB,
            }
        figures["stat"] = "\n".join(f"{name} {nbytes}" for name, nbytes in stat.items())
        files |= {f"{mount}/{folder}/memory.{name}": value for name, value in figures.items()}
    return files


def dmem_files(member, groups):
    """A process in `member`. `groups` has, for each folder, each region's limit and use in GiB."""
    files = cgroup_files(2, member, {})
    for folder, regions in groups.items():
        for place, name in enumerate(["max", "current"]):
            sizes = ((region, figures[place]) for region, figures in regions.items())
            lines = (f"{region} {gib if gib == 'max' else gib * GIB}" for region, gib in sizes)
            files[f"/sys/fs/cgroup/{folder}/dmem.{name}"] = "\n".join(lines)
    return files


@dataclass
class AmdGpu:
    unique_id: int
    bus: int
    function: int = 0
    total: int = 64 * GIB
    used: int = 0
    target: int = 90010
    can_open: bool = True
    drm: bool = True  # whether DRM has its memory files
    kfd: bool = False  # whether KFD counts its used memory
    bank: int = 0  # KFD's size, where it is not `total`: a partition's part, or an APU's GTT
    gtt: int = 0
    gtt_used: int = 0
    device_id: int = 0x740F


def amd_files(gpus):
    """The kernel's files for two CPU nodes and these GPUs."""
    nodes = "/sys/class/kfd/kfd/topology/nodes"
    files = {f"{nodes}/{n}/properties": "cpu_cores_count 64\nsimd_count 0" for n in (0, 1)}
    files["/dev/kfd"] = ""
    for number, gpu in enumerate(gpus):
        node, minor = f"{nodes}/{number + 2}", 128 + number
        files[f"{node}/properties"] = (
            f"cpu_cores_count 0\nsimd_count 416\ngfx_target_version {gpu.target}\ndomain 0\n"
            f"location_id {gpu.bus << 8 | gpu.function}\ndrm_render_minor {minor}\n"
            f"unique_id {gpu.unique_id}\ndevice_id {gpu.device_id}"
        )
        if gpu.can_open:
            files[f"/dev/dri/renderD{minor}"] = ""
        if gpu.gtt:
            files[f"/sys/class/drm/renderD{minor}/device/mem_info_gtt_total"] = gpu.gtt
            files[f"/sys/class/drm/renderD{minor}/device/mem_info_gtt_used"] = gpu.gtt_used
        if gpu.drm:
            files[f"/sys/class/drm/renderD{minor}/device/mem_info_vram_total"] = gpu.total
            files[f"/sys/class/drm/renderD{minor}/device/mem_info_vram_used"] = gpu.used
        if gpu.kfd or gpu.bank:
            size = gpu.bank or gpu.total
            files[f"{node}/mem_banks/0/properties"] = f"heap_type 1\nsize_in_bytes {size}"
        if gpu.kfd:
            files[f"{node}/mem_banks/0/used_memory"] = gpu.used
    return files
