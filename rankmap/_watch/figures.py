"""Taking a sample of another process."""

import re
import threading
from collections.abc import Sequence
from contextlib import suppress

from rankmap._core import files
from rankmap._core.errors import RankmapError
from rankmap._core.processes import Family
from rankmap._core.records import Gpu
from rankmap._machine import cgroups, ram
from rankmap._machine.live import LiveMachine
from rankmap._machine.occupancy import Occupancy
from rankmap._watch.logfile import SECONDS, Sample

_RESIDENT = re.compile(r"VmHWM:\s+([0-9]+) kB\nVmRSS:\s+([0-9]+) kB")


class Meter:
    def __init__(self, pid: int) -> None:
        self.gpus: Sequence[Gpu] = ()
        self._family, self._machine = Family(pid), LiveMachine()
        self._high_water: dict[int, int] = {}
        self._asker: threading.Thread | None = None

    def sample(self, time: float) -> Sample:
        family = self._family.members()
        looks = self._ask_the_driver()
        own = [look.held_by(family.__contains__) for look in looks]
        readings = [look.reading for look in looks if look.reading]
        room = None
        with suppress(RankmapError):
            room = min(each.free for each in (*ram.read(), *cgroups.read([])))
        return Sample(
            round(time, 3),
            max((nbytes for nbytes in own if nbytes is not None), default=None),
            max((each.used for each in readings), default=None),
            min((each.free for each in readings), default=None),
            self._resident(family),
            room,
            cgroups.usage(),
            cgroups.kills()[1],
        )

    def _ask_the_driver(self) -> list[Occupancy]:
        """In a thread, so that a driver that hangs costs only the GPU's figures."""
        looks: list[Occupancy] = []
        if self.gpus and not (self._asker and self._asker.is_alive()):
            asking = map(self._machine.occupancy, self.gpus)
            self._asker = threading.Thread(target=looks.extend, args=[asking], daemon=True)
            self._asker.start()
            self._asker.join(SECONDS * 0.8)
        return list(looks)

    def _resident(self, family: set[int]) -> int | None:
        total, before, self._high_water = 0, self._high_water, {}
        for pid in family:
            if found := _RESIDENT.search(files.read(f"/proc/{pid}/status", at_once=True) or ""):
                high_water, resident = (int(kib) << 10 for kib in found.groups())
                self._high_water[pid] = high_water
                # If that mark has moved, there was a peak between two samples.
                total += resident if high_water == before.get(pid) else high_water
        return total or None
