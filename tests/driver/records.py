"""Records for the tests of pure rules, which need no driver."""

from rankmap import _vendors
from rankmap._core.records import Gpu, Node
from rankmap._memory.entries import Entry, Pool, Seat
from rankmap._memory.ledger import Ledger
from rankmap._placement.plan import plan_node
from rankmap._vendors.masks import apply_masks

UUIDS = [
    "GPU-aa000000-0000-0000-0000-000000000000",
    "GPU-ab111111-1111-1111-1111-111111111111",
    "GPU-c2222222-2222-2222-2222-222222222222",
    "GPU-d3333333-3333-3333-3333-333333333333",
]
NVIDIA = Node(
    tuple(Gpu("cuda", index, uuid, "H100", "") for index, uuid in enumerate(UUIDS)),
    kind="cuda",
    release=580,
)
AMD = Node(
    tuple(
        Gpu("rocm", index, f"GPU-{0xA0 + index:02x}{'0' * 13}f", "MI210", "") for index in range(8)
    ),
    kind="rocm",
)


def view(node, **env):
    vendor = _vendors.of(node.kind)
    return apply_masks(vendor.masks(env), node, node.gpus, "n01", vendor.labels)


def indexes(node, **env):
    return [gpu.physical_index for gpu in view(node, **env).gpus]


def plan_for(policy, launch, known):
    """The plan that the rank of `launch` makes, from the requests of some local ranks."""
    requests = [each._replace(rank=rank, local_rank=rank) for rank, each in known.items()]
    requests.sort(key=lambda each: each.local_rank != launch.local_rank)
    return plan_node(policy, launch, requests)


def seats_on(rooms, context, **options):
    """A ledger of GPUs with these free bytes, by UUID; and a seat on each."""
    pools = {uuid: Pool(uuid, "device", "gpu", "gpu", free, free) for uuid, free in rooms.items()}
    seats = {
        uuid: Seat(Gpu("cuda", 0, uuid, "", ""), (Entry("rank", uuid, context=context),), **options)
        for uuid in rooms
    }
    return Ledger(pools), seats
