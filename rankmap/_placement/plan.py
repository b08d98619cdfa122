"""The plan of a node: every rank's GPUs and cores.

`bind`, `exec`, `physical_device`, `check` and its preview all go by `plan_node`, which is pure.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from rankmap._core.records import Assignment, Launch
from rankmap._job.refusals import local_rank_of
from rankmap._memory.ledger import Ledger
from rankmap._placement import dealing, freest, policies, whole_node
from rankmap._placement.requests import NodeRequests, Request


class Policy(NamedTuple):
    """A way to give a node's ranks their GPUs, and what must be read before it can.

    `choose` returns an assignment for each of `node.to_plan()`, and leaves a fixed one as it is.
    Without a flag below, it may know only this rank's request.
    """

    choose: Callable[[NodeRequests], dict[int, Assignment]]
    reads_cores: bool = False  # every rank's `cores` and `near`, so it needs a comm
    reads_topology: bool = False  # it gives out the cores too
    reads_ledger: bool = False  # it goes by the room of the moment, and so claims what it chooses


POLICIES = {
    **{name: Policy(partial(policies.by_number, name)) for name in policies.BY_NUMBER},
    "nearest": Policy(policies.nearest, reads_cores=True),
    "topology": Policy(whole_node.plan, reads_topology=True),
    "freest": Policy(freest.plan, reads_ledger=True),
}


def plan_node(
    policy: str, launch: Launch, requests: Sequence[Request], ledger: Ledger | None = None
) -> dict[int, Assignment]:
    """The ranks' assignments, by local rank. `launch` and the first request are this rank's.

    With a `ledger`, a rank is left out if its GPUs have no room for what it needs.
    """
    rule, node = POLICIES[policy], NodeRequests(launch, requests, ledger or Ledger())
    plan = rule.choose(node)
    if ledger and not rule.reads_ledger:
        plan = freest.only_with_room(plan, node)
    if node.wants_cores and not rule.reads_topology:
        plan = _with_cores(plan, node)
    return plan


def _with_cores(plan: dict[int, Assignment], node: NodeRequests) -> dict[int, Assignment]:
    own, mine = node.own, plan.get(node.own.local_rank)
    if own.wants_cores and mine and mine.gpu:
        local_rank_of(node.launch)  # ranks that can't be told apart would all get the same cores
    # Cores this few may be the launcher's gift to one rank, and then unknown ranks have others.
    has_own_cores = len(own.cores.threads) * node.launch.local_size <= own.cores.total
    rivals = node.known if has_own_cores else node.everyone()
    parts = dealing.near_their_gpus(plan, {rank: rivals[rank] for rank in rivals if rank in plan})
    return {rank: plan[rank]._replace(cores=parts.get(rank, frozenset())) for rank in plan}
