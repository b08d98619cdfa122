from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankmap._placement.freest import Wish, allot
from tests.driver.records import seats_on


@given(st.lists(st.integers(0, 20), min_size=1, max_size=4), st.data())
def test_no_room_is_given_twice(rooms, data):
    ledger, seats = seats_on({str(n): room for n, room in enumerate(rooms)}, 1)
    seen = st.lists(st.sampled_from(list(seats.values())), min_size=1, unique_by=id)
    wishes = data.draw(st.lists(st.builds(Wish, st.integers(0, 9), st.integers(1, 2), seen)))
    spent = Counter()
    for rank, grant in allot(dict(enumerate(wishes)), ledger).items():
        assert len(set(grant) & set(wishes[rank].seats)) == wishes[rank].gpus
        spent.update({seat.gpu.uuid: wishes[rank].need + 1 for seat in grant})
    assert all(spent[str(n)] <= room for n, room in enumerate(rooms))


@pytest.mark.parametrize(
    ("rooms", "needs"), [((80, 60), (35, 35, 28, 28)), ((79, 79), (36, 30, 24, 24, 21, 21))]
)
def test_needs_that_fit_only_one_way(rooms, needs):
    ledger, seats = seats_on(dict(zip("ab", rooms, strict=True)), 0)
    wishes = {rank: Wish(need, 1, list(seats.values())) for rank, need in enumerate(needs)}
    assert allot(wishes, ledger).keys() == wishes.keys()
