"""Reduces a step to rows, from the host's lengths, device tensors or a block list."""
