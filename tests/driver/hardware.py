"""Describe a machine to the stand-in libraries."""

import hashlib
import uuid
from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20
GIB = 1 << 30


@dataclass
class Card:
    total: int = 8 * GIB
    used: int = 0
    reserved: int = 0
    name: str = "NVIDIA H100"
    speed: int = 0
    cpus: tuple = ()
    lost: bool = False
    exclusive: bool = False
    unified: bool = False
    slices: tuple = ()  # the sizes of its MIG slices


def uuid_of(index, node="", prefix="GPU"):
    """The UUID of a card, or with prefix="MIG" of the node's slice of that number."""
    digest = hashlib.sha256(f"{node} {prefix} {index}".encode()).digest()
    return f"{prefix}-{uuid.UUID(bytes=digest[:16])}"


def write_node(folder, cards, options, uuids):
    """`options` are those that the C files look up with `option`."""

    def line(identity, card, index, parent=-1):
        flags = card.lost, card.exclusive, card.unified, bool(card.slices)
        numbers = card.total, card.reserved, card.used, sum(1 << cpu for cpu in card.cpus)
        fields = identity, *numbers, 0x1A + index, card.speed, *map(int, flags), parent, card.name
        return " ".join(map(str, fields)) + "\n"

    lines = [line(uuids[index], card, index) for index, card in enumerate(cards)]
    slices = [(index, total) for index, card in enumerate(cards) for total in card.slices]
    for number, (index, total) in enumerate(slices):
        part = Card(total, name=f"{cards[index].name} MIG {total // GIB}gb")
        lines.append(line(uuid_of(number, prefix="MIG"), part, index, parent=index))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "gpus").write_text("".join(lines))
    (folder / "options").write_text("".join(f"{key} {value}\n" for key, value in options.items()))
    (folder / "log").write_text("")
    (folder / "ledger").unlink(missing_ok=True)


def write_tree(root, files):
    for name, text in files.items():
        path = Path(root, name.lstrip("/"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


def host_files(available=64 * GIB):
    """A host with this much RAM available, in no cgroup."""
    figures = {"MemTotal": 128 * GIB, "MemFree": GIB, "MemAvailable": available}
    figures |= dict.fromkeys(["Buffers", "Cached", "Shmem", "Active", "Inactive"], 0)
    meminfo = "\n".join(f"{name}: {nbytes >> 10} kB" for name, nbytes in figures.items())
    return {"/proc/meminfo": meminfo, "/proc/self/cgroup": ""}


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
            f"unique_id {gpu.unique_id}"
        )
        if gpu.can_open:
            files[f"/dev/dri/renderD{minor}"] = ""
        if gpu.drm:
            files[f"/sys/class/drm/renderD{minor}/device/mem_info_vram_total"] = gpu.total
            files[f"/sys/class/drm/renderD{minor}/device/mem_info_vram_used"] = gpu.used
        if gpu.kfd:
            files[f"{node}/mem_banks/0/properties"] = f"heap_type 1\nsize_in_bytes {gpu.total}"
            files[f"{node}/mem_banks/0/used_memory"] = gpu.used
    return files
