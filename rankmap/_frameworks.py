"""torch and cupy, where the program has already imported them. Nothing here imports either."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from rankmap._records import Gpu


class Framework(ABC):
    """One framework's allocator and current device. Devices are given by ordinal."""

    name: str

    def __init__(self, module: Any) -> None:
        self._module = module

    @abstractmethod
    def kind(self) -> str:
        """What the build computes on: `"cuda"`, `"rocm"` or `"cpu"`."""

    @abstractmethod
    def cached(self, ordinal: int) -> int:
        """Bytes that the pool holds unused. Call it only once the runtime has started."""

    @abstractmethod
    def uuid(self, ordinal: int) -> bytes: ...

    @abstractmethod
    def use(self, ordinal: int) -> None: ...

    @abstractmethod
    def cap(self, ordinal: int, more: int, loosen: bool) -> Callable[[], None]:
        """Limit the pool to what it holds plus `more`, and return the way back.

        A lower limit that is already there stays, unless `loosen`.
        """

    @abstractmethod
    def allocate(self, ordinal: int, nbytes: int) -> object: ...

    @abstractmethod
    def empty_cache(self) -> None: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for a device that isn't CUDA's. This raises if an earlier fault has broken it."""


class _Torch(Framework):
    name = "torch"

    def kind(self) -> str:
        version = self._module.version
        return "rocm" if version.hip else "cuda" if version.cuda else "cpu"

    def cached(self, ordinal: int) -> int:
        cuda = self._module.cuda
        if not cuda.is_initialized():
            return 0
        stats = cuda.memory_stats_as_nested_dict(ordinal)
        held, spent = (stats[f"{key}_bytes"]["all"]["current"] for key in ("reserved", "allocated"))
        return int(held - spent)

    def uuid(self, ordinal: int) -> bytes:
        return bytes(self._module.cuda.get_device_properties(ordinal).uuid.bytes)

    def use(self, ordinal: int) -> None:
        self._module.cuda.set_device(ordinal)

    def cap(self, ordinal: int, more: int, loosen: bool) -> Callable[[], None]:
        cuda = self._module.cuda
        total = cuda.get_device_properties(ordinal).total_memory
        before = cuda.get_per_process_memory_fraction(ordinal)
        # One byte more, since torch rounds fraction * total down.
        fraction = (cuda.memory_reserved(ordinal) + more + 1) / total
        cuda.set_per_process_memory_fraction(min(fraction, 1.0 if loosen else before), ordinal)
        return lambda: cuda.set_per_process_memory_fraction(before, ordinal)

    def allocate(self, ordinal: int, nbytes: int) -> object:
        return self._module.empty(nbytes, dtype=self._module.uint8, device=f"cuda:{ordinal}")

    def empty_cache(self) -> None:
        for backend in (self._module.cuda, self._module.xpu):
            if backend.is_initialized():
                backend.empty_cache()
        if self._module.backends.mps.is_available():
            self._module.mps.empty_cache()

    def synchronize(self) -> None:
        torch = self._module
        if self.kind() == "rocm" and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        if torch.xpu.is_initialized():
            torch.xpu.synchronize()


class _Cupy(Framework):
    name = "cupy"

    def kind(self) -> str:
        return "rocm" if self._module.cuda.runtime.is_hip else "cuda"

    def _on(self, ordinal: int, action: Callable[[Any], Any]) -> Any:
        """Act on the pool of one device. cupy's pool always means the current device."""
        pool = self._module.get_default_memory_pool()
        if self._module.cuda.runtime.getDevice() == ordinal:
            return action(pool)
        with self._module.cuda.Device(ordinal):
            return action(pool)

    def cached(self, ordinal: int) -> int:
        from rankmap._probe import cuda

        current, driver = self._module.cuda.runtime.getDevice(), cuda.started()
        if current != ordinal and driver and not driver.context_state(current):
            # Going back through cupy would open a context on the device that this thread is on.
            with driver.inside(ordinal):
                return int(self._module.get_default_memory_pool().free_bytes())
        return int(self._on(ordinal, lambda pool: pool.free_bytes()))

    def uuid(self, ordinal: int) -> bytes:
        return bytes(self._module.cuda.runtime.getDeviceProperties(ordinal)["uuid"])

    def use(self, ordinal: int) -> None:
        self._module.cuda.Device(ordinal).use()

    def cap(self, ordinal: int, more: int, loosen: bool) -> Callable[[], None]:
        before, held = self._on(ordinal, lambda pool: (pool.get_limit(), pool.total_bytes()))
        limit = max(1, held + more)  # 0 would mean no limit
        if before and not loosen:
            limit = min(limit, before)
        self._on(ordinal, lambda pool: pool.set_limit(size=limit))
        return lambda: self._on(ordinal, lambda pool: pool.set_limit(size=before))

    def allocate(self, ordinal: int, nbytes: int) -> object:
        return self._on(ordinal, lambda pool: pool.malloc(nbytes))

    def _is_active(self) -> bool:
        from rankmap._probe import amd, cuda

        if self.kind() == "rocm":
            return amd.started()
        driver = cuda.started()
        return bool(driver and driver.context_state(self._module.cuda.runtime.getDevice()))

    def empty_cache(self) -> None:
        if self._is_active():
            self._module.get_default_memory_pool().free_all_blocks()
            self._module.get_default_pinned_memory_pool().free_all_blocks()

    def synchronize(self) -> None:
        if self.kind() == "rocm" and self._is_active():
            self._module.cuda.runtime.deviceSynchronize()


def imported() -> list[Framework]:
    found: list[Framework] = []
    for kind in (_Torch, _Cupy):
        module = sys.modules.get(kind.name)
        # Another thread may be partway through the import.
        if module and not getattr(module.__spec__, "_initializing", False):
            found.append(kind(module))
    return found


def same_uuid(reported: bytes, gpu: Gpu) -> bool:
    """Whether the 16 bytes that a runtime reports are this GPU's, or its card's."""
    for uuid in filter(None, (gpu.uuid, gpu.parent)):
        digits = uuid[4:].partition("/")[0].replace("-", "")
        if gpu.kind == "rocm":  # HIP gives the digits as text, and XX where the id is 0
            expected = digits.encode() if digits.strip("0") else b"XX"
        else:
            expected = bytes.fromhex(digits)
        # cupy reads the bytes as a C string: they stop at a zero, or run on past the end.
        if reported.startswith(expected) or reported == expected.partition(b"\0")[0]:
            return True
    return False
