"""Noting each block that torch's operations allocate, and when it is freed.

This is the part that a model's inference pass and a dry run have in common.
"""

import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cache, partial
from itertools import count
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rankmap._frameworks.traces import Block, Site, Trace
from rankmap.models._fake import choices, kernels
from rankmap.models._fake.shapes import Shapes, tensors_in, written_by
from rankmap.models._recording import BACKWARD, SET_UP, Origin

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# Autograd does these in place when nothing else holds the first argument, as where it sums two
# gradients. Under a dispatch mode it never does, so the tracer makes up for that.
_USUALLY_IN_PLACE = aten.add, aten.index_add, aten.index_put, aten.scatter, aten.scatter_add


class Storage:
    """What is known of the memory behind some fake tensors."""

    def __init__(self, place: str, watcher: object) -> None:
        self.place = place  # "cuda", "cpu" or "meta"
        self.address: int | None = None  # in the trace, if it has a block there
        self.block = -1
        self.recipe: Any = None  # for its values, if they can be worked out
        self._watcher = watcher


class Tracer(TorchDispatchMode):
    """`trace` gets the blocks of the device, and `origins` an entry for each."""

    on_cpu = False  # whether the device's kernels are the CPU's
    capability = (9, 0)
    knows_lengths = True  # False if a shorter input, with a less even length, is covered too

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace = Trace()
        self.origins: list[Origin] = []
        self.phase = SET_UP
        self.casts: dict[int, tuple[Any, Any]] = {}  # autocast's copies of weights, by their id
        self._storages: dict[int, Storage] = {}  # by the id of torch's
        self._shapes, self._addresses = Shapes(), count()
        self._modules = [""]  # as they were entered, with autograd's count of nodes at each
        self._nodes = [0]
        self._undecided: tuple[Storage, Storage, int, Origin] | None = None
        self._freed: list[Storage] = []

    def run(self, step: Callable[[], Any]) -> Any:
        try:
            with choices.made_by(self), self:
                return step()
        finally:
            self.settle()

    def enter(self, module: str) -> None:
        """Blocks are this module's from now on, and so are those of its backward pass.

        With no module, as in an optimizer's step, a block goes with the tensor it is made from.
        """
        if torch._C._current_autograd_node() is None:
            self._modules.append(module)
            self._nodes.append(torch._C._autograd._get_sequence_nr())

    def follow(self, model: Any, hooks: ExitStack) -> None:
        """Enter each of a model's modules as it is called, until `hooks` is closed."""

        def enter(name: str, *_: object) -> None:
            self.enter(name)

        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))

    def storage_of(self, tensor: Any) -> Storage | None:
        """None for a tensor from outside the trace."""
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # as under torch.vmap
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return self._storages.get(id(tensor.untyped_storage()))

    def origin_of(self, tensor: Any) -> Origin | None:
        storage = self.storage_of(tensor)
        return self.origins[storage.block] if storage and storage.block >= 0 else None

    def is_on_gpu(self, tensor: Any) -> bool:
        return not self.on_cpu

    def site(self, what: str) -> Site:
        """Where a block is being made, for a subclass that tells sites apart."""
        return ()

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if _is_made_of_others(function):  # in inference mode, such a function arrives whole
                with self:
                    return function._op_dk(_COMPOSITE, *args, **kwargs)
            if function.is_view:
                return function(*args, **kwargs)
            self.settle()
            return self.operate(function, args, kwargs)

    def operate(self, function: Any, args: Any, kwargs: Any) -> Any:
        return self.compute(function, args, kwargs, "cuda")

    def compute(self, function: Any, args: Any, kwargs: Any, place: str) -> Any:
        """Give an operation's results, which are in `place`, and note what it allocates."""
        result = self._shapes.call(function, args, kwargs)
        inputs = list(tensors_in([*args, *kwargs.values()]))
        given = {id(tensor.untyped_storage()) for tensor in inputs}
        is_for_each = function._opname.startswith("_foreach")
        self._note_readers(inputs)
        for number, tensor in kernels.in_order(function, list(tensors_in([result]))):
            if id(tensor.untyped_storage()) in given or self.storage_of(tensor):
                continue
            storage = self.adopt(tensor.untyped_storage(), place)
            if place != "cuda":
                continue
            origin = self._origin(inputs[number : number + 1] if is_for_each else inputs)
            nbytes = kernels.bytes_of(function, args, number, tensor, self.on_cpu)
            if reused := self._might_reuse(function, args, nbytes):
                self._undecided = storage, reused, nbytes, origin
            else:
                self._place(storage, nbytes, f"{function._opname} {number}", origin)
        if place == "cuda":
            if function._schema.is_mutable:
                self._note_resizing(written_by(function, args, kwargs))
            self.launch(function)
            self.borrow(kernels.scratch(function, args, result, self.on_cpu), inputs)
        return result

    def launch(self, function: Any) -> None:
        """A kernel starts on the device. Its results have their blocks."""

    def take_in(self, own: Any, place: str) -> None:
        """Follow one of torch's storages that no operation made, and give it its block."""
        self.settle()
        storage = self.adopt(own, place)
        if place == "cuda":
            self._place(storage, own.nbytes(), "load", self._origin([]))

    def adopt(self, own: Any, place: str) -> Storage:
        """Follow one of torch's storages from now on. It has no block yet."""
        storage = Storage(place, weakref.ref(own, partial(self._free, id(own))))
        self._storages[id(own)] = storage
        return storage

    def allocate(self, nbytes: int, what: str, origin: Origin) -> int:
        """Return the block's address."""
        address = next(self._addresses)
        self.trace.allocate(address, Block(self.site(what), nbytes))
        self.origins.append(origin)
        return address

    def borrow(self, sizes: Iterable[int], inputs: Iterable[Any]) -> None:
        """Blocks that a kernel holds only while it runs."""
        self.hold_briefly((nbytes, self._origin(inputs)) for nbytes in sizes)

    def hold_briefly(self, blocks: Iterable[tuple[int, Origin]]) -> None:
        """Blocks of these sizes, which are live together and then freed."""
        addresses = [
            self.allocate(nbytes, f"scratch {number}", origin)
            for number, (nbytes, origin) in enumerate(blocks)
        ]
        for address in addresses:
            self.trace.free(address)

    def settle(self) -> None:
        """Bring the trace up to date. Frees wait for this, since they can come at any moment."""
        freed, self._freed = self._freed, []
        if self._undecided:
            storage, reused, nbytes, origin = self._undecided
            self._undecided = None
            if reused in freed:
                storage.address, storage.block = reused.address, reused.block
                self.origins[reused.block].readers.add(origin.module)
                reused.address = None
            else:
                self._place(storage, nbytes, "sum", origin)
        for storage in freed:
            if storage.address is not None:
                self.trace.free(storage.address)

    def _free(self, key: int, _: object) -> None:
        self._freed.append(self._storages.pop(key))

    def _place(self, storage: Storage, nbytes: int, what: str, origin: Origin) -> None:
        storage.address = self.allocate(nbytes, what, origin)
        storage.block = len(self.origins) - 1

    def _might_reuse(self, function: Any, args: Any, nbytes: int) -> Storage | None:
        if function.overloadpacket not in _USUALLY_IN_PLACE or not _is_differentiating():
            return None
        first = self.storage_of(args[0])
        is_alike = first and first.block >= 0 and self.trace.blocks[first.block].nbytes == nbytes
        return first if is_alike else None

    def _note_resizing(self, written: Iterable[Any]) -> None:
        for tensor in written:
            storage, nbytes = self.storage_of(tensor), tensor.untyped_storage().nbytes()
            old = storage.address if storage else None
            if storage and old is not None and nbytes > self.trace.blocks[storage.block].nbytes:
                self._place(storage, nbytes, "resize", self._origin([tensor]))
                self.trace.free(old)

    def module(self) -> str:
        if node := torch._C._current_autograd_node():
            return self._modules[bisect_right(self._nodes, node._sequence_nr()) - 1]
        return self._modules[-1]

    def _origin(self, inputs: Iterable[Any]) -> Origin:
        sources = (origin.module for origin in map(self.origin_of, inputs) if origin)
        is_backward = torch._C._current_autograd_node() is not None
        return Origin(self.module() or next(sources, ""), BACKWARD if is_backward else self.phase)

    def _note_readers(self, inputs: Iterable[Any]) -> None:
        if module := self.module():
            for origin in filter(None, map(self.origin_of, inputs)):
                origin.readers.add(module)


def _is_differentiating() -> bool:
    """In a backward pass, and not in the forward pass that checkpointing repeats there."""
    return torch._C._current_autograd_node() is not None and not torch.is_grad_enabled()


@cache
def _is_made_of_others(function: Any) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    name = function.name()
    if not torch._C._dispatch_has_kernel(name):
        return False
    return has_kernel(name, _COMPOSITE) and not has_kernel(name, torch._C.DispatchKey.CPU)
