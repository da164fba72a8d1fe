"""Keeps a collective out of our compiled programs, so that it runs between recipes as the server's own do."""

import torch

from dsa_indexer.hpu.opaque import Opaque
from dsa_indexer.hpu.runner import Tensors
from dsa_indexer.sharding.ranks import Ranks


class UntracedRanks(Ranks):
    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self.rank, self.size = ranks, ranks.rank, ranks.size
        self._opaque = Opaque(self._gather_into)

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        if not torch.compiler.is_compiling():
            return self._ranks.gather(tensor)
        return self._opaque((self.size * tensor.shape[0], *tensor.shape[1:]), tensor.dtype, [tensor])

    def _gather_into(self, outs: Tensors, tensors: Tensors) -> None:
        outs[0].copy_(self._ranks.gather(*tensors))
