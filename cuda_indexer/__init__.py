"""The CUDA back end: Triton kernels."""
