"""What a sharded module does once for each call: check the inputs, and hook the gradients.

A model that is saved whole names what is here, so it must keep its names and arguments.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from rankmap.models import _inputs
from rankmap.models._plan import ELSEWHERE, Split, is_within
from rankmap.models._source import need

_SUMMED = "_rankmap_summed"  # a module's attribute: its own parameters whose gradients are summed


class Guard:
    """Hooks on every module that has a cut layer in it, of which only the outermost acts.

    A program may call the base model, an encoder or the embedding as well as the whole model.
    """

    def __init__(self, meshes: Any) -> None:
        self.meshes = meshes
        self.depth: int | None = None  # in the tree of modules, of the call that is under way
        self.history = ""  # that call's digest

    def enter(
        self, name: str, is_given_a_part: bool, module: Any, args: Any, kwargs: Mapping[str, Any]
    ) -> None:
        # Going by depth, the next call mends what a KeyboardInterrupt has left behind.
        if self.depth is None or _depth(name) <= self.depth:
            self.depth = _depth(name)
            need("torch").compiler.disable(self._begin)(name, is_given_a_part, module, args, kwargs)

    def _begin(
        self, name: str, is_given_a_part: bool, module: Any, args: Any, kwargs: Mapping[str, Any]
    ) -> None:
        _hook_gradients(module, self.meshes)
        # Gradient checkpointing calls each layer again in the backward pass, on checked inputs.
        in_backward = need("torch")._C._current_graph_task_id() != -1
        if self.meshes.own.size() > 1 and not is_given_a_part and not in_backward:
            call = {"the module called": name or "the whole model"}
            call["the mode"] = "train()" if module.training else "eval()"
            call |= _inputs.describe(module.forward, args, kwargs)
            self.history = _inputs.require_same(call, self.meshes.own)

    def leave(self, name: str, module: Any, args: Any, output: Any) -> None:
        if self.depth == _depth(name):
            self.depth = None
            _inputs.mark_caches(output, self.history)


def _depth(name: str) -> int:
    return len(name.split(".")) if name else 0


def guard(
    module: Any,
    splits: Mapping[str, Split],
    summed: Collection[str],
    is_given_a_part: bool,
    meshes: Any,
) -> None:
    """`summed` names the whole parameters that work on a rank's part of the features."""
    shared, parameters = Guard(meshes), set(map(module.get_parameter, summed))
    for name, inner in module.named_modules():
        own = inner.named_parameters(recurse=False)
        if keys := [key for key, parameter in own if parameter in parameters]:
            setattr(inner, _SUMMED, keys)
        cut = [s for each, s in splits.items() if s.dim is not None and is_within(each, name)]
        if cut:
            only_takes = any(s.takes_part for s in cut) and not any(s.gives_part for s in cut)
            enter = partial(shared.enter, name, only_takes if name else is_given_a_part)
            inner.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)
            inner.register_forward_hook(partial(shared.leave, name), always_call=True)
            if save := getattr(inner, "save_pretrained", None):
                inner.save_pretrained = partial(_save_pretrained, save)


def _save_pretrained(save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """transformers would write the config, and then fail on the first DTensor."""
    if kwargs.get("state_dict") is None:
        raise ValueError(
            "This model is sharded, so no rank has the weights that save_pretrained writes.\nUse "
            f"torch.distributed.checkpoint, or pass a gathered state_dict. {ELSEWHERE}"
        )
    return save(*args, **kwargs)


def _hook_gradients(module: Any, meshes: Any) -> None:
    """A frozen parameter takes no hook, and a copied or loaded one has lost its own."""
    for inner in module.modules():
        for key, parameter in inner._parameters.items():
            if parameter is None or not parameter.requires_grad or _is_hooked(parameter):
                continue
            if hasattr(parameter, "placements"):
                parameter.register_hook(partial(_as_placed, meshes, parameter.placements[0]))
            elif key in vars(inner).get(_SUMMED, ()):
                parameter.register_hook(partial(_summed, meshes.own))


def _is_hooked(parameter: Any) -> bool:
    hooks = (parameter._backward_hooks or {}).values()
    return any(getattr(hook, "func", None) in (_as_placed, _summed) for hook in hooks)


def _as_placed(meshes: Any, placement: Any, gradient: Any) -> Any:
    """An embedding's gradient would otherwise stay whole on every rank."""
    return meshes.redistribute(gradient, placement)


def _summed(mesh: Any, gradient: Any) -> Any:
    total = gradient.contiguous().clone()
    need("torch.distributed").all_reduce(total, group=mesh.get_group())
    return total
