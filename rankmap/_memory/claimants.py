"""What the node's claims come to: an entry for each claimant, with what it has spent."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rankmap._core import processes
from rankmap._core.records import Gpu
from rankmap._core.text import size
from rankmap._memory.caller import Caller
from rankmap._memory.claims import Claim, who
from rankmap._memory.entries import WRAPPER, Entry, Pool
from rankmap._node.machine import Machine, Occupancy


class Claimants:
    """Those on the GPUs that may have memory in common with `gpus`."""

    def __init__(self, caller: Caller, gpus: Sequence[Gpu]) -> None:
        self._machine = caller.machine
        self._claims = caller.claims.read() if gpus else []
        self._job = caller.relatives.key if self._claims else ""
        self._by_pid = {claim.pid: claim.token for claim in self._claims if claim.pid}
        self._wrappers = {claim.pid for claim in self._claims if claim.kind == WRAPPER}
        self._own = self._tokens_over(os.getpid())
        claimed = {uuid for claim in self._claims for uuid in claim.levels}
        self._gpus = {
            other.uuid: other
            for other in (self._machine.node().gpus if claimed else ())
            if other.uuid in claimed and any(_may_share_memory(gpu, other) for gpu in gpus)
        }

    def near(self, gpu: Gpu) -> list[Gpu]:
        """The GPUs that have claims, and may have memory in common with this one."""
        return [other for other in self._gpus.values() if _may_share_memory(gpu, other)]

    def is_own(self, claimant: Entry) -> bool:
        return claimant.name in (_name(token, claimant.gpu) for token in self._own)

    def _tokens_over(self, pid: int) -> list[str]:
        """The tokens of the claimants that cover a process: itself, and then its wrappers."""
        above = processes.ancestors(pid) if self._wrappers and pid else ()
        pids = pid, *(ancestor for ancestor in above if ancestor in self._wrappers)
        return [self._by_pid[each] for each in pids if each in self._by_pid]

    def covering(self, pid: int, gpu: Gpu, names: set[str]) -> str:
        """The name of the nearest claimant among `names` that covers a process on a GPU, or ""."""
        over = (_name(token, gpu.uuid) for token in self._tokens_over(pid)) if names else ()
        return next((name for name in over if name in names), "")

    def entries(self, gpu: Gpu, looks: Mapping[str, Occupancy]) -> list[Entry]:
        """An entry for each claimant near a GPU, as yet for no pool. `looks` are by UUID."""
        return [entry for other in self.near(gpu) for entry in self._on(other, looks[other.uuid])]

    def on_pool(self, entries: Sequence[Entry], pool: Pool, gpu: Gpu) -> Iterator[Entry]:
        """Those that draw on one of the pools that this rank has through a GPU."""
        for each in entries:
            claimed = self._gpus[each.gpu]
            is_ours = each.is_of_job or self.is_own(each)
            if (is_ours or not pool.is_the_jobs) and draws_on(self._machine, claimed, pool, gpu):
                ways = len(self._machine.parts(claimed)) or 1
                figures = each.held, each.promised, each.claimed, each.ahead
                held, promised, level, ahead = (nbytes // ways for nbytes in figures)
                yield each._replace(
                    pool=pool.key,
                    held=held,
                    promised=promised,
                    claimed=level,
                    ahead=ahead,
                    ways=ways,
                )

    def _on(self, gpu: Gpu, look: Occupancy) -> Iterator[Entry]:
        by_name = defaultdict(list)
        for claim in self._claims:
            if gpu.uuid in claim.levels:
                by_name[_name(claim.token, gpu.uuid)].append(claim)
        highest = {
            name: max(claims, key=lambda claim: claim.levels[gpu.uuid])
            for name, claims in by_name.items()
        }
        above = {
            name: self.covering(c.pid, gpu, highest.keys() - {name}) for name, c in highest.items()
        }
        held = self._held(gpu, look, highest)
        spent, passed_on = held.copy(), Counter[str]()
        # A claim that was made under a wrapper comes out of the wrapper's, spent or not. So the
        # innermost go first.
        for name in sorted(highest, key=lambda name: -len(self._tokens_over(highest[name].pid))):
            claim = highest[name]
            level = max(claim.levels[gpu.uuid], passed_on[name])
            held[above[name]] += held[name]
            spent[above[name]] += max(level, spent[name])
            passed_on[above[name]] += level
            is_open = all(each.is_open for each in by_name[name])
            promised = max(0, claim.levels[gpu.uuid] - spent[name])
            yield Entry(
                "claimant",
                "",
                gpu.uuid,
                above[name],
                label=_describe(claim, is_open, promised),
                held=held[name],
                promised=promised,
                pid=claim.pid,
                number=claim.local_rank,
                name=name,
                kinds=frozenset(each.kind for each in by_name[name]),
                claimed=level,
                ahead=min(level, max(each.ahead.get(gpu.uuid, 0) for each in by_name[name])),
                is_open=is_open,
                is_of_job=claim.job == self._job,
                has_ended=claim.has_ended,
            )

    def _held(self, gpu: Gpu, look: Occupancy, claims: dict[str, Claim]) -> Counter[str]:
        """What each claimant holds, by name. Where the driver can't tell, that is nothing."""
        machine, held = self._machine, Counter[str]()
        for pid, nbytes in look.largest_first():
            held[self.covering(pid, gpu, set(claims))] += nbytes
        if counted_with := machine.vendor().counted_with(machine.node(), gpu):
            # The driver's figure is for all of those GPUs, and all that is in use on the others
            # may be the claimant's own, even beyond its claim.
            for name, claim in claims.items():
                others = [
                    machine.occupancy(g).reading for g in counted_with if g.uuid in claim.levels
                ]
                elsewhere = sum(each.used if each else held[name] for each in others)
                here = look.reading.used if look.reading else 0
                held[name] = max(0, min(held[name] - elsewhere, here))
        return held


def draws_on(machine: Machine, other: Gpu, pool: Pool, gpu: Gpu) -> bool:
    """Whether a process on the `other` GPU draws on a pool that this rank has through `gpu`."""
    if pool.scope == "rank":
        return False
    if pool.tier == "host":
        return other.unified
    parts = [part.uuid for part in machine.parts(other)]
    return other.uuid in (gpu.uuid, pool.key, *pool.spans) or pool.key in parts


def _describe(claim: Claim, is_open: bool, promised: int) -> str:
    if is_open:
        return f"{who(claim.pid, claim.uid)}, a sharer"
    return f"{who(claim.pid, claim.uid)}, {size(promised)} claimed and unspent"


def _name(token: str, uuid: str) -> str:
    return f"{token} {uuid}"


def _may_share_memory(one: Gpu, other: Gpu) -> bool:
    return one.card == other.card or (one.unified and other.unified)
