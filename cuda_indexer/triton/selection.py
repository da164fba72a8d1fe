"""Exact top-k of rows of any length.

A program takes one segment of a row. If that exceeds a tile, it ranks the maxima of groups of adjacent keys first:
the best k keys lie in the k best groups, whose members fill one tile again. A row of several segments, or scored in
several windows, leaves each one's best as a list, and a second kernel ranks those lists together.
"""

from functools import partial

import torch
import triton
import triton.language as tl

from dsa_indexer.cuda.pipeline import Ranking
from dsa_indexer.cuda.scheduling import ranking_bytes
from dsa_indexer.cuda.triton.flags import write_columns
from dsa_indexer.cuda.triton.jit import bound, dependent_launch, follow, kernel
from dsa_indexer.cuda.triton.ranking import keep_best
from dsa_indexer.cuda.triton.tiles import ends, tile_fours
from dsa_indexer.cuda.triton.tiling import TILES, Selector, spreads
from dsa_indexer.intmath import ceil_div

SCORES_PER_WARP = 1024
MOST_REGISTERS = 128
SPREAD_STEP = 2048  # scores, for one program of the maxima kernel


class TritonRanking(Ranking):
    def __init__(
        self, selector: Selector, memory: torch.Tensor, rows: int, keys: int, window: int, dependent: bool = False
    ) -> None:
        sizes = [rows * size // 4 for size in ranking_bytes(selector, keys, window)]
        scores, self._segment_space, list_space = memory.view(torch.int32).split_with_sizes(sizes)
        self._stride, self._window = sizes[0] // rows, window
        self.scores = scores.view(torch.float32).view(rows, self._stride)
        (tile, segments), lists, depth = selector.tiling(window), selector.lists(keys, window), selector.depth
        group = selector.segment_keys(tile) // tile
        self._layout = selector.topk, self._segment_space, list_space, segments, lists
        self._segment_sizes = selector.segment_keys(tile), selector.segment_words(window)
        self._maxima = self._merge = None
        both = {"GROUP": group, **dependent_launch(dependent)}
        if spreads(window, tile, rows * segments):
            grid = rows, segments, ceil_div(min(window, tile * group), SPREAD_STEP)
            self._maxima = partial(
                _maxima_kernel.with_constants(TILE=tile, DEPTH=depth, STEP=SPREAD_STEP, **both), grid
            )
        self._segments = partial(_segment_kernel.with_constants(**_constants(tile, depth), **both), (rows, segments))
        if lists:
            self._merge = partial(_merge_kernel.with_constants(**_constants(TILES[-1], depth)), (rows,))

    def select(
        self,
        visible: torch.Tensor,
        first_key: int,
        out: torch.Tensor,
        scores_out: torch.Tensor | None,
        visible_is_new: bool = True,
    ) -> None:
        scores, stop_key, is_new = self.scores, first_key + self._window, int(visible_is_new)
        # An argument and not a constant, so that asking for scores compiles nothing.
        for_scores = (0, scores, 0, 0) if scores_out is None else (1, scores_out, *scores_out.stride())
        shared = (visible, first_key, stop_key, *self._layout, out, *out.stride(), *for_scores)
        if self._maxima:
            self._maxima(scores, self._stride, is_new, visible, first_key, stop_key, self._segment_space)
        self._segments(scores, self._stride, 1 if self._maxima else 0, is_new, *shared)
        if self._merge:
            self._merge(*self._segment_sizes, *shared)


def _constants(tile: int, depth: int) -> dict[str, int]:
    return {"TILE": tile, "DEPTH": depth, "num_warps": tile // SCORES_PER_WARP, "maxnreg": MOST_REGISTERS}


@triton.jit
def _load_and_follow(place: tl.tensor, is_new: tl.tensor, DEPENDENT: tl.constexpr) -> tl.tensor:
    """What a scorer has already waited for can be read while the kernel ahead still runs."""
    if is_new != 0:
        follow(DEPENDENT)
    value = tl.load(place)
    follow(DEPENDENT)
    return value


@triton.jit
def _load_fours(scores: tl.tensor, four: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Of the first `count` scores, with NaN past them. The mask is rounded up so that loads stay 16 bytes wide."""
    own = tl.arange(0, 4)[None, :]
    values = tl.load(scores + 4 * four + own, 4 * four < count, float("nan"))
    if count % 4 != 0:
        values = tl.where(own < count - 4 * four, values, float("nan"))
    return values


@triton.jit
def _member_fours(
    groups: tl.tensor, listed: tl.tensor, by_list: tl.tensor, TILE: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """What a tile is loaded from: the `listed` groups if it goes `by_list`, and otherwise the first scores."""
    four = tile_fours(TILE)
    if GROUP > 1:
        rank = four // (GROUP // 4)
        group = tl.load(groups + rank, rank < tl.where(by_list, listed, 0), tl.where(by_list, TILE, rank))
        four = group * (GROUP // 4) + four % (GROUP // 4)
    return four


@triton.jit
def _write_maxima(
    scores: tl.tensor, count: tl.tensor, maxima: tl.tensor, step: tl.tensor, STEP: tl.constexpr, GROUP: tl.constexpr
) -> None:
    """Of the `step`-th STEP scores. `tl.max` passes over NaN, so only a wholly empty group is NaN."""
    values = _load_fours(scores + step * STEP, tl.arange(0, STEP // 4)[:, None], count - step * STEP)
    best = tl.max(tl.reshape(values, (STEP // GROUP, GROUP)), 1)
    tl.store(maxima + step * (STEP // GROUP) + tl.arange(0, STEP // GROUP), best)


@kernel("scores", "score_stride", "segment_space")
def _maxima_kernel(
    scores: tl.tensor,
    score_stride: tl.int64,
    visible_is_new: tl.int32,
    visible: tl.tensor,
    first_key: tl.int32,
    stop_key: tl.int32,
    segment_space: tl.tensor,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Spreads the reading of a few long rows over the whole GPU."""
    if DEPENDENT:  # the next kernel has only a few programs, and is slow to start
        tl.extra.cuda.gdc_launch_dependents()
    row, segment, step = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    seen = _load_and_follow(visible + row, visible_is_new, DEPENDENT)
    count = tl.minimum(seen, stop_key) - first_key - segment * (TILE * GROUP)
    if count > TILE and count > step * STEP:
        space = segment_space + (row * tl.num_programs(1) + segment) * (TILE + 2 * DEPTH)
        maxima = (space + 2 * DEPTH).to(tl.pointer_type(tl.float32))
        _write_maxima(scores + row * score_stride + segment * (TILE * GROUP), count, maxima, step, STEP, GROUP)


@triton.jit
def _write_row(out: tl.tensor, stride: tl.tensor, positions: tl.tensor, count: tl.tensor, topk: tl.tensor) -> None:
    rank = tl.arange(0, positions.numel)
    tl.store(out + rank.to(tl.int64) * stride, tl.where(rank < count, positions, -1), rank < topk)


@triton.jit
def _write_scores(out: tl.tensor, stride: tl.tensor, scores: tl.tensor, count: tl.tensor, topk: tl.tensor) -> None:
    rank = tl.arange(0, scores.numel)
    tl.store(out + rank.to(tl.int64) * stride, tl.where(rank < count, scores, float("-inf")), rank < topk)


@triton.jit
def _write_list(
    row_lists: tl.tensor, lists: tl.tensor, index: tl.tensor, scores: tl.tensor, positions: tl.tensor
) -> None:
    """A row's lists are all their scores, then all their positions."""
    DEPTH: tl.constexpr = positions.numel
    place = row_lists + index * DEPTH + tl.arange(0, DEPTH)
    tl.store(place, scores.to(tl.int32, bitcast=True))
    tl.store(place + lists * DEPTH, positions)


@kernel("scores", "score_stride", "segment_space", "list_space")
def _segment_kernel(
    scores: tl.tensor,
    score_stride: tl.int64,
    has_maxima: tl.int32,
    visible_is_new: tl.int32,
    visible: tl.tensor,
    first_key: tl.int32,
    stop_key: tl.int32,
    topk: tl.int32,
    segment_space: tl.tensor,
    list_space: tl.tensor,
    segments: tl.int32,
    lists: tl.int32,
    out: tl.tensor,
    out_row_stride: tl.int64,
    out_column_stride: tl.int64,
    with_scores: tl.int32,
    scores_out: tl.tensor,
    scores_out_row_stride: tl.int64,
    scores_out_column_stride: tl.int64,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    row, segment = tl.program_id(0).to(tl.int64), tl.program_id(1)
    seen = _load_and_follow(visible + row, visible_is_new, DEPENDENT)
    start = first_key + segment * (TILE * GROUP)
    count = tl.minimum(tl.minimum(seen, stop_key) - start, TILE * GROUP)
    rank = tl.arange(0, DEPTH)
    out += row * out_row_stride
    scores_out += row * scores_out_row_stride
    scores += row * score_stride + segment * (TILE * GROUP)
    if seen <= topk:
        if start == 0:
            _write_row(out, out_column_stride, rank, seen, topk)
        if with_scores != 0 and segment == 0:  # a window at a time; the first also pads the row
            in_window = (rank >= first_key) & (rank < first_key + count)
            own = tl.load(scores + (rank - first_key), in_window, float("-inf"))
            stop = tl.where(first_key == 0, topk, tl.minimum(first_key + count, topk))
            written = (rank >= first_key) & (rank < stop)
            tl.store(scores_out + rank.to(tl.int64) * scores_out_column_stride, own, written)
        return
    if count <= 0:
        return

    columns = segment_space + (row * segments + segment) * (TILE + 2 * DEPTH)
    groups = columns + DEPTH
    maxima = (groups + DEPTH).to(tl.pointer_type(tl.float32))
    grouped = (count > TILE) & (GROUP > 1)
    in_place = (count == seen) & ~grouped & (with_scores == 0) & (out_column_stride == 1)
    columns = tl.where(in_place, out, columns)
    if grouped and has_maxima == 0:
        for step in range(bound(tl.cdiv(count, 2 * TILE))):  # as many loads in flight as the registers allow
            _write_maxima(scores, count, maxima, step, 2 * TILE, GROUP)
        tl.debug_barrier()
    # Some groups hold several of the best scores, so that somewhat fewer than k groups nearly always hold them all.
    # Such a number is found much sooner than k. If too few members reach the groups' floor, it starts again with k.
    slack = tl.maximum(topk * topk * (GROUP - 1) // count * 3 // 8 - 12, 0)
    # Groups and then their members go through one copy of the code: in decode, fetching it is much of the time.
    on_groups, kept, floor, most, finished = grouped, 0, 0.0, 0.0, count < 0
    while not finished:
        on_members = grouped & ~on_groups
        size = tl.where(on_groups, tl.cdiv(count, GROUP), tl.where(on_members, kept * GROUP, count))
        source, stored = tl.where(on_groups, maxima, scores), tl.where(on_groups, size, count)
        values = _load_fours(source, _member_fours(groups, kept, on_members, TILE, GROUP), stored)
        if ~on_members | ((kept < topk) & (slack == 0)):  # otherwise the groups' floor and their best hold
            floor, most = ends(values)
        flags, kept, floor = keep_best(values, size, topk, tl.where(on_groups, slack, 0), floor, most)
        write_columns(flags, tl.where(on_groups, groups, columns), DEPTH)
        too_few = on_members & (kept < topk) & (slack > 0)
        finished = ~on_groups & ~too_few
        on_groups, slack = too_few, tl.where(too_few, 0, slack)

    if in_place:
        tl.store(out + rank, -1, (rank >= kept) & (rank < topk))
        return
    best = tl.load(columns + rank, rank < kept, 0)
    if grouped:
        best = tl.load(groups + best // GROUP, rank < kept, 0) * GROUP + best % GROUP
    if count == seen:
        _write_row(out, out_column_stride, best, kept, topk)
        if with_scores != 0:
            _write_scores(scores_out, scores_out_column_stride, tl.load(scores + best, rank < kept), kept, topk)
    else:
        best_scores = tl.load(scores + best, rank < kept, float("nan"))
        index = segment + (first_key > 0).to(tl.int32)
        _write_list(list_space + row * lists * (2 * DEPTH), lists, index, best_scores, start + best)


@kernel("segment_space", "list_space")
def _merge_kernel(
    segment_keys: tl.int32,
    segment_words: tl.int32,
    visible: tl.tensor,
    first_key: tl.int32,
    stop_key: tl.int32,
    topk: tl.int32,
    segment_space: tl.tensor,
    list_space: tl.tensor,
    segments: tl.int32,
    lists: tl.int32,
    out: tl.tensor,
    out_row_stride: tl.int64,
    out_column_stride: tl.int64,
    with_scores: tl.int32,
    scores_out: tl.tensor,
    scores_out_row_stride: tl.int64,
    scores_out_column_stride: tl.int64,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Ranks a row's lists together: into `out` after its last window, else into list 0 for the next."""
    row = tl.program_id(0).to(tl.int64)
    seen = tl.load(visible + row)
    finished_already = (seen <= topk) | (seen <= first_key) | (seen <= tl.minimum(segment_keys, stop_key - first_key))
    if finished_already:
        return
    filled = tl.cdiv(tl.minimum(seen, stop_key) - first_key, segment_keys) + (first_key > 0).to(tl.int32)
    row_lists = list_space + row * lists * (2 * DEPTH)
    list_scores = row_lists.to(tl.pointer_type(tl.float32))
    columns = segment_space + row * segment_words
    values = _load_fours(list_scores, tile_fours(TILE), filled * DEPTH)
    floor, most = ends(values)
    flags, kept, _ = keep_best(values, filled * topk, topk, topk * 0, floor, most)
    write_columns(flags, columns, DEPTH)

    rank = tl.arange(0, DEPTH)
    best = tl.load(columns + rank, rank < kept, 0)
    positions = tl.load(row_lists + lists * DEPTH + best)
    if seen <= stop_key:
        _write_row(out + row * out_row_stride, out_column_stride, positions, kept, topk)
        if with_scores != 0:
            own = tl.load(list_scores + best, rank < kept)
            _write_scores(scores_out + row * scores_out_row_stride, scores_out_column_stride, own, kept, topk)
    else:
        best_scores = tl.load(list_scores + best, rank < kept, float("nan"))
        tl.debug_barrier()  # list 0 is among those just read
        _write_list(row_lists, lists, 0, best_scores, positions)
