"""The static-shape programs: pure functions of one tile's tensors, with their constants as keywords.

None sees the cache or a caller's tensor, so its graph depends on neither the cache's size nor anyone's strides.
"""

import torch

from dsa_indexer.hpu.indexer import selection
from dsa_indexer.hpu.indexer.numerics import Numerics
from dsa_indexer.hpu.runner import Tensors
from dsa_indexer.planning.rows import floor_div, iota, take


def quantize_keys(k: torch.Tensor, *, numerics: Numerics) -> Tensors:
    return numerics.quantize(k)


def quantize_queries(q: torch.Tensor, weights: torch.Tensor, *, numerics: Numerics) -> Tensors:
    return numerics.quantize_queries(q, weights)


def open_tile(tile_table: torch.Tensor, cursor: torch.Tensor, *, requests: int, rows: int, topk: int) -> Tensors:
    """Reads the next tile off the tile table, whose lines are (first token, tokens, request).

    Returns each place's token, the place whose result it takes, each line's request, the cursor moved on, and an
    empty selection. A spare place repeats a real one, so that writing the whole tile back changes no other row.
    """
    lines = tile_table.index_select(0, cursor + iota(requests, tile_table))
    offset = iota(rows, tile_table)[None, :]
    real = (offset < lines[:, 1:2]).view(-1)
    place = iota(requests * rows, tile_table)
    source = torch.where(real, place, torch.where(real, place, 0).amax(0, keepdim=True))
    tokens = take(lines[:, 0:1] + offset, source)
    return tokens, source, lines[:, 2:3].clone(), cursor + requests, *empty_selection(cursor, requests * rows, topk)


def empty_selection(like: torch.Tensor, rows: int, topk: int) -> Tensors:
    """The best scores and their positions before any span, and that span's first key."""
    best_scores = torch.full((rows, topk), -torch.inf, dtype=torch.float32, device=like.device)
    best_positions = torch.full((rows, topk), selection.EMPTY, dtype=torch.int32, device=like.device)
    return best_scores, best_positions, best_positions.new_zeros(1)


def score_span(q: torch.Tensor, weights: torch.Tensor, *pages: torch.Tensor, numerics: Numerics, piece: int) -> Tensors:
    return (numerics.score(q, weights, piece, *pages).flatten(0, 1),)


def select_span(
    best_scores: torch.Tensor,
    best_positions: torch.Tensor,
    first_key: torch.Tensor,
    visible: torch.Tensor,
    scores: torch.Tensor,
    forced: selection.Forced = selection.UNFORCED,
) -> Tensors:
    """Merges a span's scores into the selection so far."""
    best = selection.merged(selection.Keys(best_scores, best_positions), scores, first_key, visible[:, None], forced)
    return *best, first_key + scores.shape[1]


def sweep_span(
    best_scores: torch.Tensor,
    best_positions: torch.Tensor,
    first_key: torch.Tensor,
    visible: torch.Tensor,
    *operands: torch.Tensor,
    numerics: Numerics,
    piece: int,
    forced: selection.Forced = selection.UNFORCED,
) -> Tensors:
    """Both of the above as one graph, whose scores are then a temporary and not an output that it keeps."""
    (scores,) = score_span(*operands, numerics=numerics, piece=piece)
    return select_span(best_scores, best_positions, first_key, visible, scores, forced)


def close_tile(best_positions: torch.Tensor) -> Tensors:
    return (best_positions.masked_fill(best_positions >= selection.EMPTY, -1),)


def physical_slots(
    indices: torch.Tensor,
    request_ids: torch.Tensor,
    block_table: torch.Tensor,
    table_blocks: torch.Tensor,
    block_stride: torch.Tensor,
    *,
    page_keys: int,
) -> Tensors:
    columns = floor_div(indices, page_keys)
    valid = (indices >= 0) & (columns < table_blocks) & (request_ids >= 0)[:, None]
    blocks = take(block_table, torch.where(valid, request_ids[:, None] * block_table.shape[1] + columns, 0))
    return (torch.where(valid & (blocks >= 0), blocks * block_stride + (indices - columns * page_keys), -1),)
