"""The policies that give a rank its GPU, and who else they put there."""

from collections.abc import Sequence

from rankmap._core.errors import LauncherError
from rankmap._core.records import Assignment, Launch, PolicyPosition, VisibleGpus
from rankmap._core.text import count
from rankmap._rules.launchers import local_rank_of

POLICIES = ("cyclic", "block", "nearest", "topology")
FREEST = "freest"  # it goes by the figures of the moment, so it is no plan of the node
BY_NUMBER = ("cyclic", "block")  # those under which a rank's number alone gives its GPU


def ordinal_for(policy: str, local_rank: int, local_size: int, gpus: int) -> int:
    if policy == "block" and local_size > gpus:
        return local_rank * gpus // local_size
    return local_rank % gpus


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


def by_local_rank(visible: VisibleGpus, launch: Launch, policy: str = "cyclic") -> Assignment:
    """Apply the cyclic or the block policy, which need to know nothing of the other ranks."""
    if not visible.gpus:
        return Assignment(None, 0, visible.origin)
    if launch.local_rank is None and len(visible.gpus) == 1:
        return Assignment(visible.gpus[0], 0, f"the only GPU {visible.origin}")
    local_rank, gpus = local_rank_of(launch), len(visible.gpus)
    rule = "%"
    if policy == "block":
        place_among_all(launch, "The block policy")
        rule = f"of {launch.local_size}, in blocks over"
    ordinal = ordinal_for(policy, local_rank, launch.local_size, gpus)
    among = f"{count(gpus, 'GPU')} {visible.origin}"
    reason = f"local rank {local_rank} ({launch.source}) {rule} {among}"
    return Assignment(visible.gpus[ordinal], ordinal, reason, PolicyPosition(policy, ordinal, gpus))


def nearest(ranks: Sequence[frozenset[int]], gpus: Sequence[frozenset[int]]) -> list[int]:
    """Give each rank a GPU: loads within one of each other, and as few far cores as that allows.

    This is a minimum-cost flow. Each new rank takes the cheapest chain of moves that ends on a
    GPU with the lowest load.
    """
    places = range(len(gpus))
    cost = [
        # Distance outweighs everything; the cyclic choice breaks ties.
        [
            1000 * len(cpus - near) // max(len(cpus), 1) * (len(ranks) + 1)
            + (gpu != rank % len(gpus))
            for gpu, near in enumerate(gpus)
        ]
        for rank, cpus in enumerate(ranks)
    ]
    placed: list[int] = []
    for rank in range(len(ranks)):
        price = list(cost[rank])
        arrival = [rank] * len(gpus)
        improved = True
        while improved:
            improved = False
            for other, old in enumerate(placed):
                for new in places:
                    moved = price[old] + cost[other][new] - cost[other][old]
                    if moved < price[new]:
                        price[new], arrival[new], improved = moved, other, True
        _, _, gpu = min((placed.count(gpu), price[gpu], gpu) for gpu in places)
        while (other := arrival[gpu]) != rank:
            placed[other], gpu = gpu, placed[other]
        placed.append(gpu)
    return placed


def absent_on_gpu(
    position: PolicyPosition | None,
    launch: Launch,
    present: Sequence[int],
    readers: int,
    others: Sequence[int | None] = (),
) -> int:
    """How many of the node's ranks outside `present` may draw on this rank's GPU, at the most.

    `readers` of those present do. `others` has the places of the GPUs that share its memory, with
    None for one whose place is unknown.
    """
    absent = absent_on_node(launch, present)
    if not absent or position is None or launch.local_rank is None:
        return absent
    policy, place, gpus = position
    size = launch.local_size
    if policy in BY_NUMBER and ordinal_for(policy, launch.local_rank, size, gpus) != place:
        return absent  # the device was chosen for another rank, so the others' can't be told
    if policy not in BY_NUMBER or None in others:
        return max(0, min(absent, -(-size // gpus) * (1 + len(others)) - readers))
    loads = [_ranks_at(policy, each, size, gpus) for each in (place, *others) if each is not None]
    return sum(len(ranks) - sum(rank in ranks for rank in set(present)) for ranks in loads)


def _ranks_at(policy: str, place: int, local_size: int, gpus: int) -> range:
    if policy == "block" and local_size > gpus:
        return range(-(-place * local_size // gpus), -(-(place + 1) * local_size // gpus))
    return range(place, local_size, gpus)


def absent_on_node(launch: Launch, present: Sequence[int]) -> int:
    if launch.local_rank is None:
        return max(0, launch.local_size - len(present))
    return launch.local_size - len({rank for rank in present if 0 <= rank < launch.local_size})
