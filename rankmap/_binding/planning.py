"""Gathering what a node's plan needs, and taking this rank's part of it."""

import os

from rankmap._core.records import Assignment, GpuCount, Launch, VisibleGpus
from rankmap._machine.machine import Machine
from rankmap._ranks.team import Team
from rankmap._rules.launcher_sets import SRUN
from rankmap._rules.plan import plan_node
from rankmap._rules.policies import FREEST
from rankmap._rules.rank_facts import RankFacts


def with_cores(machine: Machine, facts: RankFacts) -> RankFacts:
    """Add this process's cores and those near each GPU, which take longer to read."""
    near = {gpu.uuid: machine.status(gpu).cpus for gpu in facts.visible.gpus}
    return facts._replace(near=near, cores=machine.cores())


def with_topology(machine: Machine, facts: RankFacts, launch: Launch | None) -> RankFacts:
    """Add how the node is wired. With no `launch`, the ranks are only imagined."""
    from rankmap._rules.grants import gives_each_task_gpus

    visible = facts.visible.gpus
    topology = machine.topology(machine.node().gpus if visible else (), launch)
    if facts.gpus not in (0, 1) and len(visible) > 1:
        topology = topology._replace(links=machine.links())
    has_neighbours = launch is not None and launch.local_size > 1
    # Ranks that another launcher started inside one of srun's tasks all see that task's GPUs.
    are_tasks = launch is not None and launch.source == SRUN.local_rank
    if has_neighbours and are_tasks and visible and gives_each_task_gpus(os.environ, len(visible)):
        topology = topology._replace(unlisted=machine.unlisted(topology.sites.values()))
        facts = facts._replace(has_own_gpus=True)
    return facts._replace(topology=topology)


def plan_own_part(
    team: Team,
    machine: Machine,
    launch: Launch,
    policy: str,
    *,
    visible: VisibleGpus | None = None,
    fixed: Assignment | None = None,
    wants_cores: bool = False,
    gpus: GpuCount = 1,
) -> Assignment:
    """Use inside `team.call`. Ranks may differ in all but `policy`.

    Under the freest policy this only says how many GPUs the rank gets.
    """
    if policy == FREEST:
        policy, wants_cores = "cyclic", False
        if gpus == 1 and not fixed and (seen := machine.visible_gpus().gpus):
            fixed = Assignment(seen[0], 0, "")  # that needs no local rank
    any_pins, any_differs, any_wants_several = team.on_any_rank(
        wants_cores, gpus != 1, gpus not in (0, 1)
    )
    compares_cores = any_pins or policy == "nearest"
    compares = compares_cores or any_differs or policy == "topology"
    if fixed and not compares:
        return fixed
    me = launch.local_rank or 0
    if gpus == 0 or (fixed and not fixed.gpu):
        visible = VisibleGpus((), "")  # the masks may be wrong, and it doesn't matter
    facts = RankFacts(
        visible or machine.visible_gpus(), fixed=fixed, wants_cores=wants_cores, gpus=gpus
    )
    if compares_cores:
        facts = with_cores(machine, facts)
    if policy == "topology" or any_wants_several:
        facts = with_topology(machine, facts, launch)
    others = {}
    if compares:
        # Every rank reads the cores and the ports for itself.
        brief = facts._replace(topology=facts.topology._replace(cores=(), ports=()))
        others = dict(team.neighbour_objects((me, brief)))
    mine = plan_node(policy, launch, {**others, me: facts})[me]
    if team.has_comm and gpus != 1 and len(others) < launch.local_size:
        return mine._replace(sharers={})  # the ranks of another comm may well want another number
    return mine


def with_its_cores(
    team: Team, machine: Machine, launch: Launch, mine: Assignment, wants_cores: bool
) -> Assignment:
    """Use inside `team.call`. Add the cores near GPUs that were chosen outside the plan."""
    planned = plan_own_part(team, machine, launch, "cyclic", fixed=mine, wants_cores=wants_cores)
    return mine._replace(cores=planned.cores) if wants_cores else mine
