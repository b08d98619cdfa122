"""The tensors to whose `.grad` a backward pass adds, and taking back what it has added."""

from collections.abc import Iterable, Iterator
from typing import Any


def graph_under(tensors: Iterable[Any]) -> set[Any]:
    """The nodes of torch's graph that a backward pass from these tensors would run."""
    found = {each.grad_fn for each in tensors if getattr(each, "grad_fn", None)}
    waiting = list(found)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in found:
                found.add(node)
                waiting.append(node)
    return found


def leaves_of(graph: Iterable[Any]) -> Iterator[Any]:
    return (node.variable for node in graph if type(node).__name__ == "AccumulateGrad")


def hides_leaves(graph: Iterable[Any]) -> bool:
    """A reentrant checkpoint makes its part of the graph only in the backward pass."""
    return any(type(node).__name__ == "CheckpointFunctionBackward" for node in graph)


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
        for tensor, earlier in self._earlier.items():
            new = tensor.grad
            if earlier is not None and new is not None:
                turns_dense = earlier.is_sparse and not new.is_sparse
                self._earlier[tensor] = new.add_(earlier) if turns_dense else earlier.add_(new)
            elif new is not None:
                self._earlier[tensor] = new
