"""Recording the host's allocations, through memray."""

import os
import sys
import tempfile
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from rankmap._core.errors import CannotPredictError
from rankmap._frameworks import MOST_BLOCKS, Block, Line, Site, Trace, too_many
from rankmap._sizing.lines import Lines
from rankmap._sizing.sites import SMALL_OBJECTS

MOST_RECORDS = 20_000_000  # of allocating and of freeing. Reading that many takes about 15 s
_SMALL = 1024  # smaller blocks are added up line by line. numpy keeps such blocks for reuse
_FIRST_RUNG, _RUNG = 16 << 10, 8
_PYTHONS_OWN = 512  # Python's allocator passes larger requests on to malloc
# The sizes of two `bytes` objects that mark a look in memray's records. They have no meaning.
_OPENING, _CLOSING = 60_013, 60_017
_OUR_FILES = "rankmap/_sizing/gauges.py", "rankmap/_frameworks/hooks.py"


@contextmanager
def marked() -> Iterator[None]:
    """What this thread allocates meanwhile isn't the step's, and the trace notes the moment."""
    bytes(_OPENING - sys.getsizeof(b""))
    try:
        yield
    finally:
        bytes(_CLOSING - sys.getsizeof(b""))


class HostRecorder:
    """One serves all the trials, since a step may free what an earlier one left."""

    def __init__(self, memray: Any, lines: Lines) -> None:
        self._memray, self._lines = memray, lines
        self._left: dict[int, int] = {}  # by address: what malloc holds for earlier trials

    @contextmanager
    def recording(self, keep: ExitStack) -> Iterator[str]:
        """Give the path of the records, which are there until `keep` closes."""
        path = os.path.join(keep.enter_context(tempfile.TemporaryDirectory()), "trial")
        file = self._memray.FileDestination(path, compress_on_exit=False, buffered=True)
        tracker = self._memray.Tracker(
            destination=file, trace_python_allocators=True, memory_interval_ms=1
        )
        with ExitStack() as tracking:
            try:
                tracking.enter_context(tracker)
            except RuntimeError as error:
                raise CannotPredictError(
                    f"memray can't record the trials: {error}.\nRun the program without memray's "
                    "own command or pytest plugin, and don't call measure inside a step."
                ) from None
            yield path

    def read(self, path: str, on_the_gpu: Sequence[int]) -> "HostTrace":
        """`on_the_gpu` are addresses of device memory. A driver maps those too."""
        with self._memray.FileReader(path) as reader:
            if reader.metadata.total_allocations > MOST_RECORDS:
                raise too_many("allocations on the host", MOST_RECORDS // 2)
            found = HostTrace(self._memray.AllocatorType, self._lines, self._left, on_the_gpu)
            found.read(reader.get_allocation_records())
            found.resident = max((each.rss for each in reader.get_memory_snapshots()), default=0)
        return found


class _SmallObjects:
    """One line's small blocks, as one block that is replaced whenever they grow or shrink much."""

    def __init__(self, trace: Trace, line: Line) -> None:
        self._trace, self._line = trace, line
        self._place: int | None = None
        self.live = self.most = 0
        self.floor, self.ceiling = -1, _FIRST_RUNG

    def next_rung(self) -> None:
        self.finish()
        self._trace.free(-id(self))
        self._place, self.floor, self.ceiling = None, -1, _FIRST_RUNG
        if self.live >= _FIRST_RUNG:
            block = Block((self._line,), self.live, SMALL_OBJECTS)
            self._place = self._trace.allocate(-id(self), block)
            self.floor, self.ceiling = self.live // _RUNG, self.live * _RUNG
        self.most = self.live

    def finish(self) -> None:
        if self._place is not None:
            self._trace.blocks[self._place] = Block((self._line,), self.most, SMALL_OBJECTS)


class HostTrace:
    """One trial's records, from its first look on."""

    def __init__(
        self, kinds: Any, lines: Lines, left: dict[int, int], on_the_gpu: Sequence[int]
    ) -> None:
        self.trace = Trace()
        self.in_malloc: list[int] = []  # at each look, what the recorded blocks take of malloc
        self.resident = 0  # the most that memray saw
        self.maps_the_gpu = False
        self._kinds, self._lines, self._left = kinds, lines, left
        self._on_the_gpu = sorted(on_the_gpu)
        self._origins: dict[int, tuple[Site, _SmallObjects] | None] = {}  # by memray's stack
        self._small: dict[Line, _SmallObjects] = {}
        self._mapped: dict[int, int] = {}

    def read(self, records: Iterator[Any]) -> None:
        """Most records are of Python's small objects, so their path is kept short."""
        kinds, trace, in_malloc = self._kinds, self.trace, self._left
        frees = {kinds.FREE.value, kinds.PYMALLOC_FREE.value}
        mapping = {kinds.MMAP.value, kinds.MUNMAP.value}
        pythons = {kind.value for kind in kinds if kind.name.startswith("PYMALLOC")}
        marking = int(kinds.PYMALLOC_CALLOC)
        objects: dict[int, tuple[_SmallObjects, int]] = {}
        level, looker = 0, None
        for record in records:
            kind, address = record.allocator, record.address
            if kind in frees:
                level -= in_malloc.pop(address, 0)
                if entry := objects.pop(address, None):
                    small, nbytes = entry
                    small.live -= nbytes
                    if small.live < small.floor:
                        small.next_rung()
                else:
                    trace.free(address)
                continue
            nbytes = record.size
            if kind in mapping:
                self._map(record)
                continue
            if kind == marking and nbytes in (_OPENING, _CLOSING):
                looker = record.tid if nbytes == _OPENING else None
                if looker is not None:
                    self.in_malloc.append(level)
                continue
            taken = (nbytes + 15) & ~15
            if nbytes > _PYTHONS_OWN or kind not in pythons:
                taken = max(32, (nbytes + 23) & ~15)  # with glibc's header
                level += taken - in_malloc.get(address, 0)
                in_malloc[address] = taken
            if looker is not None and record.tid == looker:
                continue
            if not (origin := self.in_malloc and self._origin(record)):
                continue
            site, small = origin
            if nbytes >= _SMALL:
                if trace.allocate(address, Block(site, nbytes)) > MOST_BLOCKS:
                    raise too_many("arrays on the host", MOST_BLOCKS)
                continue
            objects[address] = small, taken
            small.live += taken
            if small.live > small.most:
                small.most = small.live
                if small.live > small.ceiling:
                    small.next_rung()
        for small in self._small.values():
            small.finish()

    def _origin(self, record: Any) -> tuple[Site, _SmallObjects] | None:
        """None for what the recording itself allocates."""
        stack = record.stack_id
        if stack not in self._origins:
            # With no number, memray leaves out as many frames as there were when it started.
            site = tuple((file, number) for _, file, number in record.stack_trace(sys.maxsize))
            self._origins[stack] = None
            if not any(file.endswith(_OUR_FILES) for file, _ in site):
                line = self._lines.shown(site)
                if line not in self._small:
                    self._small[line] = _SmallObjects(self.trace, line)
                self._origins[stack] = site, self._small[line]
        return self._origins[stack]

    def _map(self, record: Any) -> None:
        start, nbytes = record.address, record.size
        if record.allocator == self._kinds.MUNMAP:
            if 2 * nbytes >= self._mapped.get(start, 0):  # else it only trims an end
                self.trace.free(start)
        elif bisect_left(self._on_the_gpu, start) < bisect_left(self._on_the_gpu, start + nbytes):
            self.maps_the_gpu = True
        elif origin := self.in_malloc and self._origin(record):
            self._mapped[start] = nbytes
            self.trace.allocate(start, Block(origin[0], nbytes))
