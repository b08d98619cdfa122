"""A small model whose loss is a mean over the tokens that count, and batches for it."""

import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self, reduction="mean", sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.reduction = reduction
        self.layers = nn.Sequential(
            nn.Embedding(9, 6, sparse=sparse),
            nn.Linear(6, 6),
            nn.LayerNorm(6),
            nn.Tanh(),
            nn.Linear(6, 4),
        ).double()
        self.register_buffer("shift", torch.arange(4.0))

    def forward(self, tokens, labels):
        logits = (self.layers(tokens) + self.shift).flatten(0, 1)
        return nn.functional.cross_entropy(logits, labels.flatten(), reduction=self.reduction)


def batch_of(items, seed=0, ragged=True):
    """Tokens, labels, and how many of each item's labels count."""
    draw = torch.Generator().manual_seed(seed)
    tokens = torch.randint(9, (items, 5), generator=draw)
    labels = torch.randint(4, (items, 5), generator=draw)
    counts = torch.randint(1 if ragged else 5, 6, (items,), generator=draw)
    return tokens, labels.masked_fill(torch.arange(5) >= counts[:, None], -100), counts


def gradients(model):
    return [each.grad for each in model.parameters()]


def is_close(tensors, others):
    def same(one, other):
        if one is None or other is None:
            return one is other
        return torch.allclose(one.to_dense(), other.to_dense(), rtol=1e-10, atol=1e-12)

    return all(same(*pair) for pair in zip(tensors, others, strict=True))
