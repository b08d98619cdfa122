#!/bin/bash
# Four tasks share each GPU, and each may use a quarter of what the four contexts leave.
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=2
set -euo pipefail

srun python -m rankmap.check --policy topology --require-gpu --strict --allocate
srun rankmap exec --policy topology -- python examples/stencil.py

# A program that knows nothing of rankmap finds its GPU as device 0.
srun rankmap exec --policy topology -- printenv CUDA_VISIBLE_DEVICES
