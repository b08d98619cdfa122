"""What is wrong with a job, slows it, or is worth knowing. docs/findings.md lists the codes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from rankmap._cli import granted
from rankmap._cli.reports import GpuReport, RankReport, Sighting, by_node
from rankmap._core.records import Core, Gpu, Topology
from rankmap._core.text import count, numbered, plain, ranges, size
from rankmap._memory.shares import Shares, purpose
from rankmap._vendors import taken

SEVERITY = {
    "no-device": "error",
    "launcher-mismatch": "error",
    "exclusive-shared": "error",
    "no-memory": "error",
    "launchers-disagree": "warning",
    "idle-gpu": "warning",
    "uneven-sharing": "warning",
    "mask-entry-ignored": "warning",
    "gpu-busy": "warning",
    "unknown-shard": "warning",
    "lost-gpu": "warning",
    "driver-differs": "warning",
    "far-gpu": "warning",
    "crowded-cores": "warning",
    "integrated-gpu": "warning",
    "no-gpu-ipc": "warning",
    "hidden-gpus": "note",
    "uneven-shares": "note",
    "shared-gpu": "note",
    "claimed-gpu": "note",
    "order-differs": "note",
    "cgroup-limit": "note",
    "gpu-aware-mpi": "note",
    "unknown-memory": "note",
    "unsure-free-memory": "note",
    "no-gpu": "note",
    "no-mpi": "note",
}
_USE_TOPOLOGY = 'Use the topology policy: bind(policy="topology") or exec --policy topology'
_FEWER_THREADS = "and unset OMP_NUM_THREADS; or lower that to a rank's cores"
_WIDELY = 1.5  # the largest share over the smallest

_Threads = frozenset[int]
_Sharers = dict[str, list[RankReport]]  # a node's ranks, by their GPUs' UUIDs


class Finding(NamedTuple):
    code: str
    severity: str
    ranks: list[int]
    message: str


def find(reports: Sequence[RankReport]) -> list[Finding]:
    """The job's findings, gravest first."""
    ranks: dict[tuple[str, str], list[int]] = defaultdict(list)
    for code, message, concerned in _sightings(reports):
        ranks[code, message] += (report.rank for report in concerned)
    codes = list(SEVERITY)
    return [
        Finding(code, SEVERITY[code], sorted(set(ranks[code, message])), message)
        for code, message in sorted(ranks, key=lambda key: codes.index(key[0]))
    ]


def _sightings(reports: Sequence[RankReport]) -> Iterator[Sighting]:
    """Apply every rule: to each rank, each GPU, each node, and then the whole job."""
    groups: list[list[RankReport]] = []
    for node in by_node(reports):
        sharers: _Sharers = defaultdict(list)
        for report in node:
            for gpu in report.gpus:
                sharers[gpu.uuid].append(report)
            for code, message in _of_rank(report):
                yield code, message, [report]
        pids = {report.pid for report in node}
        for uuid, group in sharers.items():
            first, place = group[0], [gpu.uuid for gpu in group[0].gpus].index(uuid)
            # A rank that has a whole card is on each of its tiles.
            on_the_card = sharers.get(first.gpus[place].parent, ())
            group += [report for report in on_the_card if report not in group]
            for code, message in _of_gpu(first.gpus[place], first.of_gpus[place], group, pids):
                yield code, message, group
        yield from _of_node(node, sharers)
        yield from _crowded_cores(node)
        yield from _hidden_gpus([report for report in node if report.gpus])
        groups += sharers.values()
    yield from _of_job(reports, groups)
    yield from _uneven_shares(reports)


def _of_rank(report: RankReport) -> Iterator[tuple[str, str]]:
    """A rank's own errors and remarks, and what its mask, cores and shares show."""
    yield from report.errors
    yield from report.remarks
    yield from granted.of_shards(report)
    if report.ignored:
        yield (
            "mask-entry-ignored",
            f"{report.ignored}. Remove the entries that are repeated or name no usable GPU.",
        )
    if report.assignment and not (report.gpus or report.assignment.abstains or report.errors):
        yield "no-gpu", f"On the CPU, because {report.origin}. --require-gpu forbids that."
    if report.is_far:
        near = frozenset().union(*(site.cpus for site in report.sites))
        fix = f"{_USE_TOPOLOGY}, or change the launcher's binding"
        if near.isdisjoint(report.cpuset):
            fix = "Its cpuset has none of those, so ask the scheduler for cores near the GPU"
        yield (
            "far-gpu",
            f"Pinned to {numbered('core', report.cpus)}, but the GPU is near "
            f"{numbered('core', near)}. {fix}.",
        )
    if report.shares:
        yield from _of_shares(report.shares)


def _of_shares(shares: Shares) -> Iterator[tuple[str, str]]:
    """Why a share is unknown, is 0, or is less than the hardware would suggest."""
    if unknown := [tier for tier in ("device", "host") if not shares.is_known(tier)]:
        yield (
            "unknown-memory",
            f"The file doesn't give the size of the {' or the '.join(unknown)} memory, so those "
            "shares are unknown. rankmap check --record FILE on that machine has it.",
        )
    for division in shares.divisions:
        source, others = plain(division.source), division.claimants
        if others:
            listed = "; ".join(others[:3])
            if len(others) > 3:
                listed += f"; and {len(others) - 3} more"
            yield (
                "claimed-gpu",
                f"{source} has claims, which the shares allow for: {listed}. The freest policy "
                "finds the most room.",
            )
        if not division.share and division.pool.kind != "unknown":
            room = size(max(0, division.free - division.claimed))
            room += " unclaimed" if others or division.claimed else " free"
            room += f" for {count(division.sharers, 'rank')}"
            if division.overhead:
                room += f", less about {size(division.overhead)} {purpose(division)}"
            yield (
                "no-memory",
                f"The {division.pool.tier} share is 0: {source} has {room}. Free some, or run "
                "fewer ranks.",
            )
    on_host = (each for each in shares.divisions if each.pool.tier == "host")
    tightest = min(on_host, key=lambda each: each.share)
    if tightest.pool.kind == "cgroup":
        yield (
            "cgroup-limit",
            f"The host share is set by {plain(tightest.source)}, not by the node's RAM. For "
            "more, ask the scheduler for more memory.",
        )


def _of_gpu(
    gpu: Gpu, found: GpuReport, group: list[RankReport], job_pids: set[int]
) -> Iterator[tuple[str, str]]:
    """What concerns `group`, the ranks that use one GPU."""
    first, memory = group[0], found.memory
    assert first.labels
    if len(group) > 1:
        yield (
            "shared-gpu",
            f"{len(group)} ranks share each of their GPUs, so each may use only its share. "
            "bind(limit_memory=True) holds them to it.",
        )
        if found.takes_one_process:
            yield (
                "exclusive-shared",
                f"GPU {gpu.physical_index} is in exclusive mode and takes one process, but "
                f"{len(group)} ranks would use it. {taken(first.labels)[1]}.",
            )
    cards = granted.cards_beside(first)
    if gpu.integrated and cards:
        yield (
            "integrated-gpu",
            f"GPU {gpu.physical_index} ({plain(gpu.name)}) is integrated in the CPU, and probably "
            f"much slower than {numbered('GPU', cards)}. Add a card to the mask.",
        )
    if memory and memory.doubt:
        yield (
            "unsure-free-memory",
            f"The free memory may be false: {plain(memory.doubt)}. The shares allow only for "
            "claims and for the processes that can be seen, so use GPUs that are this job's.",
        )
    if memory and not gpu.unified:
        foreign = memory.used - sum(nbytes for pid, _, nbytes in found.holders if pid in job_pids)
        if foreign > granted.others_may_hold(first, memory.total):
            others = ((pid, name) for pid, name, _ in found.holders if pid not in job_pids)
            names = [f"pid {pid} {plain(name)}".strip() for pid, name in others]
            if len(names) > 3:
                names = [*names[:3], "..."]
            named = f" ({', '.join(names)})" if names else ""
            yield (
                "gpu-busy",
                f"GPU {gpu.number} already has {size(foreign)} in use outside this "
                f"job{named}, so shares are smaller. End those processes, or mask this GPU.",
            )


def _of_node(node: list[RankReport], sharers: _Sharers) -> Iterator[Sighting]:
    """GPUs that idle while others are shared, that are lost, or that go by two numbers."""
    crowded = [report for group in sharers.values() if len(group) > 1 for report in group]
    # Under a device cgroup each rank may list other GPUs.
    gpus = {gpu.uuid: gpu for report in node for gpu in report.machine.gpus} if crowded else {}
    # A card that is listed beside its tiles is in use if one of them is, and the reverse.
    in_use = {*sharers, *(gpus[uuid].parent for uuid in sharers if uuid in gpus)}
    if not all(gpu.integrated for gpu in gpus.values()):  # the policies then pass over those
        in_use |= {gpu.uuid for gpu in gpus.values() if gpu.integrated}
    unused = [gpu for gpu in gpus.values() if gpu.uuid not in in_use]
    idle = [gpu for gpu in unused if gpu.parent not in sharers]
    used = {gpu.uuid: gpu for report in node for gpu in report.gpus}
    if idle and (message := granted.idle_gpus(node, idle, used.values())):
        yield "idle-gpu", message, crowded
    labels = next((report.labels for report in node if report.labels), None)
    if labels is None:
        return
    if lost := {index for report in node for index in report.machine.lost}:
        yield (
            "lost-gpu",
            f"The driver has lost {numbered('GPU', lost)}, and {labels.runtime} numbers the "
            "others without it. Have the node reset.",
            node,
        )
    for order in {report.order for report in node}:
        if order != tuple(range(len(order))):
            also = f"; on mixed models {labels.bus_order} also serves" if labels.bus_order else ""
            yield (
                "order-differs",
                f"{labels.runtime}'s devices {ranges(range(len(order)))}, which masks count by, "
                f"are {labels.tool}'s {', '.join(map(str, order))}. Put UUIDs in masks{also}.",
                [report for report in node if report.order == order],
            )


def _of_job(reports: Sequence[RankReport], groups: list[list[RankReport]]) -> Iterator[Sighting]:
    """What differs across the job. `groups` has the ranks on each of its GPUs."""
    loads = {len(group) for group in groups}
    if len(loads) > 1:
        least = min(loads)
        yield (
            "uneven-sharing",
            f"GPUs have from {least} to {max(loads)} ranks each, and the fullest sets the pace. "
            "Run the same multiple of the GPUs on every node.",
            [report for group in groups if len(group) > least for report in group],
        )
    drivers = Counter(report.machine.driver for report in reports if report.machine.driver)
    usual = max(drivers, key=lambda driver: drivers[driver], default="")
    for report in reports:
        if report.machine.driver not in ("", usual):
            yield (
                "driver-differs",
                f"These ranks have {plain(report.machine.driver)}, and others have {plain(usual)}. "
                "Exclude their nodes, or have the drivers made the same.",
                [report],
            )


def _crowded_cores(node: Sequence[RankReport]) -> Iterator[Sighting]:
    if any(report.cpus != report.cpuset for report in node):
        demands = tuple((each.cpus, each.threads, _useful_cores(each)) for each in node)
        for message, places in _crowds(node[0].topology.cores, demands):
            yield "crowded-cores", message, [node[place] for place in places]


def _useful_cores(report: RankReport) -> _Threads:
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


def _uneven_shares(reports: Sequence[RankReport]) -> Iterator[Sighting]:
    for tier in ("device", "host"):
        # A share of 0 is an error of its own.
        sized = [(each, share) for each in reports if (share := each.share(tier))]
        if tier == "device":
            sized = [(each, share) for each, share in sized if each.gpus]
        most = max((share for _, share in sized), default=0)
        if smaller := [each for each, share in sized if most > _WIDELY * share]:
            least = min(share for _, share in sized)
            yield (
                "uneven-shares",
                f"The {tier} shares run from {size(least)} to {size(most)}, and an even split "
                "of the work is held to the smallest. Divide it by each rank's own share.",
                smaller,
            )
