"""Layers that select among candidate blocks.

A row's candidate keys are scored side by side, selected from as any row is, and turned back into positions. Only its
last block can be partial, so column j is key j % size of entry j // size. Each row has keys of its own, so a program
holds one token.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from dsa_indexer.config import decode_tokens
from dsa_indexer.cuda.families.score_rows import store_scores
from dsa_indexer.cuda.pipeline import Operands, Pipeline, Space, from_row, pad_results, results_from_row
from dsa_indexer.cuda.scheduling import Launch
from dsa_indexer.cuda.target import Target
from dsa_indexer.cuda.triton.formats import unpack_scale
from dsa_indexer.cuda.triton.jit import bound, kernel, launching
from dsa_indexer.cuda.triton.scoring import (
    PROGRAMS_PER_MULTIPROCESSOR,
    cache_arguments,
    load_operand,
    scoring_constants,
    sum_heads,
)
from dsa_indexer.families.candidate_blocks import candidate_blocks
from dsa_indexer.intmath import ceil_div, pow2_ceil, round_up

LEAST_SPAN = 256  # keys, for which a program loads its query


class LaterLayers:
    KERNELS = 3

    def __init__(self, pipeline: Pipeline[Any], target: Target) -> None:
        self.config, self._pipeline = pipeline.config, pipeline
        self._blocks = blocks = candidate_blocks(self.config)
        self._for_bounds = functools.lru_cache(maxsize=1024)(pipeline.scheduler.for_bounds)
        self._programs = PROGRAMS_PER_MULTIPROCESSOR * target.multiprocessors
        rule = {"TOPK": self.config.topk, "SIZE": blocks.size}
        self._counting = {**rule, "MOST": blocks.most, "ENTRIES": pow2_ceil(blocks.most)}
        self._scoring = {**rule, **scoring_constants(self.config, target)}
        del self._scoring["TOKENS"]
        self._mapping = {**rule, "PLACES": pow2_ceil(self.config.topk)}

    def select(
        self,
        launches: Sequence[Launch],
        step: Operands,
        out: torch.Tensor,
        scores_out: torch.Tensor | None,
        candidates: torch.Tensor,
    ) -> None:
        unscored = self.config.topk if scores_out is None else 0
        with launching(self._pipeline.device):
            for launch, space, lists in self._counted_chunks(launches, step, candidates):
                own_out, own_scores = results_from_row(launch.first_row, out, scores_out)
                if launch.keys > unscored:
                    queries = self._pipeline.queries(launch, step, space)
                    for columns in launch.windows():
                        self._score(launch, step, queries, lists, columns, unscored, None)
                        space.keys.select(space.counts, columns.start, own_out, own_scores)
                else:
                    space.keys.select(space.counts, 0, own_out, own_scores)
                _position_kernel[(space.rows,)](*lists, own_out, *own_out.stride(), **self._mapping)
        pad_results(launches, out, scores_out)

    def scores(self, launches: Sequence[Launch], step: Operands, out: torch.Tensor, candidates: torch.Tensor) -> None:
        with launching(self._pipeline.device):
            for launch, space, lists in self._counted_chunks(launches, step, candidates):
                if launch.keys:
                    queries = self._pipeline.queries(launch, step, space)
                    self._score(launch, step, queries, lists, range(launch.keys), 0, from_row(launch.first_row, out))

    def _counted_chunks(
        self, launches: Sequence[Launch], step: Operands, candidates: torch.Tensor
    ) -> Iterator[tuple[Launch, Space, tuple[Any, ...]]]:
        """Cuts the step anew, since short rows make for fewer chunks. Each comes with its `counts` filled, and with
        the arguments that all the kernels begin with."""
        if not launches:
            return
        keys = min(max(launch.keys for launch in launches), self._blocks.keys)
        query_len = 1 if all(launch.only_decodes for launch in launches) else decode_tokens(self.config) + 1
        for launch in self._for_bounds(launches[-1].stop_row, keys, query_len):
            space, first = self._pipeline.space(launch), launch.first_row
            lists = from_row(first, step.visible), from_row(first, candidates), *candidates.stride()
            _count_kernel[(space.rows,)](*lists, space.counts, **self._counting)
            yield launch, space, lists

    def _score(
        self,
        launch: Launch,
        step: Operands,
        queries: tuple[torch.Tensor, torch.Tensor],
        lists: tuple[Any, ...],
        columns: range,
        unscored: int,
        by_position: torch.Tensor | None,
    ) -> None:
        """Into the chunk's scratch, unless `by_position` is given."""
        space = self._pipeline.space(launch)
        out, sample_start = (space.keys.scores, space.keys.sample_start) if by_position is None else (by_position, 0)
        share = ceil_div(len(columns), ceil_div(self._programs, space.rows))
        span = round_up(max(share, LEAST_SPAN), self._scoring["BLOCK"])
        _candidate_score_kernel[(space.rows, ceil_div(len(columns), span))](
            *lists,
            space.counts,
            *queries,
            from_row(launch.first_row, step.request_ids),
            *cache_arguments(step),
            out,
            out.stride(0),
            sample_start,
            int(by_position is not None),
            columns.start,
            columns.stop,
            unscored,
            span,
            **self._scoring,
        )


@kernel()
def _count_kernel(
    visible: tl.tensor,
    lists: tl.tensor,
    list_row_stride: tl.int64,
    list_column_stride: tl.int64,
    counts: tl.tensor,
    TOPK: tl.constexpr,
    SIZE: tl.constexpr,
    MOST: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    row, entry = tl.program_id(0).to(tl.int64), tl.arange(0, ENTRIES)
    seen = tl.load(visible + row)
    block = tl.load(lists + row * list_row_stride + entry * list_column_stride, entry < MOST, -1)
    keys = tl.where(block >= 0, tl.minimum(tl.maximum(seen - tl.minimum(block, seen) * SIZE, 0), SIZE), 0)
    # A list with repeats could claim more keys than the row's scratch holds.
    tl.store(counts + row, tl.where(seen > TOPK, tl.minimum(tl.sum(keys), seen), seen))


@triton.jit
def _position_of(
    column: tl.tensor, seen: tl.tensor, own_list: tl.tensor, stride: tl.tensor, TOPK: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """A visible one, whatever the list holds. A row within top-k ignores its list."""
    column = column.to(tl.uint32)
    listed = tl.load(own_list + (column // SIZE).to(tl.int64) * stride).to(tl.uint32) * SIZE + column % SIZE
    return tl.minimum(tl.where(seen > TOPK, listed, column), (seen - 1).to(tl.uint32))


@kernel("q", "keys", "key_page_stride", "scales", "scale_page_stride")
def _candidate_score_kernel(
    visible: tl.tensor,
    lists: tl.tensor,
    list_row_stride: tl.int64,
    list_column_stride: tl.int64,
    counts: tl.tensor,
    q: tl.tensor,
    weights: tl.tensor,
    request_ids: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.int64,
    keys: tl.tensor,
    key_page_stride: tl.int64,
    scales: tl.tensor,
    scale_page_stride: tl.int64,
    pages: tl.int32,
    out: tl.tensor,
    out_stride: tl.int64,
    sample_start: tl.int32,
    by_position: tl.int32,
    first_column: tl.int32,
    stop_column: tl.int32,
    unscored: tl.int32,
    span: tl.int32,
    TOPK: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    HEADS_PADDED: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    NATIVE: tl.constexpr,
    EXPONENT_BYTES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    count, seen, request = tl.load(counts + row), tl.load(visible + row), tl.load(request_ids + row)
    start = first_column + tl.program_id(1) * span
    end = tl.minimum(tl.minimum(count, stop_column), start + span)
    if count <= unscored or end <= start:
        return

    head, dim, lane = tl.arange(0, HEADS_PADDED), tl.arange(0, DIM_PADDED)[None, :], tl.arange(0, BLOCK)
    vector, real = row * HEADS + head, head < HEADS
    queries = load_operand(q, vector[:, None] * DIM + dim, real[:, None] & (dim < DIM), NATIVE)
    weight = tl.load(weights + vector, real, 0.0)
    own_list, table_row = lists + row * list_row_stride, block_table + request.to(tl.int64) * table_width
    out += row * out_stride

    next_position = _position_of(tl.minimum(start + lane, end - 1), seen, own_list, list_column_stride, TOPK, SIZE)
    next_page = tl.load(table_row + next_position // PAGE)
    for first in range(bound(start), bound(end), BLOCK):
        # Looked up a round early, the pages let the compiler prefetch keys.
        position, page = next_position, tl.minimum(tl.maximum(next_page, 0), pages - 1).to(tl.int64)
        column = first + lane
        next_position = _position_of(
            tl.minimum(column + BLOCK, end - 1), seen, own_list, list_column_stride, TOPK, SIZE
        )
        next_page = tl.load(table_row + next_position // PAGE)
        offset = (position % PAGE).to(tl.int32)
        place = page * key_page_stride + offset * DIM
        score = tl.reshape(sum_heads(keys, place, queries, weight, real, HEADS, HEADS_PADDED, DIM, NATIVE), (BLOCK,))
        if scales is not None:
            score *= unpack_scale(tl.load(scales + page * scale_page_stride + offset), EXPONENT_BYTES)
        target = tl.where(by_position != 0, position.to(tl.int32), column - first_column)
        store_scores(out, sample_start, target, score, column < end)


@kernel()
def _position_kernel(
    visible: tl.tensor,
    lists: tl.tensor,
    list_row_stride: tl.int64,
    list_column_stride: tl.int64,
    out: tl.tensor,
    out_row_stride: tl.int64,
    out_column_stride: tl.int64,
    TOPK: tl.constexpr,
    SIZE: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    row, place = tl.program_id(0).to(tl.int64), tl.arange(0, PLACES)
    own = out + row * out_row_stride + place * out_column_stride
    column, seen = tl.load(own, place < TOPK, -1), tl.load(visible + row)
    position = _position_of(tl.maximum(column, 0), seen, lists + row * list_row_stride, list_column_stride, TOPK, SIZE)
    tl.debug_barrier()
    tl.store(own, position.to(tl.int32), column >= 0)
