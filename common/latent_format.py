"""The shape of latent attention, and the forms in which servers cache its latents."""

from typing import NamedTuple

import torch

from dsa_indexer import checks
from dsa_indexer.checks import FLOATS, FP8

SCALE_GROUP = 128  # latent values that share a scale in vLLM's packed rows


class AttentionShape(NamedTuple):
    num_heads: int
    latent_dim: int
    rope_dim: int
    scale: float

    @property
    def width(self) -> int:
        return self.latent_dim + self.rope_dim

    @property
    def packed_bytes(self) -> int:
        """vLLM's `fp8_ds_mla` row: FP8 latents, their FP32 scales, then the rotary part in BF16. V3.2's has 656."""
        return self.latent_dim + 4 * (self.latent_dim // SCALE_GROUP) + 2 * self.rope_dim

    def check_latents(self, latents: torch.Tensor, device: torch.device) -> None:
        checks.tensor("latents", latents, None, (*FLOATS, FP8, torch.uint8), device)
        packed = latents.dtype == torch.uint8
        if packed and (self.latent_dim % SCALE_GROUP or self.rope_dim % 2):
            raise ValueError(
                f"uint8 latents need a latent_dim that is a multiple of {SCALE_GROUP} and an even rope_dim, "
                f"got {self.latent_dim} and {self.rope_dim}"
            )
        checks.tensor(
            "latents", latents, ("slots", self.packed_bytes if packed else self.width), (latents.dtype,), None
        )
        if latents.shape[0] == 0:
            raise ValueError("latents must have at least one slot, got 0")

    def widen(self, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """[rows, width] in `dtype`, from contiguous rows of a cache in any form."""
        if rows.dtype != torch.uint8:
            return rows.to(dtype)
        groups = self.latent_dim // SCALE_GROUP
        values, scales, rotary = rows.split((self.latent_dim, 4 * groups, 2 * self.rope_dim), 1)
        values = values.view(FP8).float().view(-1, groups, SCALE_GROUP).mul_(scales.view(torch.float32)[..., None])
        return torch.cat((values.flatten(1).to(dtype), rotary.view(torch.bfloat16).to(dtype)), 1)


class LayerShape(NamedTuple):
    """One rank's share of a latent attention layer, before the key projection is absorbed."""

    num_heads: int
    nope_dim: int  # the part of a query or key that is not rotated
    rope_dim: int
    latent_dim: int
    value_dim: int
    scale: float
    dtype: torch.dtype

    @property
    def absorbed(self) -> AttentionShape:
        return AttentionShape(self.num_heads, self.latent_dim, self.rope_dim, self.scale)
