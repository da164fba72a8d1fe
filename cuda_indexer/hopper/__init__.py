"""CUDA C++ kernels for sm_90, compiled through NVRTC."""
