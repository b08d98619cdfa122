#!/bin/bash
# Every task may use all of its node's GPUs and cores, and rankmap gives it a GPU, the cores near
# that, and a port. Unlike --gpus-per-task, this leaves NCCL and GPU-aware MPI their paths between GPUs.
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
set -euo pipefail

srun --gpu-bind=none python -m rankmap.check --policy topology --require-gpu --strict
srun --gpu-bind=none rankmap exec --policy topology --nic -- python examples/stencil.py
