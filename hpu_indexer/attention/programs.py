"""Attention over the gathered latents of some tokens, the memory that it takes, and its projections."""

import torch

from dsa_indexer.hpu.runner import Tensors
from dsa_indexer.latent_format import AttentionShape
from dsa_indexer.planning.rows import joined


def attend_rows(
    q: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    shape: AttentionShape,
    tile_rows: int,
    with_lse: bool = False,
) -> Tensors:
    """Gives [rows, heads, latent], and the log-sum-exp if asked. `tile_rows` rows have their latents at once."""
    unused = (slots < 0) | (slots >= cache.shape[0])
    highest = slots.masked_fill(unused, -1).amax(1, keepdim=True)
    # Zero times NaN is NaN, so an unused place reads a token that its row selected anyway.
    read = torch.where(unused, highest, slots).clamp(min=0)

    def attend_tile(q: torch.Tensor, read: torch.Tensor, unused: torch.Tensor) -> Tensors:
        latents = shape.widen(cache.index_select(0, read.view(-1)), q.dtype).view(*read.shape, -1)
        logits = torch.bmm(q, latents.transpose(1, 2)).float().mul_(shape.scale)
        logits.masked_fill_(unused[:, None], -torch.inf)
        lse = (logits.logsumexp(2),) if with_lse else ()
        weights = logits.softmax(2)
        del logits
        return torch.bmm(weights.to(q.dtype), latents), *lse

    tiles = [attend_tile(*tile) for tile in zip(*(x.split(tile_rows) for x in (q, read, unused)), strict=True)]
    out, *lse = (joined(list(parts)) for parts in zip(*tiles, strict=True))
    del tiles
    # The rotary part is dropped afterwards, since slicing it off the latents would copy them.
    return out[..., : shape.latent_dim].masked_fill((highest < 0)[..., None], 0), *lse


def row_bytes(shape: AttentionShape, topk: int, q_dtype: torch.dtype, cache_dtype: torch.dtype) -> int:
    """What a token takes in a tile when no operator is fused."""
    latent = shape.width * q_dtype.itemsize
    if cache_dtype == torch.uint8:
        latent = shape.packed_bytes + 4 * shape.latent_dim + 2 * latent
    elif cache_dtype != q_dtype:
        latent += shape.width
    per_head = 8 * topk + shape.width * (3 * q_dtype.itemsize + 4)  # logits and weights; queries and results
    return topk * (latent + 24) + shape.num_heads * (per_head + 16) + 64


def absorb(q: torch.Tensor, w_uk: torch.Tensor) -> torch.Tensor:
    """[tokens, heads, latent + rope], from q [tokens, heads, nope + rope] and w_uk [heads, nope, latent]."""
    nope = w_uk.shape[1]
    return torch.cat((torch.bmm(q[..., :nope].transpose(0, 1), w_uk).transpose(0, 1), q[..., nope:]), 2).contiguous()


def project_values(attended: torch.Tensor, w_uv: torch.Tensor) -> torch.Tensor:
    """[tokens, heads * value], from attended latents [tokens, heads, latent] and w_uv [heads, latent, value]."""
    return torch.bmm(attended.transpose(0, 1), w_uv).transpose(0, 1).flatten(1).contiguous()
