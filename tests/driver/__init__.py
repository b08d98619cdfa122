"""A stand-in for the GPU drivers and the kernel's files, on which the real libraries run."""
