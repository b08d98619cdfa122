from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankmap._core.records import CONTEXT, MARGIN, PAGE
from rankmap._memory import shares
from rankmap._memory.entries import WRAPPER, Entry, Pool, Seat
from rankmap._memory.ledger import Ledger, merged
from rankmap._placement.freest import Wish, allot
from rankmap._vendors.nvidia.settings import mps_limit
from tests.driver.hardware import GIB, MIB
from tests.driver.records import NVIDIA

BYTES = st.integers(0, 100 * GIB)


def pools(gpu="a", free=8 * GIB, context=CONTEXT, host=(("ram", 64 * GIB),)):
    """One rank's reading."""
    found = [
        Pool(gpu, "device", "gpu", "gpu", free, free),
        *(Pool(key, "host", "ram", "node", room, room) for key, room in host),
        Pool("disk", "disk", "disk", "node", GIB, GIB),
    ]
    on_gpu = Seat(NVIDIA.gpus[0], (Entry("rank", gpu, gpu, context=context),))
    rest = Seat(None, tuple(Entry("rank", pool.key) for pool in found[1:]))
    return Ledger({pool.key: pool for pool in found}, seats={0: (on_gpu, rest)})


def draws_of(view):
    return [draw for seat in view.seats[0] for draw in seat.draws]


def share_out(ranks, absent=0, reserve=None):
    ledger = merged(ranks).adding(draw for view in ranks for draw in draws_of(view))
    return [
        shares.of_rank(
            ledger.adding(ledger.assumed(draw, absent) for draw in draws_of(view)),
            view.seats[0],
            reserve or {},
        )
        for view in ranks
    ]


@pytest.mark.parametrize(
    ("ranks", "mib"),
    [
        ([pools(), pools()], [3456, 3456]),
        ([pools(), pools(context=0)], [3776, 3776]),
        ([pools(), pools(free=4 * GIB)], [1408, 1408]),
        ([pools("a"), pools("b")], [7552, 7552]),
        ([pools(free=CONTEXT + 3 * MIB)], [2]),
        ([pools(free=0), pools(free=0)], [0, 0]),
    ],
)
def test_device_shares(ranks, mib):
    assert [mine.nbytes["device"] for mine in share_out(ranks)] == [n * MIB for n in mib]


def test_each_host_limit_is_divided_among_the_ranks_under_it():
    ram, job = ("ram", 64 * GIB), ("job", 30 * GIB)
    ranks = [pools(host=[ram, job, ("task", 4 * GIB)]), pools(host=[ram, job]), pools(host=[ram])]
    results = [(mine.nbytes["host"], mine.sharers["host"]) for mine in share_out(ranks)]
    assert results == [(4 * GIB, 1), (15 * GIB, 2), (64 * GIB // 3, 3)]


def test_explain_shows_the_arithmetic_and_the_assumption():
    (mine,) = share_out([pools()], 1, {"device": GIB})
    text = shares.explain(mine)
    assert "8.0 GiB free, for 2 sharers (1 assumed); (a level of 4.0 GiB - an estimated" in text
    assert "less 1.0 GiB in reserve" in text
    assert "The world's comm would count them exactly" in text


RANK = st.builds(
    pools,
    gpu=st.sampled_from("abc"),
    free=BYTES,
    context=st.sampled_from([MARGIN, CONTEXT]),
    host=st.dictionaries(st.sampled_from(["ram", "job", "task"]), BYTES, min_size=1).map(
        dict.items
    ),
)


@given(st.lists(RANK, min_size=1, max_size=9), st.integers(0, 3), BYTES)
def test_no_pool_is_over_committed(ranks, absent, reserve):
    results = share_out(ranks, absent, {"device": reserve})
    spent, overhead, lowest, largest, least = Counter(), Counter(), {}, Counter(), {}
    for mine, result in zip(ranks, results, strict=True):
        for pool, draw in zip(mine.pools.values(), draws_of(mine), strict=True):
            share = result.nbytes[pool.tier]
            assert type(share) is int
            assert share >= 0
            spent[pool.key] += share
            overhead[pool.key] += draw.context
            least[pool.key] = min(least.get(pool.key, CONTEXT), draw.context)
            largest[pool.key] = max(largest[pool.key], share)
            lowest[pool.key] = min(lowest.get(pool.key, pool.free), pool.free)
    for key, free in lowest.items():
        # Each absent rank is left as high a level as any that is here: a share and a context.
        levels = spent[key] + overhead[key] + absent * (largest[key] + least[key])
        assert levels <= free or not spent[key]


CLAIMANTS = st.lists(st.tuples(st.integers(0, 20 * GIB), st.booleans()), max_size=4)


def beside(claimants, free):
    """A GPU with claimants, each given as its unspent bytes and whether it named no need."""
    entries = (
        Entry("claimant", "a", name=str(n), is_open=is_open)._replace(
            promised=nbytes, claimed=nbytes, ahead=nbytes
        )
        for n, (nbytes, is_open) in enumerate(claimants)
    )
    return pools(free=free).adding(entries)


def seat_under(name):
    return Seat(NVIDIA.gpus[0], (Entry("rank", "a", "a", under=name, context=CONTEXT),))


@given(CLAIMANTS, st.integers(0, 3), BYTES)
def test_claimants_that_each_ask_alone_get_their_claims_and_no_more_than_is_free(
    claimants, heirs, spare
):
    free = spare + sum(nbytes for nbytes, _ in claimants)
    ledger, spent = beside(claimants, free), 0
    for n, (nbytes, _) in enumerate(claimants):
        # The first is a wrapper, under which several ranks divide its claim.
        ranks = [seat_under(str(n))] * (1 if n else 1 + heirs)
        share = ledger.taken(ranks).share(ranks[0])
        assert share > nbytes // len(ranks) - CONTEXT - PAGE
        spent += (share + CONTEXT) * len(ranks) if share else 0
    assert spent <= free


@given(CLAIMANTS, st.integers(1, 4), BYTES)
def test_a_share_a_room_a_level_and_a_grant_agree(claimants, ranks, free):
    ledger, seat = beside(claimants, free), seat_under("")
    share = ledger.taken([seat] * ranks).share(seat)
    assert ledger.rooms([seat] * ranks) == [share] * ranks
    level = ledger.taken([seat] * ranks).level(seat)
    assert share == max(0, level - CONTEXT) // PAGE * PAGE

    def is_granted(need):
        wishes = dict.fromkeys(range(ranks), Wish(need, 1, [seat]))
        return allot(wishes, ledger).keys() == wishes.keys()

    assert not share or is_granted(share)
    if not any(is_open for _, is_open in claimants):
        assert not is_granted(share + PAGE)


def test_ranks_outside_the_call_are_under_a_wrapper_around_the_job_but_not_under_a_ranks_own():
    wrapper = Entry("claimant", "a", name="w", promised=4 * GIB, kinds=frozenset([WRAPPER]))
    (draw,) = seat_under("w").draws
    assert pools().adding([wrapper]).assumed(draw, 1).under == "w"
    assert pools().adding([wrapper._replace(is_of_job=True)]).assumed(draw, 1).under == ""


@pytest.mark.parametrize(
    ("value", "limit"),
    [("0=8G,1=512M", 512 * MIB), ("1=2GB", 2 * GIB), ("0=8G", None), ("GPU-c2=1G", GIB)],
)
def test_mps_limits(value, limit):
    assert mps_limit(value, NVIDIA.gpus[2], 1) == (limit, [])


def test_an_unreadable_mps_limit():
    assert mps_limit("8G,0=1G", NVIDIA.gpus[0], 0) == (GIB, ["8G"])
