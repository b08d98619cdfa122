"""The tracer of a dry run, which knows where each tensor is, and some tensors' values."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from rankmap._core.errors import CannotPredictError
from rankmap.models._fake import assumptions, frames, kernels
from rankmap.models._fake.recipes import Call, Recipe, View, is_worth_knowing, recipe_for
from rankmap.models._fake.shapes import tensors_in, written_by
from rankmap.models._fake.tracer import Tracer
from rankmap.models._fake.unknown import STAND_IN, Unknown
from rankmap.models._recording import BACKWARD, FORWARD, SET_UP, WORKSPACES, Origin

aten = torch.ops.aten
MOST_BLOCKS = 2_000_000
_READS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
# What each fills its result with. None stands for its last argument.
_FROM_SHAPES = {
    aten.zeros_like: 0,
    aten.new_zeros: 0,
    aten.ones_like: 1,
    aten.new_ones: 1,
    aten.full_like: None,
    aten.new_full: None,
}
_CONVOLUTIONS = (
    "cuDNN's workspace for a convolution is unknown. It is counted as one more copy of the input "
    "and the output, and the real one may be larger."
)
_OVERWRITES = aten.fill_, aten.zero_, aten.copy_
_NEEDS_ONE_DEVICE = *kernels.PRODUCTS, aten.convolution, aten.embedding


class DryTracer(Tracer):
    """`workspace` is the size of each that cuBLAS takes."""

    def __init__(self, capability: tuple[int, int], workspace: int) -> None:
        super().__init__()
        self.capability, self._workspace = capability, workspace
        self.notes: dict[str, None] = {}  # on what was assumed
        self.refusal: CannotPredictError | None = None  # kept, since a step may catch it
        self.unknown = Unknown(self.refuse_a_value)
        self.twins: Any = WeakIdKeyDictionary()
        self.target: str | None = None  # the place that the Python call in progress asked for
        self.inputs: Sequence[Any] = ()  # that call's tensors
        self._with_workspace: set[tuple[str, str]] = set()  # modules, each with a phase

    def refuse(self, cause: str, cure: str) -> NoReturn:
        self.refusal = self.refusal or CannotPredictError(f"At {frames.line()}, {cause}.\n{cure}.")
        raise self.refusal

    def refuse_a_value(self) -> NoReturn:
        self.refuse(
            "what the step does depends on a tensor's values, and a dry run has none",
            "Write the worst case there, or use rankmap.measure, which runs real trials",
        )

    def place_of(self, tensor: Any) -> str:
        with torch._C.DisableTorchFunction():
            storage = self.storage_of(tensor)
            return storage.place if storage else str(tensor.device.type)

    def is_on_gpu(self, tensor: Any) -> bool:
        return self.place_of(tensor) == "cuda"

    def fake(self, tensor: Any) -> Any:
        """A tensor from outside is never changed: a fake twin stands in for it.

        One that is on a GPU holds its memory already, so its twin has no block.
        """
        if torch.nn.parameter.is_lazy(tensor):
            self._refuse_a_lazy_module()
        if tensor.layout != torch.strided or tensor.is_nested:
            self._refuse_a_layout()
        if self.storage_of(tensor):
            return tensor
        if tensor not in self.twins:
            self.twins[tensor] = self._twin(tensor)
        return self.twins[tensor]

    def check(self, module: Any) -> None:
        """Before a module is moved or called, if what that does to it couldn't be undone."""
        if isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
            self._refuse_a_lazy_module()
        if isinstance(module, torch.jit.ScriptModule):
            with torch._C.DisableTorchFunction():
                are_own = all(map(self.storage_of, [*module.parameters(), *module.buffers()]))
            if not are_own:
                cause = "a TorchScript module has real tensors, which a dry run would spoil"
                self.refuse(cause, "Build it inside the step, or pass the module unscripted")

    def _refuse_a_lazy_module(self) -> NoReturn:
        self.refuse("a lazy module has no sizes yet", "Give them, or call it once before the run")

    def _twin(self, tensor: Any) -> Any:
        is_weight = isinstance(tensor, torch.nn.Parameter)
        with torch._C._DisableTorchDispatch(), torch.inference_mode(tensor.is_inference()):
            twin = torch.empty_like(tensor, device="meta")
            if is_weight:
                twin = torch.nn.Parameter(twin, requires_grad=False)
            twin.requires_grad_(tensor.requires_grad)
            storage = self.adopt(
                twin.untyped_storage(),
                "cpu" if tensor.is_cpu else "meta" if tensor.is_meta else "cuda",
            )
            is_readable = tensor.is_cpu and not is_weight and is_worth_knowing(twin)
            if is_readable and not _has_an_unknown(tensor):
                values = tensor.detach()
                storage.recipe = recipe_for(twin, lambda: values)
            if tensor.is_leaf and tensor.grad is not None:
                twin.grad = self.fake(tensor.grad)
        return twin

    def real(self, tensor: Any) -> Any:
        """A tensor with the same values, or None. The caller has switched the tracer off."""
        view = self._view(tensor)
        return view.real() if view.recipe else None

    def _view(self, tensor: Any) -> View:
        storage = self.storage_of(tensor)
        return View.of(tensor, storage.recipe if storage else None)

    def _are_known(self, values: Any) -> bool:
        storages = map(self.storage_of, tensors_in(values))
        return all(each and each.recipe for each in storages)

    def operate(self, function: Any, args: Any, kwargs: Any) -> Any:
        inputs = list(tensors_in([*args, *kwargs.values()]))
        if function.namespace in ("c10d", "_c10d_functional"):
            self.refuse("the step sends tensors to other ranks", "Dry-run one rank's model alone")
        asked = kwargs.get("device")
        if not any(each.is_meta for each in inputs) and getattr(asked, "type", "") != "meta":
            return function(*args, **kwargs)  # torch's own bookkeeping, which needs real memory
        if not all(each.is_meta for each in inputs):
            args, kwargs = tree_map_only(torch.Tensor, self.fake, (args, kwargs))
            inputs = list(tensors_in([*args, *kwargs.values()]))
        place = self._place_for(asked, inputs)
        if asked:
            kwargs = {**kwargs, "device": torch.device("meta")}
        if _READS_VALUES.intersection(function.tags) and _needs_values(function, args, kwargs):
            return self._by_values(function, args, kwargs, place)
        if function.overloadpacket in _NEEDS_ONE_DEVICE:
            self._require_one_device(function, inputs)
        if place == "cpu" and function is aten._to_copy.default and self.is_on_gpu(args[0]):
            self.borrow(kernels.made_dense(args[0]), inputs)
        result = self._checked(function, args, kwargs, place)
        if function._schema.is_mutable:
            self._change_values(function, args, kwargs)
        else:
            self._give_values(function, args, kwargs, result)
        self._assume(function, args, result)
        return result

    def _checked(self, function: Any, args: Any, kwargs: Any, place: str) -> Any:
        if len(self.origins) > MOST_BLOCKS:
            self.refuse(
                f"the step has made {MOST_BLOCKS:,} tensors, which is more than a dry run follows",
                "Let it run three iterations of its loop: memory seldom grows after those",
            )
        if kwargs.get("layout") not in (None, torch.strided):
            self._refuse_a_layout()
        try:
            return self.compute(function, args, kwargs, place)
        except NotImplementedError:
            self.refuse(
                f"{function.name()} can't run on fake tensors",
                "Give it a kernel with torch.library.register_fake, or use rankmap.measure",
            )

    def _refuse_a_layout(self) -> NoReturn:
        cause = "there is a sparse or nested tensor, whose size depends on its values"
        self.refuse(cause, "Use rankmap.measure, which runs real trials")

    def _place_for(self, asked: Any, inputs: Sequence[Any]) -> str:
        if self.target:
            return self.target
        if asked and asked.type == "cpu":
            return "cpu"
        # torch's own code makes tensors "where this one is", which it takes to be the meta device.
        places = set(map(self.place_of, inputs or self.inputs))
        return next((each for each in ("cuda", "cpu", "meta") if each in places), "cuda")

    def _require_one_device(self, function: Any, inputs: Sequence[Any]) -> None:
        """A model that was left on the host would otherwise go uncounted."""
        is_forward = torch._C._current_autograd_node() is None
        if is_forward and {"cuda", "cpu"} <= set(map(self.place_of, inputs)):
            raise RuntimeError(
                f"At {frames.line()}, {function._opname} has tensors on the GPU and on the CPU, "
                "which torch refuses.\nMove the model and its inputs to the step's device."
            )

    def launch(self, function: Any) -> None:
        if function.overloadpacket is aten.convolution:
            self.notes[_CONVOLUTIONS] = None
        if function.overloadpacket not in kernels.PRODUCTS:
            return
        if self.phase == SET_UP:
            self.phase = FORWARD
        # cuBLAS keeps a workspace for each thread, and the backward pass has a thread of its own.
        phase = FORWARD if torch._C._current_autograd_node() is None else BACKWARD
        # Any module may be the first on its GPU, so each gets one, and `Recording` picks from them.
        if (self.module(), phase) not in self._with_workspace:
            self._with_workspace.add((self.module(), phase))
            self.allocate(self._workspace, "workspace", Origin(self.module(), phase, WORKSPACES))

    def _by_values(self, function: Any, args: Any, kwargs: Any, place: str) -> Any:
        """An operation whose result, or its shape, depends on values."""
        if function.overloadpacket is aten.index:
            places = [part for index in args[1] for part in self._as_places(index)]
            return self.operate(function, (args[0], places), kwargs)
        if function.overloadpacket is aten.masked_select:
            values, mask = torch.broadcast_tensors(*args)
            return self.operate(aten.index.Tensor, (values, [mask]), {})
        if not self._are_known(args):
            is_a_scalar = function is aten._local_scalar_dense.default
            if is_a_scalar and (answer := assumptions.usual_answer()) is not None:
                return answer
            self.refuse_a_value()

        def lift(real: Any) -> Any:
            options = {"dtype": real.dtype, "device": torch.device("meta")}
            fake = self.compute(aten.empty.memory_format, (real.shape,), options, place)
            self._set_recipe(fake, recipe_for(fake, lambda: real))
            return fake

        return tree_map_only(torch.Tensor, lift, Call(function, args, kwargs, self._view).run())

    def _as_places(self, index: Any) -> Sequence[Any]:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            return [index]
        return list(self.operate(aten.nonzero.default, (index,), {}).unbind(1))

    def _set_recipe(self, tensor: Any, recipe: Recipe | None) -> None:
        if storage := self.storage_of(tensor):
            storage.recipe = recipe

    def _give_values(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        if function.overloadpacket in _FROM_SHAPES:
            value = _FROM_SHAPES[function.overloadpacket]
            args = result.shape, args[-1] if value is None else value
            function, kwargs = aten.full.default, {"dtype": result.dtype, "device": None}
        if "empty" in function._opname or not self._follows_from(function, args, kwargs):
            return
        for number, tensor in enumerate(tensors_in([result])):
            storage = self.storage_of(tensor)
            if storage and not storage.recipe and is_worth_knowing(tensor):
                storage.recipe = Call(function, args, kwargs, self._view).making(number, tensor)

    def _follows_from(self, function: Any, args: Any, kwargs: Any) -> bool:
        """Whether an operation's results follow from these arguments."""
        if torch.Tag.nondeterministic_seeded in function.tags or function.namespace != "aten":
            return False
        given = [*args, *kwargs.values()]
        has_an_unknown = any(
            isinstance(each, float) and float.__eq__(each, STAND_IN) for each in given
        )
        return self._are_known(given) and not has_an_unknown

    def _change_values(self, function: Any, args: Any, kwargs: Any) -> None:
        if function.overloadpacket is aten._amp_foreach_non_finite_check_and_unscale_:
            written = list(args[0])  # a step that overflows is skipped, which takes less memory
        else:
            written = written_by(function, args, kwargs)
        is_for_each = function._opname.startswith("_foreach")
        for number, tensor in enumerate(written):
            own = args
            if is_for_each:
                own = [
                    each[number : number + 1] if isinstance(each, list) else each for each in args
                ]
            nbytes, recipe = tensor.untyped_storage().nbytes(), None
            is_overwritten = function.overloadpacket in _OVERWRITES and tensor.nbytes == nbytes
            is_alone = is_for_each or (len(written) == 1 and args and tensor is args[0])
            is_plain = is_alone and torch.Tag.inplace_view not in function.tags
            read = own[1:] if is_overwritten else own
            if is_plain and is_worth_knowing(tensor) and self._follows_from(function, read, kwargs):
                view = View.of(tensor, None) if is_overwritten else self._view(tensor)
                recipe = Call(function, own, kwargs, self._view).changing(view, nbytes, is_for_each)
            if torch.Tag.inplace_view not in function.tags or "resize" in function._opname:
                self._set_recipe(tensor, recipe)

    def _assume(self, function: Any, args: Any, result: Any) -> None:
        tensors = list(tensors_in([result]))
        if not tensors or self._are_known(tensors[-1:]):
            return
        if assumed := assumptions.about(function, args, tensors[-1]):
            self._set_recipe(tensors[-1], recipe_for(tensors[-1], assumed.make))
            if assumed.note:
                self.notes[assumed.note] = None


def _has_an_unknown(tensor: Any) -> bool:
    return bool(tensor.dtype in (torch.float32, torch.float64) and (tensor == STAND_IN).any())


def _needs_values(function: Any, args: Any, kwargs: Any) -> bool:
    if function.overloadpacket is aten.index:
        return any(each.dtype in (torch.bool, torch.uint8) for each in tensors_in(args[1]))
    return kwargs.get("output_size") is None
