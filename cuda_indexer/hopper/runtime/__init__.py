"""Builds the Hopper kernels with NVRTC, and launches them through the CUDA driver."""
