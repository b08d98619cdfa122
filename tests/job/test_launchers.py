import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankmap import LauncherError
from rankmap._core.records import Launch
from rankmap._job import launchers
from rankmap._job.launchers import Starter, World
from rankmap._job.refusals import cross_check, local_rank_of


def locate(env, size, seen=None, rank=None, starter=None, **options):
    return launchers.locate(env, size and World(size, rank, True, seen), lambda: starter, **options)


def variables(text):
    return dict(pair.split("=") for pair in text.split())


TORCHRUN = "TORCHELASTIC_RUN_ID=a LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 WORLD_SIZE=8"
OPEN_MPI = "OMPI_COMM_WORLD_LOCAL_RANK=2 OMPI_COMM_WORLD_LOCAL_SIZE=4 OMPI_COMM_WORLD_SIZE=8"
MPICH = "MPI_LOCALRANKID=3 MPI_LOCALNRANKS=4 PMI_SIZE=8"
SRUN = "SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=4(x2) SLURM_STEP_NUM_TASKS=8"
ONE_TASK_EACH = "SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_STEP_NUM_TASKS=2"
LONE_TORCHRUN = "TORCHELASTIC_RUN_ID=a LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 WORLD_SIZE=1"


@pytest.mark.parametrize("world", [None, 8])
@pytest.mark.parametrize(
    ("env", "local_rank", "local_size"),
    [
        (TORCHRUN, 1, 4),
        (OPEN_MPI, 2, 4),
        ("MV2_COMM_WORLD_LOCAL_RANK=1 MV2_COMM_WORLD_LOCAL_SIZE=2 MV2_COMM_WORLD_SIZE=8", 1, 2),
        (MPICH, 3, 4),
        ("MPI_LOCALRANKID=3 MPI_LOCALNRANKS=4", 3, 4),
        ("PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2", 1, 2),
        ("PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=2 PMI_SIZE=8", 1, 2),
        ("JSM_NAMESPACE_LOCAL_RANK=5 JSM_NAMESPACE_LOCAL_SIZE=6 JSM_NAMESPACE_SIZE=8", 5, 6),
        ("FLUX_TASK_LOCAL_ID=2 FLUX_JOB_SIZE=8 FLUX_JOB_NNODES=2", 2, 7),
        ("LOCAL_RANK=1 RANK=5 LOCAL_SIZE=4 WORLD_SIZE=8", 1, 4),
        (SRUN, 0, 4),
        ("MVP_COMM_WORLD_LOCAL_RANK=1 MVP_COMM_WORLD_LOCAL_SIZE=2 MVP_COMM_WORLD_SIZE=8", 1, 2),
        ("LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=8", 1, 8),
        (f"{ONE_TASK_EACH} {OPEN_MPI}", 2, 4),
        (f"{ONE_TASK_EACH} {TORCHRUN}", 1, 4),
        (f"{SRUN} SLURM_PTY_PORT=1", 0, 4),
        (f"{LONE_TORCHRUN} {MPICH}", 3, 4),
        (f"{SRUN} RANK=4 LOCAL_RANK=0 WORLD_SIZE=8", 0, 4),
        (f"{OPEN_MPI} RANK=0 LOCAL_RANK=0 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4", 2, 4),
        (f"{MPICH} RANK= LOCAL_RANK= WORLD_SIZE=", 3, 4),
        (f"{MPICH} OMPI_COMM_WORLD_LOCAL_RANK=0", 3, 4),
        ("FLUX_TASK_LOCAL_ID=2 FLUX_JOB_SIZE=8 PMI_LOCAL_RANK=2 PMI_LOCAL_SIZE=4 PMI_SIZE=8", 2, 4),
        (f"SLURM_LOCALID=0 {MPICH}", 3, 4),
    ],
)
def test_each_launcher_alone_and_among_others(env, world, local_rank, local_size):
    launch = locate(variables(env), world)
    assert (launch.local_rank, launch.local_size) == (local_rank, local_size)


@pytest.mark.parametrize(("node", "size"), [(0, 4), (1, 4), (2, 3)])
def test_slurm_tasks_per_node(node, size):
    env = "SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_STEP_NUM_TASKS=11"
    assert locate(variables(f"{env} SLURM_NODEID={node}"), 11)[:3] == (1, size, True)


@pytest.mark.parametrize("env", ["", "LOCAL_RANK=3", "SLURM_LOCALID=0"])
def test_a_lone_process_is_local_rank_0(env):
    assert locate(variables(env), None)[:4] == (0, 1, True, 1)


@pytest.mark.parametrize("env", ["", "SLURM_LOCALID=0", SRUN, OPEN_MPI])
def test_a_launcher_of_another_job_size_is_not_trusted(env):
    assert locate(variables(env), 4).local_rank is None
    split = Launch(3, 4, True, 4, "MPI")
    assert locate(variables(env), 4, split)[:5] == split[:5]


def test_an_unknown_place_says_what_to_pass():
    with pytest.raises(LauncherError, match=r"comm=MPI.COMM_WORLD.*local_rank="):
        local_rank_of(locate({"PMI_SIZE": "4"}, None))


@pytest.mark.parametrize("env", [OPEN_MPI, "OMPI_COMM_WORLD_SIZE=8", MPICH])
def test_a_job_of_8_whose_world_has_1(env):
    with pytest.raises(LauncherError, match=r"SIZE=8\), but COMM_WORLD has 1"):
        locate(variables(env), 1)


def test_under_torchrun_a_world_of_1_is_normal():
    assert locate(variables(f"{TORCHRUN} {OPEN_MPI}"), 1, needs_mpi=True).local_rank == 1


@pytest.mark.parametrize("value", ["", "x", "-1", "1.0", "9" * 5000, "\N{SUPERSCRIPT TWO}"])
@pytest.mark.parametrize("name", ["MPI_LOCALRANKID", "MPI_LOCALNRANKS", "PMI_SIZE"])
def test_a_variable_that_is_no_number(name, value):
    with pytest.raises(LauncherError, match=f"{name}=.*not a whole number"):
        locate(variables(MPICH) | {name: value}, None)


def test_a_local_rank_past_the_local_size():
    with pytest.raises(LauncherError, match="MPI_LOCALRANKID=4 doesn't fit MPI_LOCALNRANKS=4"):
        locate(variables(MPICH) | {"MPI_LOCALRANKID": "4"}, 8)


def test_two_ranks_with_one_local_rank():
    with pytest.raises(LauncherError, match="SLURM_LOCALID is 0 for 2 ranks"):
        cross_check(locate(variables(SRUN), 8), [0, 0])


@pytest.mark.parametrize(
    ("inner", "place"),
    [
        ("RANK=1 LOCAL_RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2", (1, 2)),
        ("RANK=0 LOCAL_RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2", (0, 2)),
        ("NODE_RANK=0 LOCAL_RANK=1 WORLD_SIZE=2", (1, 2)),
        ("RANK=1 LOCAL_RANK=0 WORLD_SIZE=2", (0, 1)),
    ],
)
def test_an_inner_job_as_large_as_the_outer_one_is_no_copy(inner, place):
    assert locate(variables(f"{ONE_TASK_EACH} SLURM_PROCID=1 {inner}"), None)[:2] == place


def test_sets_that_nothing_decides_between_are_both_named():
    with pytest.raises(LauncherError, match=r"LOCAL_RANK \(Open MPI\) and SLURM_LOCALID \(srun\)"):
        local_rank_of(locate(variables(f"{SRUN} {OPEN_MPI}"), None))


@pytest.mark.parametrize(
    ("daemon", "handed_down", "local_rank"),
    [
        ("prted", f"{SRUN} {OPEN_MPI} {TORCHRUN}", 2),
        ("slurmstepd", f"{SRUN} {OPEN_MPI} {TORCHRUN}", 0),
        ("prted", f"{SRUN} {OPEN_MPI}", 1),
    ],
)
def test_the_processes_above_say_which_launcher_is_innermost(daemon, handed_down, local_rank):
    env, starter = (
        variables(f"{SRUN} {OPEN_MPI} {TORCHRUN}"),
        Starter(daemon, variables(handed_down)),
    )
    assert locate(env, None, starter=starter).local_rank == local_rank


def test_mpis_own_rank_says_which_set_is_stale():
    env = variables(f"{SRUN} SLURM_PROCID=0 {OPEN_MPI} OMPI_COMM_WORLD_RANK=6")
    launch = locate(env, 8, rank=6)
    assert (launch.local_rank, launch.in_doubt) == (2, False)
    assert "SLURM_LOCALID (srun) gives another local rank than OMPI_" in launch.disagreement


def test_a_launcher_stands_against_a_transport_that_found_fewer_ranks():
    assert locate(variables(OPEN_MPI), 8, Launch(0, 1, True, 8, "MPI"))[:3] == (2, 4, True)
    flux = variables("FLUX_TASK_LOCAL_ID=2 FLUX_JOB_SIZE=8 FLUX_JOB_NNODES=2")
    assert locate(flux, 8, Launch(0, 1, True, 8, "MPI"))[:3] == (2, 7, False)
    exported = variables("RANK=2 LOCAL_RANK=2 LOCAL_WORLD_SIZE=8 WORLD_SIZE=8")
    assert locate(exported, 8, Launch(2, 4, True, 8, "MPI"))[:3] == (2, 4, True)


def test_otherwise_what_the_transport_saw_outranks_every_variable():
    launch = locate(variables(OPEN_MPI), 8, Launch(1, 4, True, 8, "MPI"))
    assert launch[:5] == (1, 4, True, 8, "MPI")
    assert "(Open MPI) gives another local rank than MPI" in launch.disagreement


# Each launcher's daemon, and its variables from a local rank, local size, rank and job size.
SETS = {
    "srun": "slurmstepd SLURM_LOCALID={0} SLURM_STEP_TASKS_PER_NODE={1} SLURM_PROCID={2} "
    "SLURM_STEP_NUM_TASKS={3}",
    "Open MPI": "prted OMPI_COMM_WORLD_LOCAL_RANK={0} OMPI_COMM_WORLD_LOCAL_SIZE={1} "
    "OMPI_COMM_WORLD_RANK={2} OMPI_COMM_WORLD_SIZE={3}",
    "Hydra": "hydra_pmi_proxy MPI_LOCALRANKID={0} MPI_LOCALNRANKS={1} PMI_RANK={2} PMI_SIZE={3}",
    "MVAPICH": "mpispawn MVP_COMM_WORLD_LOCAL_RANK={0} MVP_COMM_WORLD_LOCAL_SIZE={1} "
    "MVP_COMM_WORLD_RANK={2} MVP_COMM_WORLD_SIZE={3}",
    "torchrun": "- TORCHELASTIC_RUN_ID=a LOCAL_RANK={0} LOCAL_WORLD_SIZE={1} "
    "RANK={2} WORLD_SIZE={3}",
}


@st.composite
def places(draw):
    size, nodes = draw(st.integers(1, 4)), draw(st.integers(1, 3))
    local_rank, node = draw(st.integers(0, size - 1)), draw(st.integers(0, nodes - 1))
    return local_rank, size, node * size + local_rank, nodes * size


@settings(max_examples=1500)
@given(
    st.lists(
        st.tuples(st.sampled_from(list(SETS)), places()),
        min_size=1,
        max_size=3,
        unique_by=lambda layer: layer[0],
    ),
    st.sampled_from(["", "in the batch script", "in each rank", "in a shell long ago"]),
    st.booleans(),
    st.booleans(),
)
def test_a_stack_of_launchers_gives_the_true_local_rank_or_an_error(stack, export, mpi, parents):
    innermost, (local_rank, local_size, rank, size) = stack[-1]
    copies = {"in the batch script": (0, 0, size), "in a shell long ago": (0, 0, 1)}
    copies["in each rank"] = rank, local_rank, size
    exports = export and "RANK={} LOCAL_RANK={} WORLD_SIZE={}".format(*copies[export])
    env, starter = variables(exports), None
    for name, place in stack:
        daemon, text = SETS[name].split(" ", 1)
        env |= variables(text.format(*place))
        starter = starter if daemon == "-" else Starter(daemon, dict(env))
    world = size if mpi and innermost != "torchrun" and size > 1 else None
    launch = locate(env, world, rank=rank, starter=starter if parents else None)

    # Where the innermost put one process on the node, an outer one tells the node's apart.
    outer = [place[0] for _, place in stack if place[1] > 1]
    assert launch.local_rank in ([local_rank] if local_size > 1 or world else [*outer, 0]) + [None]
    assert not launch.in_doubt
    if launch.local_rank is None:
        assert len(stack) > 1
        assert local_size == 1 or not parents
    elif local_size > 1:
        assert launch.local_size >= local_size


ODDITIES = st.one_of(
    st.tuples(st.sampled_from(["unset", "garble"]), st.integers(0, 20)),
    st.tuples(st.just("stray"), st.sampled_from(list(SETS))),
    st.tuples(st.just("export"), st.integers(0, 4)),
    st.tuples(st.just("clear"), st.none()),
)


def with_oddity(env, oddity, place):
    kind, which = oddity
    if kind == "clear":
        return {}
    if kind == "stray":
        return env | variables(SETS[which].split(" ", 1)[1].format(*place))
    if kind == "export":
        return env | variables(f"RANK={place[2]} LOCAL_RANK={which} WORLD_SIZE={place[3]}")
    name = [*env, "nothing"][which % (len(env) + 1)]
    return env | {name: "x"} if kind == "garble" else {n: env[n] for n in env if n != name}


@settings(max_examples=1500)
@given(
    st.lists(st.tuples(st.sampled_from(list(SETS)), places()), max_size=2),
    st.sampled_from([None, "srun", "Open MPI", "Hydra", "MVAPICH"]),
    st.lists(st.lists(ODDITIES, max_size=2), min_size=2, max_size=4),
)
def test_ranks_whose_variables_differ_all_ask_or_none_does(outer, innermost, oddities):
    size, inherited, envs = len(oddities), {}, []
    for name, place in outer:
        if place[3] != size:  # a job of the same size would be the one that MPI runs in
            inherited |= variables(SETS[name].split(" ", 1)[1].format(*place))
    for rank, own in enumerate(oddities):
        place = rank, size, rank, size
        env = with_oddity(inherited, ("stray", innermost), place) if innermost else inherited
        for oddity in own:
            env = with_oddity(env, oddity, place)
        envs.append(env)

    asking = set()
    for rank, env in enumerate(envs):
        world, beside = World(size, rank), envs[:rank] + envs[rank + 1 :]
        try:
            launch = launchers.locate(env, world)
        except LauncherError:
            asking.add(False)
            continue
        asks = launch.in_doubt and launchers.must_ask(env, world, beside)
        asking.add(asks)
        if not asks and not launch.in_doubt:
            assert launch.local_rank in (rank, None)
    assert len(asking) == 1
