"""Stands in for a process group, so that one process can do one rank's work."""

import torch

from dsa_indexer.sharding.ranks import Ranks


class LoneRank(Ranks):
    """One rank without the others, whose tensors it takes to equal its own."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.collectives = self.received_bytes = 0

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        self.collectives += 1
        self.received_bytes += (self.size - 1) * tensor.numel() * tensor.element_size()
        return torch.cat([tensor] * self.size)
