"""numpy, whose arrays a batched function may return."""

from collections.abc import Sequence
from typing import Any

from rankmap._frameworks.base import ArrayLibrary


class Adapter(ArrayLibrary):
    name = "numpy"

    def owns(self, array: object) -> bool:
        return isinstance(array, self._module.ndarray)

    def join(self, parts: Sequence[Any]) -> Any:
        masked = self._module.ma
        if any(map(masked.isMaskedArray, parts)):
            return masked.concatenate(list(parts))  # the plain function would drop the masks
        return super().join(parts)

    def padded(self, array: Any, shape: tuple[int, ...], value: Any) -> Any:
        masked, larger = self._module.ma, super().padded(array, shape, value)
        if masked.isMaskedArray(array):
            return masked.array(
                larger, mask=super().padded(masked.getmaskarray(array), shape, True)
            )
        return larger
