"""Which of a node's GPUs a scheduler has granted to the job, as far as its variables tell."""

import re
from collections.abc import Mapping
from typing import NamedTuple


class Scheduler(NamedTuple):
    name: str
    signs: tuple[str, ...]  # variables that only its jobs have
    lists: tuple[str, ...] = ()  # those that list the granted GPUs. The first one set counts
    counter: str = ""  # one that counts them, where the list may be a single task's


SCHEDULERS = (
    Scheduler(
        "Slurm",
        ("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE"),
        ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS"),
        "SLURM_GPUS_ON_NODE",
    ),
    Scheduler("Grid Engine", ("SGE_JOB_SPOOL_DIR", "SGE_HGR_gpu"), ("SGE_HGR_gpu",)),
    Scheduler("HTCondor", ("_CONDOR_JOB_AD", "_CONDOR_AssignedGPUs"), ("_CONDOR_AssignedGPUs",)),
    # For these the grant is taken to be the mask, so no GPU beyond that is known to be the job's.
    Scheduler("PBS", ("PBS_JOBID",)),
    Scheduler("LSF", ("LSB_JOBID",)),
    Scheduler("Flux", ("FLUX_JOB_ID", "FLUX_URI")),
    Scheduler("OAR", ("OAR_JOB_ID",)),
    Scheduler("Ray", ("RAY_JOB_ID",)),
)


class GpuGrant(NamedTuple):
    scheduler: str
    size: int  # the number of GPUs on this node, or 0 if nothing tells it
    numbers: frozenset[int]  # the scheduler's own for them, where it gives plain ones


def gpu_grant(env: Mapping[str, str]) -> GpuGrant | None:
    """None with no scheduler. Where one runs inside another, it is the smaller grant."""
    present = (each for each in SCHEDULERS if any(map(env.get, each.signs)))
    return min((_grant(each, env) for each in present), key=lambda grant: grant.size, default=None)


def _grant(scheduler: Scheduler, env: Mapping[str, str]) -> GpuGrant:
    entries = set(re.findall(r"[^,\s]+", next(filter(None, map(env.get, scheduler.lists)), "")))
    counted = env.get(scheduler.counter, "").strip()
    size = int(counted) if _is_number(counted) else len(entries)
    return GpuGrant(scheduler.name, size, frozenset(map(int, filter(_is_number, entries))))


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,9}", text))
