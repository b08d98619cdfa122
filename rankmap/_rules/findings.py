"""What is wrong with a job, or worth knowing about it. docs/findings.md lists the codes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rankmap._records import Activity, Choice, Node, Reading
from rankmap._rules.shares import Shares
from rankmap._text import count, numbered, plain, ranges, size

SEVERITY = {
    "no-device": "error",
    "launcher-mismatch": "error",
    "exclusive-shared": "error",
    "no-memory": "error",
    "idle-gpu": "warning",
    "uneven-sharing": "warning",
    "mask-entry-ignored": "warning",
    "gpu-busy": "warning",
    "lost-gpu": "warning",
    "driver-differs": "warning",
    "far-gpu": "warning",
    "shared-gpu": "note",
    "order-differs": "note",
    "cgroup-limit": "note",
    "no-gpu": "note",
}


class Survey(NamedTuple):
    """What one rank found. A part that it couldn't get is None, and `errors` says why."""

    rank: int
    host: str
    node: int
    local_rank: int | None
    pid: int = -1
    machine: Node = Node()
    order: tuple[int, ...] = ()  # physical indexes, as CUDA numbers them with no mask
    ignored: str = ""
    mps: bool = False
    cpus: frozenset[int] = frozenset()
    choice: Choice | None = None
    memory: Reading | None = None
    activity: Activity = Activity()
    shares: Shares | None = None
    errors: tuple[tuple[str, str], ...] = ()  # codes and messages


class Finding(NamedTuple):
    code: str
    severity: str
    ranks: list[int]
    message: str


# A message names no rank or node, so that like findings fold into one.
_Sighting = tuple[str, str, Sequence[Survey]]
_Sharers = dict[str, list[Survey]]


def find(surveys: Sequence[Survey]) -> list[Finding]:
    """The job's findings, gravest first."""
    ranks: dict[tuple[str, str], list[int]] = defaultdict(list)
    for code, message, concerned in _sightings(surveys):
        ranks[code, message] += (survey.rank for survey in concerned)
    codes = list(SEVERITY)
    return [
        Finding(code, SEVERITY[code], sorted(set(ranks[code, message])), message)
        for code, message in sorted(ranks, key=lambda key: codes.index(key[0]))
    ]


def by_node(surveys: Sequence[Survey]) -> list[list[Survey]]:
    nodes: dict[int, list[Survey]] = defaultdict(list)
    for survey in surveys:
        nodes[survey.node].append(survey)
    return list(nodes.values())


def _sightings(surveys: Sequence[Survey]) -> Iterator[_Sighting]:
    groups: list[list[Survey]] = []
    for node in by_node(surveys):
        sharers: _Sharers = defaultdict(list)
        for survey in node:
            if survey.choice and survey.choice.gpu:
                sharers[survey.choice.gpu.uuid].append(survey)
            for code, message in _of_rank(survey):
                yield code, message, [survey]
        pids = {survey.pid for survey in node}
        for group in sharers.values():
            for code, message in _of_gpu(group, pids):
                yield code, message, group
        yield from _of_node(node, sharers)
        groups += sharers.values()
    yield from _of_job(surveys, groups)


def _of_rank(survey: Survey) -> Iterator[tuple[str, str]]:
    yield from survey.errors
    if survey.ignored:
        yield (
            "mask-entry-ignored",
            f"{survey.ignored}. Remove the entries that are repeated or name no usable GPU.",
        )
    if survey.choice and not survey.choice.gpu and not survey.errors:
        yield "no-gpu", f"On the CPU, because {survey.choice.reason}. --require-gpu forbids that."
    if survey.cpus and survey.activity.cpus and survey.cpus.isdisjoint(survey.activity.cpus):
        yield (
            "far-gpu",
            f"Pinned to {numbered('core', survey.cpus)}, but the GPU is near "
            f"{numbered('core', survey.activity.cpus)}. Use the nearest policy, or change the "
            "launcher's binding.",
        )
    if survey.shares:
        yield from _of_shares(survey.shares)


def _of_shares(shares: Shares) -> Iterator[tuple[str, str]]:
    for term in shares.terms:
        if not term.share:
            contexts = f", and contexts need about {size(term.overhead)}" if term.overhead else ""
            yield (
                "no-memory",
                f"The {term.pool.tier} share is 0: {plain(term.pool.source)} has {size(term.free)} "
                f"free for {count(term.sharers, 'rank')}{contexts}. Free some, or run fewer ranks.",
            )
    tightest = min((t for t in shares.terms if t.pool.tier == "host"), key=lambda t: t.share)
    if "cgroup" in tightest.pool.source:
        yield (
            "cgroup-limit",
            f"The host share is set by {plain(tightest.pool.source)}, not by the node's RAM. For "
            "more, ask the scheduler for more memory.",
        )


def _of_gpu(group: list[Survey], job_pids: set[int]) -> Iterator[tuple[str, str]]:
    first = group[0]
    assert first.choice and first.choice.gpu
    gpu = first.choice.gpu
    if len(group) > 1:
        yield (
            "shared-gpu",
            f"{len(group)} ranks share each of their GPUs, so each may use only its share. "
            "bind(limit_memory=True) holds them to it.",
        )
        if first.activity.exclusive and not first.mps:
            yield (
                "exclusive-shared",
                f"GPU {gpu.physical_index} is in exclusive mode and takes one process, but "
                f"{len(group)} ranks would use it. Run one rank for each GPU, or start MPS.",
            )
    if first.memory and not gpu.unified:
        holders = sorted(first.activity.holders, key=lambda holder: -holder.nbytes)
        foreign = first.memory.used - sum(h.nbytes for h in holders if h.pid in job_pids)
        if foreign * 10 > first.memory.total:
            names = [
                f"pid {h.pid} {plain(h.name)}".strip() for h in holders if h.pid not in job_pids
            ]
            named = f" ({', '.join(names[:3])}{', ...' if names[3:] else ''})" if names else ""
            yield (
                "gpu-busy",
                f"GPU {gpu.physical_index} already has {size(foreign)} in use outside this "
                f"job{named}, so shares are smaller. End those processes, or mask this GPU.",
            )


def _of_node(node: list[Survey], sharers: _Sharers) -> Iterator[_Sighting]:
    crowded = [survey for group in sharers.values() if len(group) > 1 for survey in group]
    # Under a device cgroup each rank may list other GPUs.
    gpus = {gpu.uuid: gpu for survey in node for gpu in survey.machine.gpus} if crowded else {}
    idle = [gpu.physical_index for uuid, gpu in gpus.items() if uuid not in sharers]
    if idle:
        yield (
            "idle-gpu",
            f"Ranks share a GPU while no rank uses {numbered('GPU', idle)}. Widen or unset the "
            "mask, or ask the scheduler for a GPU for each rank.",
            crowded,
        )
    if lost := {index for survey in node for index in survey.machine.lost}:
        yield (
            "lost-gpu",
            f"The driver has lost {numbered('GPU', lost)}, and CUDA numbers the others without "
            "it. Have the node reset.",
            node,
        )
    for order in {survey.order for survey in node}:
        if order != tuple(range(len(order))):
            yield (
                "order-differs",
                f"CUDA's devices {ranges(range(len(order)))}, which masks count by, are "
                f"nvidia-smi's {', '.join(map(str, order))}. Put UUIDs in masks; on mixed models "
                "CUDA_DEVICE_ORDER=PCI_BUS_ID also serves.",
                [survey for survey in node if survey.order == order],
            )


def _of_job(surveys: Sequence[Survey], groups: list[list[Survey]]) -> Iterator[_Sighting]:
    loads = {len(group) for group in groups}
    if len(loads) > 1:
        least = min(loads)
        yield (
            "uneven-sharing",
            f"GPUs have from {least} to {max(loads)} ranks each, and the fullest sets the pace. "
            "Run the same multiple of the GPUs on every node.",
            [survey for group in groups if len(group) > least for survey in group],
        )
    drivers: dict[str, list[Survey]] = defaultdict(list)
    for survey in surveys:
        if survey.machine.driver:
            drivers[survey.machine.driver].append(survey)
    if len(drivers) > 1:
        usual = max(drivers, key=lambda driver: len(drivers[driver]))
        for driver, concerned in drivers.items():
            if driver != usual:
                yield (
                    "driver-differs",
                    f"These ranks have {plain(driver)}, and others have {plain(usual)}. Exclude "
                    "their nodes, or have the drivers made the same.",
                    concerned,
                )
