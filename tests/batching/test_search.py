from statistics import mean

import pytest

from rankmap._batching.sizes import Bracket


def search(limit, start, ceiling=1 << 48):
    bracket, tried = Bracket(), []
    while size := bracket.next_size(start, ceiling):
        tried.append(size)
        bracket = bracket.after(size, size <= limit)
    return bracket.fits, tried


def test_the_goals_over_every_limit_from_8_to_4096():
    ratios, failures = [], []
    for limit in range(8, 4097):
        found, tried = search(limit, 1)
        ratios.append(found / limit)
        failures.append(sum(size > limit for size in tried))
    assert 0.9 <= min(ratios) <= max(ratios) <= 1
    assert mean(ratios) >= 0.95
    assert mean(failures) <= 4


@pytest.mark.parametrize("start", [3, 1000, 10**6])
def test_any_start_ends_within_5_percent(start):
    assert all(0.95 * limit <= search(limit, start)[0] <= limit for limit in range(1, 2000))


def test_the_ceiling_is_the_last_size_tried():
    assert search(1000, 1, 24) == (24, [1, 2, 4, 8, 16, 24])
    assert search(1000, 64, 24) == (24, [24])
