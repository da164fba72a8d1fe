"""The programs of candidate blocks: the source layer's, and then those of later layers.

A later layer ranks a row's *candidate keys*: the visible keys of its listed blocks, numbered from 0 in order of
position. So the usual selection serves it, with their count in place of the visible keys.
"""

import torch

from dsa_indexer.families.candidate_blocks import CandidateBlocks
from dsa_indexer.hpu.indexer import programs, selection
from dsa_indexer.hpu.indexer.numerics import Numerics
from dsa_indexer.hpu.indexer.selection import EMPTY, Forced, Keys
from dsa_indexer.hpu.runner import Tensors
from dsa_indexer.planning.rows import floor_div, iota

NEWEST = Forced(recent=1)


def open_blocks(visible: torch.Tensor, *, blocks: CandidateBlocks) -> Tensors:
    """An empty selection of blocks."""
    return programs.empty_selection(visible, visible.shape[0], blocks.most)[:2]


def sweep_span_and_blocks(
    block_scores: torch.Tensor,
    best_blocks: torch.Tensor,
    best_scores: torch.Tensor,
    best_positions: torch.Tensor,
    first_key: torch.Tensor,
    visible: torch.Tensor,
    *operands: torch.Tensor,
    numerics: Numerics,
    piece: int,
    blocks: CandidateBlocks,
) -> Tensors:
    (scores,) = programs.score_span(*operands, numerics=numerics, piece=piece)
    state = block_scores, best_blocks, best_scores, best_positions, first_key
    return select_span_and_blocks(*state, visible, scores, blocks)


def select_span_and_blocks(
    block_scores: torch.Tensor,
    best_blocks: torch.Tensor,
    best_scores: torch.Tensor,
    best_positions: torch.Tensor,
    first_key: torch.Tensor,
    visible: torch.Tensor,
    scores: torch.Tensor,
    blocks: CandidateBlocks,
) -> Tensors:
    """Merges a span's scores into the selections of blocks and of keys so far."""
    keys = programs.select_span(best_scores, best_positions, first_key, visible, scores)
    # Hidden keys need no mask: the only visible block that has any is the newest, which is in whatever it scores.
    maxima = scores.masked_fill(scores != scores, -torch.inf).view(scores.shape[0], -1, blocks.size).amax(2)
    first_block, seen = floor_div(first_key, blocks.size), blocks.seen(visible)[:, None]
    return *selection.merged(Keys(block_scores, best_blocks), maxima, first_block, seen, NEWEST), *keys


def open_lists(candidates: torch.Tensor, visible: torch.Tensor, *, blocks: CandidateBlocks, topk: int) -> Tensors:
    """Each row's blocks, with one beyond every row's end in place of any it cannot see; and its candidate keys."""
    visible = visible[:, None]
    lists = torch.where(visible > topk, candidates, iota(blocks.most, candidates)).contiguous()
    lists = lists.masked_fill_((lists < 0) | (lists >= blocks.seen(visible)), EMPTY // blocks.size)
    return lists, (visible - lists * blocks.size).clamp_(0, blocks.size).sum(1, dtype=torch.int32)


def sweep_span_among(
    best_scores: torch.Tensor,
    best_positions: torch.Tensor,
    first_key: torch.Tensor,
    counts: torch.Tensor,
    lists: torch.Tensor,
    *operands: torch.Tensor,
    numerics: Numerics,
    piece: int,
    blocks: CandidateBlocks,
) -> Tensors:
    """Scores a whole span, and merges its candidate keys alone. In an ascending list, their blocks are adjacent."""
    (scores,) = programs.score_span(*operands, numerics=numerics, piece=piece)
    span, first_block = scores.shape[1], floor_div(first_key, blocks.size)
    start = (lists < first_block).sum(1, True, dtype=torch.int32)
    stop = (lists < first_block + span // blocks.size).sum(1, True, dtype=torch.int32)
    own = selection.members(lists, start + iota(min(span // blocks.size, blocks.most), lists), 1)
    scores = selection.members(scores, own.sub_(first_block).clamp_(min=0), blocks.size)
    so_far = torch.minimum(counts[:, None], stop * blocks.size)
    return *selection.merged(Keys(best_scores, best_positions), scores, start * blocks.size, so_far), first_key + span


def close_among(
    numbers: torch.Tensor, lists: torch.Tensor, visible: torch.Tensor, *, blocks: CandidateBlocks
) -> Tensors:
    """The positions of the candidate keys with these numbers. A list that is out of order may name hidden ones."""
    entries = floor_div(numbers, blocks.size)
    positions = (selection.members(lists, entries, 1) - entries).mul_(blocks.size).add_(numbers)
    return (positions.masked_fill_((entries >= blocks.most) | (positions >= visible[:, None]), -1),)
