"""A simulated machine whose memory this process can spend."""

import os
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial

from rankmap._core.records import Gpu, Host, Reading
from rankmap._core.text import size
from rankmap._node.machine import Occupancy
from rankmap._node.recorded import RecordedMachine, Recording

_HOST = "host"  # an account, beside the GPUs' UUIDs


class Block:
    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes

    def __repr__(self) -> str:
        return f"<{size(self.nbytes)} of a simulated machine>"


class AllocatingMachine(RecordedMachine):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording, {})
        self._lock = threading.RLock()
        self._spent: Counter[str] = Counter()
        # The collector may drop a block in the middle of a sum, so that only leaves word here.
        self._dropped: deque[dict[str, int]] = deque()
        self._caps: dict[str, int | None] = {}

    def allocate(self, gpu: Gpu | None, nbytes: int) -> Block:
        """Use bytes of a GPU, or with None of the host, until the block is dropped."""
        accounts = [gpu.uuid] if gpu else []
        if gpu is None or gpu.unified:
            accounts.append(_HOST)
        with self._lock:
            parts = self.parts(gpu) if gpu else ()
            room, limit = self.tightest_memory(gpu).free, "is free"
            if gpu and not parts:
                room = min([room, *(reading.free for reading in self.device_readings(gpu))])
            cap = self._caps.get(accounts[0])
            if cap is not None and (allowed := cap - self._held(accounts[:1])) < room:
                room, limit = max(0, allowed), "is left under this rank's cap"
            if nbytes > room:
                where = f"GPU {gpu.number}" if gpu else "host"
                raise MemoryError(
                    f"The simulated {where} is out of memory: tried to allocate {size(nbytes)} "
                    f"({nbytes:,} bytes), and {size(room)} {limit}."
                )
            charges = dict.fromkeys(accounts, nbytes)
            charges |= {part.uuid: (nbytes + n) // len(parts) for n, part in enumerate(parts)}
            self._spent.update(charges)
            block = Block(nbytes)
            weakref.finalize(block, self._dropped.append, charges)
        return block

    def cap(self, gpu: Gpu, more: int, loosen: bool) -> Callable[[], None]:
        before, limit = self._caps.get(gpu.uuid), self._held([gpu.uuid]) + more
        self._caps[gpu.uuid] = limit if loosen or before is None else min(limit, before)
        return partial(self._caps.__setitem__, gpu.uuid, before)

    def _held(self, accounts: Sequence[str]) -> int:
        with self._lock:
            while self._dropped:
                self._spent.subtract(self._dropped.popleft())
            return sum(self._spent[account] for account in accounts)

    def memory(self, gpu: Gpu) -> Reading | None:
        reading = super().memory(gpu)
        if reading is None or self.parts(gpu):  # the parts' readings count what is held
            return reading
        return reading.fuller_by(self._held([gpu.uuid]))

    def card_memory(self, gpu: Gpu) -> Reading | None:
        reading = super().card_memory(gpu)
        return reading and reading.fuller_by(self._held(reading.spans))

    def host(self) -> Host:
        host, held = super().host(), self._held([_HOST])
        return host._replace(readings=[each.fuller_by(held) for each in host.readings])

    def occupancy(self, gpu: Gpu) -> Occupancy:
        held = self._held([gpu.uuid])
        return Occupancy(self.memory(gpu), {os.getpid(): held} if held else {})
