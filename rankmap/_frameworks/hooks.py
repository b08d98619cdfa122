"""Recording the allocations of CuPy and of torch, each through the hook that it offers."""

import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from rankmap._core.errors import CannotPredictError
from rankmap._core.records import MIB
from rankmap._core.text import size
from rankmap._frameworks.pools import Pool, TorchRules, round_up
from rankmap._frameworks.traces import MOST_BLOCKS, Block, Held, Line, Recorder, Site


class CupyRecorder(Recorder):
    """CuPy calls a hook only in the thread that set it. Other threads' arrays go unseen."""

    def __init__(self, cupy: Any, total_bytes: Callable[[], int]) -> None:
        super().__init__()
        self._cupy, self._total_bytes = cupy, total_bytes
        self._before = total_bytes()
        self._taken = self._rounding = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        methods = {
            "name": "rankmap",
            "alloc_postprocess": self._on_segment,
            "malloc_postprocess": self._on_block,
            "free_postprocess": self._on_free,
        }
        plans = self._cupy.fft.config.get_plan_cache()
        earlier = {key for key, _ in plans}
        try:
            with type("Hook", (self._cupy.cuda.MemoryHook,), methods)():
                yield
        finally:
            # An FFT's plan keeps its work area, and is of no use at another size.
            for key in {key for key, _ in plans} - earlier:
                del plans[key]

    def _on_segment(self, mem_size: int, mem_ptr: int, **_: int) -> None:
        if mem_ptr:
            self.addresses.append(mem_ptr)
            self._taken += mem_size
            if mem_size > MIB:
                self._rounding += round_up(mem_size, 2 * MIB) - mem_size

    def _on_block(self, device_id: int, size: int, mem_ptr: int, **_: int) -> None:
        if mem_ptr and len(self.trace.blocks) <= MOST_BLOCKS:
            self.ordinals.add(device_id)
            stream = self._cupy.cuda.get_current_stream().ptr
            self.trace.allocate(mem_ptr, Block(tuple(_calls(sys._getframe(1))), size, stream))

    def _on_free(self, mem_ptr: int, **_: int) -> None:
        self.trace.free(mem_ptr)

    def held(self) -> Held:
        return Held(min(self._taken, self._total_bytes() - self._before), self._rounding)


def _calls(frame: FrameType | None) -> Iterator[Line]:
    while frame:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


class TorchRecorder(Recorder):
    """It reads the history that torch keeps for its own memory profiler."""

    def __init__(self, gpus: Any, ordinal: int) -> None:
        """`gpus` is `torch.cuda` or `torch.xpu`."""
        super().__init__()
        self._gpus, self._ordinal = gpus, ordinal
        self._before = self._reserved()

    def _reserved(self) -> int:
        stats = self._gpus.memory_stats_as_nested_dict(self._ordinal)
        return int(stats["reserved_bytes"]["all"]["current"])

    @contextmanager
    def recording(self) -> Iterator[None]:
        memory = self._gpus.memory
        # A block has three entries, and its segment up to two.
        most = 5 * (MOST_BLOCKS + 1)
        try:
            memory._record_memory_history(context="alloc", stacks="python", max_entries=most)
            yield
            snapshot = memory._snapshot()
        finally:
            memory._record_memory_history(None)
        self._snapshot = snapshot

    def held(self) -> Held:
        return Held(self._reserved() - self._before)

    def check(self, most_held: int) -> None:
        self.rules = torch_rules(self._snapshot["allocator_settings"])
        for ordinal, entries in enumerate(self._snapshot["device_traces"]):
            self._read(ordinal, entries)
        super().check(most_held)
        self._check_the_model(most_held)

    def _read(self, ordinal: int, entries: list[dict[str, Any]]) -> None:
        site: Site = ()
        for entry in entries:
            if entry["action"] == "alloc":
                # autograd's thread has no Python frames. Its blocks go to the call of `backward`.
                site = tuple((each["filename"], each["line"]) for each in entry["frames"]) or site
                self.ordinals.add(ordinal)
                self.trace.allocate(entry["addr"], Block(site, entry["size"], entry["stream"]))
            elif entry["action"] == "free_completed":
                self.trace.free(entry["addr"])
            elif entry["action"] in ("segment_alloc", "segment_map"):
                self.addresses.append(entry["addr"])

    def _check_the_model(self, most_held: int) -> None:
        pool, taken = Pool(self.rules), {}
        for event in self.trace.events:
            if event >= 0:
                block = self.trace.blocks[event]
                taken[event] = pool.take(block.nbytes, block.stream)
            else:
                pool.free(taken.pop(~event))
        # The real pool starts with gaps beside older tensors, which shift a few segments.
        if most_held > 1.1 * pool.peak + 44 * MIB:
            raise CannotPredictError(
                f"torch's allocator took {size(most_held)} in a trial, where its usual rules give "
                f"{size(pool.peak)}.\nmeasure doesn't know the pools of CUDA graphs or of MemPool. "
                "Measure without them, or use max_batch_size."
            )


def torch_rules(settings: dict[str, Any]) -> TorchRules:
    """From the "allocator_settings" of a snapshot."""
    most = settings.get("max_split_size", -1)
    text = settings.get("PYTORCH_CUDA_ALLOC_CONF", "")
    large = re.search(r"large_segment_size_mb\s*:\s*([0-9]+)", text)
    return TorchRules(
        settings["expandable_segments"],
        math.inf if most < 0 else most,
        tuple(settings.get("roundup_power2_divisions", {"1": 0}).values()),
        int(large[1]) * MIB if large else TorchRules.large_segment,
    )
