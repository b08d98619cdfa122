"""Reading a node's ledger. To add a limit, have `_pools_of` yield one more pool."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from rankmap import _vendors
from rankmap._core import processes
from rankmap._core.errors import MemoryQueryError
from rankmap._core.records import MARGIN, Gpu, Launch, Reading
from rankmap._core.text import size
from rankmap._job.job import Job
from rankmap._job.team import Team
from rankmap._memory.claims import Claim, Claims, who
from rankmap._memory.ledger import WRAPPER, Entry, Ledger, Pool, Seat, context_charge, merged
from rankmap._node.machine import Machine, Occupancy

_MOST_LOOKS = 4
_Draws = Iterator[tuple[Pool, Entry]]


class Caller(NamedTuple):
    """One rank in one call, with all that it can read."""

    team: Team
    launch: Launch
    machine: Machine
    job: Job
    claims: Claims

    def job_key(self) -> str:
        """As claims name their job. A lone process has none."""
        return self.job.key() if self.launch.job_size > 1 else ""

    @property
    def local_rank(self) -> int:
        return -1 if self.launch.local_rank is None else self.launch.local_rank


def read_ledger(
    caller: Caller,
    gpus: Sequence[Gpu | None],
    disk: Reading | None = None,
    *,
    skips_unreadable: bool = False,
) -> Ledger:
    """Collective. The node's ledger, with a seat for this rank on each of `gpus`, and on `disk`.

    None stands for the host. A GPU whose memory can't be read is an error, unless
    `skips_unreadable`, for a caller that can choose another.
    """
    claimants = _Claimants(caller, [gpu for gpu in gpus if gpu])
    # Bytes that a claimant allocates between the two readings would count twice.
    later = claimants.look()
    for _ in range(_MOST_LOOKS):
        earlier, view = later, _View(caller, claimants, later)
        for gpu in gpus:
            view.add_seat(gpu, skips_unreadable)
        if (later := claimants.look()) == earlier:
            break
    if disk:
        view.add_disk(disk)
    own = Ledger(
        view.pools,
        tuple(view.claimants.values()),
        {caller.team.rank: tuple(view.seats)},
        (caller.local_rank,),
        tuple(claim.local_rank for claim in claimants.claims if claimants.is_of_job(claim)),
    )
    ledger = merged(caller.team.neighbours(own)).adding(view.processes)
    return replace(ledger, skipped=tuple(dict.fromkeys(view.skipped)))


class _View:
    """One rank's reading of the pools that it may draw on, and of who else is on them."""

    def __init__(self, caller: Caller, claims: "_Claimants", entries: Sequence[Entry]) -> None:
        self.caller, self._machine = caller, caller.machine
        self._claims, self._entries = claims, entries
        self.pools: dict[str, Pool] = {}
        self.claimants: dict[tuple[str, str], Entry] = {}  # by pool and name
        self.processes: list[Entry] = []
        self.seats: list[Seat] = []
        self.skipped: list[str] = []

    def add_disk(self, disk: Reading) -> None:
        pool = Pool(disk.key, "disk", disk.kind, "node", disk.free, disk.total)
        self.pools[pool.key] = pool._replace(scope="nodes") if disk.kind == "network" else pool
        self.seats.append(Seat(None, (Entry("rank", pool.key, label=disk.source),)))

    def add_seat(self, gpu: Gpu | None, skips_unreadable: bool) -> None:
        if gpu is None:
            draws = [self._enter(*each, None) for each in self._host_pools(0)]
            self.seats.append(Seat(None, tuple(draws)))
            return
        machine = self._machine
        # Asked first: a context that opens after this is counted twice, never missed.
        has_context = machine.has_context(gpu)
        try:
            look = _trusted(machine.occupancy(gpu))
            found = list(self._pools_of(gpu, has_context, look))
        except MemoryQueryError:
            if not skips_unreadable:
                raise
            self.seats.append(Seat(gpu, ()))
            return
        draws = [self._enter(pool, draw, gpu) for pool, draw in found]
        for draw in (draw for pool, draw in found if pool.scope == "gpu"):
            self._add_processes(draw.pool, gpu, look, draw.ways)
        context = context_charge(has_context) * max(draw.ways for draw in draws)
        seat = Seat(gpu, tuple(draws), (look.holders.get(os.getpid()) or 0) + context)
        if machine.takes_one_process(gpu):
            taken_by = None if has_context else self._other_process(gpu, look)
            seat = seat._replace(is_exclusive=True, taken_by=taken_by)
        self.seats.append(seat)

    def _pools_of(self, gpu: Gpu, has_context: bool, look: Occupancy) -> _Draws:
        """Every limit on what this rank allocates on a GPU, each with this rank's entry."""
        context, ways = context_charge(has_context), len(self._machine.parts(gpu)) or 1
        held = look.holders.get(os.getpid()) or 0
        for each in self._machine.device_readings(gpu):
            usable = each.free + each.used
            pool = Pool(each.key, "device", each.kind, "gpu", each.free, usable, each.spans)
            draw = Entry("rank", pool.key, label=f"GPU {gpu.number} ({each.source})")
            yield pool, draw._replace(held=held // ways, context=context, ways=ways)
        yield from self._daemons_cap(gpu, has_context, held)
        if gpu.unified:
            yield from self._host_pools(context)

    def _daemons_cap(self, gpu: Gpu, has_context: bool, held: int) -> _Draws:
        """The cap that the vendor's sharing daemon puts on this process, if any."""
        machine, vendor = self._machine, _vendors.of(gpu.kind)
        variable = vendor.cap_variable
        if not machine.env.get(variable) or (ordinal := machine.ordinal(gpu)) is None:
            return
        cap, unread = vendor.read_cap(machine.env[variable], gpu, ordinal)
        self.skipped += (f"{entry[:40]!r} in {variable}, which is no cap" for entry in unread)
        if cap is None:
            return
        if has_context and not held and (reading := machine.memory(gpu)):
            # A client's memory may be charged to the daemon, so all may be ours.
            held = reading.used
        key = f"cap of rank {self.caller.team.rank} on {gpu.uuid}"
        pool = Pool(key, "device", "cap", "rank", max(0, cap - held), cap)
        # Most of a context is the daemon's, so a small cap isn't charged the whole estimate.
        context = min(context_charge(has_context), cap // 4)
        yield pool, Entry("rank", key, label=variable, held=held, context=context)

    def _host_pools(self, context: int) -> _Draws:
        host, resident = self._machine.host(), processes.own_bytes("VmRSS")
        self.skipped += host.skipped
        for each in host.readings:
            pool = Pool(each.key, "host", each.kind, "node", each.free, each.free + each.used)
            # Other jobs draw on the RAM of a unified GPU, but not on this job's cgroup.
            pool, overhead = pool._replace(is_the_jobs=each.kind != "ram"), 0
            if each.kind == "rlimit":
                key = f"{each.key} of rank {self.caller.team.rank}"
                # The kernel refuses the very next page, and Python takes some.
                pool, overhead = pool._replace(key=key, scope="rank"), MARGIN
            elif each.kind == "grant":  # each rank knows only its own use of it
                pool, overhead = pool._replace(free=each.total), each.used
            draw = Entry("rank", pool.key, label=each.source, held=resident)
            yield pool, draw._replace(context=context, overhead=overhead)

    def _enter(self, pool: Pool, draw: Entry, gpu: Gpu | None) -> Entry:
        """Note a pool and its claimants. Return the rank's entry, under its claim if it has one."""
        self.pools[pool.key] = pool
        if gpu is None:
            return draw
        found = [each for entry in self._entries for each in self._on_pool(entry, pool, gpu)]
        for each in found:
            self.claimants[pool.key, each.name] = each
        under = self._claims.covering(os.getpid(), gpu, {each.name for each in found})
        return draw._replace(gpu=gpu.uuid, under=under)

    def _on_pool(self, claimant: Entry, pool: Pool, gpu: Gpu) -> Iterator[Entry]:
        """A claimant's entry for one of this rank's pools, if it draws on that."""
        claimed = self._claims.gpus[claimant.gpu]
        parts = [part.uuid for part in self._machine.parts(claimed)]
        is_ours = claimant.is_of_job or self._claims.is_own(claimant)
        if pool.scope == "rank" or (pool.is_the_jobs and not is_ours):
            return
        if pool.tier == "host":
            draws_on_it = claimed.unified
        else:
            draws_on_it = claimed.uuid in (gpu.uuid, pool.key, *pool.spans) or pool.key in parts
        if draws_on_it:
            ways = len(parts) or 1
            yield claimant._replace(
                pool=pool.key,
                label=self._claims.describe(claimant),
                held=claimant.held // ways,
                promised=claimant.promised // ways,
                ways=ways,
            )

    def _add_processes(self, pool: str, gpu: Gpu, look: Occupancy, ways: int) -> None:
        names = {name for key, name in self.claimants if key == pool}
        for pid, nbytes in look.largest_first():
            if pid != os.getpid():
                under = self._claims.covering(pid, gpu, names)
                entry = Entry("process", pool, gpu.uuid, under, held=nbytes // ways, pid=pid)
                self.processes.append(entry)

    def _other_process(self, gpu: Gpu, look: Occupancy) -> int | None:
        """One that is on a GPU, or has claimed it."""
        claimants = (each for each in self._entries if each.gpu == gpu.uuid)
        pids = *look.holders, *(each.pid for each in claimants if not self._claims.is_own(each))
        return next((pid for pid in pids if pid != os.getpid()), None)


class _Claimants:
    """What the node's claims come to, on the GPUs that may have memory in common with `gpus`."""

    def __init__(self, caller: Caller, gpus: Sequence[Gpu]) -> None:
        self._machine = caller.machine
        self.claims = caller.claims.read() if gpus else []
        self._job = caller.job_key() if self.claims else ""
        self._by_pid = {claim.pid: claim.token for claim in self.claims if claim.pid}
        self._wrappers = {claim.pid for claim in self.claims if claim.kind == WRAPPER}
        self._own = self._tokens_over(os.getpid())
        claimed = {uuid for claim in self.claims for uuid in claim.levels}
        self.gpus = {
            other.uuid: other
            for other in (self._machine.node().gpus if claimed else ())
            if other.uuid in claimed and any(_may_share_memory(gpu, other) for gpu in gpus)
        }

    def is_of_job(self, claim: Claim) -> bool:
        return bool(self._job) and claim.job == self._job

    def is_own(self, claimant: Entry) -> bool:
        return claimant.name in (_name(token, claimant.gpu) for token in self._own)

    def _tokens_over(self, pid: int) -> list[str]:
        """The tokens of the claimants that cover a process: itself, and then its wrappers."""
        above = processes.ancestors(pid) if self._wrappers and pid else ()
        pids = pid, *(ancestor for ancestor in above if ancestor in self._wrappers)
        return [self._by_pid[each] for each in pids if each in self._by_pid]

    def covering(self, pid: int, gpu: Gpu, names: set[str]) -> str:
        """The name of the nearest claimant among `names` that covers a process on a GPU, or ""."""
        over = (_name(token, gpu.uuid) for token in self._tokens_over(pid))
        return next((name for name in over if name in names), "")

    def describe(self, claimant: Entry) -> str:
        uid = next(c.uid for c in self.claims if _name(c.token, claimant.gpu) == claimant.name)
        if claimant.is_open:
            return f"{who(claimant.pid, uid)}, a sharer"
        return f"{who(claimant.pid, uid)}, {size(claimant.promised)} claimed and unspent"

    def look(self) -> list[Entry]:
        """An entry for each claimant on each GPU, as yet for no pool."""
        return [entry for gpu in self.gpus.values() for entry in self._on(gpu)]

    def _on(self, gpu: Gpu) -> Iterator[Entry]:
        by_name = defaultdict(list)
        for claim in self.claims:
            if gpu.uuid in claim.levels:
                by_name[_name(claim.token, gpu.uuid)].append(claim)
        highest = {
            name: max(claims, key=lambda claim: claim.levels[gpu.uuid])
            for name, claims in by_name.items()
        }
        spent = self._spent(gpu, highest)
        # A claim that was made under a wrapper comes out of the wrapper's, spent or not.
        above = {
            name: self.covering(c.pid, gpu, highest.keys() - {name}) for name, c in highest.items()
        }
        for name in sorted(highest, key=lambda name: -len(self._tokens_over(highest[name].pid))):
            spent[above[name]] += max(highest[name].levels[gpu.uuid], spent[name])
        for name, claim in highest.items():
            yield Entry(
                "claimant",
                "",
                gpu.uuid,
                above[name],
                held=spent[name],
                promised=max(0, claim.levels[gpu.uuid] - spent[name]),
                pid=claim.pid,
                name=name,
                kinds=frozenset(each.kind for each in by_name[name]),
                is_open=all(each.is_open for each in by_name[name]),
                is_of_job=self.is_of_job(claim),
            )

    def _spent(self, gpu: Gpu, claims: dict[str, Claim]) -> Counter[str]:
        """What each claimant holds, by name. Where the driver can't tell, that is nothing."""
        machine, spent = self._machine, Counter[str]()
        look = _trusted(machine.occupancy(gpu))
        for pid, nbytes in look.largest_first():
            spent[self.covering(pid, gpu, set(claims))] += nbytes
        if counted_with := machine.vendor().counted_with(machine.node(), gpu):
            # The driver's figure is for all of those GPUs, and all that is in use on the others
            # may be the claimant's own, even beyond its claim.
            for name, claim in claims.items():
                others = [
                    machine.occupancy(g).reading for g in counted_with if g.uuid in claim.levels
                ]
                elsewhere = sum(each.used if each else spent[name] for each in others)
                here = look.reading.used if look.reading else 0
                spent[name] = max(0, min(spent[name] - elsewhere, here))
        return spent


def _name(token: str, uuid: str) -> str:
    return f"{token} {uuid}"


def _trusted(look: Occupancy) -> Occupancy:
    """Where `free` may not show what processes hold, their bytes mustn't count as spent."""
    if look.reading and look.reading.doubt:
        return Occupancy(look.reading, dict.fromkeys(look.holders))
    return look


def _may_share_memory(one: Gpu, other: Gpu) -> bool:
    return one.card == other.card or (one.unified and other.unified)
