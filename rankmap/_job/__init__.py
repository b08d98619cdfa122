"""The other ranks: where this one is among them, and a vote over MPI or torch.distributed."""
