"""Steps of `accumulate` on two ranks of a gloo group, held against DDP's own on the whole batch."""

import copy
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from rankmap import AutoBatch, DoesNotFitError, RankFailedError, RankmapError
from tests.batching.limits import limit
from tests.batching.steps import Tagger, batch_of, gradients, is_close


def pair(model, **options):
    return [DistributedDataParallel(each, **options) for each in (model, copy.deepcopy(model))]


def step(model, tokens, labels, counts, size=4):
    return AutoBatch(size).accumulate(
        model, tokens, labels, module=model, reduction="mean", weights=counts
    )


def a_failure_at_every_layer(rank):
    (model, whole), reduced = pair(Tagger()), []

    def count(group, bucket):
        reduced.append(bucket.buffer().numel())
        return allreduce_hook(group, bucket)

    model.register_comm_hook(None, count)
    cases = product(model.module.layers, ["forward", "backward"], [False, True])
    for seed, (layer, phase, is_weighted) in enumerate(cases):
        tokens, labels, counts = batch_of(8 + 3 * rank, 2 * seed + rank, ragged=is_weighted)
        hook = limit(layer, phase, 2 if rank == seed // 2 % 2 else 99, after=1)
        loss = step(model, tokens, labels, counts if is_weighted else None)
        hook.remove()
        expected = whole(tokens, labels)
        expected.backward()  # onto those of the earlier cases
        assert loss == pytest.approx(expected.item(), rel=1e-12)
        assert is_close(gradients(model), gradients(whole)), (layer, phase, is_weighted)
        assert sum(reduced) == (seed + 1) * sum(each.numel() for each in model.parameters())


def beside_plain_steps_and_with_ddps_options(rank):
    options = {}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}
    for chosen, sparse in [*product(options, [False]), ({}, True)]:
        model, whole = pair(Tagger(sparse=sparse), **chosen)
        for seed, how in enumerate(["plain", "sliced", "no_sync", "sliced", "plain", "empty"]):
            items = 0 if how == "empty" and rank else 3 + 6 * rank
            tokens, labels, counts = batch_of(items, 2 * seed + rank)
            for each in model, whole:
                each.require_backward_grad_sync = how != "no_sync"
                if seed == 1:
                    each.zero_grad(set_to_none=False)
            if how == "plain":
                model(tokens, labels).backward()
            else:
                step(model, tokens, labels, counts)
            whole(tokens, labels).backward()
            assert is_close(gradients(model), gradients(whole)), (chosen, sparse, seed)


def parameters_that_some_or_no_ranks_use(rank):
    class Branches(nn.ModuleList):
        def forward(self, inputs):
            return self[rank](inputs).sum()

    branches = Branches(nn.Linear(1, 1) for _ in range(3))
    (model, whole), inputs = pair(branches, find_unused_parameters=True), torch.ones(5, 1)
    for _ in range(2):
        AutoBatch(2).accumulate(model, inputs, module=model, reduction="sum")
        whole(inputs).backward()
        assert is_close(gradients(model), gradients(whole))
    assert gradients(model)[-2:] == [None, None]
    for each in model, whole:
        each.zero_grad()
        with each.no_sync():
            each.module[2](inputs + rank).sum().backward()
    with model.no_sync(), whole.no_sync():
        AutoBatch(2).accumulate(model, inputs, module=model, reduction="sum")
        whole(inputs).backward()
    for each in model, whole:
        each(inputs).backward()
    assert is_close(gradients(model), gradients(whole))
    model = DistributedDataParallel(Branches(nn.Embedding(2, 1, sparse=True) for _ in range(2)))
    AutoBatch(2).accumulate(model, torch.ones(5, dtype=torch.int), module=model, reduction="sum")
    assert [each.to_dense().tolist() for each in gradients(model)] == [[[0], [2.5]]] * 2


def buffers_stay_in_step(rank):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    outer, batch = nn.ModuleDict({"inner": model}), AutoBatch(8)
    limit(model.module[1], "backward", 2 if rank else 99)
    for _ in range(3):
        inputs = torch.randn(8, 2) + rank
        batch.accumulate(
            lambda x: model(x).square().mean(), inputs, module=outer, reduction="mean", exact=False
        )
        both = [None, None]
        dist.all_gather_object(both, [*model.buffers(), *gradients(model)])
        assert is_close(*both)
    assert (batch.size, model.module[1].num_batches_tracked) == (2 if rank else 8, 3)


def all_raise_and_go_on(rank):
    (model, whole), batch = pair(Tagger()), batch_of(6, rank)
    hook = limit(model.module.layers[1], "backward", 0 if rank else 99)
    with pytest.raises(DoesNotFitError, match=r"rank 1 on .* at item 0"):
        step(model, *batch)
    hook.remove()
    tokens, labels, counts = batch
    with pytest.raises(IndexError if rank else RankFailedError):
        step(model, tokens + 99 * rank, labels, counts)
    with pytest.raises(ValueError if rank else RankFailedError, match="weights has 5"):
        step(model, tokens, labels, counts[rank:])
    model.require_backward_grad_sync = rank == 0
    with pytest.raises(RankmapError, match="no_sync"):
        step(model, *batch)
    model.require_backward_grad_sync = True
    assert not any(each is not None for each in gradients(model))
    step(model, *batch)
    whole(tokens, labels).backward()
    assert is_close(gradients(model), gradients(whole))


def after_a_forward_pass_that_had_no_backward_pass(rank):
    model, whole = pair(Tagger())
    limit(model.module.layers[1], "backward", 2 if rank else 99, after=1)
    for seed in range(3):
        tokens, labels, counts = batch_of(9, 2 * seed + rank)
        model(tokens, labels)
        step(model, tokens, labels, counts)
        whole(tokens, labels).backward()
        assert is_close(gradients(model), gradients(whole))


def two_models_that_learn_in_turn(rank):
    torch.manual_seed(0)
    first, second = pair(nn.Linear(2, 2).double()), pair(nn.Linear(2, 1).double())
    ours, whole = (nn.Sequential(*each) for each in zip(first, second, strict=True))
    inputs = torch.randn(9, 2).double() + rank
    limit(ours[0].module, "backward", 2 if rank else 99, after=1)
    for turn in range(4):
        for model in ours, whole:
            model[1].requires_grad_(turn % 2 == 1)
        AutoBatch(4).accumulate(lambda x: ours(x).sum(), inputs, module=ours, reduction="sum")
        whole(inputs).sum().backward()
        assert is_close(gradients(ours), gradients(whole))


def a_parameters_hook_sees_only_true_gradients(rank):
    (model, whole), (tokens, labels, counts) = pair(Tagger()), batch_of(4, rank)
    for each in model, whole:
        each.module.layers[1].weight.register_hook(lambda grad: grad / grad.norm())
    for _ in range(2):
        step(model, tokens, labels, counts)
        whole(tokens, labels).backward()
        assert is_close(gradients(model), gradients(whole))


def what_ddp_cannot_slice(rank):
    with pytest.raises(ValueError, match="static_graph=True"):
        step(DistributedDataParallel(Tagger(), static_graph=True), *batch_of(6))
    model = DistributedDataParallel(Tagger())
    with pytest.raises(ValueError, match=r"with join\(\)"), model.join():
        step(model, *batch_of(6))


CASES = [
    a_failure_at_every_layer,
    beside_plain_steps_and_with_ddps_options,
    parameters_that_some_or_no_ranks_use,
    buffers_stay_in_step,
    all_raise_and_go_on,
    after_a_forward_pass_that_had_no_backward_pass,
    two_models_that_learn_in_turn,
    a_parameters_hook_sees_only_true_gradients,
    what_ddp_cannot_slice,
]
