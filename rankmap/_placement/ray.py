"""The GPUs of a Ray Train worker. Ray joins its workers' masks, and tells each its own."""

import re
import sys
from collections.abc import Mapping

from rankmap._core.errors import LauncherError, NoDeviceError
from rankmap._core.records import Assignment, GpuCount, Launch, VisibleGpus
from rankmap._core.text import seen_gpus, setting
from rankmap._job.launcher_table import RAY, RAYS_DEVICE


def assignment(
    env: Mapping[str, str], visible: VisibleGpus, launch: Launch, wanted: GpuCount
) -> Assignment | None:
    """None if the variable names no one GPU, as a plain "cuda" doesn't."""
    shown = setting(RAYS_DEVICE, env[RAYS_DEVICE])
    named = re.fullmatch(r"[a-z]+:([0-9]{1,9})", env[RAYS_DEVICE].strip())
    if not named or not visible.gpus:
        return None
    among = seen_gpus(visible)
    ordinals = _all_ordinals(int(named[1]))
    if max(ordinals) >= len(visible.gpus):
        raise LauncherError(
            f"{shown} is this worker's GPU, but it sees only {among}.\nLeave the mask as Ray Train "
            f"set it, or unset {RAYS_DEVICE}."
        )
    if wanted != "all" and wanted > len(ordinals):
        raise NoDeviceError(
            f"This worker asks for {wanted} GPUs, but Ray Train gave it {len(ordinals)}.\n"
            "Raise resources_per_worker, or ask for fewer."
        )
    gpus = [visible.gpus[each] for each in (ordinals if wanted == "all" else ordinals[:wanted])]
    mine = visible.assign(gpus, f"Ray Train chose it ({shown}), of {among}")
    # The mask is the workers' GPUs and no others, so only if it has too few can any be shared.
    is_a_worker = launch.source in (RAY.local_rank, "torch.distributed")
    if is_a_worker and launch.local_rank is not None and len(visible.gpus) >= launch.local_size:
        return mine._replace(sharers={gpu.uuid: (launch.local_rank,) for gpu in gpus})
    return mine


def _all_ordinals(first: int) -> list[int]:
    """Only Ray itself knows a worker's further GPUs, and a worker's child process can't ask it."""
    train = sys.modules.get("ray.train.torch")
    if train is None or not sys.modules["ray"].is_initialized():
        return [first]
    return [first, *(each.index for each in train.get_devices() if each.index != first)]
