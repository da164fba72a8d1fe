"""Quantisation and scoring."""

from dataclasses import dataclass

import torch

from dsa_indexer.hpu import gaudi
from dsa_indexer.key_format import KeyFormat
from dsa_indexer.platforms import Platform


def has_widening_matmul(device: torch.device) -> bool:
    """Whether BF16 operands, which hold FP8 exactly, can give FP32 on tensor cores, under Inductor too."""
    return device.type == "cuda" and torch.__version__ >= "2.11" and torch.cuda.get_device_capability(device) >= (8, 0)


@dataclass(frozen=True)
class Numerics:
    key_format: KeyFormat
    fp8_max: float
    platform: Platform
    widening_matmul: bool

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

        The per-head products dwarf everything else, so they exist for `piece` keys at a time.
        """
        requests, rows, heads, dim = q.shape
        q = q.view(requests, rows * heads, dim)
        if not self.platform.on_gaudi:
            q = q.bfloat16() if self.widening_matmul else q.float()
        weights = weights.view(requests, rows * heads, 1)
        # The view comes last: in a traced graph, writing through one adds nodes for each piece.
        scores = torch.cat(
            [
                self._products(q, some_keys).relu_().mul_(weights).view(requests, rows, heads, -1).sum(2)
                for some_keys in keys.split(piece, 1)
            ],
            2,
        )
        return scores if scales is None else scores.mul_(scales[:, None, :])

    def _products(self, q: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        if self.platform.on_gaudi and self.key_format.is_fp8:
            return gaudi.fp8_products(q, keys)
        keys = keys.to(q.dtype).transpose(1, 2)
        return torch.bmm(q, keys, out_dtype=torch.float32) if self.widening_matmul else torch.bmm(q, keys).float()
