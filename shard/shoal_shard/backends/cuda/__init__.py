"""The back end for NVIDIA GPUs: torch's matrix products, Triton kernels and CUDA graphs."""
