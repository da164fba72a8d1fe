"""Stands in for a process group, so that one process can do one rank's work."""

import torch

from dsa_indexer.sharding.ranks import LayerRanks


class LoneRank(LayerRanks):
    """One rank without the others, whose tensors it takes to equal its own, or to be zeros in a sum."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.collectives = self.received_bytes = 0

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        self._count((self.size - 1) * tensor.nbytes)
        return torch.cat([tensor] * self.size)

    def add_up(self, tensor: torch.Tensor) -> None:
        self._count(2 * (self.size - 1) * tensor.nbytes // self.size)

    def exchange(self, tensor: torch.Tensor) -> torch.Tensor:
        self._count((self.size - 1) * tensor.nbytes // self.size)
        return tensor

    def _count(self, received_bytes: int) -> None:
        self.collectives += 1
        self.received_bytes += received_bytes
