"""The kernels for every NVIDIA GPU, in Triton."""
