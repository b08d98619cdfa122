#!/bin/bash
# Slurm shows each task one GPU, which every task may call GPU 0. rankmap tells them apart by
# UUID when it is given a communicator, so each task gets its whole GPU.
#SBATCH --ntasks=8
#SBATCH --gpus-per-task=1
set -euo pipefail

srun python -m rankmap.check --require-gpu --strict
srun python examples/stencil.py
