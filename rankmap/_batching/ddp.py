"""Keeping DDP quiet while each rank runs its own slices, and then having it reduce once.

`no_sync` alone isn't enough: under it DDP's forward still sends buffers and rebuilds its buckets.
An earlier forward pass that had no backward pass leaves it ready to reduce all the same. And the
last backward pass, which would reduce, is as likely to run out as any other.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from rankmap._batching import modules, parameter_hooks
from rankmap._batching.gradients import Gradients
from rankmap._job.team import Team


class Replicas:
    """The DDP models inside a module. With none, every method does nothing."""

    def __init__(self, models: Sequence[Any]) -> None:
        self.models = models
        self.group = models[0].process_group if models else None
        self._reducing = [each for each in models if each.require_backward_grad_sync]
        self._parameters: list[list[Any]] = []  # of each that reduces
        self._lacking: set[Any] = set()

    @property
    def name(self) -> str:
        """The call's, by which ranks find out that only some of them are under `no_sync`."""
        is_reduced = len(self._reducing) == len(self.models)
        return "accumulate" if is_reduced else "accumulate under no_sync()"

    def prepare(self, team: Team) -> None:
        """Collective. Send now what a first forward pass would."""
        for model in self.models:
            if option := _unsupported_option(model, self.group):
                raise ValueError(
                    f"accumulate can't slice a step of DistributedDataParallel with {option}.\n"
                    "Wrap the model without that."
                )
        self._parameters = list(map(_reduced_parameters, self._reducing))
        team.barrier()
        for model in self.models:
            model.reducer._reset_state()  # it then expects no gradients, and rebuilds nothing
            if model.will_sync_module_buffers():
                model._sync_buffers()

    @contextmanager
    def silenced(self) -> Iterator[None]:
        with ExitStack() as undo:
            for model in self.models:
                undo.enter_context(model.no_sync())
                model.require_forward_param_sync = False
                undo.callback(setattr, model, "require_forward_param_sync", model in self._reducing)
            yield

    def fill_gaps(self, gradients: Gradients) -> None:
        """Give zeros to the parameters that this rank's slices didn't use. Another's may have."""
        self._lacking = {p for each in self._parameters for p in each if gradients.has_none(p)}
        if not self._lacking:
            return
        gradients.set_aside(self._lacking)
        layers = (layer for model in self._reducing for layer in model.modules())
        sparse = {layer.weight for layer in layers if modules.has_sparse_gradients(layer)}
        for parameter in self._lacking:
            zeros = parameter.new_zeros(parameter.shape)
            parameter.grad = zeros.to_sparse(1) if parameter in sparse else zeros

    def _mark_as_used(self) -> None:
        """Under `no_sync`, DDP notes which parameters a later pass must reduce. A reset forgets."""
        import torch

        for model in self.models:
            if model.find_unused_parameters and model not in self._reducing:
                used = [each for each in _reduced_parameters(model) if each.grad is not None]
                with parameter_hooks.silenced(used):
                    torch.autograd.backward(used, list(map(_zeros_for, used)))

    @property
    def has_gaps(self) -> bool:
        return bool(self._lacking)

    def reduce(self, team: Team, any_has_gaps: bool) -> None:
        """Collective. A backward pass that adds zeros sets off DDP's own buckets and hook."""
        import torch

        self._mark_as_used()
        parameters = [parameter for each in self._parameters for parameter in each]
        zeros = [list(map(_zeros_for, each)) for each in self._parameters]
        outputs = [
            [parameter.view_as(parameter) for parameter in each] for each in self._parameters
        ]
        are_used = [each not in self._lacking for each in parameters]
        if any_has_gaps:
            are_used = team.on_any_rank(*are_used)
        with parameter_hooks.silenced(parameters):
            team.barrier()
            for place, model in enumerate(self._reducing):
                if zeros[place]:
                    model.reducer.prepare_for_forward()
                    model.reducer.prepare_for_backward(outputs[place])
                    torch.autograd.backward(self._parameters[place], zeros[place])
                    model.reducer._check_reducer_finalized()  # not if one has been frozen since
                    model.reducer._reset_state()
                if model.will_sync_module_buffers():
                    model._sync_buffers()
        for parameter, is_used in zip(parameters, are_used, strict=True):
            if not is_used:
                parameter.grad = None  # or the optimizer would decay it


def _unsupported_option(model: Any, group: object) -> str:
    """Each of these sends messages of its own from within a pass, or counts the passes."""
    options = {
        "static_graph=True": model.static_graph,
        "mixed_precision": model.mixed_precision is not None,
        "delay_all_reduce_named_params": model._delay_all_reduce_params,
        "the Python reducer": model._use_python_reducer,
        "join()": model._join_config.enable,
        "a process group other than the first such model's": model.process_group is not group,
    }
    return next((name for name, is_set in options.items() if is_set), "")


def _reduced_parameters(model: Any) -> list[Any]:
    named = model.module.named_parameters()
    return [p for name, p in named if p.requires_grad and name not in model.parameters_to_ignore]


def _zeros_for(parameter: Any) -> Any:
    """A gradient that takes no memory."""
    import torch

    if parameter.grad.is_sparse:
        return torch.zeros_like(parameter.grad)
    return parameter.new_zeros(()).expand_as(parameter)
