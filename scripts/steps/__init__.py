"""The steps of scripts/gpu-check, by subject. scripts/gpu_steps.py has their order."""
