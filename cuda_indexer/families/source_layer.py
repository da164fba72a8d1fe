"""The source of candidate blocks: beside its own selection, a second one ranks each block's best score."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from dsa_indexer.cuda.families.score_rows import store_scores
from dsa_indexer.cuda.pipeline import Operands, Pipeline, from_row, pad_results, results_from_row
from dsa_indexer.cuda.scheduling import Launch
from dsa_indexer.cuda.triton.jit import kernel, launching
from dsa_indexer.families.candidate_blocks import candidate_blocks
from dsa_indexer.intmath import ceil_div

KEYS_PER_PROGRAM = 4096


class SourceLayer:
    KERNELS = 1

    def __init__(self, pipeline: Pipeline[Any]) -> None:
        self.config, self._pipeline = pipeline.config, pipeline
        self._size, self._most = candidate_blocks(pipeline.config)

    def select(
        self,
        launches: Sequence[Launch],
        step: Operands,
        out: torch.Tensor,
        scores_out: torch.Tensor | None,
        candidates_out: torch.Tensor,
    ) -> None:
        # A row within top-k has room for all its blocks, so its list needs no scores either.
        pipeline, unscored = self._pipeline, self.config.topk if scores_out is None else 0
        with launching(pipeline.device):
            for launch, space, keys in pipeline.score_windows(launches, step, unscored):
                assert space.blocks is not None
                visible, lists = from_row(launch.first_row, step.visible), from_row(launch.first_row, candidates_out)
                space.keys.select(visible, keys.start, *results_from_row(launch.first_row, out, scores_out))
                pooled = len(keys) if launch.keys > self._size * self._most else 1
                _pool_kernel[(space.rows, ceil_div(pooled, KEYS_PER_PROGRAM))](
                    visible,
                    space.keys.scores,
                    space.keys.scores.stride(0) // 4,
                    keys.start,
                    keys.stop,
                    space.blocks.scores,
                    space.blocks.scores.stride(0),
                    space.blocks.sample_start,
                    space.counts,
                    lists,
                    *lists.stride(),
                    SIZE=self._size,
                    MOST=self._most,
                    KEYS=KEYS_PER_PROGRAM,
                )
                if pipeline.ranked_blocks:
                    space.blocks.select(space.counts, keys.start // self._size, lists, None)
        pad_results(launches, out, scores_out)
        pad_results(launches, candidates_out, None)


@kernel("scores")
def _pool_kernel(
    visible: tl.tensor,
    scores: tl.tensor,
    stride_in_fours: tl.int64,  # which tells the compiler that loads can be 16 bytes wide
    first_key: tl.int32,
    stop_key: tl.int32,
    maxima: tl.tensor,
    maxima_stride: tl.int64,
    sample_start: tl.int32,
    counts: tl.tensor,
    lists: tl.tensor,
    list_row_stride: tl.int64,
    list_column_stride: tl.int64,
    SIZE: tl.constexpr,
    MOST: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A full list ends with the newest block, and the others compete for the places before it."""
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    seen = tl.load(visible + row)
    blocks = tl.cdiv(seen, SIZE)
    if part == 0:
        full = blocks >= MOST
        tl.store(counts + row, tl.where(full, blocks - 1, blocks))
        tl.store(lists + row * list_row_stride + (MOST - 1) * list_column_stride, tl.where(full, blocks - 1, -1))
    count = tl.minimum(seen, stop_key) - first_key
    if blocks > MOST and count > part * KEYS:
        block = part * (KEYS // SIZE) + tl.arange(0, KEYS // SIZE)
        column = block[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
        values = tl.load(scores + row * stride_in_fours * 4 + column, column < (count + 3) // 4 * 4, 0.0)
        best = tl.max(tl.where((column < count) & (values == values), values, float("-inf")), 1)
        store_scores(maxima + row * maxima_stride, sample_start, block, best, block * SIZE < count)
