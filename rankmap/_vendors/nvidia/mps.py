"""The cap that an MPS daemon puts on each client, found before this process has a context.

No variable need show it, and NVML doesn't. Only CUDA's free figure does, so a child is a client.
"""

import json
import sys
from typing import NamedTuple

from rankmap._core import children
from rankmap._core.records import CONTEXT, MARGIN, Gpu, Reading
from rankmap._vendors.base import DriverError
from rankmap._vendors.nvidia import nvml
from rankmap._vendors.nvidia.cuda import Cuda
from rankmap._vendors.nvidia.libcuda import Driver
from rankmap._vendors.nvidia.settings import in_full


class _Finding(NamedTuple):
    room: int  # what CUDA called free, in the child's context
    is_capped: bool


class Caps:
    """What children have found of each GPU. That is kept, since each takes a second or so."""

    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self._found: dict[str, _Finding | None] = {}  # None where the child failed

    def room(self, gpu: Gpu, free: int) -> int | None:
        """What the cap leaves a new context, or None if it is no less than NVML's `free`."""
        found = self._found.get(gpu.uuid)
        # A GPU that was fuller than the cap has hidden it.
        is_stale = found and not found.is_capped and free > found.room + CONTEXT + MARGIN
        if is_stale or gpu.uuid not in self._found:
            found = self._found[gpu.uuid] = self._ask(gpu) if free > CONTEXT else _Finding(0, False)
        return found.room if found and found.is_capped else None

    def _ask(self, gpu: Gpu) -> _Finding | None:
        try:
            return _Finding(*self._cuda.ask_child(gpu.uuid, in_full(gpu.uuid), None, serve))
        except DriverError:
            return None  # `bind` will say why no context opens


def serve() -> None:
    """The child's program. It reads NVML on both sides of CUDA, as neighbours come and go."""
    uuid = json.loads(sys.stdin.readline())
    try:
        library, driver = nvml.Nvml(), Driver()
        (gpu,) = (each for each in library.survey().gpus if each.uuid == uuid)
        driver.call("cuInit", 0)
        with driver.inside(0):
            before = library.memory(gpu).free
            room = Reading.from_free(uuid, *driver.memory(0), None, "").free
            after = library.memory(gpu).free
        children.answer({"answer": [room, room + MARGIN < min(before, after)]})
    except (DriverError, OSError, nvml.NVMLError) as error:
        children.answer({"error": str(error), "code": getattr(error, "code", 0)})
