"""A module's buffers as they were, so that an attempt that failed counts in no statistics."""

from typing import Any

from rankmap._core.errors import DoesNotFitError

# In elements. A larger one is nearly always a table, a mask or a quantised weight that no pass
# changes, and a copy at every step would take the memory that is short.
_LARGEST_COPIED = 1 << 20


class Buffers:
    def __init__(self, module: Any) -> None:
        import torch

        self._copies: list[tuple[Any, str, Any, Any]] = []
        self._versions: list[tuple[str, Any, int]] = []
        for layer in module.modules():
            for name, buffer in layer._buffers.items():
                if buffer is None or torch.nn.parameter.is_lazy(buffer) or buffer.is_inference():
                    continue
                if buffer.layout is torch.strided and buffer.numel() <= _LARGEST_COPIED:
                    self._copies.append((layer, name, buffer, buffer.detach().clone()))
                else:
                    self._versions.append((name, buffer, buffer._version))

    def require_restorable(self, error: Exception) -> None:
        for name, buffer, version in self._versions:
            if buffer._version != version:
                raise DoesNotFitError(
                    f"A slice ran out of memory after the step had changed the buffer {name!r}, "
                    "which is too large to keep a copy of, so the step can't start again.\nUpdate "
                    "that buffer outside loss_of."
                ) from error

    def restore(self) -> None:
        for layer, name, buffer, values in self._copies:
            if buffer.shape == values.shape and not buffer.equal(values):
                buffer.data.copy_(values)
            # One that isn't saved with the model, or has grown, is a cache. Its layer has noted
            # what the new one is for, as a rotary embedding does its length.
            has_grown = getattr(layer._buffers.get(name), "shape", None) != values.shape
            if not has_grown and name not in layer._non_persistent_buffers_set:
                layer._buffers[name] = buffer
