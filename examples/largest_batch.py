"""Data-parallel training that finds a batch size at which it trains.

mpirun -n 2 python examples/largest_batch.py
torchrun --nproc-per-node 2 examples/largest_batch.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rankmap

comm = None  # under torchrun, the ranks meet where its variables say
if "TORCHELASTIC_RUN_ID" not in os.environ:
    from mpi4py import MPI

    comm = MPI.COMM_WORLD

device = rankmap.init_torch_distributed(comm).to_torch()
torch.manual_seed(dist.get_rank())
layers = nn.Sequential(
    nn.Conv1d(8, 64, 1), nn.BatchNorm1d(64), nn.ReLU(), nn.Flatten(), nn.Linear(64 * 8, 1)
).to(device)


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def step(model, optimizer, size):
    optimizer.zero_grad()
    inputs = torch.randn(size, 8, 8, device=device)
    loss = nn.functional.mse_loss(model(inputs), inputs.sum((1, 2)).unsqueeze(1))
    loss.backward()
    optimizer.step()
    return loss.item()


def trial(size):
    # The bare module, because DDP's forward sends BatchNorm's buffers even under no_sync().
    # Two steps, because Adam's state is there only from the second.
    optimizer = adam(layers)
    try:
        for _ in range(2):
            step(layers, optimizer, size)
    finally:
        layers.zero_grad()


untouched = {name: value.to("cpu", copy=True) for name, value in layers.state_dict().items()}
buckets = sum(parameter.nbytes for parameter in layers.parameters())  # DDP's copy of the gradients
size = rankmap.max_batch_size(trial, dist.group.WORLD, max_size=4096, reserve=buckets + (256 << 20))
layers.load_state_dict(untouched)  # the trials have changed the weights and the statistics

model = DistributedDataParallel(layers)
optimizer = adam(model)
losses = [step(model, optimizer, size) for _ in range(20)]
if dist.get_rank() == 0:
    print(f"{dist.get_world_size()} ranks, batch {size}: loss {losses[0]:.2f} -> {losses[-1]:.2f}")
dist.destroy_process_group()
