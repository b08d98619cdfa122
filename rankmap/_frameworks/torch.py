"""torch. Its CUDA and ROCm builds both go by `torch.cuda`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rankmap import _vendors
from rankmap._frameworks.base import Framework, Usage
from rankmap._frameworks.limits import Limit


class Adapter(Framework):
    name = "torch"

    def owns(self, array: object) -> bool:
        return isinstance(array, self._module.Tensor)

    def copy(self, array: Any) -> Any:
        return array.clone()

    def home(self, array: Any) -> object | None:
        return None if array.is_cpu or array.is_meta else array.device

    def to_host(self, array: Any) -> Any:
        return array.cpu()

    def to_home(self, array: Any, home: Any) -> Any:
        return array.to(home)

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

    def usage(self, ordinal: int) -> Usage:
        cuda = self._module.cuda
        if not cuda.is_initialized():
            return Usage()
        held, fraction = (
            cuda.memory_reserved(ordinal),
            cuda.get_per_process_memory_fraction(ordinal),
        )
        room = max(0, int(fraction * cuda.get_device_properties(ordinal).total_memory) - held)
        peak = cuda.max_memory_reserved(ordinal)
        return Usage(held, self.cached(ordinal), peak, room if fraction < 1 else None)

    def uuid(self, ordinal: int) -> bytes:
        return bytes(self._module.cuda.get_device_properties(ordinal).uuid.bytes)

    def use(self, ordinal: int) -> None:
        self._module.cuda.set_device(ordinal)

    def cap(self, ordinal: int, more: int, loosen: bool) -> Callable[[], None]:
        cuda = self._module.cuda
        total = cuda.get_device_properties(ordinal).total_memory
        before = cuda.get_per_process_memory_fraction(ordinal)
        # One byte more, since torch rounds fraction * total down.
        fraction = max(0, cuda.memory_reserved(ordinal) + more + 1) / total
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
        if torch.cuda.is_initialized() and not _vendors.of(self.kind()).can_synchronize:
            torch.cuda.synchronize()
        if torch.xpu.is_initialized():
            torch.xpu.synchronize()

    @staticmethod
    def exported(limits: Sequence[Limit], env: Mapping[str, str], program: str) -> dict[str, str]:
        from rankmap._frameworks import torch_cap

        return torch_cap.exported(limits, env, program)
