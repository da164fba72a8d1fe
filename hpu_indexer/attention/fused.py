"""A prefill through the device's fused attention, over keys and values expanded from all of a request's latents."""

import math
from typing import NamedTuple

import torch

from dsa_indexer.hpu.attention import masks
from dsa_indexer.intmath import ceil_div
from dsa_indexer.latent_format import LayerShape
from dsa_indexer.planning.rows import iota, joined
from dsa_indexer.platforms import Platform

HIDDEN = -1e30  # finite, since a row with nothing to see would otherwise be NaN
MOST_ROWS = 2048  # in a tile, which reads no key beyond its last row's
LEAST_ROWS = 16
MOST_TILES = 64  # they make one graph


class Tiling(NamedTuple):
    requests: int
    heads: int
    rows: int


def choose_tiling(shape: LayerShape, requests: int, width: int, keys: int, budget: int) -> Tiling | None:
    """The largest tiles within the budget, if few enough of them cover the step."""
    size, widest = shape.dtype.itemsize, max(shape.nope_dim + shape.rope_dim, shape.value_dim)
    whole = Tiling(requests, shape.num_heads, width)
    tile = whole._replace(rows=ceil_div(width, ceil_div(width, MOST_ROWS)))
    while math.prod(map(ceil_div, whole, tile)) <= MOST_TILES:
        by_head = tile.heads * (3 * keys + 4 * tile.rows) * widest * size
        by_row = tile.rows * keys * max(6, 2 + size)  # a bit as int32 and bool, and then as bool and bias
        if tile.requests * (2 * keys * shape.absorbed.width * size + by_head + by_row) <= budget:
            return tile
        if tile.requests > 1:
            tile = tile._replace(requests=ceil_div(tile.requests, 2))
        elif tile.heads > 1 and (by_head > by_row or tile.rows <= LEAST_ROWS):
            tile = tile._replace(heads=ceil_div(tile.heads, 2))
        elif tile.rows > LEAST_ROWS:
            tile = tile._replace(rows=ceil_div(tile.rows, 2))
        else:
            break
    return None


class Visibility(NamedTuple):
    """Which keys each row attends: those in `words` if there are any, and otherwise all up to its own."""

    context_lens: torch.Tensor  # int32 [requests]
    chunk_lens: torch.Tensor  # int32 [requests]; further rows are padding
    words: torch.Tensor | None  # [requests, width, words]

    def of_requests(self, some: slice) -> "Visibility":
        words = None if self.words is None else self.words[some]
        return Visibility(self.context_lens[some], self.chunk_lens[some], words)

    def bias(self, first: int, stop: int, keys: int, dtype: torch.dtype) -> torch.Tensor:
        if self.words is None:
            own = self.context_lens[:, None] + (iota(stop - first, self.chunk_lens) + first)
            seen = iota(keys, own) <= own[..., None]
        else:
            seen = masks.unpack(self.words[:, first:stop], keys)
        return torch.full(seen.shape, HIDDEN, dtype=dtype, device=seen.device).masked_fill_(seen, 0)[:, None]

    def empty_rows(self, width: int) -> torch.Tensor:
        if self.words is None:
            return iota(width, self.chunk_lens) >= self.chunk_lens[:, None]
        return self.words.amax(2) == 0


def attend_fused(
    q: torch.Tensor,
    latents: torch.Tensor,
    w_uk: torch.Tensor,
    w_uv: torch.Tensor,
    block_table: torch.Tensor,
    visibility: Visibility,
    *,
    shape: LayerShape,
    tiling: Tiling,
    block_size: int,
    context: int,
    keys: int,
    platform: Platform,
) -> torch.Tensor:
    """[tokens, heads * value]. No request has more than `context` tokens before its rows, or `keys` in all."""
    q = q.unflatten(0, (block_table.shape[0], -1))
    pages, width = latents.unflatten(0, (-1, block_size)), q.shape[1]
    blocks = block_table[:, : ceil_div(keys, block_size)].clamp(0, pages.shape[0] - 1)
    causal = visibility.words is None and not context and keys == width == tiling.rows

    def attend_heads(requests: slice, rows: torch.Tensor, heads: slice) -> torch.Tensor:
        k, v = expand_latents(rows, w_uk[heads], w_uv[heads])
        parts = []
        for first in range(0, width, tiling.rows):
            stop = min(first + tiling.rows, width)
            reach = min(context + stop, keys)
            bias = None if causal else visibility.of_requests(requests).bias(first, stop, reach, q.dtype)
            some_q, some_k, some_v = q[requests, first:stop, heads], k[:, :reach], v[:, :reach]
            operands = some_q.transpose(1, 2), some_k.transpose(1, 2), some_v.transpose(1, 2)
            parts.append(platform.fused_attention(*operands, bias, shape.scale, causal).transpose(1, 2))
            del bias  # before the next is made
        return joined(parts, 1)

    def attend_requests(requests: slice) -> torch.Tensor:
        some = blocks[requests]
        rows = shape.absorbed.widen(pages.index_select(0, some.reshape(-1)).flatten(0, 1), q.dtype)
        rows = rows.unflatten(0, (some.shape[0], -1))
        return joined([attend_heads(requests, rows, heads) for heads in _cuts(shape.num_heads, tiling.heads)], 2)

    out = joined([attend_requests(requests) for requests in _cuts(q.shape[0], tiling.requests)])
    return out.masked_fill(visibility.empty_rows(width)[..., None, None], 0).flatten(2).flatten(0, 1).contiguous()


def expand_latents(rows: torch.Tensor, w_uk: torch.Tensor, w_uv: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Keys and values, [requests, keys, heads, size], from latents [requests, keys, latent + rope]."""
    heads, _, latent_dim = w_uk.shape
    latents, by_head = rows.flatten(0, 1)[:, :latent_dim], (*rows.shape[:2], heads, -1)
    nope = torch.mm(latents, w_uk.flatten(0, 1).T).view(by_head)
    keys = torch.cat((nope, rows[:, :, None, latent_dim:].expand(by_head)), 3)
    return keys, torch.mm(latents, w_uv.transpose(0, 1).flatten(1)).view(by_head)


def _cuts(total: int, step: int) -> list[slice]:
    return [slice(first, first + step) for first in range(0, total, step)]
