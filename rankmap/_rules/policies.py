"""Which GPU and which cores each of a node's ranks gets."""

from collections.abc import Mapping, Sequence

from rankmap._errors import LauncherError
from rankmap._records import Choice, Launch, Node, Spread, View
from rankmap._rules import masks
from rankmap._rules.launchers import local_rank_of
from rankmap._text import count, ranges

POLICIES = ("cyclic", "block", "nearest")
# Left beside a mask that rankmap narrowed, so that later budgets count from the wider one.
NARROWED = "RANKMAP_NARROWED"


def position(policy: str, local_rank: int, local_size: int, gpus: int) -> int:
    if policy == "block" and local_size > gpus:
        return local_rank * gpus // local_size
    return local_rank % gpus


def choose(view: View, launch: Launch, policy: str = "cyclic") -> Choice:
    """Apply the cyclic or the block policy."""
    if not view.gpus:
        return Choice(None, 0, view.origin)
    local_rank, gpus = local_rank_of(launch), len(view.gpus)
    rule = "%"
    if policy == "block":
        if not launch.exact:
            raise LauncherError(
                f"The block policy needs the number of ranks on this node, and the launcher that "
                f"set {launch.source} doesn't give it.\nCall bind with comm=MPI.COMM_WORLD, or "
                "use the cyclic policy."
            )
        rule = f"of {launch.local_size}, in blocks over"
    ordinal = position(policy, local_rank, launch.local_size, gpus)
    reason = f"local rank {local_rank} ({launch.source}) {rule} {count(gpus, 'GPU')} {view.origin}"
    return Choice(view.gpus[ordinal], ordinal, reason, Spread(policy, ordinal, gpus))


def choose_nearest(
    view: View,
    launch: Launch,
    ranks: Mapping[int, tuple[View, frozenset[int]]],
    near: Sequence[frozenset[int]],
) -> Choice:
    """Apply the nearest policy, or the cyclic one where the topology doesn't allow it.

    `ranks` maps local ranks to their views and cores, and `near` has each visible GPU's cores.
    """
    cyclic = choose(view, launch)
    if cyclic.gpu is None:
        return cyclic
    if sorted(ranks) != list(range(launch.local_size)):
        obstacle = "comm lacks some of this node's ranks"
    elif any(other.gpus != view.gpus for other, _ in ranks.values()):
        obstacle = "the ranks have different masks"
    elif not all(near):
        obstacle = "the GPUs' CPU affinity is unknown"
    elif not any(cpus for _, cpus in ranks.values()):
        obstacle = "the ranks aren't pinned to cores"
    else:
        local_rank = local_rank_of(launch)
        ordinal = nearest([ranks[rank][1] for rank in sorted(ranks)], near)[local_rank]
        reason = (
            f"local rank {local_rank} ({launch.source}) on cores "
            f"{ranges(ranks[local_rank][1]) or 'of any kind'}: the nearest, at an even load, of "
            f"{count(len(near), 'GPU')} {view.origin}"
        )
        return Choice(view.gpus[ordinal], ordinal, reason, Spread("nearest", ordinal, len(near)))
    return cyclic._replace(reason=f"{cyclic.reason}; cyclic, not nearest, because {obstacle}")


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
    spread: Spread | None, launch: Launch, present: Sequence[int], present_on_gpu: int
) -> int:
    """How many of the node's ranks outside `present` may be on this rank's GPU, at the most."""
    absent = absent_on_node(launch, present)
    if not absent or spread is None or launch.local_rank is None:
        return absent
    policy, place, gpus = spread
    size = launch.local_size
    if policy == "nearest":
        return max(0, min(absent, -(-size // gpus) - present_on_gpu))
    if position(policy, launch.local_rank, size, gpus) != place:
        return absent  # the device was chosen for another rank, so the others' can't be told
    if policy == "block" and size > gpus:
        here = range(-(-place * size // gpus), -(-(place + 1) * size // gpus))
    else:
        here = range(place, size, gpus)
    return len(here) - sum(rank in here for rank in set(present))


def absent_on_node(launch: Launch, present: Sequence[int]) -> int:
    if launch.local_rank is None:
        return max(0, launch.local_size - len(present))
    return launch.local_size - len({rank for rank in present if 0 <= rank < launch.local_size})


def narrowing(
    choice: Choice, node: Node, launch: Launch, env: Mapping[str, str]
) -> dict[str, str | None]:
    """The settings that leave a rank only its own GPU. None removes a variable."""
    if choice.gpu is None:
        return {}
    spread = before_narrowing(choice, launch, env.get(NARROWED)).spread
    note = spread and " ".join(map(str, (*spread, _owner(choice.gpu.uuid, launch))))
    return {**masks.narrowed(choice.gpu, node), NARROWED: note}


def before_narrowing(choice: Choice, launch: Launch, note: str | None) -> Choice:
    """Give a choice the spread that it had before rankmap narrowed the mask, if it did."""
    if note and choice.gpu:
        policy, place, gpus, owner = (*note.split(" ", 3), "", "", "")[:4]
        # Ranks of a job started below this one inherit the note, and they all share the GPU.
        known = policy in POLICIES and owner == _owner(choice.gpu.uuid, launch)
        if known and place.isdecimal() and gpus.isdecimal() and int(place) < int(gpus):
            return choice._replace(spread=Spread(policy, int(place), int(gpus)))
    return choice


def _owner(uuid: str, launch: Launch) -> str:
    return f"{uuid} {launch.source}={launch.local_rank}/{launch.job_size}"


def usable_cores(given: frozenset[int], near: frozenset[int]) -> frozenset[int]:
    return given & near or given


def assumed_cores(
    given: frozenset[int], near: Sequence[frozenset[int]], cores: int, launch: Launch, policy: str
) -> dict[int, frozenset[int]]:
    """The usable cores of the ranks that may compete for `given`, where they can't be asked."""
    if not launch.exact or len(given) * launch.local_size <= cores:
        return {}  # the launcher may have given each rank cores of its own
    return {
        rank: usable_cores(given, near[position(policy, rank, launch.local_size, len(near))])
        for rank in range(launch.local_size)
    }


def part_of_cores(
    usable: Sequence[int], local_rank: int, others: Mapping[int, frozenset[int]]
) -> frozenset[int]:
    """This rank's run of `usable`, which it splits with the ranks that have the same cores."""
    same = frozenset(usable)
    rivals = sorted({local_rank, *(rank for rank, cpus in others.items() if cpus == same)})
    place = rivals.index(local_rank)
    first = place * len(usable) // len(rivals)
    return frozenset(usable[first : max((place + 1) * len(usable) // len(rivals), first + 1)])
