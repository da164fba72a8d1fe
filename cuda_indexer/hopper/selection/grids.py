"""What selection needs in scratch, and how many threads a row gets in the kernels that read it once."""

from collections.abc import Callable

from dsa_indexer.cuda.hopper.runtime.build import Grid
from dsa_indexer.cuda.hopper.selection.launch import LEAST_THREADS, MOST_BLOCKS, MOST_THREADS, SAMPLE_STRIDE, SPAN
from dsa_indexer.cuda.scheduling import ranking_bytes
from dsa_indexer.intmath import ceil_div, round_up

CLUSTER_SIZES = (MOST_BLOCKS, 4, 2)
WIDEST_WINDOW = 1 << 20  # its bitmap fits shared memory
ALWAYS_HELD = LEAST_THREADS // 32 * SPAN  # a row this short fits any block's registers, and needs no sample
MAXIMA_FROM = 24  # keys for each one selected; with fewer, too many groups hold a candidate for maxima to pay
LEAST_PART = 1 << 12  # of a row, for a block of a cluster
# The widest windows for blocks of 256 and 512 threads. Small blocks hide each other's barriers, and those of 256 leave
# the decoding kernel its registers; but each block counts the row's whole sample.
MANY_ROWS_THREADS = ((LEAST_THREADS, 1 << 15), (512, 1 << 18))
DECODE_CLUSTER_THREADS = ((LEAST_THREADS, 1 << 17), (512, 1 << 19))
# Decodes differ in length. To keep a block's part under this, blocks share multiprocessors, and even take turns.
LONG_DECODE_PART, MOST_DECODE_TURNS = 1 << 15, 5


class HopperSelector:
    def __init__(self, topk: int) -> None:
        self.topk = topk
        self.depth = round_up(topk, 64)

    def widest_window(self, keys: int) -> int:
        return min(keys, WIDEST_WINDOW)

    def segment_words(self, window: int) -> int:
        """The sample of the carried scores, and then the window's, with room for its maxima."""
        return _sample_words(self.depth) + _sample_words(window) * (1 + self.wants_maxima(window))

    def wants_maxima(self, window: int) -> bool:
        return window > max(MAXIMA_FROM * self.topk, ALWAYS_HELD)

    def list_words(self, keys: int, window: int) -> int:
        return 2 * self.depth if keys > window else 0

    def row_layout(self, keys: int, window: int) -> tuple[int, int, int]:
        """The words before a row's scores, from them to their sample if it has one, and in the whole row."""
        scores, segments, lists = ranking_bytes(self, keys, window)
        sample_start = scores // 4 + _sample_words(self.depth) if window + lists // 8 > ALWAYS_HELD else 0
        return lists // 4, sample_start, (lists + scores + segments) // 4


def cluster_grid(rows: int, keys: int, blocks: int, threads: int) -> Grid:
    """The grid for rows of up to `keys`, with room for each block's bitmap."""
    bitmap_words = max(ceil_div(keys, blocks * SPAN) * SPAN, min(round_up(keys, SPAN), _held_scores(threads))) // 32
    return Grid(rows, blocks, threads, 4 * bitmap_words)


def choose_grid(
    rows: int, keys: int, only_decodes: bool, multiprocessors: int, clusters_at_once: Callable[[Grid], int]
) -> Grid:
    """Few rows get a cluster each, and many get small blocks."""
    threads = _threads(keys, DECODE_CLUSTER_THREADS) if only_decodes else MOST_THREADS
    for blocks in CLUSTER_SIZES if keys > _held_scores(threads) else ():
        may_share = only_decodes and keys > LONG_DECODE_PART
        if keys > blocks * LEAST_PART and (may_share or rows * blocks <= multiprocessors):
            chosen = cluster_grid(rows, keys, blocks, threads)
            turns = MOST_DECODE_TURNS if may_share and keys > blocks * LONG_DECODE_PART else 1
            if rows <= turns * clusters_at_once(chosen):
                return chosen
    threads = _threads(keys, MANY_ROWS_THREADS)
    if not only_decodes and keys > _held_scores(threads) and rows <= multiprocessors:
        threads = MOST_THREADS
    return cluster_grid(rows, keys, 1, threads)


def _sample_words(keys: int) -> int:
    """In whole lines of the caches, so that every row starts on one."""
    return round_up(ceil_div(keys, SAMPLE_STRIDE), 32)


def _threads(keys: int, widest_windows: tuple[tuple[int, int], ...]) -> int:
    return next((threads for threads, widest in widest_windows if keys <= widest), MOST_THREADS)


def _held_scores(threads: int) -> int:
    return threads // 32 * SPAN
