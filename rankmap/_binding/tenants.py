"""What a node's claims come to now: who has been promised what, and has not yet spent it."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from rankmap._core import files, processes
from rankmap._core.records import Claim, Claimed, Gpu, Launch, Pool
from rankmap._core.text import plain, size
from rankmap._machine import claim_files
from rankmap._machine.machine import Machine
from rankmap._ranks import identity

_T = TypeVar("_T")
_MOST_LOOKS = 4
# The kinds of claim. A wrapper's is made by `exec`, and covers the process's descendants.
# " open" follows the kind of a claim that names no need.
BIND, WRAPPER, MODEL = "bind", "exec", "model"


class Tenant(NamedTuple):
    """One process on one GPU."""

    uuid: str
    claim: Claim  # its highest there
    level: int  # what it may hold in all, with its context
    unspent: int
    is_open: bool  # it has named no need, so it counts as a sharer
    has_models: bool
    wrapper: str  # the token of the wrapper above it, whose claim its own comes out of

    def __str__(self) -> str:
        promise = "a sharer" if self.is_open else f"{size(self.unspent)} claimed and unspent"
        return f"{who(self.claim.pid, self.claim.uid)}, {promise}"


def who(pid: int, uid: int | None = None) -> str:
    import pwd

    process = processes.look(pid) if pid else None
    words = [process.name] if process else []
    if uid is not None and uid != os.geteuid():
        words.append(f"user {uid}")
        with suppress(KeyError):
            words[-1] = f"user {pwd.getpwuid(uid).pw_name}"
    name = f"pid {pid}" if pid else "a process in another container"
    return plain(f"{name} ({', '.join(words)})" if words else name)


def own_job(launch: Launch) -> str:
    return identity.job_key() if launch.job_size > 1 else ""


def _may_share_memory(one: Gpu, other: Gpu) -> bool:
    return (one.parent or one.uuid) == (other.parent or other.uuid) or one.unified & other.unified


class Tenants:
    def __init__(self, machine: Machine, claims: Sequence[Claim], launch: Launch) -> None:
        self.claims, self._launch = claims, launch
        self._job = own_job(launch) if claims else ""
        self._wrappers = {c.pid: c.token for c in claims if c.kind.startswith(WRAPPER) and c.pid}
        self.own_tokens = {claim_files.own_token(), self._wrapper_above(os.getpid())} - {""}
        self._machine = machine
        self._found: dict[str, list[Tenant]] = {}

    def _wrapper_above(self, pid: int) -> str:
        above = (int(each) for each, _ in files.ancestors(pid)) if self._wrappers and pid else ()
        return next((self._wrappers[each] for each in above if each in self._wrappers), "")

    def steadily(self, gpus: Iterable[Gpu], read: Callable[[], _T]) -> _T:
        """Look at these GPUs' tenants, and call what reads their free memory.

        Bytes that a claimant allocates between the two would count twice, so then it looks again.
        """
        claimed = {uuid for claim in self.claims for uuid in claim.levels}
        drawn_on = {
            other
            for gpu in (gpus if claimed else ())
            for other in self._machine.node().gpus
            if other.uuid in claimed and _may_share_memory(gpu, other)
        }
        later = {gpu.uuid: self._on(gpu) for gpu in drawn_on}
        for _ in range(_MOST_LOOKS):
            self._found.update(earlier := later)
            result = read()
            if (later := {gpu.uuid: self._on(gpu) for gpu in drawn_on}) == earlier:
                break
        return result

    def _on(self, gpu: Gpu) -> list[Tenant]:
        by_token = defaultdict(list)
        for claim in self.claims:
            if gpu.uuid in claim.levels:
                by_token[claim.token].append(claim)
        highest = {t: max(own, key=lambda c: c.levels[gpu.uuid]) for t, own in by_token.items()}
        tokens = {claim.pid: token for token, claim in highest.items() if claim.pid}
        spent: Counter[str] = Counter()
        # Where the driver can't tell, nothing counts as spent.
        reading, holders, _ = self._machine.occupancy(gpu)
        for pid, nbytes in (holders or {}).items() if not (reading and reading.doubt) else ():
            spent[tokens.get(pid) or self._wrapper_above(pid)] += nbytes
        if beside := self._machine.vendor().counted_with(self._machine.node(), gpu):
            for token, claim in highest.items():
                # All that is in use on its other tiles may be its own, even beyond its claim.
                others = (
                    self._machine.occupancy(g).reading for g in beside if g.uuid in claim.levels
                )
                elsewhere = sum(each.used if each else spent[token] for each in others)
                spent[token] = max(0, min(spent[token] - elsewhere, reading.used if reading else 0))
        above = {token: self._wrapper_above(claim.pid) for token, claim in highest.items()}
        for token, claim in highest.items():
            spent[above[token]] += max(claim.levels[gpu.uuid], spent[token])
        return [
            Tenant(
                gpu.uuid,
                claim,
                level := claim.levels[gpu.uuid],
                max(0, level - spent[token]),
                all(each.kind.endswith(" open") for each in by_token[token]),
                any(each.kind == MODEL for each in by_token[token]),
                above[token],
            )
            for token, claim in highest.items()
        ]

    def on(self, uuids: Collection[str]) -> list[Tenant]:
        return [tenant for uuid in uuids for tenant in self._found.get(uuid, ())]

    def in_pool(self, gpu: Gpu, pool: Pool) -> list[Tenant]:
        """Other jobs draw on the RAM of a unified GPU, but not on this job's cgroup."""
        if pool.scope == "rank" or not (pool.tier == "device" or gpu.unified):
            return []
        if pool.tier == "device":
            own = {gpu.uuid, *pool.spans}
            return [*self.on(own), *self._overlapping(pool, own)]
        every = self.on([other.uuid for other in self._machine.node().gpus if other.unified])
        return [t for t in every if pool.kind == "ram" or self.is_own(t) or self.is_of_job(t)]

    def _overlapping(self, pool: Pool, counted: Collection[str]) -> Iterator[Tenant]:
        """A card's tenants in its tile's pool and the reverse, as they weigh on that pool."""
        for other in self._machine.node().gpus:
            if other.uuid in self._found and other.uuid not in counted:
                parts = [part.uuid for part in self._machine.parts(other) or [other]]
                for tenant in self._found[other.uuid] if pool.key in parts else ():
                    yield tenant._replace(unspent=tenant.unspent * pool.stripes // len(parts))

    def is_own(self, tenant: Tenant) -> bool:
        return tenant.claim.token in self.own_tokens

    def is_of_job(self, tenant: Tenant) -> bool:
        return bool(self._job) and tenant.claim.job == self._job

    def ranks(self) -> list[int]:
        """The local ranks of this job whose claims say where they are."""
        return [c.local_rank for c in self.claims if self._job and c.job == self._job]

    def added_to(self, gpu: Gpu, pool: Pool) -> Pool:
        if not (tenants := self.in_pool(gpu, pool)):
            return pool
        # A wrapper's claim is left to the claimants below it, if there are any.
        heirs = Counter((each.wrapper, each.uuid) for each in tenants)
        active = [each for each in tenants if not heirs[each.claim.token, each.uuid]]
        own = [each for each in tenants if self.is_own(each) and each.uuid == gpu.uuid]
        promised = sum(t.unspent // (heirs[t.claim.token, t.uuid] or 1) for t in own)
        is_the_jobs = bool(own) and all(
            t.claim.token != claim_files.own_token() and t.claim.job != self._job for t in own
        )
        charge = 0 if is_the_jobs else min(promised, pool.overhead - pool.held)
        claims = Claimed(
            sum(each.unspent for each in tenants),
            promised - charge,
            bool(own),
            is_the_jobs,
            len(active),
            len(active) if any(map(self.is_of_job, active)) else sum(t.is_open for t in active),
            tuple(str(each) for each in tenants if not self.is_own(each)),
        )
        return pool._replace(overhead=pool.overhead - charge, claims=claims)
