"""Hand-written kernels: numba on CPUs, Triton on GPUs, and their plain-torch twins."""
