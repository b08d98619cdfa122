"""How ROCm reads its masks: first ROCr (amd_filter_device.cpp), and then HIP (rocdevice.cpp)."""

import re
from collections.abc import Mapping, Sequence
from functools import partial

from rankmap._core.records import Gpu, Node
from rankmap._vendors.masks import Mask, c_integer, means_none, numbered_gpu, only_match

ROCR = "ROCR_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
CUDA = "CUDA_VISIBLE_DEVICES"  # HIP reads this where its own is unset

_NO_ID = "GPU-XX"  # what ROCm calls a GPU whose id is 0
# ROCr reads a number with strtol, which must take the whole entry, and cuts it to 32 bits.
_NUMBER = re.compile(r"[+-]?(0X[0-9A-F]{1,15}|0[0-7]{0,20}|[1-9][0-9]{0,17})")


def masks(env: Mapping[str, str]) -> list[Mask]:
    found = []
    if (value := env.get(ROCR)) is not None:
        found.append(Mask(ROCR, value, partial(_pick_as_rocr, value), means_none(value)))
    for name in (HIP, CUDA):
        if (value := env.get(name)) is not None:
            # HIP takes off a pair of double quotes, and takes an empty pair for no setting.
            quoted = re.fullmatch(r' *"(.*)" *', value, re.DOTALL)
            bare = quoted[1] if quoted else value
            if bare or not quoted:
                return [*found, Mask(name, value, partial(_pick_as_hip, bare), means_none(bare))]
    return found


def rocm_uuid(gpu: Gpu) -> str:
    """The UUID that ROCm knows a device by, which a card's partitions may share."""
    return gpu.card if gpu.card[4:].strip("0") else _NO_ID


def _pick_as_rocr(value: str, _: list[str], order: Sequence[Gpu], node: Node) -> list[Gpu]:
    gpus: list[Gpu] = []
    for raw in value.removesuffix(",").split(",")[: len(order)]:
        entry = raw.strip().upper()
        if not entry:
            return []  # ROCm fails to start
        if entry.startswith("GPU-") and len(entry) > 4:
            named = (gpu for gpu in order if rocm_uuid(gpu) != _NO_ID)
            gpu = only_match([gpu for gpu in named if rocm_uuid(gpu).upper().startswith(entry)])
        elif _NUMBER.fullmatch(entry) and (number := c_integer(entry)) is not None:
            gpu = numbered_gpu(number & 0xFFFFFFFF, order)
        else:
            break
        if gpu is None or gpu in gpus:
            break
        gpus.append(gpu)
    return gpus


def _pick_as_hip(value: str, _: list[str], order: Sequence[Gpu], node: Node) -> list[Gpu]:
    gpus: list[Gpu] = []
    for entry in value.split(","):
        if entry.startswith("GPU-"):
            gpu = next((gpu for gpu in order if rocm_uuid(gpu).startswith(entry)), None)
        else:
            gpu = next((gpu for number, gpu in enumerate(order) if entry == str(number)), None)
        if gpu is None:
            break
        if gpu not in gpus:
            gpus.append(gpu)
    return gpus
