"""Quantisation and scoring."""

from dataclasses import dataclass

import torch

from dsa_indexer.backend import MIN_AMAX
from dsa_indexer.checks import FP8
from dsa_indexer.hpu import gaudi


def has_widening_matmul(device: torch.device) -> bool:
    """Whether BF16 operands, which hold FP8 exactly, can give FP32 on tensor cores, under Inductor too."""
    return device.type == "cuda" and torch.__version__ >= "2.11" and torch.cuda.get_device_capability(device) >= (8, 0)


@dataclass(frozen=True)
class Numerics:
    fp8: bool
    fp8_max: float
    power_of_two_scales: bool
    on_gaudi: bool
    widening_matmul: bool = False

    def quantize(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """FP32 `x` as the cache's tensors hold it: values and, with FP8, a scale for each vector."""
        if not self.fp8:
            return (x.bfloat16(),)
        amax = x.abs().amax(-1).clamp(min=MIN_AMAX)
        scale = amax / self.fp8_max
        if self.power_of_two_scales:
            # A device's log2 is approximate, so an exact comparison settles which power it is.
            scale = scale.log2().round().exp2()
            scale = torch.where(scale * self.fp8_max < amax, scale * 2, scale)
        scaled = (x / scale[..., None]).clamp_(-self.fp8_max, self.fp8_max)
        return gaudi.cast_to_fp8(scaled) if self.on_gaudi else scaled.to(FP8), scale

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
        if not self.on_gaudi:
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
        if self.on_gaudi and self.fp8:
            return gaudi.fp8_products(q, keys)
        keys = keys.to(q.dtype).transpose(1, 2)
        return torch.bmm(q, keys, out_dtype=torch.float32) if self.widening_matmul else torch.bmm(q, keys).float()
