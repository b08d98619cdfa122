import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankmap import LauncherError
from rankmap._core.records import Core, Cores, Launch, Topology
from rankmap._placement.dealing import pinned_in_order
from rankmap._placement.requests import Request
from tests.driver.records import NVIDIA, UUIDS, plan_for, view

TWO = view(NVIDIA, CUDA_VISIBLE_DEVICES="0,1")
CROSSED = {UUIDS[0]: frozenset(range(8, 16)), UUIDS[1]: frozenset(range(8))}
CORES = tuple((cpu,) for cpu in range(16))
SOCKETS = Topology(tuple(Core(n // 8, n // 8, (n,)) for n in range(16)), frozenset(range(16)))
UNPINNED = Request(TWO, near=CROSSED, cores=Cores(CORES, 16), wants_cores=True, topology=SOCKETS)


def launch(size, rank=0, exact=True):
    return Launch(rank, size, exact, size, "SLURM_LOCALID")


def pinned(*cores):
    return UNPINNED._replace(cores=Cores(tuple(CORES[n] for n in cores), 16))


def gpus(plan):
    return [plan[rank].gpu.physical_index for rank in sorted(plan)]


@pytest.mark.parametrize(
    ("policy", "expected"), [("cyclic", [0, 1, 0, 1]), ("block", [0, 0, 1, 1])]
)
def test_ranks_that_are_not_known_are_planned_too_where_cores_are_divided(policy, expected):
    plan = plan_for(policy, launch(4, 2), {2: UNPINNED})
    assert gpus(plan) == expected
    assert all(plan[rank].reason.startswith(f"local rank {rank} ") for rank in plan)
    assert [rank for rank in plan if plan[rank].cores] == [2]


def test_an_upper_bound_on_the_ranks_imagines_none():
    plan = plan_for("cyclic", launch(4096, 1, exact=False), {1: UNPINNED})
    assert {rank: mine.cores for rank, mine in plan.items()} == {1: set(range(8))}


def test_ranks_split_the_cores_that_they_have_in_common():
    plan = plan_for("cyclic", launch(3), dict.fromkeys(range(3), UNPINNED))
    assert [plan[n].cores for n in range(3)] == [{8, 9, 10, 11}, set(range(8)), {12, 13, 14, 15}]


def test_with_more_ranks_than_cores_each_still_gets_one():
    plan = plan_for("cyclic", launch(3), dict.fromkeys(range(3), pinned(0, 1)))
    assert [len(mine.cores) for mine in plan.values()] == [1, 1, 1]


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        (2, [{0, 3}, {1, 4, 2, 5}]),
        (3, [{0, 3}, {1, 4}, {2, 5}]),
        (4, [{0, 3}, {1, 4}, {2}, {5}]),
    ],
)
def test_a_core_is_split_only_when_there_are_too_few(ranks, expected):
    facts = Request(TWO, cores=Cores(((0, 3), (1, 4), (2, 5)), 6), wants_cores=True)
    plan = plan_for("cyclic", launch(ranks), dict.fromkeys(range(ranks), facts))
    assert [mine.cores for mine in plan.values()] == expected


def test_cores_that_may_be_one_ranks_own_are_not_split_with_unknown_ranks():
    assert plan_for("cyclic", launch(4), {0: pinned(8, 9, 10, 11)})[0].cores == {8, 9, 10, 11}
    assert plan_for("cyclic", launch(4), {0: pinned(8, 9, 10, 11, 0)})[0].cores == {8, 9}


def test_pinning_needs_the_local_rank():
    facts = UNPINNED._replace(fixed=TWO.assign([TWO.gpus[1]], "by hand"))
    with pytest.raises(LauncherError):
        plan_for("cyclic", launch(2, None, exact=False), {0: facts})


@pytest.mark.parametrize(
    ("known", "expected", "reason"),
    [
        ([pinned(0), pinned(8)], [1, 0], "the nearest"),
        ([pinned(0)], [0, 1], "comm lacks some"),
        ([UNPINNED] * 2, [0, 1], "aren't pinned"),
        ([pinned(0)._replace(near={})] * 2, [0, 1], "affinity is unknown"),
        ([pinned(0), pinned(8)._replace(visible=view(NVIDIA))], [0, 1], "different masks"),
        (pinned_in_order(UNPINNED, 2), [1, 0], "on cores 0-7"),
    ],
)
def test_nearest(known, expected, reason):
    plan = plan_for("nearest", launch(2), dict(enumerate(known)))
    assert gpus(plan) == expected
    assert reason in plan[0].reason


@pytest.mark.parametrize("policy", ["cyclic", "block", "nearest"])
def test_a_device_picked_by_hand_stays(policy):
    mine = TWO.assign([TWO.gpus[1]], "by hand")
    known = {0: pinned(8)._replace(fixed=mine, wants_cores=False), 1: pinned(0)}
    assert plan_for(policy, launch(2), known)[0] == mine


@given(st.sampled_from(["cyclic", "block"]), st.integers(1, 16))
def test_a_rank_that_plans_alone_gets_its_part_of_the_plan_that_all_make_together(policy, size):
    together = plan_for(policy, launch(size), dict.fromkeys(range(size), UNPINNED))
    for rank in range(size):
        assert plan_for(policy, launch(size, rank), {rank: UNPINNED})[rank] == together[rank]
    cores = [core for mine in together.values() for core in mine.cores]
    assert len(cores) == len(set(cores))
