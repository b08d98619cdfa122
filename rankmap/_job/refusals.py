"""The errors for a place that is unknown, and for a launch that can't be right."""

from collections.abc import Mapping, Sequence

from rankmap._core.errors import LauncherError
from rankmap._core.records import Launch
from rankmap._core.text import setting
from rankmap._job import launcher_table
from rankmap._job.launcher_table import OWN_MPIRUN, Evidence, Launcher


def refuse_misfit(env: Mapping[str, str], chosen: Evidence | None) -> None:
    if chosen and chosen.local_rank >= chosen.local_size:
        rank = chosen.launcher.local_rank
        size = next(name for name in chosen.launcher.local_size if name in env)
        raise LauncherError(
            f"{setting(rank, env[rank])} doesn't fit {setting(size, env[size])}: a local rank is "
            "below the local size.\nOne of them was probably inherited from another job: unset it."
        )


def refuse_split_job(
    env: Mapping[str, str], sets: Sequence[Evidence], chosen: Evidence | None, needs_mpi: bool
) -> None:
    """COMM_WORLD has one rank. Refuse that if the launcher meant to start an MPI job of more."""
    name, fix = "The launcher", OWN_MPIRUN
    sizes: tuple[str, ...] = () if sets else ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    if chosen:
        launcher = chosen.launcher
        torchs = [each.launcher for each in sets if each.launcher.starts == "torch"]
        may_be_mpi = needs_mpi and launcher.starts == "any" and not torchs
        is_meant = launcher.starts == "mpi" or may_be_mpi
        of_one = any(each.job_size == 1 and each.launcher.starts == "mpi" for each in sets)
        if is_meant and not of_one and all(each.is_copied for each in torchs):
            name, fix = launcher.name, launcher.advice
            sizes = launcher.job_size, *launcher.local_size
    for variable in sizes:
        if variable in env and launcher_table.local_size(env, variable)[0] > 1:
            raise LauncherError(
                f"{name} started several ranks ({setting(variable, env[variable])}), but "
                "COMM_WORLD has 1: mpi4py loaded an MPI library that doesn't work with this "
                f"launcher, so each rank runs alone.\n{fix}, or point MPI4PY_LIBMPI at the "
                "launcher's own libmpi."
            )


def cross_check(launch: Launch, local_ranks: list[int]) -> None:
    """Hold the launcher's local ranks against those of the ranks that are found on this node."""
    if launch.local_rank is not None and local_ranks.count(launch.local_rank) > 1:
        raise LauncherError(
            f"{launch.source} is {launch.local_rank} for "
            f"{local_ranks.count(launch.local_rank)} ranks that are on one node.\n"
            f"It was probably inherited from an outer job or shell: unset {launch.source}."
        )


def check_library(launcher: Launcher | None, version: str) -> None:
    """Refuse the pairing in which MPI_Init would abort before anything could explain why."""
    lacks_pmix = version.startswith("MPICH") and "pmix" not in version.lower()
    if launcher and launcher.needs_pmix and lacks_pmix:
        raise LauncherError(
            "Open MPI started this job, but mpi4py loaded an MPICH that doesn't work with that "
            "launcher.\nUse MPICH's mpirun, or point MPI4PY_LIBMPI at Open MPI's libmpi."
        )


def local_rank_of(launch: Launch) -> int:
    """The local rank, for callers that can't do without it."""
    if launch.local_rank is None:
        problem = launch.disagreement or "no known launcher gives its place on the node"
        raise LauncherError(
            f"This process is one rank of a job, but {problem}.\nCall bind on every rank with "
            "comm=MPI.COMM_WORLD or torch's group.WORLD, or pass local_rank= to physical_device."
        )
    return launch.local_rank


def place_among_all(launch: Launch, who: str) -> int:
    """The local rank, for a rule that also needs the number of ranks on the node."""
    local_rank = local_rank_of(launch)
    if not launch.exact:
        raise LauncherError(
            f"{who} needs the number of ranks on this node, and the launcher that "
            f"set {launch.source} doesn't give it.\nCall bind with comm=MPI.COMM_WORLD, or "
            "use the cyclic policy."
        )
    return local_rank
