"""The job's processes on this node: where their records put them, and which process is whose."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from rankmap._core import processes
from rankmap._memory.caller import Caller
from rankmap._memory.claims import Record


class Member(NamedTuple):
    """One sharer, with all the processes that it has started and that aren't sharers themselves."""

    number: int  # on the node, or -1 if it has none or that is unknown
    pid: int = 0  # only if it has no number
    is_worker: bool = False  # of a pool, and so none of the launcher's ranks


class Members:
    """As of one call. Nothing is read until it is needed."""

    def __init__(self, caller: Caller) -> None:
        self._caller, self._relatives = caller, caller.relatives
        self._found: dict[int, Member | None] = {}

    @cached_property
    def records(self) -> Mapping[Member, list[Record]]:
        """The records that say where each member is now, or was last."""
        claims, every = self._caller.claims, defaultdict(list)
        for record in claims.records(self._relatives.key) if claims.has_records() else ():
            every[_member_in(record)].append(record)
        current = {}
        for member, records in every.items():
            best = min((each.has_ended, each.is_wrapper) for each in records)
            current[member] = [r for r in records if (r.has_ended, r.is_wrapper) == best]
        return current

    @cached_property
    def _by_pid(self) -> Mapping[int, Member]:
        return {r.pid: member for member, each in self.records.items() for r in each if r.pid}

    @cached_property
    def own(self) -> Member:
        if os.getpid() in self._by_pid:
            return self._by_pid[os.getpid()]
        number = self._relatives.number
        return Member(number) if number >= 0 else Member(-1, os.getpid())

    def of(self, pid: int) -> Member | None:
        """The member that a process is part of, or None if it is a stranger."""
        if pid == os.getpid():
            return self.own
        if pid not in self._found:
            self._found[pid] = self._by_pid.get(pid) or self._by_descent(pid)
        return self._found[pid]

    def _by_descent(self, pid: int) -> Member | None:
        lineage = [pid, *processes.ancestors(pid)]
        known = (self.of(each) for each in lineage if each in self._by_pid or each == os.getpid())
        elder, number = next(known, None), self._relatives.number_of(lineage)
        if number is None or (elder and (number < 0 or elder.number < 0)):
            return elder
        if number >= 0:
            return Member(number)
        return Member(-1, self._relatives.branch_of(lineage))

    def holding(self, holders: Mapping[int, int]) -> dict[Member, int]:
        """What the members hold, of some bytes by pid."""
        held: dict[Member, int] = defaultdict(int)
        for pid, nbytes in holders.items():
            if member := self.of(pid):
                held[member] += nbytes
        return held

    def resident(self, among: Iterable[int]) -> dict[Member, int]:
        """What the members hold of the host, in the largest of their processes `among` these.

        A forked process shows its parent's pages as its own, so a sum would be too high. So would
        a worker's own figure, but for what it had inherited.
        """
        held: dict[Member, int] = defaultdict(int)
        for pid in among:
            if member := self.of(pid):
                inherited = sum(each.inherited for each in self.records.get(member, ()))
                held[member] = max(held[member], self._caller.machine.resident(pid) - inherited)
        return held


def _member_in(record: Record) -> Member:
    if record.local_rank >= 0:
        return Member(record.local_rank)
    return Member(-1, record.pid, record.is_worker)
