"""Making a model run out of memory where a test says."""

import torch


def run_out():
    raise torch.OutOfMemoryError("CUDA out of memory")


def limit(layer, phase, items, after=0):
    """The layer runs out on more than `items`, once it has run `after` such slices."""
    passed = []

    def check(tensor):
        if len(tensor) > items:
            passed.append(True)
            if len(passed) > after:
                run_out()

    def hook(layer, inputs, output):
        if phase == "forward":
            check(output)
        else:
            output.register_hook(check)

    return layer.register_forward_hook(hook)
