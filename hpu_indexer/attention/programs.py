"""Attention over one tile of tokens, and the memory that it takes."""

import torch

from dsa_indexer.hpu.runner import Tensors
from dsa_indexer.latent_format import AttentionShape


def attend_tile(
    q: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor, *, shape: AttentionShape, with_lse: bool
) -> Tensors:
    unused = (slots < 0) | (slots >= cache.shape[0])
    highest = slots.masked_fill(unused, -1).amax(1, keepdim=True)
    # Zero times NaN is NaN, so an unused place reads a token that its row selected anyway.
    read = torch.where(unused, highest, slots).clamp(min=0)
    latents = shape.widen(cache.index_select(0, read.view(-1)), q.dtype).view(*slots.shape, -1)
    logits = torch.bmm(q, latents.transpose(1, 2)).float().mul_(shape.scale).masked_fill_(unused[:, None], -torch.inf)
    lse = (logits.logsumexp(2),) if with_lse else ()
    weights = logits.softmax(2)
    del logits
    # The rotary part is dropped afterwards, since slicing it off the latents would copy them.
    out = torch.bmm(weights.to(q.dtype), latents)[..., : shape.latent_dim]
    return out.masked_fill((highest < 0)[..., None], 0), *lse


def row_bytes(shape: AttentionShape, topk: int, q_dtype: torch.dtype, cache_dtype: torch.dtype) -> int:
    """What a token takes in `attend_tile` when no operator is fused."""
    latent = shape.width * q_dtype.itemsize
    if cache_dtype == torch.uint8:
        latent = shape.packed_bytes + 4 * shape.latent_dim + 2 * latent
    elif cache_dtype != q_dtype:
        latent += shape.width
    per_head = 8 * topk + shape.width * (3 * q_dtype.itemsize + 4)  # logits and weights; queries and results
    return topk * (latent + 24) + shape.num_heads * (per_head + 16) + 64
