"""The Gaudi back end: static-shape PyTorch programs, which run on CPUs and GPUs too."""
