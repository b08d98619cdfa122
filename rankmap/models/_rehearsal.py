"""One pass of a module in which the layers that a plan cuts are stood in for.

A stand-in notes its input and returns seeded noise, or one rank's part of it. So the pass runs only
the code between those layers, needs no other rank, and costs little however large their weights.
"""

import copy
import random
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from rankmap._batching.gradients import find_leaves
from rankmap.models._plan import Split
from rankmap.models._source import need


class Part(NamedTuple):
    rank: int
    ranks: int

    def of(self, tensor: Any) -> Any:
        """The features that DTensor gives this rank. The last ranks may get fewer, or none."""
        width = -(-tensor.shape[-1] // self.ranks)
        return tensor[..., self.rank * width : (self.rank + 1) * width]


WHOLE = Part(0, 1)
_NESTING = 4  # how deep a module's attributes are copied; a list may hold itself


class Call(NamedTuple):
    """A cut layer's turn in the pass."""

    name: str
    split: Split
    input: Any
    output: Any  # a leaf of the graph, so that a walk back through the graph ends here


class Rehearsal:
    """`layers` are the cut ones by name, and `part` is whose features they give."""

    def __init__(self, layers: Mapping[str, tuple[Any, Split]], part: Part) -> None:
        self.layers, self.part = layers, part
        self.calls: list[Call] = []
        self.outputs: list[Any] = []
        self.originals: dict[Any, Any] = {}  # the real parameter for each leaf that stood for one

    def run(self, block: Any, inputs: list[Any]) -> "Rehearsal":
        """Call `block` in evaluation mode, and leave it and the random state as they were."""
        from rankmap.models._sandbox import Sandbox

        torch = need("torch")
        with _restored(block), _random_states_restored(inputs[0].device), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._prepare(block)
            with Sandbox(block.parameters()):
                output = block(*inputs)
        leaves = need("torch.utils._pytree").tree_leaves(output)
        self.outputs = list(filter(torch.is_tensor, leaves))
        return self

    def _prepare(self, block: Any) -> None:
        torch, inside = need("torch"), set(block.modules())
        for inner in inside:
            inner.training = _is_tried_in_training_mode(inner)
            # Frozen parameters are followed too, since they may be unfrozen later.
            for key, parameter in list(inner._parameters.items()):
                if parameter is not None and _has_gradients(parameter):
                    inner._parameters[key] = torch.nn.Parameter(_alias(parameter))
                    self.originals[inner._parameters[key]] = parameter
        for name, (layer, split) in self.layers.items():
            if layer in inside:
                layer.forward = partial(self._stand_in, name, layer, split)

    def _stand_in(self, name: str, layer: Any, split: Split, given: Any, *_: Any) -> Any:
        if hasattr(layer, "in_features"):
            # Only a part's width matters, so a guessed image need not be of the model's size.
            misfits = split.takes_part and given.shape[-1] != layer.in_features
            if self.part == WHOLE and (misfits or not given.is_floating_point()):
                raise ValueError(f"{name} takes {layer.in_features} features")
            shape = (*given.shape[:-1], layer.out_features)
        else:
            if given.is_floating_point():
                raise ValueError(f"{name} takes indices")
            shape = (*given.shape, layer.embedding_dim)
        output = noise(shape, layer.weight, seed=len(self.calls) + 1)
        if split.gives_part:
            output = self.part.of(output).contiguous()
        self.calls.append(Call(name, split, given.clone(), output.requires_grad_()))
        return output.clone()  # the module may change it in place, which a leaf refuses


def _is_tried_in_training_mode(layer: Any) -> bool:
    """Whether it works across the features only then, in its statistics or its draws."""
    nn = need("torch").nn
    kinds = nn.modules.batchnorm._NormBase, nn.RReLU
    return isinstance(layer, kinds) and not isinstance(layer, nn.SyncBatchNorm)  # that would talk


def noise(shape: tuple[int, ...], like: Any, seed: int) -> Any:
    torch = need("torch")
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(like)


def _alias(parameter: Any) -> Any:
    """The same memory, out of any graph."""
    if parameter.is_inference():  # autograd refuses such a tensor, and its views
        return parameter.new_empty(0).set_(parameter.detach())
    return parameter.detach()


def _has_gradients(parameter: Any) -> bool:
    return bool(parameter.is_floating_point() or parameter.is_complex())


@contextmanager
def _restored(block: Any) -> Iterator[None]:
    """Give the modules copies of their attributes for a while: buffers, hooks, caches and counts.

    The parameters' values are shared, so this costs little memory.
    """
    before = {inner: dict(vars(inner)) for inner in block.modules()}
    try:
        for inner, attributes in before.items():
            vars(inner).update(_copied(attributes, _NESTING))
        yield
    finally:
        for inner, attributes in before.items():
            vars(inner).clear()
            vars(inner).update(attributes)


def _copied(value: Any, depth: int) -> Any:
    """A copy of tensors and containers. Parameters, modules and other objects are shared."""
    torch = need("torch")
    if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
        return value.detach().clone()
    if not depth or not isinstance(value, dict | list | deque | set):
        return value
    twin: Any = copy.copy(value)
    if not isinstance(value, set):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if (copied := _copied(item, depth - 1)) is not item:
                twin[key] = copied
    return twin


@contextmanager
def _random_states_restored(device: Any) -> Iterator[None]:
    torch, numpy = need("torch"), need("numpy")
    gpus = {} if device.type == "cpu" else {"device_type": device.type}
    pythons, numpys = random.getstate(), numpy.random.get_state(legacy=False)
    try:
        with torch.random.fork_rng([device] if gpus else [], **gpus):
            yield
    finally:
        random.setstate(pythons)
        numpy.random.set_state(numpys)


def leaves_behind(tensors: list[Any]) -> set[Any]:
    """The leaves that a backward pass from these tensors would give gradients to."""
    leaves = {tensor for tensor in tensors if tensor.is_leaf and tensor.requires_grad}
    find_leaves(tensors, leaves.update)
    return leaves
