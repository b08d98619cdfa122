#!/bin/bash
# Warning: --gpus-per-task hides the other tasks' GPUs, which breaks GPU-aware MPI and NCCL within a
# node. Prefer whole-nodes.sbatch. Where a site insists on it, each task keeps its own GPU, which
# every task may call GPU 0, and gets the cores near that.
#SBATCH --ntasks=8
#SBATCH --gpus-per-task=1
set -euo pipefail

srun python -m rankmap.check --policy topology --require-gpu --strict
srun rankmap exec --policy topology -- python examples/stencil.py
