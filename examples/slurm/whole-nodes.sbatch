#!/bin/bash
# Every task sees all of its node's GPUs, and rankmap gives it one. This suits NCCL and
# GPU-aware MPI, whose peer-to-peer paths need the other GPUs to be visible.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
set -euo pipefail

srun python -m rankmap.check --require-gpu --strict
srun python examples/stencil.py
