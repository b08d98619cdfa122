"""A rank's place on its node, from the evidence. docs/binding.md gives the rules in words.

Launchers nest in either order, and their variables are inherited or exported by hand, so every set
that is present is weighed. A "set" here is one launcher's variables, read into an `Evidence`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from rankmap._core.errors import LauncherError
from rankmap._core.records import Launch
from rankmap._job import launcher_table
from rankmap._job.launcher_table import SRUN, Evidence, Launcher
from rankmap._job.refusals import refuse_misfit, refuse_split_job

_ALONE = Launch(0, 1, True, 1, "a lone process")


class World(NamedTuple):
    """The job as MPI or torch.distributed knows it."""

    size: int
    rank: int | None = None
    is_mpi: bool = True
    seen: Launch | None = None  # this rank's place, once all of the world's ranks have met


class Starter(NamedTuple):
    """The nearest launcher's daemon above this process, and the environment that it handed down."""

    daemon: str
    env: Mapping[str, str]
    pid: int = 0


FindStarter = Callable[[], Starter | None]


def locate(
    env: Mapping[str, str],
    world: World | None = None,
    starter: FindStarter = lambda: None,
    needs_mpi: bool = False,
) -> Launch:
    """Find this rank's place. `needs_mpi` says that the caller passed an MPI communicator."""
    sets, remarks = _read_all(env, world and world.size)
    if world and world.size > 1:
        return _within(world, env, sets, remarks, starter)
    mpi_is_running = world is not None and world.is_mpi
    if mpi_is_running and any(map(_is_a_torch_job, sets)):
        # This process is no rank of the MPI job that started its torch launcher.
        sets = [each for each in sets if each.launcher.starts != "mpi"]
    launch, chosen = _weigh(sets, starter) if sets else (_without_evidence(env, world), None)
    if mpi_is_running:
        refuse_split_job(env, sets, chosen, needs_mpi)
    refuse_misfit(env, chosen)
    return _with_remarks(launch, chosen, sets, remarks)


def _within(
    world: World,
    env: Mapping[str, str],
    sets: Sequence[Evidence],
    remarks: list[str],
    starter: FindStarter,
) -> Launch:
    """The place of a rank in a world of several, for which only some sets of variables speak.

    `in_doubt` rests only on which sets are present and on job sizes, which a launcher gives all of
    its ranks alike. `Job.must_ask` allows for a rank whose own were changed.
    """
    fitting = [each for each in sets if _may_be_of(each, world)]
    in_doubt = all(world.is_mpi and each.launcher.starts == "torch" for each in fitting)
    ours = [each for each in fitting if None in (each.rank, world.rank) or each.rank == world.rank]
    if not world.is_mpi:  # torch's ranks may be numbered anew, and be only some of a larger job's
        not_torchs = [each for each in sets if each.launcher.starts != "torch"]
        larger = [each for each in not_torchs if (each.job_size or 0) > world.size]
        if larger and not fitting and not any(each.local_size == 1 for each in larger):
            return locate(env, None, starter)
        ours = ours or fitting
    launch, chosen = _weigh(ours, starter) if ours else (_unknown(world.size), None)
    launch = launch._replace(job_size=max(launch.job_size, world.size))
    if world.seen and not _has_ranks_unseen(launch, chosen, world.seen):
        if launch.local_rank != world.seen.local_rank:
            launch, chosen = world.seen, None
        launch = launch._replace(local_size=world.seen.local_size, exact=True)
    else:
        refuse_misfit(env, chosen)
        launch = launch._replace(in_doubt=in_doubt and not world.seen)
    return _with_remarks(launch, chosen, fitting, remarks)


def _has_ranks_unseen(launch: Launch, chosen: Evidence | None, seen: Launch) -> bool:
    """Whether the launcher put more ranks on this node than the transport found there.

    Ranks in containers of their own may share neither memory nor a host name, but do share GPUs.
    """
    if chosen is None or _is_second_hand(chosen) or chosen.local_rank >= launch.local_size:
        return False
    at_least = launch.local_size if launch.exact else chosen.local_rank + 1
    return at_least > seen.local_size


def settles(env: Mapping[str, str], world: World) -> bool:
    """Whether a rank with these variables answers, or raises, without asking the other ranks."""
    try:
        return not locate(env, world._replace(rank=None, seen=None)).in_doubt
    except LauncherError:
        return True


def must_ask(env: Mapping[str, str], world: World, beside: Iterable[Mapping[str, str]]) -> bool:
    """Whether to ask the other ranks. It is no use if one of those `beside` this one won't come."""
    return not any(settles(each, world) for each in (env, *beside))


def _read_all(env: Mapping[str, str], world_size: int | None) -> tuple[list[Evidence], list[str]]:
    """A set that can't be read is an error, unless it is a copy or another set comes before it."""
    sets, errors = [], []
    for launcher in launcher_table.present(env):
        try:
            sets.append(launcher_table.read(launcher, env, world_size))
        except LauncherError as error:
            if not sets and not launcher.is_copied:
                raise
            errors.append(error)
    if errors and not sets:
        raise errors[0]
    return sets, [str(error).partition("\n")[0] for error in errors]


def _is_a_torch_job(evidence: Evidence) -> bool:
    launcher = evidence.launcher
    return launcher.starts == "torch" and not launcher.is_copied and evidence.local_size > 1


def _may_be_of(evidence: Evidence, world: World) -> bool:
    if evidence.job_size is None:
        return evidence.launcher.size_optional
    return evidence.job_size == world.size


def _weigh(sets: Sequence[Evidence], starter: FindStarter) -> tuple[Launch, Evidence | None]:
    """The place that several sets come to, and the set that gave it. They may leave it unknown."""
    rivals = _without_copies(sets)
    # A launcher that put one process on this node tells none apart, whether it is inner or outer.
    rivals = [each for each in rivals if each.local_size > 1] or rivals
    if len({(each.local_rank, each.local_size) for each in rivals}) > 1:
        rivals = _innermost(rivals, starter()) or rivals
    first, job_size = rivals[0], max(each.job_size or each.local_size for each in rivals)
    if other := next((each for each in rivals if each.local_rank != first.local_rank), None):
        bound = max(each.local_size for each in rivals)
        problem = f"{_who(first)} and {_who(other)} give different local ranks, and either may hold"
        return Launch(None, bound, False, job_size, "launchers that disagree", problem), None
    # A set with no local size takes it from one that speaks of the same job.
    sized = [
        each
        for each in sets
        if each.exact
        and each.local_rank == first.local_rank
        and (each in rivals or each.job_size == first.job_size)
    ]
    most_telling = [each for each in sized if each in rivals] or sized or rivals
    sizes = {each.local_size for each in most_telling}
    exact, size = bool(sized) and len(sizes) == 1, max(sizes)
    source = first.launcher.local_rank
    return Launch(first.local_rank, size, exact, max(job_size, size), source), first


def _is_second_hand(evidence: Evidence) -> bool:
    """Whether a script may have exported the set: a torch launcher's, or a part of another's."""
    return evidence.launcher.is_copied or (evidence.job_size is None and not evidence.exact)


def _is_copy_of(evidence: Evidence, other: Evidence) -> bool:
    """Whether a set was copied from another: in each rank, or once for all, which gives them 0."""
    if not _is_second_hand(evidence) or _is_second_hand(other):
        return False
    # A script may also copy the job's rank, which matters only where a node has several.
    copies = (0, other.local_rank, other.rank if other.local_size > 1 else 0)
    has_more_here = evidence.exact and other.exact and other.local_size == 1 < evidence.local_size
    may_be_part = evidence.job_size is None and other.local_size > 1
    is_same_job = evidence.job_size == other.job_size or may_be_part
    return is_same_job and not has_more_here and evidence.local_rank in copies


def _without_copies(sets: Sequence[Evidence]) -> list[Evidence]:
    return [each for each in sets if not any(_is_copy_of(each, other) for other in sets)]


def _innermost(rivals: Sequence[Evidence], starter: Starter | None) -> list[Evidence]:
    """The sets that came after the nearest daemon, or else that daemon's own."""
    if starter is None:
        return []

    def came_later(rival: Evidence) -> bool:
        if rival.launcher not in launcher_table.present(starter.env):
            return True
        try:
            return launcher_table.read(rival.launcher, starter.env, None) != rival
        except LauncherError:
            return True

    # Only slurmstepd starts srun's tasks.
    later = [each for each in rivals if each.launcher is not SRUN and came_later(each)]
    return later or [each for each in rivals if starter.daemon in each.launcher.daemons]


def _without_evidence(env: Mapping[str, str], world: World | None) -> Launch:
    size = world.size if world else launcher_table.number(env, "PMI_SIZE", least=1)
    if size is None and (SRUN.local_rank not in env or "PMIX_RANK" in env):  # not a batch script
        size = launcher_table.number(env, "WORLD_SIZE", least=1)
    is_alone = size == 1 or (size is None and "PMIX_RANK" not in env)
    return _ALONE if is_alone else _unknown(size or 1)


def _unknown(job_size: int) -> Launch:
    return Launch(None, job_size, False, job_size, "no known launcher")


def _who(evidence: Evidence) -> str:
    return f"{evidence.launcher.local_rank} ({evidence.launcher.name})"


def _with_remarks(
    launch: Launch, chosen: Evidence | None, sets: Sequence[Evidence], remarks: list[str]
) -> Launch:
    """Name the sets that speak of this very job, and give another local rank."""
    used = _who(chosen) if chosen else launch.source
    for other in sets:
        is_this_jobs = other.job_size in (None, launch.job_size)
        is_telling = other.local_size > 1 or _is_second_hand(other) or not chosen
        if is_this_jobs and is_telling and launch.local_rank not in (None, other.local_rank):
            remarks.append(f"{_who(other)} gives another local rank than {used}, which is used.")
    return launch._replace(disagreement=" ".join(remarks)) if remarks else launch


def likeliest(env: Mapping[str, str], starter: FindStarter) -> Launcher | None:
    """The launcher that started this process, as well as can be told. It never raises."""
    try:
        sets = _read_all(env, None)[0]
    except LauncherError:
        sets = []
    # What started it matters here, even if that put only one process on the node.
    first_hand = _without_copies(sets)
    inner = _innermost(first_hand, starter()) if len(first_hand) > 1 else []
    chosen = _weigh(inner or sets, starter)[1] if sets else None
    return chosen.launcher if chosen else next(iter(launcher_table.present(env)), None)


def job_rank(env: Mapping[str, str], launcher: Launcher | None) -> int:
    """The rank in the whole job as the launcher counts it, for use where MPI can't say."""
    names = ["PMI_RANK", "PMI_ID", "PMIX_RANK"]
    if launcher:
        names = [launcher.rank, *names, launcher.local_rank]
    for name in names:
        if (rank := launcher_table.plain_number(env, name)) is not None:
            return rank
    return 0
