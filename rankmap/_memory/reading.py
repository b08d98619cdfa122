"""Reading a node's ledger. To add a limit, have `_pools_of` yield one more pool."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rankmap import _frameworks, _vendors
from rankmap._core.errors import MemoryQueryError
from rankmap._core.records import MARGIN, Gpu, Host, Kind, Reading
from rankmap._memory import snapshot, unseen
from rankmap._memory.caller import Caller
from rankmap._memory.claimants import Claimants
from rankmap._memory.entries import WRAPPER, Entry, Pool, Seat, context_charge
from rankmap._memory.ledger import Ledger, merged
from rankmap._memory.members import Members
from rankmap._memory.snapshot import Snapshot
from rankmap._node.machine import Occupancy

_Draws = Iterator[tuple[Pool, Entry]]


def read_ledger(
    caller: Caller,
    gpus: Sequence[Gpu | None],
    disk: Reading | None = None,
    *,
    skips_unreadable: bool = False,
    members: Members | None = None,
) -> Ledger:
    """Collective. The node's ledger, with a seat for this rank on each of `gpus`, and on `disk`.

    None stands for the host. A GPU whose memory can't be read is an error, unless
    `skips_unreadable`, for a caller that can choose another. A rank that is placed already goes on
    to count those outside the call, and passes its `members` so that they are read once.
    """
    is_placed, members = members is not None, members or Members(caller)
    view = _View(caller, Claimants(caller, [gpu for gpu in gpus if gpu]), members, is_placed)
    for gpu in gpus:
        view.add_seat(gpu, skips_unreadable)
    if disk:
        view.add_disk(disk)
    own = Ledger(
        view.pools,
        tuple(view.claimants.values()),
        {caller.team.rank: tuple(view.seats)},
        (members.own.number,),
        (os.getpid(),),
    )
    ledger = merged(caller.team.neighbours(own))
    # A rank that has run one program after another is here, whatever the earlier ones have left.
    ended = [each for each in ledger.entries if each.has_ended and each.is_of_job]
    outdated = [each for each in ended if each.number in ledger.present]
    entries = (each for each in ledger.entries if each not in outdated)
    return replace(ledger, entries=tuple(entries), skipped=tuple(dict.fromkeys(view.skipped)))


def give_back_caches(caller: Caller, gpus: Sequence[Gpu | None]) -> None:
    """Collective. Have the frameworks return what they hold unused, before any rank looks."""
    for gpu in gpus:
        for framework, ordinal in _frameworks.allocators_on(caller.machine, gpu):
            framework.give_back(ordinal)
        if gpu and caller.machine.has_sharing_daemon():
            # The first such question may open a context in a child, which must be gone by then too.
            caller.machine.room_in_context(gpu)
    caller.team.barrier()


class _View:
    """One rank's reading of the pools that it may draw on, and of the claimants on them."""

    def __init__(
        self, caller: Caller, claims: Claimants, members: Members, is_placed: bool
    ) -> None:
        """A rank that `is_placed` has no need to know whether it could have its GPUs."""
        self._is_placed = is_placed
        self.caller, self._machine = caller, caller.machine
        self._claims, self._members = claims, members
        self.pools: dict[str, Pool] = {}
        self.claimants: dict[tuple[str, str], Entry] = {}  # by pool and name
        self.seats: list[Seat] = []
        self.skipped: list[str] = []

    def add_disk(self, disk: Reading) -> None:
        pool = Pool(disk.key, "disk", disk.kind, "node", disk.free, disk.total)
        self.pools[pool.key] = pool._replace(scope="nodes") if disk.kind == "network" else pool
        self.seats.append(Seat(None, (Entry("rank", pool.key, label=disk.source),)))

    def add_seat(self, gpu: Gpu | None, skips_unreadable: bool) -> None:
        if gpu is None:
            draws = [self._enter(*each) for each in self._host_pools(self._machine.host())]
            self.seats.append(Seat(None, tuple(draws)))
            return
        try:
            self.seats.append(self._seat_on(gpu))
        except MemoryQueryError:
            if not skips_unreadable:
                raise
            self.seats.append(Seat(gpu, ()))

    def _seat_on(self, gpu: Gpu) -> Seat:
        machine = self._machine
        # Asked first: a context that opens after this is counted twice, never missed.
        has_context = machine.has_context(gpu)
        now = snapshot.take(machine, gpu, self._claims.near(gpu))
        look, claimants = now.looks[gpu.uuid], self._claims.entries(gpu, now.looks)
        names = {each.name for each in claimants}
        under = self._claims.covering(os.getpid(), gpu, names)
        beside = self._holders(gpu, look, names, [under])
        own = Entry(
            "rank",
            "",
            gpu.uuid,
            under,
            held=self._members.holding(beside).get(self._members.own, 0),
            unseen=unseen.bound(self.caller, gpu, now),
            cached=_frameworks.own_room(machine, gpu, now.capacity),
            context=context_charge(has_context, machine.context_estimate(gpu)),
            overhead=_frameworks.headroom(machine, gpu) + unseen.uncounted(self.caller, gpu, now),
        )
        caps = list(self._frameworks_caps(gpu, now.capacity))
        rooms = [pool.free - own.cached for pool, _ in caps if pool.kind == "allocator"]
        own = own._replace(most=max(0, min(rooms)) // now.ways if rooms else None)
        draws = []
        for pool, draw in [*self._pools_of(gpu, own, now), *caps]:
            for each in self._claims.on_pool(claimants, pool, gpu):
                self.claimants[pool.key, each.name] = each
            is_covered = (pool.key, under) in self.claimants
            draw = draw._replace(gpu=gpu.uuid, under=under if is_covered else "")
            holders = self._without_claims(pool, gpu, now, claimants)
            draws.append(self._enter(pool._replace(holders=holders), draw))
        spent = max(0, (look.holders.get(os.getpid()) or 0) - own.cached)
        seat = Seat(gpu, tuple(draws), spent + own.charges * now.ways, now.capacity)
        if self._is_placed or not machine.takes_one_process(gpu):
            return seat
        taken_by = None if has_context else self._other_process(gpu, look, claimants)
        return seat._replace(is_exclusive=True, taken_by=taken_by)

    def _holders(
        self, gpu: Gpu, look: Occupancy, names: set[str], wanted: Sequence[str]
    ) -> dict[int, int]:
        """Those on a GPU whose nearest claim among `names` is `wanted`, with "" for none."""
        listed = look.largest_first()
        return {pid: n for pid, n in listed if self._claims.covering(pid, gpu, names) in wanted}

    def _without_claims(
        self, pool: Pool, gpu: Gpu, now: Snapshot, claimants: Sequence[Entry]
    ) -> dict[int, int]:
        """A pool's holders, but for those that are counted under claims of their own."""
        names, holders = {each.name for each in claimants}, Counter[int]()
        wrappers = ["", *(each.name for each in claimants if WRAPPER in each.kinds)]
        spanned = (
            (g for g in self._machine.node().gpus if g.uuid in pool.spans) if pool.spans else ()
        )
        for each in {gpu, *spanned} if pool.scope != "rank" else ():
            if each.uuid in now.looks:
                holders.update(self._holders(each, now.looks[each.uuid], names, wrappers))
        return dict(holders)

    def _pools_of(self, gpu: Gpu, own: Entry, now: Snapshot) -> _Draws:
        """Every limit on what this rank allocates on a GPU, each with this rank's entry.

        `own` has what the rank holds there, and its context.
        """
        ways = now.ways
        for each in now.readings:
            usable = each.free + each.used
            pool = Pool(each.key, "device", each.kind, "gpu", each.free, usable, each.spans)
            pool = pool._replace(is_the_jobs=each.kind == "cgroup")
            draw = own._replace(label=f"GPU {gpu.number} ({each.source})", ways=ways)
            yield pool, draw._replace(held=own.held // ways, cached=own.cached // ways)
        yield from self._shards(gpu, own, now)
        yield from self._daemons_caps(gpu, own, now)
        for pool, draw in self._host_pools(now.host) if now.host else ():
            held = draw.held + own.held
            yield (
                pool,
                own._replace(label=draw.label, held=held, overhead=own.overhead + draw.overhead),
            )

    def _shards(self, gpu: Gpu, own: Entry, now: Snapshot) -> _Draws:
        """The job's part of a GPU that Slurm deals out in shards. Only rankmap holds it to that."""
        shards = self._machine.shards()
        if shards and shards.doubt:
            self.skipped.append(shards.doubt)
        elif shards:
            listed = self._members.holding(dict(now.looks[gpu.uuid].largest_first()))
            held = max(sum(listed.values()), own.unseen * now.ways)
            part = shards.part_of(now.capacity)
            pool = Pool(f"shards of {gpu.uuid}", "device", "cap", "gpu", max(0, part - held), part)
            label = f"{shards.own} of Slurm's {shards.total} shards"
            yield pool._replace(is_the_jobs=True), own._replace(label=label)

    def _cap(self, name: str, gpu: Gpu, kind: Kind, room: int, limit: int) -> Pool:
        key = f"{name} of rank {self.caller.team.rank} on {gpu.uuid}"
        return Pool(key, "device", kind, "rank", max(0, room), limit)

    def _daemons_caps(self, gpu: Gpu, own: Entry, now: Snapshot) -> _Draws:
        """The caps that the vendor's sharing daemon puts on this process, if any."""
        machine, vendor = self._machine, _vendors.of(gpu.kind)
        own, variable = own._replace(unseen=0), vendor.cap_variable
        room = machine.room_in_context(gpu)
        if room is not None and all(room + MARGIN < each.free for each in now.readings):
            pool = self._cap("room", gpu, "cap", room, room + own.held)
            # That room is what a context leaves, whether it is this process's or was a child's.
            label = f"a cap that only {vendor.labels.runtime} shows"
            yield pool, own._replace(label=label, context=MARGIN)
        if not machine.env.get(variable) or (ordinal := machine.ordinal(gpu)) is None:
            return
        cap, unread = vendor.read_cap(machine.env[variable], gpu, ordinal)
        self.skipped += (f"{entry[:40]!r} in {variable}, which is no cap" for entry in unread)
        if cap is None:
            return
        if not own.held and machine.has_context(gpu) and (reading := machine.memory(gpu)):
            # A client's memory may be charged to the daemon, so all may be ours.
            own = own._replace(held=reading.used)
        # Most of a context is the daemon's, so a small cap isn't charged the whole estimate.
        own = own._replace(label=variable, context=min(own.context, cap // 4))
        yield self._cap("cap", gpu, "cap", cap - own.held, cap), own

    def _frameworks_caps(self, gpu: Gpu, total: int) -> _Draws:
        for cap in _frameworks.caps_on(self._machine, gpu, total, self.skipped):
            kind: Kind = "preset" if cap.is_preset else "allocator"
            pool = self._cap(cap.source, gpu, kind, cap.limit - cap.spent, cap.limit)
            yield pool, Entry("rank", "", label=cap.source, held=cap.spent)

    def _host_pools(self, host: Host) -> _Draws:
        resident = self._members.resident([os.getpid()])[self._members.own]
        self.skipped += host.skipped
        for each in host.readings:
            pool = Pool(each.key, "host", each.kind, "node", each.free, each.free + each.used)
            # Other jobs draw on the RAM of a unified GPU, but not on this job's cgroup.
            pool = pool._replace(is_the_jobs=each.kind != "ram")
            draw = Entry("rank", "", label=each.source, held=resident)
            if each.kind == "rlimit":
                key = f"{each.key} of rank {self.caller.team.rank}"
                # The kernel refuses the very next page, and Python takes some.
                pool, draw = pool._replace(key=key, scope="rank"), draw._replace(overhead=MARGIN)
            elif each.kind == "grant":  # each rank knows only its own use of it
                pool, draw = (
                    pool._replace(free=each.total),
                    draw._replace(held=0, overhead=each.used),
                )
            yield pool, draw

    def _enter(self, pool: Pool, draw: Entry) -> Entry:
        """Note a pool, and return the rank's entry in it."""
        self.pools[pool.key] = pool
        number = self._members.own.number
        shift = self.caller.shifts.get(pool.key, {}).get(number)
        return draw._replace(pool=pool.key, number=number, shift=shift)

    def _other_process(self, gpu: Gpu, look: Occupancy, claimants: Sequence[Entry]) -> int | None:
        """One that is on a GPU, or has claimed it."""
        here = (each for each in claimants if each.gpu == gpu.uuid and not each.has_ended)
        pids = *look.holders, *(each.pid for each in here if not self._claims.is_own(each))
        return next((pid for pid in pids if pid != os.getpid()), None)
