"""The default back end on CPUs: Numba kernels with explicit vectors and a fixed order of sums."""
