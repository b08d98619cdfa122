from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankmap._core.records import CONTEXT
from rankmap.models._packing import Load, allot, fewest, load_of
from tests.driver.hardware import GIB, MIB
from tests.driver.records import seats_on


@pytest.mark.parametrize(
    ("layers", "overhead", "rooms", "homes"),
    [
        ([1] * 4, 1.5, {"a": 6, "b": 9}, "bbbb"),
        ([1] * 8, 1.5, {"a": 8, "b": 0, "c": 8, "d": 7}, "aaaacccc"),
        ([1] * 9, 1.5, {"a": 5, "b": 10}, "bbbbbbaaa"),
        ([2] * 4, 1.5, {"a": 4, "b": 4, "c": 4}, "abbc"),
        ([3, 3, 9], 1, {"a": 9, "b": 6}, "bba"),
        ([1] * 4, 1.5, {"a": 5}, None),
        ([6], 1.5, {"a": 8, "b": 8}, None),
        ([4, 4, 4], 1, {"a": 7, "b": 7}, None),
    ],
)
def test_fewest(layers, overhead, rooms, homes):
    found = fewest(
        Load(tuple(layers), overhead), list(rooms), lambda gpus: list(map(rooms.get, gpus))
    )
    assert found == (homes and list(homes))


def request(gib, gpus):
    return Load((GIB // 2,) * (2 * gib), 1), gpus


def allotted(requests, free, absent=0, **options):
    ledger, seats = seats_on(free, CONTEXT, **options)
    offers = {rank: tuple(map(seats.get, gpus)) for rank, (_, gpus) in enumerate(requests)}
    outside = [ledger.assumed(seat.draws[0], absent) for seat in seats.values()]
    loads = {rank: load for rank, (load, _) in enumerate(requests)}
    fits = allot(loads, replace(ledger, seats=offers).adding(outside))
    return [fits[rank] for rank in loads]


def rooms(*requests, **options):
    fits = allotted(requests, dict.fromkeys("abcd", 8 * GIB), **options)
    return [homes and {gpu: n // MIB for gpu, n in room.items()} for homes, room in fits]


def test_ranks_get_gpus_of_their_own_where_there_are_enough():
    assert rooms(*[request(10, "abcd")] * 2) == [{"a": 7552, "b": 7552}, {"c": 7552, "d": 7552}]
    assert rooms(request(1, "ab"), request(1, "a")) == [{"b": 7552}, {"a": 7552}]


def test_ranks_get_the_budgets_shares_where_there_are_not():
    assert rooms(*[request(1, "ab")] * 4) == [{"a": 3456}, {"b": 3456}] * 2
    assert rooms(request(1, "a"), absent=1) == [{"a": 3456}]


def test_an_exclusive_gpu_is_never_shared():
    assert rooms(*[request(1, "a")] * 2, is_exclusive=True) == [{"a": 7552}, None]


@given(st.lists(st.integers(0, 9 * GIB), min_size=1, max_size=4), st.data())
def test_no_gpu_is_over_committed_and_every_layer_has_room(free, data):
    free = {str(n): nbytes for n, nbytes in enumerate(free)}
    layers = st.lists(st.integers(0, GIB), min_size=1, max_size=12).map(tuple)
    load = st.tuples(layers, st.floats(1, 2), st.integers(0, GIB)).map(lambda given: Load(*given))
    one = st.tuples(load, st.lists(st.sampled_from(list(free)), unique=True))
    requests = data.draw(st.lists(one, min_size=1, max_size=5))
    spent = Counter()
    for (mine, gpus), (homes, room) in zip(requests, allotted(requests, free), strict=True):
        if homes is not None:
            assert set(homes) == set(room) <= set(gpus)
            loads = load_of(mine.layers, homes)
            assert all(load + mine.working <= room[gpu] for gpu, load in loads.items())
            spent.update({gpu: nbytes + CONTEXT for gpu, nbytes in room.items()})
    assert all(spent[gpu] <= nbytes for gpu, nbytes in free.items())
