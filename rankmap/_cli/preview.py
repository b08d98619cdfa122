"""Working out what `check` would report for a job that is only imagined."""

from argparse import Namespace
from collections import Counter
from dataclasses import replace

from rankmap._cli.reports import RankReport, with_ports
from rankmap._cli.survey import Errors, noting, with_device, with_place
from rankmap._core.records import NO_GPUS, Assignment, Cores, Gpu, Launch, VisibleGpus
from rankmap._job.team import ALONE
from rankmap._memory import shares
from rankmap._memory.ledger import Ledger, merged
from rankmap._memory.reading import Caller, read_ledger
from rankmap._placement.cores import pinned_in_order
from rankmap._placement.plan import plan_node
from rankmap._placement.planning import with_cores, with_topology
from rankmap._placement.process import State
from rankmap._placement.requests import Request
from rankmap._placement.sharers import ranks_outside, seats_of


def of_job(state: State, options: Namespace) -> list[RankReport]:
    """A job of like nodes, filled in rank order. Nodes with as many ranks are worked out once."""
    fewest, larger = divmod(options.ranks, options.nodes)
    sizes = [fewest + (node < larger) for node in range(options.nodes)]
    worked = {size: _of_node(state, size, options) for size in set(sizes)}
    reports: list[RankReport] = []
    for node, local_size in enumerate(sizes):
        host = f"node{node}"
        for report in worked[local_size]:
            reports.append(RankReport(len(reports), host, node, *report[3:]))
    return reports


def _of_node(state: State, local_size: int, options: Namespace) -> list[RankReport]:
    errors: Errors = []
    machine = state.machine
    launch = Launch(0, local_size, True, options.ranks, "preview")
    with noting(errors):
        visible = machine.visible_gpus() if options.gpus else NO_GPUS
        request = with_topology(machine, Request(visible, gpus=options.gpus), None)
        alike = [request] * local_size
        if options.policy == "nearest":
            # This process's own cores say nothing of the imagined ranks'.
            request = with_cores(machine, request)._replace(cores=Cores())
            alike = pinned_in_order(request, local_size)
        requests = [each._replace(local_rank=rank) for rank, each in enumerate(alike)]
        planned = plan_node(options.policy, launch, requests)
    if errors:
        return [RankReport(0, "", 0, rank, errors=tuple(errors)) for rank in range(local_size)]
    plan = [planned[rank] for rank in range(local_size)]
    reports = _by_gpus(
        Caller(ALONE, launch, machine, state.job, state.claims), visible, plan, options
    )
    return with_ports(
        [
            with_place(
                reports[mine.gpus]._replace(local_rank=rank, assignment=mine),
                request.topology,
                requests[rank].cores.threads,
                is_first=not rank,
            )
            for rank, mine in enumerate(plan)
        ]
    )


def _by_gpus(
    caller: Caller, visible: VisibleGpus, plan: list[Assignment], options: Namespace
) -> dict[tuple[Gpu, ...], RankReport]:
    """Ranks on the same GPUs differ only in their assignments, so those are read once."""
    machine, ranks = caller.machine, Counter(mine.gpus for mine in plan)
    reports: dict[tuple[Gpu, ...], RankReport] = {}
    views: dict[tuple[Gpu, ...], Ledger] = {}
    for gpus, mine in {mine.gpus: mine for mine in plan}.items():
        errors: Errors = []
        blank = RankReport(0, "", 0, 0)
        report = with_device(blank, machine, visible, mine, options.require_gpu, errors)
        reports[gpus] = report._replace(errors=tuple(errors))
        with noting(errors):
            views[gpus] = read_ledger(caller, seats_of(mine), machine.disk(None))
    ledger = merged(list(views.values())).adding(
        draw._replace(alike=ranks[gpus])
        for gpus, view in views.items()
        for seat in view.seats[0]
        for draw in seat.draws
    )
    # The node's ranks are all in the ledger, but a network's file system serves other nodes too.
    ledger = replace(ledger, present=tuple(range(len(plan))))
    for gpus, view in views.items():
        *_, disk = seats = view.seats[0]
        whole = ledger.adding(ranks_outside(caller, ledger, disk, Assignment()))
        own = shares.of_rank(replace(whole, skipped=view.skipped), seats, {})
        reports[gpus] = reports[gpus]._replace(shares=own)
    return reports
