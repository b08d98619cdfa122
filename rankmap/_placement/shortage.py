"""What a rank says while it waits for room, and when it gives up."""

import logging
import math
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

from rankmap._core.errors import MemoryQueryError
from rankmap._core.records import MARGIN, Gpu
from rankmap._core.text import count, host_name, plain, size
from rankmap._job import launcher_table
from rankmap._memory.claims import who
from rankmap._memory.ledger import Ledger, Seat
from rankmap._memory.reading import Caller

_MOST_GPUS, _MOST_HOLDERS = 16, 4


class Shortage(NamedTuple):
    """A rank has found no room for `need` on `gpus` of its seats in the ledger."""

    caller: Caller
    ledger: Ledger
    need: int | None
    gpus: int
    is_hopeless: bool  # it wouldn't fit even if the node had no other process

    def awaited(self) -> str:
        most = max(map(self._room, self.ledger.seats[self.caller.team.rank]))
        return f"{self._wanted()}; the most room is {size(most)}"

    def refusal(self, wait: float) -> str:
        head = f"Can't get {self._wanted()}"
        if wait and not self.is_hopeless:
            head += f" within {wait:g} s"
        if neighbours := sum(map(bool, self.ledger.seats.values())) - 1:
            head += f", beside {count(neighbours, 'other rank')}"
        cure = "Pass a longer wait, lower the need, or end what holds the memory."
        if self.is_hopeless:
            cure = "No wait would help: lower the need, or use more or larger GPUs."
        lines = map(self._about, self.ledger.seats[self.caller.team.rank][:_MOST_GPUS])
        return "\n".join([f"{head}.", *sorted(map(plain, lines)), cure])

    def _wanted(self) -> str:
        what = size(self.need) if self.need else "room for a context"
        if self.gpus > 1:
            what += f" on each of {self.gpus} GPUs"
        if self.caller.team.has_comm:
            return f"{what} for rank {self.caller.team.rank} on {host_name()}"
        return f"{what} for {host_name()}"

    def _room(self, seat: Seat) -> int:
        return max(0, self.ledger.claimable(seat))

    def _about(self, seat: Seat) -> str:
        room = f"has room for {size(self._room(seat))} of {size(self.ledger.capacity(seat))}"
        if seat.gpu is None:
            return f"  The host, which is this rank's device, {room}."
        facts = filter(None, [seat.obstacle, *self._holders(seat.gpu)])
        if causes := "; ".join([*facts, *self.ledger.other_claimants(seat)[:_MOST_HOLDERS]]):
            room += f": {causes}"
        return f"  GPU {seat.gpu.number} {room}."

    def _holders(self, gpu: Gpu) -> Iterator[str]:
        with suppress(MemoryQueryError):
            look = self.caller.machine.occupancy(gpu)
            largest = look.largest_first()[:_MOST_HOLDERS]
            yield from (f"{who(pid)} holds {size(nbytes)}" for pid, nbytes in largest)
            if look.reading and (rest := look.reading.used - sum(n for _, n in largest)) >= MARGIN:
                yield f"{'other' if largest else 'unlisted'} processes hold {size(rest)}"


class Notice:
    """A line that is kept up to date on a terminal, and logged once anywhere else."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._has_shown = stack, False

    def show(self, awaited: str, left: float) -> None:
        limit = "" if math.isinf(left) else f" up to {left:.0f} s"
        text = plain(f"rankmap: waiting{limit} for {awaited}")
        # Open MPI gives a rank a terminal even when its own output goes to a log.
        if sys.stderr and sys.stderr.isatty() and not launcher_table.present(os.environ):
            if not self._has_shown:
                self._stack.callback(_redraw, "")
            _redraw(text)
        elif not self._has_shown:
            logging.getLogger("rankmap").warning(text)
        self._has_shown = True


def _redraw(text: str) -> None:
    with suppress(OSError, ValueError):
        width = os.get_terminal_size(sys.stderr.fileno()).columns or 200
        sys.stderr.write(f"\r{text[: width - 1]}\x1b[K")
        sys.stderr.flush()
