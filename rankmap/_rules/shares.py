"""Each rank's share of the pools that it draws on."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

from rankmap._errors import MemoryQueryError
from rankmap._records import MIB, Gpu, Pool
from rankmap._text import count, setting, size

TIERS = ("device", "host", "disk")
# An estimate, above the 107 to 555 MiB that public reports give for a CUDA context.
CONTEXT = 640 * MIB
PAGE = 2 * MIB
MPS_LIMIT = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"

# For each pool's fingerprint: the lowest reading, the overheads' sum and the number of readers.
Tally = dict[int, tuple[int, int, int]]


class Absent(NamedTuple):
    """The sharers that sent no reading."""

    gpu: int
    node: int
    job_size: int


class Term(NamedTuple):
    """The division of one pool."""

    pool: Pool
    free: int
    overhead: int
    sharers: int
    assumed: int
    share: int


class Shares(NamedTuple):
    """One rank's budget, with its working."""

    nbytes: dict[str, int]
    sharers: dict[str, int]
    unified: bool
    terms: list[Term]
    reserve: Mapping[str, int]


@lru_cache(maxsize=1024)
def fingerprint(key: str) -> int:
    """A pool's key as a positive 63-bit number, which fits an MPI buffer."""
    digest = blake2b(key.encode(errors="backslashreplace"), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1 | 1


def pack(pools: Iterable[Pool]) -> list[int]:
    """What a rank tells its neighbours: a fingerprint, free bytes and overhead for each pool."""
    numbers: list[int] = []
    for pool in pools:
        numbers += fingerprint(pool.key), pool.free, pool.overhead
    return numbers


def tally(rows: Iterable[Sequence[int]]) -> Tally:
    """Add up packed pools, one row for each rank. Zeros may pad a row."""
    totals: Tally = {}
    for row in rows:
        for start in range(0, len(row), 3):
            key, free, overhead = row[start : start + 3]
            if not key:
                break
            lowest, overheads, readers = totals.get(key, (free, 0, 0))
            totals[key] = (free if free < lowest else lowest, overheads + overhead, readers + 1)
    return totals


def divide(pool: Pool, totals: Tally, absent: Absent) -> Term:
    free, overhead, sharers = totals[fingerprint(pool.key)]
    assumed = 0
    if pool.scope == "rank":
        free, overhead, sharers = pool.free, pool.overhead, 1
    elif pool.scope == "job":
        sharers = max(sharers + absent.node, absent.job_size)
    else:
        assumed = absent.gpu if pool.scope == "gpu" else absent.node
        sharers += assumed
    if pool.contexts:
        overhead += assumed * CONTEXT
    share = max(0, free - overhead) // sharers
    if pool.contexts or pool.tier == "device":
        share -= share % PAGE
    return Term(pool, free, overhead, sharers, assumed, share)


def share_out(
    pools: Iterable[Pool], totals: Tally, absent: Absent, unified: bool, reserve: Mapping[str, int]
) -> Shares:
    """A rank's share of each tier is that of the tier's tightest pool, less its reserve."""
    terms = [divide(pool, totals, absent) for pool in pools]
    nbytes: dict[str, int] = {}
    sharers: dict[str, int] = {}
    for tier in TIERS:
        tiers = _tiers_of(tier, unified)
        tightest = None
        for term in terms:
            if term.pool.tier in tiers and (tightest is None or term.share < tightest):
                tightest = term.share
                if term.pool.scope != "rank":
                    sharers[tier] = term.sharers
        nbytes[tier] = tightest or 0
        if reserve:
            nbytes[tier] = max(0, nbytes[tier] - sum(reserve.get(name, 0) for name in tiers))
    return Shares(nbytes, sharers, unified, terms, reserve)


def _tiers_of(tier: str, unified: bool) -> tuple[str, ...]:
    return ("device", "host") if unified and tier != "disk" else (tier,)


def explain(shares: Shares) -> str:
    lines = []
    for tier in TIERS:
        lines.append(f"{tier}: {size(shares.nbytes[tier])} ({shares.nbytes[tier]:,} bytes)")
        terms = [term for term in shares.terms if term.pool.tier == tier]
        lines += [f"  {term.pool.source}: {_arithmetic(term)}" for term in terms]
        if shares.unified and tier == "device":
            lines.append("  the same bytes as host, to be spent once")
        if reserved := sum(shares.reserve.get(name, 0) for name in _tiers_of(tier, shares.unified)):
            lines.append(f"  less {size(reserved)} in reserve")
    if assumed := max(term.assumed for term in shares.terms):
        lines.append(
            f"{count(assumed, 'sharer')} outside comm assumed, with this rank's mask and no "
            "context. The world's comm would count them exactly."
        )
    return "\n".join(lines)


def _arithmetic(term: Term) -> str:
    room = f"{size(term.free)} free"
    if term.overhead:
        room = f"({room} - an estimated {size(term.overhead)} for contexts)"
    assumed = f" ({term.assumed} assumed)" if term.assumed else ""
    rounded = ", rounded down to 2 MiB" if term.pool.contexts else ""
    return f"{room} / {count(term.sharers, 'rank')}{assumed}{rounded} = {size(term.share)}"


def mps_limit(value: str, gpu: Gpu, ordinal: int) -> int | None:
    """The cap that a value such as `0=8G,1=512M` puts on one GPU, if any."""
    limit = None
    for entry in filter(None, (part.strip() for part in value.split(","))):
        parsed = re.fullmatch(r"([0-9]{1,9}|(?:GPU|MIG)-[^=]+)=([0-9]{1,9}) *([MG])B?", entry, re.I)
        if not parsed:
            raise MemoryQueryError(
                f"{setting(MPS_LIMIT, value)} can't be read at {entry[:40]!r}, so the cap is "
                "unknown.\nWrite it as 0=8G,1=512M, or unset it."
            )
        device = parsed[1]
        if int(device) == ordinal if device.isdigit() else gpu.uuid.startswith(device):
            limit = int(parsed[2]) << (30 if parsed[3].upper() == "G" else 20)
    return limit
