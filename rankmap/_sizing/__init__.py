"""`measure`: what a step needs at any size, from a few small runs."""
