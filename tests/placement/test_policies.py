from collections import Counter
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankmap._core.records import Launch, PolicyPosition
from rankmap._placement import nearness, policies
from tests.driver.records import NVIDIA, view


def launch(rank, size):
    return Launch(rank, size, True, size, "SLURM_LOCALID")


@pytest.mark.parametrize(
    ("policy", "ranks", "gpus"),
    [
        ("cyclic", 6, [0, 1, 2, 3, 0, 1]),
        ("block", 8, [0, 0, 1, 1, 2, 2, 3, 3]),
        ("block", 6, [0, 0, 1, 2, 2, 3]),
        ("block", 2, [0, 1]),
    ],
)
def test_policies(policy, ranks, gpus):
    choices = [policies.by_local_rank(view(NVIDIA), launch(n, ranks), policy) for n in range(ranks)]
    assert [choice.gpu.physical_index for choice in choices] == gpus


def test_the_reason():
    choice = policies.by_local_rank(view(NVIDIA, CUDA_VISIBLE_DEVICES="2,3"), launch(3, 4))
    assert choice.reason == "local rank 3 (SLURM_LOCALID) % 2 GPUs in CUDA_VISIBLE_DEVICES=2,3"


@given(st.sampled_from(list(policies.BY_NUMBER)), st.integers(1, 20), st.integers(1, 8), st.data())
def test_absent_sharers_are_counted_exactly(policy, size, gpus, data):
    present = sorted(data.draw(st.sets(st.integers(0, size - 1), min_size=1)))
    places = [policies.BY_NUMBER[policy].place_of(rank, size, gpus) for rank in range(size)]
    mine = places[present[0]]
    here = [rank for rank in range(size) if places[rank] == mine]
    spread, readers = PolicyPosition(policy, mine, gpus), len(set(here) & set(present))
    absent = policies.absent_on_gpu(spread, launch(present[0], size), present, readers)
    assert absent + readers == len(here)


CORES = st.frozensets(st.integers(0, 3), min_size=1, max_size=2)


@given(st.lists(CORES, min_size=1, max_size=5), st.lists(CORES, min_size=1, max_size=3))
def test_nearest_is_the_best_even_placement(ranks, gpus):
    def is_even(places):
        loads = [Counter(places)[gpu] for gpu in range(len(gpus))]
        return max(loads) - min(loads) <= 1

    def distance(places):
        return sum(len(cpus - gpus[n]) / len(cpus) for cpus, n in zip(ranks, places, strict=True))

    placed = nearness.nearest(ranks, gpus)
    assert is_even(placed)
    everything = product(range(len(gpus)), repeat=len(ranks))
    assert distance(placed) == min(map(distance, filter(is_even, everything)))
