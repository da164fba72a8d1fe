"""First and recent keys. No score outranks +inf, so they are kept out of selection and spliced into its result."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from dsa_indexer.cuda.families.score_rows import store_scores
from dsa_indexer.cuda.pipeline import Operands, Pipeline, from_row, pad_results, results_from_row
from dsa_indexer.cuda.scheduling import Launch
from dsa_indexer.cuda.triton.jit import kernel, launching
from dsa_indexer.intmath import pow2_ceil


class ForcedKeys:
    KERNELS = 2

    def __init__(self, pipeline: Pipeline[Any]) -> None:
        self.config = config = pipeline.config
        self._pipeline = pipeline
        self._constants = {
            "TOPK": config.topk,
            "FIRST": config.first_keys,
            "RECENT": config.recent_keys,
            "PLACES": pow2_ceil(config.topk),
            "num_warps": 8,
        }

    def select(
        self, launches: Sequence[Launch], step: Operands, out: torch.Tensor, scores_out: torch.Tensor | None
    ) -> None:
        pipeline, with_scores = self._pipeline, int(scores_out is not None)
        with launching(pipeline.device):
            for launch, space, keys in pipeline.score_windows(launches, step, 0 if with_scores else self.config.topk):
                ranking, visible = space.keys, from_row(launch.first_row, step.visible)
                own_out, own_scores = results_from_row(launch.first_row, out, scores_out)
                _withdraw_kernel[(space.rows,)](
                    visible,
                    ranking.scores,
                    ranking.scores.stride(0),
                    ranking.sample_start,
                    keys.start,
                    keys.stop,
                    with_scores,
                    space.aside,
                    space.counts,
                    **self._constants,
                )
                if pipeline.ranked_keys:
                    ranking.select(space.counts, keys.start, own_out, own_scores)
                if keys.stop == launch.keys:
                    for_scores = (space.aside, 0, 0) if own_scores is None else (own_scores, *own_scores.stride())
                    _splice_kernel[(space.rows,)](
                        visible, own_out, *own_out.stride(), with_scores, space.aside, *for_scores, **self._constants
                    )
        pad_results(launches, out, scores_out)


@kernel()
def _withdraw_kernel(
    visible: tl.tensor,
    scores: tl.tensor,
    score_stride: tl.int64,
    sample_start: tl.int32,
    first_key: tl.int32,
    stop_key: tl.int32,
    with_scores: tl.int32,
    aside: tl.tensor,
    counts: tl.tensor,
    TOPK: tl.constexpr,
    FIRST: tl.constexpr,
    RECENT: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    """The first keys become NaN, and the count stops before the recent ones. In a row within top-k, none compete."""
    row, place = tl.program_id(0).to(tl.int64), tl.arange(0, PLACES)
    seen = tl.load(visible + row)
    first, recent = tl.where(seen > TOPK, FIRST, seen), tl.where(seen > TOPK, RECENT, 0)
    tl.store(counts + row, tl.where(seen > TOPK, seen - RECENT, 0))
    position = tl.where(place < first, place, place + (seen - first - recent))
    forced = (place < first + recent) & (position >= first_key) & (position < stop_key)
    scores += row * score_stride
    if with_scores != 0:
        tl.store(aside + row * TOPK + place, tl.load(scores + (position - first_key), forced), forced)
    tl.debug_barrier()
    if seen > TOPK:
        withdrawn = tl.full((PLACES,), float("nan"), tl.float32)
        store_scores(scores, sample_start, position - first_key, withdrawn, forced & (place < FIRST))


@kernel()
def _splice_kernel(
    visible: tl.tensor,
    out: tl.tensor,
    out_row_stride: tl.int64,
    out_column_stride: tl.int64,
    with_scores: tl.int32,
    aside: tl.tensor,
    scores_out: tl.tensor,
    scores_out_row_stride: tl.int64,
    scores_out_column_stride: tl.int64,
    TOPK: tl.constexpr,
    FIRST: tl.constexpr,
    RECENT: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    """Moves selection's result, which NaN may have left short, between the first keys and the recent ones."""
    row, place = tl.program_id(0).to(tl.int64), tl.arange(0, PLACES)
    column = place.to(tl.int64)
    seen = tl.load(visible + row)
    first, recent = tl.where(seen > TOPK, FIRST, seen), tl.where(seen > TOPK, RECENT, 0)
    out += row * out_row_stride
    ranked = (place >= FIRST) & (place < tl.where(seen > TOPK, TOPK - RECENT, 0))
    best = tl.load(out + (column - FIRST) * out_column_stride, ranked, -1)
    kept = tl.sum((best >= 0).to(tl.int32))
    filled = place < first + kept + recent
    position = tl.where(place < first, place, tl.where(best >= 0, best, place - kept + (seen - first - recent)))
    if with_scores != 0:
        scores_out += row * scores_out_row_stride
        set_aside = aside + row * TOPK + tl.where(place < first, place, place - kept)
        own = tl.load(set_aside, filled & (best < 0), float("-inf"))
        own = tl.where(best >= 0, tl.load(scores_out + (column - FIRST) * scores_out_column_stride, best >= 0), own)
        tl.debug_barrier()
        tl.store(scores_out + column * scores_out_column_stride, own, place < TOPK)
    tl.debug_barrier()
    tl.store(out + column * out_column_stride, tl.where(filled, position, -1), place < TOPK)
