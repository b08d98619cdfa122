"""CuPy, for CUDA or for ROCm."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from rankmap import _vendors
from rankmap._frameworks.base import Framework, Limit, Usage, fraction_of, number_in

_CAP = "CUPY_GPU_MEMORY_LIMIT"


class Adapter(Framework):
    name = "cupy"

    def owns(self, array: object) -> bool:
        return isinstance(array, self._module.ndarray)

    def join(self, parts: Sequence[Any]) -> Any:
        if len({(part.shape[1:], part.dtype) for part in parts}) > 1:
            return super().join(parts)
        # cupy.concatenate would compile and load a kernel, just when memory is tightest.
        joined = self._module.empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
        start = 0
        for part in parts:
            self._module.copyto(joined[start : start + len(part)], part)
            start += len(part)
        return joined

    def copy(self, array: Any) -> Any:
        # The pool keeps each stream's blocks apart. On the program's own, this would be cut from a
        # large block that the function has just freed, and pin it.
        with array.device:
            with getattr(self._module.cuda.Stream, "ptds", None) or nullcontext():
                twin = self._module.empty(array.shape, array.dtype)
            self._module.copyto(twin, array)  # the array's own `copy` would load a kernel
        return twin

    def home(self, array: Any) -> object:
        return int(array.device.id)

    def to_host(self, array: Any) -> Any:
        return array.get()

    def to_home(self, array: Any, home: Any) -> Any:
        return self._on(home, lambda pool: self._module.asarray(array))

    def kind(self) -> str:
        return "rocm" if self._module.cuda.runtime.is_hip else "cuda"

    def _on(self, ordinal: int, action: Callable[[Any], Any]) -> Any:
        """Act on the pool of one device. cupy's pool always means the current device."""
        pool = self._module.get_default_memory_pool()
        if self._module.cuda.runtime.getDevice() == ordinal:
            return action(pool)
        with self._module.cuda.Device(ordinal):
            return action(pool)

    def usage(self, ordinal: int) -> Usage:
        def read(pool: Any) -> Usage:
            held, limit = int(pool.total_bytes()), int(pool.get_limit())
            under_cap = max(0, limit - held) if limit else None
            return Usage(held, int(pool.free_bytes()), None, under_cap)

        current, vendor = self._module.cuda.runtime.getDevice(), _vendors.of(self.kind())
        if current != ordinal and not vendor.may_be_open(current):
            # Going back through cupy would open a context on the device that this thread is on.
            with vendor.inside(ordinal):
                return read(self._module.get_default_memory_pool())
        return Usage(*self._on(ordinal, read))

    def uuid(self, ordinal: int) -> bytes | None:
        uuid = self._module.cuda.runtime.getDeviceProperties(ordinal).get("uuid")
        return None if uuid is None else bytes(uuid)  # the ROCm build has none

    def use(self, ordinal: int) -> None:
        self._module.cuda.Device(ordinal).use()

    def cap(self, ordinal: int, more: int, loosen: bool) -> Callable[[], None]:
        before, held = self._on(ordinal, lambda pool: (pool.get_limit(), pool.total_bytes()))
        limit = max(1, held + more)  # 0 would mean no limit
        if before and not loosen:
            limit = min(limit, before)
        self._on(ordinal, lambda pool: pool.set_limit(size=limit))
        return lambda: self._on(ordinal, lambda pool: pool.set_limit(size=before))

    @staticmethod
    def exported(limits: Sequence[Limit], env: Mapping[str, str], program: str) -> dict[str, str]:
        nbytes, own = min(each.share for each in limits), env.get(_CAP, "")
        number = number_in(_CAP, own, own.removesuffix("%") or "0")
        is_lower = 0 < number <= (100 * fraction_of(limits) if own.endswith("%") else nbytes)
        return {_CAP: own if is_lower else str(max(1, nbytes))}  # 0 would mean no limit

    def allocate(self, ordinal: int, nbytes: int) -> object:
        return self._on(ordinal, lambda pool: pool.malloc(nbytes))

    def _is_active(self) -> bool:
        vendor = _vendors.of(self.kind())
        return vendor.has_started() and vendor.may_be_open(self._module.cuda.runtime.getDevice())

    def empty_cache(self) -> None:
        if self._is_active():
            self._module.get_default_memory_pool().free_all_blocks()
            self._module.get_default_pinned_memory_pool().free_all_blocks()

    def synchronize(self) -> None:
        if not _vendors.of(self.kind()).can_synchronize and self._is_active():
            self._module.cuda.runtime.deviceSynchronize()
