"""Running torch code on tensors that have shapes and no memory, and noting what it allocates.

The tensors are on torch's meta device. Every module here imports torch.
"""
