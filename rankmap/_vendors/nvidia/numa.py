"""Which NUMA nodes are the memory of coherent GPUs, as on GH200, GB200 and POWER9."""

import re
from collections.abc import Mapping
from contextlib import suppress

from rankmap._core import files
from rankmap._vendors.nvidia.nvml import Nvml, NVMLError

_CARDS = "/proc/driver/nvidia/gpus"
_COHERENT = re.compile(r"\bG[HB][23]00\b")


def gpu_nodes(nvml: Nvml, coreless: Mapping[int, int]) -> set[int]:
    """Pick from the nodes that have no cores, given with their sizes."""
    named = set(_in_the_drivers_files())
    sizes, is_coherent, is_sliced = [], False, False
    with suppress(NVMLError):
        for gpu in nvml.survey().gpus:
            is_coherent = is_coherent or bool(_COHERENT.search(gpu.name))
            is_sliced = is_sliced or bool(gpu.instance)
            named.add(nvml.numa_node(gpu))
            with suppress(NVMLError):
                sizes.append(nvml.memory(gpu).total)
    named &= coreless.keys()
    if is_sliced and (named or is_coherent):  # each slice then has a node of its own
        return set(coreless)
    # The driver may list only this job's GPUs. The others' nodes are of the same size.
    sizes = [coreless[node] for node in named] or sizes
    alike = {n for n, total in coreless.items() if any(abs(total - s) < s / 10 for s in sizes)}
    return alike or (set(coreless) if is_coherent else set())


def _in_the_drivers_files() -> list[int]:
    texts = [files.read(f"{_CARDS}/{card}/numa_status") or "" for card in files.names(_CARDS)]
    return [int(node) for node in re.findall(r"^Node:\s+([0-9]{1,9})$", "\n".join(texts), re.M)]
