"""The findings that say why a job that runs is slow. docs/findings.md lists the codes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

from rankmap._cli.reports import RankReport, Sighting
from rankmap._core.records import Core, Topology
from rankmap._core.text import count, numbered, size

_USE_TOPOLOGY = 'Use the topology policy: bind(policy="topology") or exec --policy topology'
_FEWER_THREADS = "and unset OMP_NUM_THREADS; or lower that to a rank's cores"
_WIDELY = 1.5  # the largest share over the smallest

_Threads = frozenset[int]


def of_node(node: Sequence[RankReport]) -> Iterator[Sighting]:
    for report in node:
        if report.is_far:
            near = frozenset().union(*(site.cpus for site in report.sites))
            fix = f"{_USE_TOPOLOGY}, or change the launcher's binding"
            if near.isdisjoint(report.cpuset):
                fix = "Its cpuset has none of those, so ask the scheduler for cores near the GPU"
            yield (
                "far-gpu",
                f"Pinned to {numbered('core', report.cpus)}, but the GPU is near "
                f"{numbered('core', near)}. {fix}.",
                [report],
            )
    if any(report.cpus != report.cpuset for report in node):
        demands = tuple((each.cpus, each.threads, _of_use(each)) for each in node)
        for message, places in _crowds(node[0].topology.cores, demands):
            yield "crowded-cores", message, [node[place] for place in places]
    yield from _hidden_gpus([report for report in node if report.gpus])


def _of_use(report: RankReport) -> _Threads:
    """The cores that would serve a rank. A far one that idles is no waste."""
    near = frozenset().union(*(site.cpus or report.cpuset for site in report.sites))
    return report.cpuset & near or report.cpuset


@lru_cache(maxsize=16)  # a large job has few shapes of node
def _crowds(
    cores: tuple[Core, ...], demands: tuple[tuple[_Threads, int, _Threads], ...]
) -> list[tuple[str, list[int]]]:
    """Given each rank's cores, threads and useful cores: a message and the ranks of each crowd."""
    firsts = {thread: core.threads[0] for core in cores for thread in core.threads}
    held = [frozenset(firsts.get(cpu, cpu) for cpu in cpus) for cpus, _, _ in demands]
    busy, crowds = frozenset().union(*held), []
    for group in filter(None, dict.fromkeys(held)):
        places = [place for place, own in enumerate(held) if own and own <= group]
        useful = frozenset().union(*(demands[place][2] for place in places))
        threads = sum(demands[place][1] for place in places)
        room = len(frozenset().union(*(demands[place][0] for place in places)))
        if {firsts.get(cpu, cpu) for cpu in useful} <= busy:
            continue
        if len(places) > len(group):
            what, fix = count(len(places), "rank"), _USE_TOPOLOGY
        elif threads > room:
            what, fix = f"{threads} OpenMP threads", f"{_USE_TOPOLOGY}, {_FEWER_THREADS}"
        else:
            continue
        where = count(len(Topology(cores).within(group)) or len(group), "core")
        crowds.append((f"{what} are pinned to {where} while other cores idle. {fix}.", places))
    return crowds


def _hidden_gpus(on_gpus: Sequence[RankReport]) -> Iterator[Sighting]:
    listings = {report.machine.gpus for report in on_gpus}
    if len(listings) < 2:
        return
    used = {gpu.uuid for report in on_gpus for gpu in report.gpus}
    blind = [each for each in on_gpus if not used <= {gpu.uuid for gpu in each.machine.gpus}]
    if not blind:
        return
    cause = "Device cgroups hide the GPUs of neighbouring ranks"
    fix = "With Slurm, ask with --gpus-per-node and --gpu-bind=none, and let rankmap choose"
    if any(report.gpu_aware and not report.avoids_ipc for report in blind):
        yield (
            "no-gpu-ipc",
            f"{cause}, so this GPU-aware MPI fails or is slow between them. {fix}; on a Cray, "
            "MPICH_GPU_IPC_ENABLED=0 also serves.",
            blind,
        )
    else:
        yield "hidden-gpus", f"{cause}, which would break NCCL or a GPU-aware MPI. {fix}.", blind


def of_job(reports: Sequence[RankReport]) -> Iterator[Sighting]:
    for tier in ("device", "host"):
        ranks: dict[int, list[RankReport]] = defaultdict(list)
        for report in reports:
            shares = report.shares
            if shares and (report.gpus or tier == "host") and shares.is_known(tier):
                ranks[shares.nbytes[tier]].append(report)
        ranks.pop(0, None)  # that is an error of its own
        if ranks and (most := max(ranks)) > _WIDELY * min(ranks):
            yield (
                "uneven-shares",
                f"The {tier} shares run from {size(min(ranks))} to {size(most)}, and an even split "
                "of the work is held to the smallest. Divide it by each rank's own share.",
                [
                    each
                    for share, group in ranks.items()
                    if most > _WIDELY * share
                    for each in group
                ],
            )
