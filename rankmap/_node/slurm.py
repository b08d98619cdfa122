"""What Slurm granted on this node, however it was asked for: memory, CPUs and GPUs."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from rankmap._core.errors import unit_of
from rankmap._core.text import setting

_SIZE = re.compile(r"([0-9]{1,12})([KMGT]?)B?", re.I | re.ASCII)  # Slurm itself writes plain MiB
_RUN = r"([0-9]{1,9})(?:\(x[0-9]{1,9}\))?"
_SLUID = re.compile(r"s[0-9A-HJKMNP-TV-Z]{13}")  # a job's unique id, in Crockford's base 32


class Grant(NamedTuple):
    nbytes: int
    source: str


def slurm_grant(env: Mapping[str, str], rss_limit: int | None) -> tuple[Grant | None, list[str]]:
    """The tightest grant, and the settings that couldn't be read. A size of 0 is the whole node.

    Variables of several options can be inherited at once. None of them shows a step's own --mem,
    or a site's default under srun, but slurmstepd also writes the grant to the hard RLIMIT_RSS.
    """
    skipped: list[str] = []
    grants = []
    if rss_limit and "SLURM_JOB_ID" in env:
        grants.append(Grant(rss_limit, "Slurm's grant (RLIMIT_RSS)"))
    options = {"SLURM_MEM_PER_NODE": None, "SLURM_MEM_PER_CPU": _cpus, "SLURM_MEM_PER_GPU": _gpus}
    for name, multiplier in options.items():
        if (value := env.get(name)) is None:
            continue
        if not (size := _SIZE.fullmatch(value.strip())):
            skipped.append(f"{setting(name, value)}, which is not a size in MiB")
        elif nbytes := int(size[1]) * unit_of(size[2] or "M"):
            number = multiplier(env, skipped) if multiplier else 1
            times = f" x {number}" if number > 1 else ""
            grants.append(Grant(nbytes * number, f"Slurm's grant ({name}={size[0]}{times})"))
    return min(grants, default=None), skipped


def is_jobs_cgroup(name: str, env: Mapping[str, str]) -> bool:
    """Whether Slurm gives this job's cgroup that name. From 26.05 it is the SLUID by default."""
    if _SLUID.fullmatch(name):
        return env.get("SLURM_JOB_SLUID", name) == name
    return name == f"job_{env.get('SLURM_JOB_ID')}"


def slurm_cpus(env: Mapping[str, str]) -> int | None:
    """The most CPUs that the job has on any node."""
    return max(_counts(env, "SLURM_JOB_CPUS_PER_NODE", _RUN, []), default=None)


def gives_each_task_gpus(env: Mapping[str, str], visible: int) -> bool:
    """Whether srun shows each task only some of the step's GPUs."""
    binding = env.get("SLURM_TRES_BIND") or env.get("SLURM_GPU_BIND", "")  # the older spelling
    if "SLURM_STEP_ID" not in env or "none" in binding:
        return False
    per_task = "SLURM_GPUS_PER_TASK" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", "")
    return per_task or (bool(binding) and _gpus(env, []) > visible)


def _counts(env: Mapping[str, str], name: str, entry: str, skipped: list[str]) -> list[int]:
    """The positive numbers in a list whose entries each match `entry`."""
    if (value := env.get(name)) is None:
        return []
    matches = [re.fullmatch(entry, part.strip()) for part in value.split(",")]
    if not all(matches):
        skipped.append(f"{setting(name, value)}, which is not a count")
        return []
    return [int(match[1]) for match in matches if match and int(match[1])]


def _cpus(env: Mapping[str, str], skipped: list[str]) -> int:
    here = _counts(env, "SLURM_CPUS_ON_NODE", _RUN, skipped)
    on_each = _counts(env, "SLURM_JOB_CPUS_PER_NODE", _RUN, skipped)
    if here:
        # In a step the first counts every thread of its cores, and memory goes only to usable ones.
        return min(here[0], max(on_each, default=here[0]))
    return min(on_each or _counts(env, "SLURM_CPUS_PER_TASK", _RUN, skipped) or [1])


def _gpus(env: Mapping[str, str], skipped: list[str]) -> int:
    if here := _counts(env, "SLURM_GPUS_ON_NODE", _RUN, skipped):
        return here[0]
    if asked := _counts(env, "SLURM_GPUS_PER_NODE", r"(?:[^:]+:)?([0-9]{1,9})", skipped):
        return sum(asked)
    return len((env.get("SLURM_STEP_GPUS") or env.get("SLURM_JOB_GPUS", "")).split(","))
