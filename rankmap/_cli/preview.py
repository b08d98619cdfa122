"""Working out what `check` would report for a job that is only imagined."""

from argparse import Namespace

from rankmap._binding.planning import with_cores, with_topology
from rankmap._cli.survey import Errors, noting, with_device, with_place
from rankmap._core.records import Assignment, Cores, Gpu, Launch, Pool, VisibleGpus
from rankmap._machine import pools
from rankmap._machine.machine import Machine
from rankmap._rules import sharing
from rankmap._rules.plan import pinned_in_order, plan_node
from rankmap._rules.rank_facts import RankFacts
from rankmap._rules.reports import RankReport, with_ports


def of_job(machine: Machine, options: Namespace) -> list[RankReport]:
    """A job of like nodes, filled in rank order. Nodes with as many ranks are worked out once."""
    fewest, larger = divmod(options.ranks, options.nodes)
    sizes = [fewest + (node < larger) for node in range(options.nodes)]
    worked = {size: _of_node(machine, size, options) for size in set(sizes)}
    reports: list[RankReport] = []
    for node, local_size in enumerate(sizes):
        host = f"node{node}"
        for report in worked[local_size]:
            reports.append(RankReport(len(reports), host, node, *report[3:]))
    return reports


def _of_node(machine: Machine, local_size: int, options: Namespace) -> list[RankReport]:
    errors: Errors = []
    launch = Launch(0, local_size, True, options.ranks, "preview")
    with noting(errors):
        visible = machine.visible_gpus() if options.gpus else VisibleGpus((), "")
        facts = with_topology(machine, RankFacts(visible, gpus=options.gpus), None)
        known = [facts]
        if options.policy == "nearest":
            # This process's own cores say nothing of the imagined ranks'.
            facts = with_cores(machine, facts)._replace(cores=Cores())
            known = pinned_in_order(facts, local_size)
        planned = plan_node(options.policy, launch, dict(enumerate(known)))
    if errors:
        return [RankReport(0, "", 0, rank, errors=tuple(errors)) for rank in range(local_size)]
    plan = [planned[rank] for rank in range(local_size)]
    reports = _by_gpus(machine, visible, plan, options)
    return with_ports(
        [
            with_place(
                reports[mine.gpus]._replace(local_rank=rank, assignment=mine),
                facts.topology,
                known[rank % len(known)].cores.threads,
                is_first=not rank,
            )
            for rank, mine in enumerate(plan)
        ]
    )


def _by_gpus(
    machine: Machine, visible: VisibleGpus, plan: list[Assignment], options: Namespace
) -> dict[tuple[Gpu, ...], RankReport]:
    """Ranks on the same GPUs differ only in their assignments, so those are read once."""
    disk = pools.disk_pool(machine.disk(None))
    reports: dict[tuple[Gpu, ...], RankReport] = {}
    drawn_on: dict[tuple[Gpu, ...], list[list[Pool]]] = {}
    skipped: dict[tuple[Gpu, ...], list[str]] = {}
    for gpus, mine in {mine.gpus: mine for mine in plan}.items():
        errors: Errors = []
        blank = RankReport(0, "", 0, 0)
        report = with_device(blank, machine, visible, mine, options.require_gpu, errors)
        reports[gpus] = report._replace(errors=tuple(errors))
        with noting(errors):
            own, skipped[gpus] = pools.memory_pools(machine, mine.gpu)
            drawn_on[gpus] = [[*own, disk], *(pools.further_pools(machine, g) for g in gpus[1:])]
    totals = sharing.tally(
        sharing.pack(own) for mine in plan for own in drawn_on.get(mine.gpus, ())
    )
    absent = sharing.Absent({}, 0, options.ranks)
    for gpus, (own, *further) in drawn_on.items():
        unified = pools.is_unified(gpus[0] if gpus else None)
        shares = sharing.divide_pools(own, totals, absent, unified, {}, skipped[gpus])
        shares = sharing.with_further(shares, further, totals, absent)
        reports[gpus] = reports[gpus]._replace(shares=shares)
    return reports
