"""The launchers, and what each one's set of variables says of a rank."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from rankmap._core.errors import LauncherError
from rankmap._core.text import setting

OWN_MPIRUN = "Use the mpirun that belongs to that library"


class Launcher(NamedTuple):
    """The variables of one launcher. Where a field names several, the first one set counts."""

    name: str
    local_rank: str
    local_size: tuple[str, ...]
    job_size: str
    rank: str
    starts: Literal["mpi", "torch", "any"]  # only MPI jobs, no MPI job, or all kinds
    daemons: tuple[str, ...] = ()  # the processes that start its ranks, as /proc names them
    beside: tuple[str, ...] = ()  # variables without which the others aren't this launcher's
    size_optional: bool = False
    nodes: str = ""
    needs_pmix: bool = False
    is_copied: bool = False  # scripts export these names from another launcher's values
    advice: str = OWN_MPIRUN  # where MPI leaves each rank alone
    job_names: tuple[str, ...] = ()  # the same on all of a job's ranks, and unlike another job's


RAYS_DEVICE = "ACCELERATE_TORCH_DEVICE"
_MEETING = ("MASTER_ADDR", "MASTER_PORT")
# fmt: off
SRUN = Launcher("srun", "SLURM_LOCALID", ("SLURM_STEP_TASKS_PER_NODE",), "SLURM_STEP_NUM_TASKS",
                "SLURM_PROCID", "any", ("slurmstepd",),
                job_names=("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
                advice="Give srun the --mpi= option for that library (see srun --mpi=list)")
RAY = Launcher("Ray Train", "LOCAL_RANK", ("LOCAL_WORLD_SIZE",), "WORLD_SIZE", "RANK", "torch",
               beside=("RANK", "LOCAL_WORLD_SIZE", RAYS_DEVICE), job_names=_MEETING)
# Of the rows with one local rank variable, the first that is present is meant. Otherwise their
# order only says whose name is shown where several agree.
LAUNCHERS = (
    Launcher("torchrun", "LOCAL_RANK", ("LOCAL_WORLD_SIZE",), "WORLD_SIZE", "RANK", "torch",
             beside=("TORCHELASTIC_RUN_ID",),
             job_names=("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", *_MEETING)),
    Launcher("Open MPI", "OMPI_COMM_WORLD_LOCAL_RANK", ("OMPI_COMM_WORLD_LOCAL_SIZE",),
             "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "mpi",
             ("prted", "prterun", "prte", "orted", "orterun", "mpirun", "mpiexec"),
             needs_pmix=True, job_names=("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")),
    Launcher("MVAPICH", "MVP_COMM_WORLD_LOCAL_RANK", ("MVP_COMM_WORLD_LOCAL_SIZE",),
             "MVP_COMM_WORLD_SIZE", "MVP_COMM_WORLD_RANK", "mpi", ("mpispawn",),
             job_names=("MPIRUN_ID",)),
    Launcher("MVAPICH2", "MV2_COMM_WORLD_LOCAL_RANK", ("MV2_COMM_WORLD_LOCAL_SIZE",),
             "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "mpi", ("mpispawn",),
             job_names=("MPIRUN_ID",)),
    Launcher("MPICH or Intel MPI", "MPI_LOCALRANKID", ("MPI_LOCALNRANKS",), "PMI_SIZE",
             "PMI_RANK", "mpi", ("hydra_pmi_proxy", "pmi_proxy"), size_optional=True,
             job_names=("I_MPI_HYDRA_UUID",)),
    Launcher("Cray PALS", "PALS_LOCAL_RANKID", ("PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"), "PMI_SIZE",
             "PALS_RANKID", "any", ("palsd",), size_optional=True, job_names=("PALS_APID",)),
    Launcher("Cray PMI", "PMI_LOCAL_RANK", ("PMI_LOCAL_SIZE",), "PMI_SIZE", "PMI_RANK", "any",
             size_optional=True, job_names=("PALS_APID", "SLURM_JOB_ID", "SLURM_STEP_ID")),
    Launcher("jsrun", "JSM_NAMESPACE_LOCAL_RANK", ("JSM_NAMESPACE_LOCAL_SIZE",),
             "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_RANK", "any", ("jsmd",),
             job_names=("PMIX_NAMESPACE",)),
    Launcher("Flux", "FLUX_TASK_LOCAL_ID", (), "FLUX_JOB_SIZE", "FLUX_TASK_RANK", "any",
             ("flux-shell",), nodes="FLUX_JOB_NNODES", job_names=("FLUX_JOB_ID",)),
    RAY,
    Launcher("DeepSpeed", "LOCAL_RANK", ("LOCAL_SIZE",), "WORLD_SIZE", "RANK", "torch",
             beside=("RANK", "LOCAL_SIZE"), job_names=_MEETING),
    Launcher("a script or a torch launcher", "LOCAL_RANK", ("LOCAL_WORLD_SIZE",), "WORLD_SIZE",
             "RANK", "torch", beside=("RANK",), is_copied=True, job_names=_MEETING),
    Launcher("Lightning", "LOCAL_RANK", ("LOCAL_WORLD_SIZE",), "WORLD_SIZE", "RANK", "torch",
             beside=("NODE_RANK",), is_copied=True, job_names=_MEETING),
    # Its forked and spawned workers get no NODE_RANK.
    Launcher("Lightning", "LOCAL_RANK", ("LOCAL_WORLD_SIZE",), "WORLD_SIZE", "RANK", "torch",
             beside=("MASTER_PORT",), is_copied=True, job_names=_MEETING),
    SRUN,
)
# fmt: on
DAEMONS = frozenset(name for launcher in LAUNCHERS for name in launcher.daemons)
MPI_DAEMONS = frozenset(name for each in LAUNCHERS if each.starts == "mpi" for name in each.daemons)


class Evidence(NamedTuple):
    """What one launcher's set of variables says."""

    launcher: Launcher
    local_rank: int
    local_size: int  # an upper bound unless `exact`
    exact: bool
    job_size: int | None
    rank: int | None


def present(env: Mapping[str, str]) -> list[Launcher]:
    """The launchers that have left their variables."""
    found: dict[str, Launcher] = {}
    for launcher in LAUNCHERS:
        name = launcher.local_rank
        if name not in found and name in env and all(each in env for each in launcher.beside):
            found[name] = launcher
    if SRUN.local_rank in found and not _is_a_task_of_srun(env, list(found.values())):
        del found[SRUN.local_rank]
    return list(found.values())


def _is_a_task_of_srun(env: Mapping[str, str], found: list[Launcher]) -> bool:
    """Slurm's variables are set in batch scripts too, and their children get them."""
    in_a_step = SRUN.job_size in env or SRUN.local_size[0] in env
    if env[SRUN.local_rank] == "0" and not in_a_step:
        return False
    # A launcher that gives no local rank still gives its own job's size.
    is_explained = any(launcher.job_size == "PMI_SIZE" for launcher in found)
    return is_explained or env.get("PMI_SIZE") in (None, env.get(SRUN.job_size))


def may_be_a_shells(env: Mapping[str, str]) -> bool:
    """Whether Slurm's variables may be those of an interactive shell, which is a step's task 0."""
    return "SLURM_PTY_PORT" in env and env.get(SRUN.local_rank) == "0"


def without_the_step(env: Mapping[str, str]) -> dict[str, str]:
    """An interactive shell's variables, as a batch script would have them."""
    names = [SRUN.job_size, *SRUN.local_size]
    # srun's MPI plugin sets these for the shell too, but a launcher inside it sets them anew.
    is_anothers = any(launcher is not SRUN for launcher in present(env))
    is_the_shells = env.get("PMI_SIZE") in (None, env.get(SRUN.job_size))
    is_first = all(env.get(name, "0") == "0" for name in ("PMI_RANK", "PMIX_RANK"))
    if is_the_shells and is_first and not is_anothers:
        names += "PMI_SIZE", "PMI_RANK", "PMIX_RANK"
    return {name: value for name, value in env.items() if name not in names}


def variables_of(launcher: Launcher) -> tuple[str, ...]:
    own = launcher.local_rank, launcher.job_size, launcher.rank
    return (*own, *launcher.local_size, *launcher.beside)


def read(launcher: Launcher, env: Mapping[str, str], world_size: int | None) -> Evidence:
    job_size = number(env, launcher.job_size, least=1)
    local_rank, rank = number(env, launcher.local_rank) or 0, plain_number(env, launcher.rank)
    for name in launcher.local_size:
        if name in env:
            return Evidence(launcher, local_rank, *local_size(env, name), job_size, rank)
    # Every other node has at least one of the job's ranks.
    known = job_size or world_size
    nodes = number(env, launcher.nodes, least=1) if launcher.nodes else None
    size = max((known or 1) - (nodes or 1) + 1, local_rank + 1)
    exact = known is not None and (nodes == 1 or size == 1)
    return Evidence(launcher, local_rank, size, exact, job_size, rank)


def plain_number(env: Mapping[str, str], name: str) -> int | None:
    digits = env.get(name, "").strip()
    return int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 10 else None


def number(env: Mapping[str, str], name: str, least: int = 0) -> int | None:
    """None if it isn't set, and LauncherError if it is wrong."""
    value = plain_number(env, name)
    if (value is None or value < least) and name in env:
        raise LauncherError(
            f"{setting(name, env[name])} is not a whole number of {least} or more.\n"
            "Launchers set it: look for a script that overwrites it, or unset it."
        )
    return value


def local_size(env: Mapping[str, str], name: str) -> tuple[int, bool]:
    """The number of ranks on this node, and whether it is exact."""
    if name not in SRUN.local_size:
        return number(env, name, least=1) or 1, True
    runs = []
    for part in env[name].split(","):
        run = re.fullmatch(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", part.strip())
        if not run:
            raise LauncherError(
                f"{setting(name, env[name])} is not a list of task counts, such as 4(x2),3.\n"
                "srun sets it: look for a script that overwrites it."
            )
        runs.append((int(run[1]), int(run[2] or 1)))
    node = number(env, "SLURM_NODEID")
    if node is not None:
        for tasks, nodes in runs:
            node -= nodes
            if node < 0:
                return tasks, True
    counts = {tasks for tasks, _ in runs}
    return max(counts), len(counts) == 1
