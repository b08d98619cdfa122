"""Watching what a batched function does in torch that can't be done slice by slice.

Neither its arguments nor its result show which modules it calls, or that it has called `backward`.
So while it runs, torch has a hook before every module's pass, and one around every backward pass.
"""

import re
import sys
import threading
import warnings
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from typing import Any

from rankmap import _frameworks
from rankmap._batching import gradients, modules
from rankmap._core.errors import RankmapError

_guards: ContextVar[tuple["Guard", ...]] = ContextVar("guards", default=())  # calls may nest
# torch.compile warns that a global hook runs once more, which does ours no harm.
_NO_WARNING = "ignore", re.compile(r"Using `torch.compile\(module\)` when"), UserWarning, None, 0


class Guard:
    """`remedy` is the way out where slicing would change the result, or "" if that is allowed."""

    def __init__(self, remedy: str, silenced: Sequence[Any] = ()) -> None:
        self._remedy, self._silenced = remedy, silenced
        self._is_armed = self._is_split = self._is_in_a_group = False
        self._whole = weakref.WeakSet[Any]()  # the modules that are known not to be sharded
        self._leaves: list[weakref.ref[Any]] = []
        self._has_hidden_leaves = False
        self.notes_gradients = True

    def begin_slice(self, is_split: bool, undo: ExitStack) -> None:
        """Watch the next slice, and go on until `undo` closes."""
        self._is_split, self._leaves, self._has_hidden_leaves = is_split, [], False
        if not self._is_armed and (torch := _frameworks.module_if_imported("torch")):
            _HOOKS.install(torch)
            undo.callback(self._disarm, _guards.get())
            _guards.set((*_guards.get(), self))
            self._is_armed, self._is_in_a_group = True, modules.is_in_a_group()

    def _disarm(self, others: tuple["Guard", ...]) -> None:
        self._is_armed = False
        _guards.set(others)
        _HOOKS.remove()

    def check(self, module: Any) -> None:
        """A module is about to run."""
        if self._is_in_a_group and module not in self._whole:
            layers = list(module.modules())
            refuse_communication(modules.how_it_is_sharded(layers))
            self._whole.update(layers)
        if modules.is_opaque(module):
            self.check_all_of(module)
        else:
            self._check_layer(module)

    def check_all_of(self, module: Any) -> None:
        for layer in module.modules():
            self._check_layer(layer)

    def _check_layer(self, layer: Any) -> None:
        if self._is_in_a_group and layer not in self._silenced:
            refuse_communication(modules.how_it_communicates(layer))
        if self._is_split and self._remedy and (why := modules.why_slicing_changes(layer)):
            raise ValueError(
                f"The batch has to be sliced, which would change the result: {why}.\n{self._remedy}"
            )

    def note_backward(self, roots: Sequence[Any], inputs: Sequence[Any]) -> None:
        graph = gradients.graph_under(roots)
        leaves = inputs or gradients.leaves_of(graph)
        self._leaves += (weakref.ref(each) for each in leaves if hasattr(each, "grad"))
        self._has_hidden_leaves |= gradients.hides_leaves(graph)

    def has_added_to_a_gradient(self) -> bool:
        """Ask once the slice's own tensors are gone: their gradients have gone with them."""
        alive = (leaf for reference in self._leaves if (leaf := reference()) is not None)
        return self._has_hidden_leaves or any(leaf.grad is not None for leaf in alive)


def refuse_communication(through: str) -> None:
    if through:
        raise RankmapError(
            f"AutoBatch can't run a function that communicates through {through}. Each rank slices "
            "and retries by itself, so the ranks would wait for each other.\nUse a model that is "
            "whole on every rank. Under DDP, call its `.module` for inference, and to train pass "
            "the DDP model itself as accumulate's `module`."
        )


def _before_a_pass(module: Any, _: object) -> None:
    if not sys.modules["torch"].compiler.is_compiling():
        for guard in _guards.get():
            guard.check(module)


class _Hooks:
    """They are the process's, so they stay for as long as any thread has a guard."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, ExitStack()

    def install(self, torch: Any) -> None:
        with self._lock:
            if not self._users:
                self._hook_modules(torch)
                self._hook_autograd(torch.autograd)
            self._users += 1

    def remove(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    def _hook_modules(self, torch: Any) -> None:
        # register_module_forward_pre_hook would use a new key each time, and torch.compile would
        # then compile the model anew for each call.
        hooks = torch.nn.modules.module._global_forward_pre_hooks
        hooks["rankmap"] = _before_a_pass
        self._undo.callback(hooks.pop, "rankmap", None)
        # filterwarnings would make Python repeat each warning that it has shown once.
        filters: Any = warnings.filters
        filters.insert(0, _NO_WARNING)
        self._undo.callback(_discard, filters, _NO_WARNING)

    def _hook_autograd(self, autograd: Any) -> None:
        """`Tensor.backward` and `autograd.backward` both end in this function."""
        run = autograd._engine_run_backward

        def run_backward(roots: Any, *arguments: Any, **options: Any) -> Any:
            for guard in _guards.get():
                if guard.notes_gradients and options.get("accumulate_grad"):
                    guard.note_backward(roots, inputs=arguments[3])
            return run(roots, *arguments, **options)

        autograd._engine_run_backward = run_backward
        self._undo.callback(setattr, autograd, "_engine_run_backward", run)


def _discard(items: list[Any], item: object) -> None:
    with suppress(ValueError):
        items.remove(item)


_HOOKS = _Hooks()
