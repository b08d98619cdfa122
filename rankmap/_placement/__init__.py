"""Which GPUs and cores a rank gets, and putting it there."""
