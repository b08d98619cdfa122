"""The user's hooks on parameters' gradients, which a step in slices calls once for each slice."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

Hook = Callable[[Any], Any]


@contextmanager
def _replaced(named: Iterable[tuple[str, Any]], by: Callable[..., Any]) -> Iterator[None]:
    """`by` is called in each hook's place, with the parameter's name, the hook and its argument."""
    with ExitStack() as undo:
        for name, parameter in named:
            for hooks in parameter._backward_hooks, parameter._post_accumulate_grad_hooks:
                for key, hook in list((hooks or {}).items()):
                    hooks[key] = partial(by, name, hook)
                    undo.callback(_put_back, hooks, key, hook)
        yield


def _put_back(hooks: dict[int, Hook], key: int, hook: Hook) -> None:
    if key in hooks:  # it may have been removed meanwhile
        hooks[key] = hook


@contextmanager
def silenced(parameters: Iterable[Any]) -> Iterator[None]:
    with _replaced((("", each) for each in parameters), lambda *_: None):
        yield


@contextmanager
def only_looking(module: Any, refuse: Callable[[str], None]) -> Iterator[None]:
    """Tell `refuse` of a hook that changes anything, as one that clips or steps does."""

    def watched(name: str, hook: Hook, tensor: Any) -> Any:
        before = _state(tensor)
        result = hook(tensor)
        if _state(tensor) != before or not (result is None or result is tensor):
            refuse(f"a hook on {name} changes it or its gradient at every slice")
        return result

    with _replaced(module.named_parameters(), watched):
        yield


def _state(tensor: Any) -> tuple[int, int | None]:
    """A hook is given the gradient, or the parameter once that has been added."""
    grad = tensor.grad if tensor.is_leaf else None
    return tensor._version, None if grad is None else grad._version
