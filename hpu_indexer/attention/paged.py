"""A decode over every block of a flat list, under a mask. It reads less than a gather while requests are short."""

import torch

from dsa_indexer.hpu.attention.fused import HIDDEN
from dsa_indexer.latent_format import AttentionShape
from dsa_indexer.planning.rows import iota


def attend_paged(
    q: torch.Tensor,
    latents: torch.Tensor,
    blocks: torch.Tensor,
    owners: torch.Tensor,
    seen: torch.Tensor,
    shape: AttentionShape,
) -> torch.Tensor:
    """[requests, heads, latent], from absorbed queries. `seen` is [listed blocks, keys a block]."""
    requests, pages = q.shape[0], latents.unflatten(0, (-1, seen.shape[1]))
    rows = shape.widen(pages.index_select(0, blocks.clamp(0, pages.shape[0] - 1)).flatten(0, 1), q.dtype)
    rows, hidden = rows.unflatten(0, seen.shape), ~seen[:, None]
    owned, owners = owners == iota(requests, q)[:, None], owners.clamp(0, requests - 1)
    logits = torch.bmm(q.index_select(0, owners), rows.transpose(1, 2)).float().mul_(shape.scale)
    logits.masked_fill_(hidden, HIDDEN)
    peaks = logits.amax(2).expand(requests, -1, -1).masked_fill(~owned[..., None], HIDDEN).amax(1)
    weights = logits.sub_(peaks.index_select(0, owners)[..., None]).exp_().masked_fill_(hidden, 0)
    totals = torch.mm(owned.float(), weights.sum(2)).clamp(min=1)  # a request with any key has a weight of 1
    by_block = torch.bmm(weights.div_(totals.index_select(0, owners)[..., None]).to(q.dtype), rows)
    return torch.mm(owned.to(q.dtype), by_block.flatten(1)).view(q.shape)[..., : shape.latent_dim]


def paged_bytes(shape: AttentionShape, requests: int, listed: int, block_size: int, dtype: torch.dtype) -> int:
    """What `attend_paged` takes when no operator is fused, with latents that it must widen."""
    size = dtype.itemsize
    by_head = shape.width * size + block_size * (4 + size) + 4 * requests + 16
    each = block_size * (shape.width * (size + 1) + 2) + shape.num_heads * by_head + 8 * requests + 32
    return listed * each + 4 * requests * shape.num_heads * shape.width * size
