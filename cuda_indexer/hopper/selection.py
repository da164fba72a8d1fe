"""What the selection kernel needs in scratch, and how many threads a row gets."""

from collections.abc import Callable

from dsa_indexer.cuda.hopper.source import LIST, SELECTION_SHARED_BYTES, SPAN, Grid
from dsa_indexer.intmath import ceil_div, round_up

CLUSTER_SIZES = (8, 4, 2)
WIDEST_WINDOW = 1 << 20  # its bitmap fits shared memory
# The widest windows for blocks of 256 and 512 threads, where rows are few and where they are many. Blocks of 256 hide
# each other's barriers, and can start beside the decoding kernel's.
FEW_ROWS_BLOCKS, MANY_ROWS_BLOCKS = ((256, 1 << 17), (512, 1 << 19)), ((256, 1 << 15), (512, 1 << 18))
MOST_THREADS = 1024
# Decodes differ in length, so a block's part is cut to this even if the clusters must then take turns.
LONGEST_DECODE_PART, MOST_DECODE_TURNS = 1 << 16, 5


class HopperSelector:
    def __init__(self, topk: int) -> None:
        self.depth = round_up(topk, 64)

    def widest_window(self, keys: int) -> int:
        return min(keys, WIDEST_WINDOW)

    def segment_words(self, window: int) -> int:
        return 0

    def list_words(self, keys: int, window: int) -> int:
        return 2 * self.depth if keys > window else 0


def cluster_grid(rows: int, keys: int, blocks: int, threads: int) -> tuple[Grid, int]:
    """The grid for rows of up to `keys`, and the words in each block's bitmap."""
    bitmap_words = max(ceil_div(keys, blocks * SPAN) * SPAN, min(round_up(keys, SPAN), _held_scores(threads))) // 32
    pool_words = LIST if blocks > 1 else 0
    return (rows, blocks, threads, SELECTION_SHARED_BYTES + 4 * (bitmap_words + pool_words)), bitmap_words


def choose_grid(rows: int, keys: int, only_decodes: bool, clusters_at_once: Callable[[Grid], int]) -> tuple[Grid, int]:
    """Few rows get a cluster each, and many get small blocks."""
    threads = _threads(keys, FEW_ROWS_BLOCKS)
    for blocks in CLUSTER_SIZES:
        if 2 * keys > blocks * _held_scores(threads):
            chosen = cluster_grid(rows, keys, blocks, threads)
            turns = MOST_DECODE_TURNS if only_decodes and 2 * keys > blocks * LONGEST_DECODE_PART else 1
            if rows <= turns * clusters_at_once(chosen[0]):
                return chosen
    return cluster_grid(rows, keys, 1, _threads(keys, MANY_ROWS_BLOCKS))


def _threads(keys: int, widest_windows: tuple[tuple[int, int], ...]) -> int:
    return next((threads for threads, widest in widest_windows if keys <= widest), MOST_THREADS)


def _held_scores(threads: int) -> int:
    return threads // 32 * SPAN
