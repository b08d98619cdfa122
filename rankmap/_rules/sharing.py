"""Each rank's share of the pools that it draws on."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b
from operator import attrgetter
from typing import NamedTuple

from rankmap._core.records import MIB, Pool
from rankmap._core.text import count, plain, size

TIERS = ("device", "host", "disk")
# An estimate, above the 107 to 555 MiB that public reports give for a context.
CONTEXT = 640 * MIB
# For a rank that has its context. Not all free bytes can be allocated: public logs show gaps of up
# to 33 MiB, and torch's expandable segments round up by as much as 20.
MARGIN = 64 * MIB
PAGE = 2 * MIB

# For each pool's fingerprint: the lowest reading, the overheads' sum and the number of readers.
Tally = dict[int, tuple[int, int, int]]


class Absent(NamedTuple):
    """The sharers that sent no reading."""

    gpu: Mapping[str, int]  # by the key of each device pool
    node: int
    job_size: int


class PoolShare(NamedTuple):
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
    pools: list[PoolShare]
    reserve: Mapping[str, int]
    skipped: Sequence[str] = ()  # the limits that couldn't be read, and why
    further: "Sequence[Shares]" = ()  # the same, as each of its other GPUs would have it

    @property
    def of_devices(self) -> list[int]:
        return [each.nbytes["device"] for each in (self, *self.further)]

    def is_known(self, tier: str) -> bool:
        tiers = ("device", "host") if self.unified and tier != "disk" else (tier,)
        return not any(p.pool.kind == "unknown" and p.pool.tier in tiers for p in self.pools)


@lru_cache(maxsize=1024)
def fingerprint(key: str) -> int:
    """A pool's key as a positive 63-bit number, which fits an MPI buffer."""
    digest = blake2b(key.encode(errors="backslashreplace"), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1 | 1


def pack(pools: Iterable[Pool]) -> list[int]:
    """What a rank tells its neighbours: a fingerprint, free bytes and overhead for each pool."""
    numbers: list[int] = []
    for pool in pools:
        claims = pool.claims
        numbers += (
            fingerprint(pool.key),
            (pool.free - (claims.unspent if claims else 0)) // pool.stripes,
            pool.overhead,
        )
        if claims and claims.is_claimant:  # so that the call's own claimants can be counted
            numbers += _claimants_key(pool), 0, 0
    return numbers


def _claimants_key(pool: Pool) -> int:
    return fingerprint(f"claimants of {pool.key}")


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


def divide(pool: Pool, totals: Tally, absent: Absent) -> PoolShare:
    free, overhead, sharers = totals[fingerprint(pool.key)]
    assumed = 0
    if pool.scope == "rank":
        free, overhead, sharers = pool.free, pool.overhead, 1
    elif pool.scope == "job":
        sharers = max(sharers + absent.node, absent.job_size)
    else:
        assumed = absent.gpu.get(pool.key, 0) if pool.scope == "gpu" else absent.node
        sharers += assumed
    overhead += assumed * (pool.held + (CONTEXT if pool.contexts else 0))
    free, overhead = free * pool.stripes, overhead * pool.stripes
    share = max(0, free - overhead) // sharers
    if (claims := pool.claims) and claims.is_the_jobs:
        own = claims.promised + min(free, free // claims.claimants)
        share = max(0, own - overhead) // sharers
    elif claims:
        # Claimants divide what none of them has claimed.
        inside = totals.get(_claimants_key(pool), (0, 0, 0))[2]
        sharers += max(0, claims.claimants - inside) if inside else claims.sharers
        share = max(0, claims.promised + min(free - overhead, (free - overhead) // sharers))
    if pool.contexts or pool.tier == "device":
        share -= share % PAGE
    return PoolShare(pool, free, overhead, sharers, assumed, share)


def divide_pools(
    pools: Iterable[Pool],
    totals: Tally,
    absent: Absent,
    unified: bool,
    reserve: Mapping[str, int],
    skipped: Sequence[str] = (),
) -> Shares:
    """A rank's share of each tier is that of the tier's tightest pool, less its reserve."""
    parts = [divide(pool, totals, absent) for pool in pools]
    least: dict[str, int] = {}
    ranks: dict[str, int] = {}
    for part in sorted(parts, key=attrgetter("share")):
        tier = part.pool.tier
        for each in ("device", "host") if unified and tier != "disk" else (tier,):
            least.setdefault(each, part.share)
            if part.pool.scope != "rank":
                ranks.setdefault(each, part.sharers)
    nbytes = {tier: least.get(tier, 0) for tier in TIERS}
    sharers = {tier: ranks.get(tier, 1) for tier in TIERS}
    in_ram = _disk_is_ram(parts)
    for tier in TIERS if reserve else ():
        nbytes[tier] = max(0, nbytes[tier] - _reserved(tier, reserve, unified, in_ram))
    if in_ram:
        nbytes["disk"] = min(nbytes["disk"], nbytes["host"])
    return Shares(nbytes, sharers, unified, parts, reserve, skipped)


def with_further(
    shares: Shares, further: Iterable[Sequence[Pool]], totals: Tally, absent: Absent
) -> Shares:
    """Add the shares of a rank's other GPUs. One that draws on the host is unified."""
    rest = (
        divide_pools(own, totals, absent, any(p.tier == "host" for p in own), shares.reserve)
        for own in further
    )
    return shares._replace(further=tuple(rest))


def _disk_is_ram(parts: Iterable[PoolShare]) -> bool:
    return any(part.pool.kind == "tmpfs" for part in parts)


def _reserved(tier: str, reserve: Mapping[str, int], unified: bool, disk_is_ram: bool) -> int:
    """The reserve that comes off a tier, with those of the tiers that take the same bytes."""
    ram = ["host", *["device"] * unified]
    tiers = [*ram, *["disk"] * disk_is_ram] if tier in ram else [tier]
    return sum(reserve.get(name, 0) for name in tiers)


def explain(shares: Shares) -> str:
    lines, in_ram = [], _disk_is_ram(shares.pools)
    for tier in TIERS:
        if not shares.is_known(tier):
            lines.append(f"{tier}: unknown")
            continue
        lines.append(f"{tier}: {size(shares.nbytes[tier])} ({shares.nbytes[tier]:,} bytes)")
        every = (shares, *shares.further) if tier == "device" else (shares,)
        parts = [part for each in every for part in each.pools if part.pool.tier == tier]
        lines += [f"  {part.pool.source}: {_arithmetic(part)}" for part in parts]
        claims = (other for part in parts if part.pool.claims for other in part.pool.claims.others)
        lines += [f"  claim: {other}" for other in dict.fromkeys(claims)]
        if (shares.unified and tier == "device") or (in_ram and tier == "disk"):
            lines.append("  the same bytes as host, to be spent once")
        if reserved := _reserved(tier, shares.reserve, shares.unified, in_ram):
            lines.append(f"  less {size(reserved)} in reserve")
    lines += [f"passed over: {plain(limit)}" for limit in shares.skipped]
    if assumed := max(part.assumed for part in shares.pools):
        lines.append(
            f"{count(assumed, 'sharer')} outside comm assumed, with this rank's mask and no "
            "context. The world's comm would count them exactly."
        )
    return "\n".join(lines)


def _arithmetic(part: PoolShare) -> str:
    room = f"{size(part.free)} {'granted' if part.pool.kind == 'grant' else 'free'}"
    claims = part.pool.claims
    if claims:
        room = f"({size(max(0, part.free + claims.unspent))} free - {size(claims.unspent)} claimed)"
    if part.overhead:
        room = f"({room} - an estimated {size(part.overhead)} {purpose(part)})"
    assumed = f" ({part.assumed} assumed)" if part.assumed else ""
    rounded = ", rounded down to 2 MiB" if part.pool.contexts else ""
    own = f" + {size(claims.promised)} of its own claim" if claims and claims.promised else ""
    among = count(part.sharers, "sharer" if claims else "rank")
    return f"{room} / {among}{assumed}{own}{rounded} = {size(part.share)}"


def purpose(part: PoolShare) -> str:
    """What a pool's overhead is taken off for."""
    if part.pool.kind == "grant":
        return "for what the ranks hold"
    if part.pool.kind == "rlimit" or part.overhead == part.sharers * MARGIN:
        return "as a margin"
    return "for contexts"
