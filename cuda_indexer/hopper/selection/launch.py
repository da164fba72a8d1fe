"""Defines the kernels of selection.cu."""

from typing import Annotated, NamedTuple

from dsa_indexer.cuda.hopper.runtime.build import Build, Int32, Int64, Kernel

LIST = 4096  # scores near the cut-off that a block can hold; also the largest k
SAMPLE_STRIDE = 16  # the scorers copy one score in this many to a row's sample
SPAN = 1024  # scores that a warp holds at once
MOST_BLOCKS = 8  # in a cluster
LEAST_THREADS, MOST_THREADS = 256, 1024
# For SELECT_IN_TWO_PASSES.
LEAST_TWO_PASS_THREADS = 128
MOST_SPANS = 96  # in a block's part of a row; a longer one is not worth reading twice
LEAST_COLUMNS = 2048  # that a block has room for, since its cluster's histograms arrive there
LONGEST_LONE_ROW = 8192  # which a cluster leaves to one block


class Arguments(NamedTuple):
    scores: Annotated[int, "float*"]  # with several windows, `depth` positions and `depth` scores precede each row
    visible: Annotated[int, "const int*"]
    out: Annotated[int, "int*"]
    score_stride: Int64
    out_row_stride: Int64
    out_column_stride: Int64
    first_key: Int32
    stop_key: Int32
    topk: Int32
    depth: Int32
    sample_start: Int32  # from a row's first score; the carried scores' sample precedes it
    visible_is_new: Int32  # whether the kernel just before may have written it
    scores_out: Annotated[int, "float*"]  # these three are for SELECT_WITH_SCORES alone
    scores_out_row_stride: Int64
    scores_out_column_stride: Int64
    first_row_with_maxima: Int32 = 0  # for SELECT_BY_MAXIMA: from it on, each four of a window's sample precede maxima
    discards: Int32 = 0  # for SELECT_IN_TWO_PASSES: whether to spoil the scores, whose rows start on 128 bytes


SELECT_BEST = Kernel("select_best", Arguments)
SELECT_BY_MAXIMA = Kernel("select_by_maxima", Arguments)
SELECT_WITH_SCORES = Kernel("select_with_scores", Arguments)
SELECT_IN_TWO_PASSES = Kernel("select_in_two_passes", Arguments)

BUILD = Build(
    "selection",
    {
        "LIST": LIST,
        "SAMPLE_STRIDE": SAMPLE_STRIDE,
        "SPAN": SPAN,
        "MOST_BLOCKS": MOST_BLOCKS,
        "LEAST_THREADS": LEAST_THREADS,
        "MOST_THREADS": MOST_THREADS,
        "LEAST_TWO_PASS_THREADS": LEAST_TWO_PASS_THREADS,
        "MOST_SPANS": MOST_SPANS,
        "LEAST_COLUMNS": LEAST_COLUMNS,
        "LONGEST_LONE_ROW": LONGEST_LONE_ROW,
    },
    (SELECT_BEST, SELECT_BY_MAXIMA, SELECT_WITH_SCORES, SELECT_IN_TWO_PASSES),
)
