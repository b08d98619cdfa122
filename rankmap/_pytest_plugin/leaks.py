"""Which tests leave GPU memory held."""

import gc
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rankmap import _frameworks, _vendors
from rankmap._core.errors import RankmapError
from rankmap._core.records import MIB
from rankmap._placement.process import PROCESS

# The growth that counts, by account. Outside the pools a runtime also keeps the kernels it loads.
_LEAST = {"simulated": 1, "pools": MIB, "outside": 16 * MIB}


def _held() -> Counter[str]:
    """This process's bytes by account, and the estimate of its contexts. It opens none."""
    held = Counter(simulated=sum(block.nbytes for block in list(PROCESS.simulated_blocks)))
    if any(vendor.has_started() for vendor in _vendors.VENDORS):
        with suppress(RankmapError):
            _add_real(held)
    return held


def _add_real(held: Counter[str]) -> None:
    machine = PROCESS.real.machine
    for ordinal, gpu in enumerate(machine.visible_gpus().gpus):
        if machine.may_be_open(gpu, ordinal):
            pools = [each.usage(ordinal) for each in _frameworks.built_for(gpu.kind)]
            held["pools"] += sum(pool.held - pool.cached for pool in pools)
            if own := machine.occupancy(gpu).held_by(lambda pid: pid == os.getpid()):
                held["outside"] += own - sum(pool.held for pool in pools)
                held["contexts"] += machine.context_estimate(gpu)


class Holdings:
    """What is held, less what belongs to no one test: contexts, and fixtures of a wider scope."""

    def __init__(self) -> None:
        self._excused: dict[object, Counter[str]] = {}
        self._before = self._after_call = Counter[str]()

    def _counted(self) -> Counter[str]:
        counted = _held()
        for growth in self._excused.values():
            counted.subtract(growth)
        return counted

    @contextmanager
    def excusing(self, owner: object) -> Iterator[None]:
        before = self._counted()
        try:
            yield
        finally:
            growth = self._counted()
            growth.subtract(before)
            self._excused.setdefault(owner, Counter()).update(growth)

    def release(self, owner: object) -> None:
        """A fixture has been torn down. A context that it opened stays."""
        if (growth := self._excused.pop(owner, None)) and growth["contexts"]:
            kept = {name: growth[name] for name in ("contexts", "outside")}
            self._excused.setdefault(None, Counter()).update(kept)

    def begin_test(self) -> None:
        self._before = self._after_call = self._counted()

    def end_call(self) -> None:
        self._after_call = self._counted()

    def leaked(self) -> int:
        """What the test took, and still holds after its teardown."""
        if not self._growth():
            return 0
        gc.collect()
        return self._growth()

    def _growth(self) -> int:
        now, before = self._counted(), self._before
        growth = {name: min(now[name], self._after_call[name]) - before[name] for name in _LEAST}
        growth["outside"] -= max(0, now["contexts"] - before["contexts"])
        return sum(nbytes for name, nbytes in growth.items() if nbytes >= _LEAST[name])
