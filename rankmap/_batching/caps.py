"""Holding the frameworks to this rank's share for a while."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from rankmap import _frameworks
from rankmap._core.errors import RankmapError
from rankmap._core.records import Assignment
from rankmap._node.machine import Machine
from rankmap._placement.own import own_assignment
from rankmap._placement.process import PROCESS
from rankmap._placement.sharers import shares_of


class Caps:
    """Each framework may take `shares` more bytes of the rank's GPUs, until `restore` closes."""

    def __init__(
        self, machine: Machine, mine: Assignment, shares: Sequence[int], restore: ExitStack
    ) -> None:
        self._machine, self._restore = machine, restore
        self._limits = list(zip(mine.one_by_one(), shares, strict=False))
        self._seen: set[str] = set()
        self.any_holds = False
        for each, share in self._limits:
            if each.gpu and (lift := machine.cap(each.gpu, share, loosen=False)):
                restore.callback(lift)
                self.any_holds = True

    def cover_imported_frameworks(self) -> None:
        if self._machine.simulated:
            return
        for framework in _frameworks.imported():
            if framework.name in self._seen:
                continue
            self._seen.add(framework.name)
            for mine, share in self._limits:
                is_its_kind = mine.gpu and framework.kind() == mine.gpu.kind
                if is_its_kind and (lift := framework.cap(mine.ordinal, share, loosen=False)):
                    self._restore.callback(lift)
                    self.any_holds = True


@contextmanager
def on_unified_memory() -> Iterator[bool]:
    """There the kernel may kill before an allocator refuses. Yield whether running out is safe."""
    with ExitStack() as restore:
        is_safe = True
        with suppress(RankmapError):  # the caller needs no device of rankmap's
            state = PROCESS.state()
            caller = state.caller()
            mine = own_assignment(state, caller.launch)
            if mine.gpu and mine.gpu.unified:
                is_safe = False
                shares = shares_of(caller, mine)
                # What an earlier call left cached is shared too, or the cap would creep upwards.
                ours = _frameworks.built_for(mine.gpu.kind)
                cached = sum(each.cached(mine.ordinal) for each in ours)
                others = cached - cached // shares.sharers["device"]
                caps = Caps(state.machine, mine, [n - others for n in shares.of_devices], restore)
                caps.cover_imported_frameworks()
                is_safe = caps.any_holds
        yield is_safe
