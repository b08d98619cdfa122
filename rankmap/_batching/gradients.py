"""The tensors to whose `.grad` a backward pass adds, and taking back what it has added."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any


def find_leaves(roots: Iterable[Any], note: Callable[[list[Any]], None]) -> set[Any]:
    """Tell `note` of the tensors that a backward pass from `roots` adds to, before it does so.

    Return the nodes of the graph that the pass will run.
    """
    graph = {each.grad_fn for each in roots if getattr(each, "grad_fn", None)}
    waiting, leaves = list(graph), []
    while waiting:
        node = waiting.pop()
        kind = type(node).__name__
        if kind == "AccumulateGrad":
            leaves.append(node.variable)
        elif kind == "CheckpointFunctionBackward":
            node.run_function = partial(_run_again, node.run_function, note)
        for below, _ in node.next_functions:
            if below is not None and below not in graph:
                graph.add(below)
                waiting.append(below)
    note(leaves)
    return graph


def _run_again(function: Callable[..., Any], note: Callable[[list[Any]], None], *given: Any) -> Any:
    """A reentrant checkpoint makes its part of the graph only now, in the backward pass."""
    outputs, own = function(*given), set(map(id, given))
    roots = outputs if isinstance(outputs, tuple | list) else [outputs]
    find_leaves(roots, lambda leaves: note([each for each in leaves if id(each) not in own]))
    return outputs


class Mark:
    """A tensor's gradient as it is now. It keeps neither alive."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, grad = weakref.ref(tensor), tensor.grad
        self._grad = None if grad is None else (weakref.ref(grad), grad._version)

    def has_changed(self) -> bool:
        """False if the tensor has gone, or its gradient has."""
        grad = getattr(self._tensor(), "grad", None)
        if grad is None or self._grad is None:
            return grad is not None
        earlier, version = self._grad
        return bool(grad._version != version) or grad is not earlier()


class Gradients:
    """A step's gradients, kept apart from those that were there before it.

    The earlier ones are moved and not copied, so a step that starts with none takes no memory more.
    As a context, it leaves the tensors as they were unless `keep` was called.
    """

    def __init__(self) -> None:
        self._earlier: dict[Any, Any] = {}

    def __enter__(self) -> "Gradients":
        return self

    def __exit__(self, *_: object) -> None:
        for tensor, earlier in self._earlier.items():
            tensor.grad = earlier

    def set_aside(self, tensors: Iterable[Any]) -> None:
        """Call it before the step first adds to these."""
        for tensor in tensors:
            if tensor not in self._earlier:
                self._earlier[tensor], tensor.grad = tensor.grad, None

    def has_none(self, tensor: Any) -> bool:
        return tensor.grad is None and self._earlier.get(tensor) is None

    def drop(self) -> None:
        """The step starts again."""
        for tensor in self._earlier:
            tensor.grad = None

    def keep(self) -> None:
        """Add in place, since an earlier gradient may be a view of a flat buffer, as DDP's."""
        while self._earlier:
            tensor, earlier = self._earlier.popitem()
            new = tensor.grad
            if earlier is not None and new is not None:
                turns_dense = earlier.is_sparse and not new.is_sparse
                tensor.grad = new.add_(earlier) if turns_dense else earlier.add_(new)
            elif new is None:
                tensor.grad = earlier
