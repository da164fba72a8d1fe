"""Makes and writes a layer's caches. Each has a row for each slot, and ends in the server's pad block."""

from typing import NamedTuple

import torch

from dsa_indexer import Indexer
from dsa_indexer.checks import FP8
from dsa_indexer.integrations.serving.operands import AttentionOperands, IndexOperands


class LayerCaches(NamedTuple):
    """A layer that shares indices has no keys."""

    latents: torch.Tensor
    keys: torch.Tensor | None = None
    scales: torch.Tensor | None = None


def with_keys(indexer: Indexer, latents: torch.Tensor) -> LayerCaches:
    config, slots = indexer.config, latents.shape[0]
    keys = torch.zeros((slots, config.head_dim), dtype=config.key_format.dtype, device=latents.device)
    return LayerCaches(latents, keys, torch.zeros((slots, 1), dtype=torch.float32, device=latents.device))


def write(
    slot_mapping: torch.Tensor, attention: AttentionOperands, index: IndexOperands | None, *, indexer: Indexer
) -> None:
    """Writes to whole tensors: `hpu_backend` copies a cache that is written through a view, and a replay fails."""
    block_size = indexer.config.block_size
    pad_slot = attention.latents.shape[0] - block_size
    padding = (slot_mapping < 0) | (slot_mapping >= pad_slot)
    # An index out of range is undefined on Gaudi. Masked attention reads the pad block, which must stay finite.
    slots = slot_mapping.masked_fill(padding, pad_slot).long()
    platform, latent = indexer.runtime.platform, attention.latent.masked_fill(padding[:, None], 0)
    if attention.latents.dtype == FP8:
        latent = platform.to_fp8(latent.clamp(-indexer.fp8_max, indexer.fp8_max))
    platform.movable(attention.latents).index_copy_(0, slots, platform.movable(latent))
    if index is not None:
        cache = indexer.wrap_cache(index.keys, index.scales, pad_block=pad_slot // block_size)
        indexer.store(indexer.plan_from_slots(slot_mapping), index.k, cache)
