"""A dry run, from its parts."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from rankmap.models._fake import files, originals
from rankmap.models._fake.disguise import Disguise
from rankmap.models._fake.dry import DryTracer
from rankmap.models._fake.runtime import Runtime, outside_any_run
from rankmap.models._gpus import Card
from rankmap.models._recording import FORWARD, GRADIENTS, OPTIMIZER, STATE, WEIGHTS, Recording

_ONE_AT_A_TIME = threading.RLock()  # since a run replaces functions of torch's


class Run:
    def __init__(self, card: Card, default_device: Any = None) -> None:
        self.tracer = DryTracer(card.capability, card.workspace)
        self._card, self._disguise = card, Disguise(self.tracer, card.ordinal, default_device)
        self._runtime = Runtime(self.tracer, self._disguise, card)
        self._steps = 0  # of optimizers

    def record(self, step: Callable[[Any], object], may_use_outsiders: bool = True) -> Recording:
        tracer = self.tracer
        with _ONE_AT_A_TIME, outside_any_run(), ExitStack() as undo:
            undo.callback(torch.set_rng_state, torch.get_rng_state())  # a step may set the seed
            undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            undo.enter_context(torch.inference_mode(False))  # which enables gradients too
            if may_use_outsiders:
                undo.enter_context(originals.put_back(self._is_of_the_run))
                undo.enter_context(originals.tensors_put_back(self._is_fake))
                undo.enter_context(originals.accelerate_put_back())
                refuse = partial(tracer.refuse, cure="Leave that out, or use another folder")
                undo.enter_context(files.guard().watching(self._runtime.is_current, refuse))
            self._follow_phases(undo)
            try:
                with self._runtime.installed():
                    tracer.run(lambda: self._disguise.around(step)(self._disguise.gpu))
            except Exception as error:
                if tracer.refusal in (None, error):
                    raise
        if tracer.refusal:
            raise tracer.refusal
        if self._steps == 1:
            tracer.notes[
                "The optimizer took one step, and its state is there from the start only in the "
                "second. Run three for a loop's peak."
            ] = None
        return Recording(tracer.trace, tracer.origins, self._card.rules, tuple(tracer.notes))

    def _is_of_the_run(self, tensor: Any) -> bool:
        return self._is_fake(tensor) or tensor in self.tracer.twins

    def _is_fake(self, tensor: Any) -> bool:
        is_usable = not torch.nn.parameter.is_lazy(tensor) and tensor.is_meta
        return is_usable and self.tracer.storage_of(tensor) is not None

    def _follow_phases(self, undo: ExitStack) -> None:
        def in_the_run(hook: Callable[[Any], None]) -> Callable[..., None]:
            return lambda owner, *_: hook(owner) if self._runtime.is_current() else None

        register_forward_hook = torch.nn.modules.module.register_module_forward_pre_hook
        undo.enter_context(register_forward_hook(in_the_run(self._before_a_module)))
        undo.enter_context(register_optimizer_step_pre_hook(in_the_run(self._before_a_step)))
        undo.enter_context(register_optimizer_step_post_hook(in_the_run(self._after_a_step)))

    def _before_a_module(self, module: Any) -> None:
        self.tracer.check(module)
        self.tracer.phase = FORWARD
        if module._buffers:
            self._disguise.mark(module._buffers.values(), WEIGHTS)

    def _before_a_step(self, optimizer: Any) -> None:
        weights = [each for group in optimizer.param_groups for each in group["params"]]
        self._disguise.mark(weights, WEIGHTS)
        self._disguise.mark([each.grad for each in weights], GRADIENTS)
        self.tracer.phase = OPTIMIZER

    def _after_a_step(self, optimizer: Any) -> None:
        self._disguise.mark([list(each.values()) for each in optimizer.state.values()], STATE)
        self.tracer.phase = FORWARD
        self._steps += 1
