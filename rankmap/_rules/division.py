"""Dividing items among ranks that can't all hold the same number."""

from collections.abc import Sequence


def level(count: int, capacities: Sequence[int]) -> list[int]:
    """Each rank's items: equal to within one, except where a rank is full. They must all fit."""
    counts, left = [0] * len(capacities), count
    # Among equals the later ranks go first, so that the odd items land on the earlier ones.
    order = sorted(range(len(capacities)), key=lambda rank: (capacities[rank], -rank))
    for place, rank in enumerate(order):
        each, odd = divmod(left, len(order) - place)
        if capacities[rank] > each:
            for turn, roomy in enumerate(sorted(order[place:])):
                counts[roomy] = each + (turn < odd)
            break
        counts[rank] = capacities[rank]
        left -= counts[rank]
    return counts
