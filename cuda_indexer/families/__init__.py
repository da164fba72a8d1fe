"""Rules beyond plain top-k, as small Triton kernels around the scoring and selection of either set of kernels."""
