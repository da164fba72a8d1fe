"""Writes scores where a `Ranking` reads them."""

import triton
import triton.language as tl

from dsa_indexer.cuda.hopper.selection.launch import SAMPLE_STRIDE

_SAMPLE_STRIDE = tl.constexpr(SAMPLE_STRIDE)


@triton.jit
def store_scores(
    row: tl.tensor, sample_start: tl.tensor, column: tl.tensor, scores: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(row + column, scores, mask)
    if sample_start != 0:
        tl.store(row + sample_start + column // _SAMPLE_STRIDE, scores, mask & (column % _SAMPLE_STRIDE == 0))
