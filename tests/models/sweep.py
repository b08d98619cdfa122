"""Shard a model in a running job, and say how it compares with the unsharded one."""

import copy

import torch
from torch.distributed.tensor import DTensor

import rankmap

TOKENS = torch.tensor([[3, 5, 100, 50, 99], [7, 7, 26, 76, 3]])


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def stir(model):
    """Weights that start at 0 or 1 would hide the faults of whatever they multiply."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def outline(model):
    """All that a refusal must leave as it was."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    values = [(n, id(t), type(t), t.requires_grad, t.tolist(), t.grad) for n, t in tensors]
    hooks = [(len(m._forward_pre_hooks), len(m._forward_hooks)) for m in model.modules()]
    attributes = [(m.training, {k: id(v) for k, v in vars(m).items()}) for m in model.modules()]
    return values, hooks, attributes, torch.get_rng_state().tolist()


def results(model, inputs):
    """The output, and the gradients of a seeded mix of it."""
    model.zero_grad()
    output = model(inputs)
    output = getattr(output, "logits", output)
    mix = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    (output * mix).sum().backward()
    gradients = {n: whole(p.grad) for n, p in model.named_parameters() if p.grad is not None}
    return {"output": output.detach(), **gradients}


def differences(model, reference, inputs=TOKENS):
    """The names of the output and the gradients that are off by over a thousandth."""
    actual, expected = results(model, inputs), results(reference, inputs)
    if actual.keys() != expected.keys():
        return sorted(actual.keys() ^ expected.keys())
    # A gradient that should be 0, as a key's bias has, is only rounding.
    rounding = 1e-6 * max(tensor.norm() for tensor in expected.values())
    return [
        name
        for name, wanted in expected.items()
        if actual[name].shape != wanted.shape
        or not (actual[name] - wanted).norm() <= 1e-3 * wanted.norm() + rounding
    ]


def verdict(model, comm, plan="auto", inputs=TOKENS):
    """Collective. "right", or "refused", "wrong" or "crashed" with the details after a colon."""
    reference, before = copy.deepcopy(model), outline(model)
    try:
        rankmap.models.shard(model, comm, plan)
    except ValueError as error:
        assert outline(model) == before, f"the module changed before: {error}"
        return f"refused: {error}"
    try:
        wrong = differences(model, reference, inputs)
    except Exception as error:
        return f"crashed: {error!r}"
    return f"wrong: {wrong}" if wrong else "right"
