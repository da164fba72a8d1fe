"""Quantisation and scoring."""

from dataclasses import dataclass

import torch

from dsa_indexer.key_format import KeyFormat
from dsa_indexer.planning.rows import joined
from dsa_indexer.platforms import Platform


@dataclass(frozen=True)
class Numerics:
    key_format: KeyFormat
    fp8_max: float
    platform: Platform

    def quantize(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.key_format.quantize(x, self.fp8_max, self.platform.to_fp8)

    def quantize_queries(self, q: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """`q` in the cache's dtype, and the weights with its scales folded in."""
        values, *scales = self.quantize(q)
        return values, weights * scales[0] if scales else weights

    def score(
        self, q: torch.Tensor, weights: torch.Tensor, piece: int, keys: torch.Tensor, scales: torch.Tensor | None = None
    ) -> torch.Tensor:
        """FP32 [requests, rows, keys], from q [requests, rows, heads, dim] and keys [requests, keys, dim].

        The per-head products dwarf everything else, so they exist for `piece` keys at a time. Elementwise operators
        and one reduction follow the matmul, which compilers fuse into a kernel that reads each product once.
        """
        requests, rows, heads, dim = q.shape
        q, weights = self.platform.operand(q.view(requests, rows * heads, dim)), weights.view(requests, rows * heads, 1)

        def summed(some_keys: torch.Tensor) -> torch.Tensor:
            products = self.platform.products(q, self.platform.operand(some_keys)).relu_().float()
            # The view comes last: in a traced graph, writing through one adds nodes for each piece.
            return products.mul_(weights).view(requests, rows, heads, -1).sum(2)

        scores = joined([summed(some_keys) for some_keys in keys.split(piece, 1)], 2)
        return scores if scales is None else scores.mul_(scales[:, None, :])
