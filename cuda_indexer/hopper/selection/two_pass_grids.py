"""Which launches select in two passes, and how many threads a row then gets."""

from collections.abc import Callable

from dsa_indexer.cuda.hopper.runtime.build import MOST_SHARED_BYTES, Grid
from dsa_indexer.cuda.hopper.selection.grids import CLUSTER_SIZES
from dsa_indexer.cuda.hopper.selection.launch import (
    LEAST_COLUMNS,
    LEAST_TWO_PASS_THREADS,
    LONGEST_LONE_ROW,
    MOST_SPANS,
    MOST_THREADS,
    SPAN,
)
from dsa_indexer.intmath import ceil_div, round_up

# The widest windows for blocks of so many threads, where a multiprocessor takes several rows. Smaller blocks hide each
# other's barriers, and longer rows would leave the caches between the passes.
MANY_ROWS_THREADS = ((LEAST_TWO_PASS_THREADS, 8 << 10), (256, 16 << 10), (512, 32 << 10))
LEAST_FEW_ROWS_THREADS = 256  # a warp sends to each block of its cluster
# Few rows' blocks start while the scorer's end, and would crowd onto the multiprocessors that are free first.
# With this much shared memory, each waits for one that it has to itself.
LONE_SHARED_BYTES = MOST_SHARED_BYTES // 2


def cluster_grid(rows: int, keys: int, topk: int, blocks: int, threads: int) -> Grid:
    """With room for a block's columns, and for its bitmap."""
    bitmap_bytes = max(_most_spans(keys, blocks) * SPAN, LONGEST_LONE_ROW) // 8
    return Grid(rows, blocks, threads, round_up(4 * max(topk, LEAST_COLUMNS), 16) + bitmap_bytes)


def choose_grid(
    rows: int, keys: int, topk: int, multiprocessors: int, clusters_at_once: Callable[[Grid], int]
) -> Grid | None:
    """Few rows get the largest clusters that all run at once. Rows that are too long for two passes get none."""
    if rows > multiprocessors:
        threads = next((threads for threads, widest in MANY_ROWS_THREADS if keys <= widest), None)
        return cluster_grid(rows, keys, topk, 1, threads) if threads else None
    for blocks in (*CLUSTER_SIZES, 1) if keys > LONGEST_LONE_ROW else (1,):
        if _most_spans(keys, blocks) > MOST_SPANS:
            break
        threads = min(max(32 * ceil_div(keys, blocks * SPAN), LEAST_FEW_ROWS_THREADS), MOST_THREADS)
        grid = Grid(rows, blocks, threads, LONE_SHARED_BYTES)
        if blocks == 1 or rows <= clusters_at_once(grid):
            return grid
    return None


def _most_spans(keys: int, blocks: int) -> int:
    """In a block's part, whose ends are rounded."""
    return ceil_div(keys, blocks * SPAN) + 1
