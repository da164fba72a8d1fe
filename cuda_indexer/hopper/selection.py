"""What the selection kernel needs in scratch, and how many threads a row gets."""

from dsa_indexer.cuda.hopper.source import LIST, SELECTION_SHARED_BYTES, SPAN, Grid
from dsa_indexer.intmath import ceil_div, round_up

CLUSTER_SIZES = (8, 4, 2)
LEAST_KEYS_PER_BLOCK = 4096
WIDEST_WINDOW = 1 << 20  # its bitmap fits shared memory
# The widest windows for blocks of 256 and 512 threads. Small blocks hide each other's barriers; their lists and
# bitmaps must leave room for the L1 cache, through which every load passes.
BLOCK_SIZES = ((256, 32768), (512, 262144))
MOST_THREADS = 1024


class HopperSelector:
    def __init__(self, topk: int) -> None:
        self.depth = round_up(topk, 64)

    def widest_window(self, keys: int) -> int:
        return min(keys, WIDEST_WINDOW)

    def segment_words(self, window: int) -> int:
        return 0

    def list_words(self, keys: int, window: int) -> int:
        return 2 * self.depth if keys > window else 0


def cluster_grid(rows: int, keys: int, blocks: int, threads: int = MOST_THREADS) -> tuple[Grid, int]:
    """The grid for rows of up to `keys`, and the words in each block's bitmap."""
    bitmap_words = max(ceil_div(keys, blocks * SPAN) * SPAN, min(round_up(keys, SPAN), threads // 32 * SPAN)) // 32
    pool_words = LIST if blocks > 1 else 0
    return (rows, blocks, threads, SELECTION_SHARED_BYTES + 4 * (bitmap_words + pool_words)), bitmap_words


def choose_grid(rows: int, keys: int, multiprocessors: int, clusters_at_once: dict[int, int]) -> tuple[Grid, int]:
    """Few rows get a cluster each, and many get small blocks."""
    for blocks in CLUSTER_SIZES if keys > 16384 else ():
        if rows <= clusters_at_once[blocks] and keys >= blocks * LEAST_KEYS_PER_BLOCK:
            return cluster_grid(rows, keys, blocks)
    for threads, widest in BLOCK_SIZES:
        if keys <= widest and 2 * rows * threads > multiprocessors * MOST_THREADS:
            return cluster_grid(rows, keys, 1, threads)
    return cluster_grid(rows, keys, 1)
