"""Data-parallel training at the batch size that you chose, whatever fits the GPU.

mpirun -n 2 python examples/train.py
torchrun --nproc-per-node 2 examples/train.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rankmap

BATCH = 4096

comm = None  # under torchrun, the ranks meet where its variables say
if "TORCHELASTIC_RUN_ID" not in os.environ:
    from mpi4py import MPI

    comm = MPI.COMM_WORLD

device = rankmap.init_torch_distributed(comm).to_torch()
torch.manual_seed(dist.get_rank())
# GroupNorm treats each item alone. With BatchNorm, slicing would change the gradients.
layers = nn.Sequential(
    nn.Conv1d(8, 64, 1), nn.GroupNorm(1, 64), nn.ReLU(), nn.Flatten(), nn.Linear(64 * 8, 1)
).to(device)
model = DistributedDataParallel(layers)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def loss_of(inputs, targets):
    return nn.functional.mse_loss(model(inputs.to(device)), targets.to(device))


batch, losses = rankmap.AutoBatch(BATCH), []  # it remembers the size of slice that fits
for _ in range(20):
    inputs = torch.randn(BATCH, 8, 8)
    targets = inputs.sum((1, 2)).unsqueeze(1)
    optimizer.zero_grad()
    losses.append(batch.accumulate(loss_of, inputs, targets, module=model, reduction="mean"))
    optimizer.step()

if dist.get_rank() == 0:
    print(f"{dist.get_world_size()} ranks, batch {BATCH}: loss {losses[0]:.2f} -> {losses[-1]:.2f}")
dist.destroy_process_group()
