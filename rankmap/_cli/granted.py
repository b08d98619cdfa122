"""The findings that depend on what a scheduler has granted. Other GPUs are other jobs'."""

from collections.abc import Collection, Iterator, Sequence

from rankmap._cli.reports import RankReport
from rankmap._core.records import Gpu
from rankmap._core.text import count, numbered, plain


def idle_gpus(node: Sequence[RankReport], idle: Sequence[Gpu], in_use: Collection[Gpu]) -> str:
    """What to say of GPUs that idle while others are shared, or "" if none is known to be ours."""
    grants = [report.grant for report in node if report.grant]
    if not grants:
        unused = numbered("GPU", [gpu.physical_index for gpu in idle])
        return (
            f"Ranks share a GPU while no rank uses {unused}. Widen or unset the mask, or ask the "
            "scheduler for a GPU for each rank."
        )
    scheduler, spare = grants[0].scheduler, min(grant.size for grant in grants) - len(in_use)
    if spare <= 0:
        return ""
    indexes = {gpu.physical_index for gpu in idle}
    numbers = frozenset().union(*(grant.numbers for grant in grants))
    if spare >= len(idle):  # all that the driver lists, as under a device cgroup
        unused = numbered("GPU", indexes)
    elif {gpu.physical_index for gpu in in_use} <= numbers and indexes & numbers:
        unused = numbered("GPU", indexes & numbers)
    else:  # the scheduler doesn't number them as the driver does
        unused = count(spare, "more GPU")
    return (
        f"Ranks share a GPU while no rank uses {unused}, which {scheduler} granted too. Leave the "
        f"mask as {scheduler} sets it, and let rankmap choose."
    )


def cards_beside(report: RankReport) -> list[int]:
    """The GPUs of a rank's node that aren't integrated, and that the job is known to have."""
    gpus, grant = report.machine.gpus, report.grant
    cards = [gpu.physical_index for gpu in gpus if not gpu.integrated]
    if grant is None or grant.size >= len(gpus):
        return cards
    return [card for card in cards if card in grant.numbers]


def others_may_hold(report: RankReport, total: int) -> int:
    """What other jobs may hold of a rank's GPU without a remark."""
    if not (shards := report.shards):
        return total // 10
    return total if shards.doubt else max(total // 10, total - shards.part_of(total))


def of_shards(report: RankReport) -> Iterator[tuple[str, str]]:
    if report.shards and report.shards.doubt:
        yield (
            "unknown-shard",
            "The job has only some of a GPU's shards, but its shares are of the whole GPU. Passed "
            f"over: {plain(report.shards.doubt)}. Set SLURM_CONF to Slurm's own file, or keep to "
            "the job's part with reserve=.",
        )
