"""Making meta tensors look to Python as if they were on a GPU, or on the host.

torch's own fake CUDA tensors would start CUDA as soon as autograd asked for their stream, and can't
be differentiated at all in a build that has no CUDA. So only Python is told of a GPU. torch's C++
sees meta tensors, and `choices` makes up for what it would have done differently.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._pytree import tree_map_only

from rankmap.models._fake import choices, frames
from rankmap.models._fake.dry import DryTracer
from rankmap.models._fake.shapes import tensors_in
from rankmap.models._fake.unknown import decides_by_it
from rankmap.models._recording import GRADIENTS, WEIGHTS

Tensor = torch.Tensor
_META = torch.device("meta")
_FROM_DATA = torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor
_MORE_FACTORIES = torch.normal, torch.empty_permuted
_LONGEST_LIST = 1 << 20


@contextmanager
def for_real() -> Iterator[None]:
    """torch's operations inside are not part of the run."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), choices.left_to_torch():
        yield


def device_of_the_block() -> Any:
    """What `with torch.device(...)` or a real `set_default_device` has chosen, or None."""
    stack = _get_current_function_mode_stack()
    return next((each.device for each in stack if isinstance(each, DeviceContext)), None)


def place_and_dtype(kind: Any) -> tuple[str, Any]:
    """Of a type such as torch.cuda.FloatTensor, or of its name."""
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    return "cuda" if ".cuda." in name else "cpu", getattr(torch, name.rpartition(".")[2]).dtype


class Disguise(TorchFunctionMode):
    """torch switches a mode off while it handles a call, so its own functions see through it."""

    def __init__(self, tracer: DryTracer, ordinal: int, default_device: Any) -> None:
        super().__init__()
        self.default_device = default_device
        self._tracer, self.gpu = tracer, torch.device("cuda", ordinal)
        self._has_named_a_gpu = False
        self._weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        place_of = tracer.place_of
        self._handlers: dict[Any, Callable[..., Any]] = {
            Tensor.device.__get__: self._device_of,
            Tensor.is_cuda.__get__: lambda tensor: place_of(tensor) == "cuda",  # type: ignore[attr-defined]
            Tensor.is_cpu.__get__: lambda tensor: place_of(tensor) == "cpu",  # type: ignore[attr-defined]
            Tensor.is_meta.__get__: lambda tensor: place_of(tensor) == "meta",  # type: ignore[attr-defined]
            Tensor.get_device: self._ordinal_of,
            Tensor.to: self._to,
            Tensor.cuda: self._cuda,
            Tensor.cpu: lambda tensor, **options: self._to(tensor, "cpu", **options),
            Tensor.type_as: lambda tensor, other: self._to(tensor, other),
            Tensor.type: self._type,
            Tensor.pin_memory: lambda tensor, *_: tensor,
            Tensor.record_stream: lambda *_: None,
            Tensor.item: self._item,
            Tensor.tolist: self._tolist,
            Tensor.__float__: self._float,
            Tensor.__format__: self._format,
            Tensor.numpy: lambda tensor, **_: self._values(tensor).numpy(),
            Tensor.__array__: lambda tensor, *dtype: self._values(tensor).__array__(*dtype),
            Tensor.isfinite: _is_finite,
            torch.isfinite: _is_finite,
            Tensor.data_ptr: self._address,
        }

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For the user's code that torch calls back, as in a backward pass."""

        def disguised(*args: Any, **kwargs: Any) -> Any:
            if self in _get_current_function_mode_stack():
                return function(*args, **kwargs)
            with self:
                return function(*args, **kwargs)

        return disguised

    def mark(self, tensors: Any, part: str) -> None:
        with torch._C.DisableTorchFunction():
            self._tracer.settle()
            for tensor in tensors_in(tensors):
                if origin := self._tracer.origin_of(self._tracer.fake(tensor)):
                    origin.part = part

    def mark_gradients(self) -> None:
        self.mark([each.grad for each in self._weights.values()], GRADIENTS)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, kwargs = self._tracer, kwargs or {}
        with torch._C.DisableTorchFunction():
            inputs = list(tensors_in([*args, *kwargs.values()]))
            if any(tracer.fake(each) is not each for each in inputs):
                args, kwargs = tree_map_only(Tensor, tracer.fake, (args, kwargs))
                inputs = list(map(tracer.fake, inputs))
        before = tracer.target, tracer.inputs
        tracer.target, tracer.inputs = None, inputs
        try:
            if handler := self._handlers.get(func):
                return handler(*args, **kwargs)
            if func in _FROM_DATA:
                return self._from_data(func, args, kwargs)
            if kwargs.get("device") is not None or (not inputs and _is_a_factory(func)):
                tracer.target = self._place(kwargs.get("device"))
                kwargs = {**kwargs, "device": _META}
            kwargs.pop("pin_memory", None)
            return func(*args, **kwargs)
        finally:
            tracer.target, tracer.inputs = before
            self._note_weights(inputs)

    def _note_weights(self, inputs: list[Any]) -> None:
        for tensor in inputs:
            if isinstance(tensor, torch.nn.Parameter):
                self._weights[id(tensor)] = tensor
                with torch._C.DisableTorchFunction():
                    if origin := self._tracer.origin_of(tensor):
                        origin.part = WEIGHTS

    def _place(self, device: Any) -> str:
        if device is None:
            device = device_of_the_block() or self.default_device
        if device is None:
            return "cpu"
        # torch would ask the driver which kind of device a bare number means.
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type in ("cpu", "meta"):
            return str(device.type)
        if device.index is not None and not self._has_named_a_gpu:
            self.gpu, self._has_named_a_gpu = torch.device("cuda", device.index), True
        if device.type != "cuda" or device.index not in (None, self.gpu.index):
            cure = "Use the device that the step is given. plan_placement spreads a model over GPUs"
            self._tracer.refuse(f"the step uses {device}, and a dry run has only {self.gpu}", cure)
        return "cuda"

    def _device_of(self, tensor: Any) -> Any:
        place = self._tracer.place_of(tensor)
        return self.gpu if place == "cuda" else torch.device(place)

    def _ordinal_of(self, tensor: Any) -> int:
        return int(self.gpu.index) if self._tracer.is_on_gpu(tensor) else -1

    def _to(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Tensor):
            args = self._device_of(args[0]), args[0].dtype, *args[1:]
        if args and isinstance(args[0], str | int | torch.device):
            device, args = args[0], (_META, *args[1:])
        elif kwargs.get("device") is not None:
            device, kwargs["device"] = kwargs["device"], _META
        else:
            return tensor.to(*args, **kwargs)
        place = self._tracer.target = self._place(device)
        if place == self._tracer.place_of(tensor):
            return tensor.to(*args, **kwargs)
        return tensor.to(*args[:3], **kwargs | {"copy": True})

    def _cuda(
        self, tensor: Any, device: Any = None, non_blocking: bool = False, **options: Any
    ) -> Any:
        return self._to(tensor, "cuda" if device is None else device, **options)

    def _type(self, tensor: Any, dtype: Any = None, non_blocking: bool = False) -> Any:
        if dtype is None:
            prefix = "torch.cuda." if self._tracer.is_on_gpu(tensor) else "torch."
            return prefix + tensor.type().rpartition(".")[2]
        if isinstance(dtype, torch.dtype):
            return tensor.to(dtype)
        return self._to(tensor, *place_and_dtype(dtype))

    def _from_data(self, func: Any, args: Any, kwargs: Any) -> Any:
        device, dtype = kwargs.get("device"), kwargs.get("dtype")
        if func is Tensor.new_tensor:
            dtype = dtype or args[0].dtype
            device, args = self._device_of(args[0]) if device is None else device, args[1:]
        data = args[0] if args else kwargs["data"]
        dtype = args[1] if len(args) > 1 else dtype
        is_copied = func in (torch.tensor, Tensor.new_tensor)
        if isinstance(data, Tensor):
            device = self._device_of(data) if device is None else device
            data = data.detach() if is_copied else data
        else:
            data = tree_map_only(Tensor, self._tolist, data)
            with for_real():
                data = self._tracer.fake(torch.as_tensor(data, dtype=dtype, device="cpu").clone())
        made = self._to(data, self._place(device), dtype or data.dtype, copy=is_copied)
        return made.requires_grad_() if kwargs.get("requires_grad") else made

    def _known(self, tensor: Any) -> Any:
        with for_real():
            values = self._tracer.real(tensor)
            return None if values is None else values.clone()

    def _values(self, tensor: Any) -> Any:
        values = self._known(tensor)
        return self._tracer.refuse_a_value() if values is None else _Real(values)

    def _item(self, tensor: Any) -> Any:
        if tensor.numel() != 1:
            return tensor.item()  # which raises
        return self._tolist(tensor.reshape(()))

    def _tolist(self, tensor: Any) -> Any:
        if (values := self._known(tensor)) is not None:
            return _Real(values).tolist()
        if tensor.numel() > _LONGEST_LIST:
            self._tracer.refuse_a_value()
        return _nested(tensor.shape, self._tracer.unknown)

    def _float(self, tensor: Any) -> float:
        number = self._item(tensor)
        if number is self._tracer.unknown and any(map(decides_by_it, frames.outside_torch()[:1])):
            self._tracer.refuse_a_value()
        return float(number)

    def _format(self, tensor: Any, spec: str) -> str:
        return format(self._item(tensor), spec) if tensor.ndim == 0 else repr(tensor)

    def _address(self, tensor: Any) -> int:
        """torch and transformers only compare addresses. Other code would read from them."""
        caller = next(each for each in frames.callers() if each.f_code.co_filename != __file__)
        if caller.f_globals.get("__name__", "").partition(".")[0] not in _COMPARE_ADDRESSES:
            cause = "the step takes a tensor's address, and a fake tensor has none"
            self._tracer.refuse(cause, "Leave that call out, or use rankmap.measure")
        return id(tensor.untyped_storage()) * 16 + int(tensor.storage_offset() * tensor.itemsize)


_COMPARE_ADDRESSES = "torch", "transformers", "peft", "accelerate"


class _Real:
    """A real tensor whose methods run outside the dry run."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __getattr__(self, name: str) -> Any:
        return for_real()(getattr(self._tensor, name))


def _is_finite(tensor: Any) -> Any:
    """In the terms that `assumptions` knows."""
    return ~(tensor.isnan() | tensor.isinf())


def _is_a_factory(func: Any) -> bool:
    return func in _device_constructors() or func in _MORE_FACTORIES


def _nested(shape: Any, item: object) -> Any:
    return [_nested(shape[1:], item) for _ in range(shape[0])] if shape else item
