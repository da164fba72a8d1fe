"""Defines and launches the kernels of scoring.cu."""

import functools
from typing import TYPE_CHECKING, Annotated, NamedTuple

from dsa_indexer.config import IndexerConfig, decode_tokens
from dsa_indexer.cuda.hopper.runtime.build import Build, Grid, Int32, Int64, Kernel
from dsa_indexer.cuda.hopper.selection.launch import SAMPLE_STRIDE
from dsa_indexer.cuda.pipeline import Operands
from dsa_indexer.cuda.scheduling import Launch

if TYPE_CHECKING:
    from dsa_indexer.cuda.hopper.runtime.driver import Launcher

HEAD_COUNTS, HEAD_DIM = (32, 64), 128
GENERAL_THREADS, DECODE_THREADS = 384, 512
MOST_ROWS = 32768  # in one launch of the general kernel
WARP_KEYS = 16  # that a warp of the decode kernel copies at once, from one page
HELD_VECTORS = 256  # a request's tokens times heads, for one pass of the decode kernel over its keys


class Arguments(NamedTuple):
    q: Annotated[int, "const uint8_t*"]
    weights: Annotated[int, "const float*"]
    request_ids: Annotated[int, "const int*"]
    visible: Annotated[int, "const int*"]
    block_table: Annotated[int, "const int*"]
    keys: Annotated[int, "const uint8_t*"]
    scales: Annotated[int, "const float*"]
    out: Annotated[int, "float*"]  # [row, key - first_key]
    table_size: Int64
    table_width: Int64
    key_page_stride: Int64
    scale_page_stride: Int64
    out_stride: Int64
    pages: Int32
    page_keys: Int32
    rows: Int32
    first_key: Int32
    stop_key: Int32
    unscored: Int32  # rows that see no more keys than this are passed over
    sample_start: Int32  # from a row's first score; 0 if no sample is wanted


SCORE_KEYS = Kernel("score_keys", Arguments)
# With all the shared memory, selection's blocks can start beside this kernel's and wait there.
SCORE_DECODES = Kernel("score_decodes", Arguments, full_carveout=True)


@functools.cache
def build(heads: int) -> Build:
    constants = {
        "HEADS": heads,
        "DIM": HEAD_DIM,
        "GENERAL_THREADS": GENERAL_THREADS,
        "DECODE_THREADS": DECODE_THREADS,
        "MOST_ROWS": MOST_ROWS,
        "WARP_KEYS": WARP_KEYS,
        "HELD_VECTORS": HELD_VECTORS,
        "SAMPLE_STRIDE": SAMPLE_STRIDE,
    }
    return Build("scoring", constants, (SCORE_KEYS, SCORE_DECODES))


class Choice(NamedTuple):
    kernel: Kernel
    grid: Grid
    most_rows: int


class Scorer:
    def __init__(self, config: IndexerConfig, multiprocessors: int) -> None:
        self.build = build(config.num_heads)
        self.general = self.decode = Choice(SCORE_KEYS, Grid(multiprocessors, 1, GENERAL_THREADS), MOST_ROWS)
        if config.page_keys % WARP_KEYS == 0 and decode_tokens(config) * config.num_heads <= HELD_VECTORS:
            self.decode = Choice(SCORE_DECODES, Grid(multiprocessors, 1, DECODE_THREADS), DECODE_THREADS)
        self._page_keys = config.page_keys
        self._q_bytes, self._weight_bytes = config.num_heads * HEAD_DIM, 4 * config.num_heads

    def score(
        self,
        launcher: "Launcher",
        step: Operands,
        launch: Launch,
        queries: tuple[int, int],
        keys: tuple[int, int],
        unscored: int,
        out: int,
        out_stride: int,
        sample_start: int,
    ) -> None:
        """Scores a chunk's rows against the keys from `keys[0]` to `keys[1]`. `queries` come from the `Quantizer`."""
        table, pages, scales = step.block_table, step.keys, step.scales
        assert scales is not None
        key_address, scale_address = pages.data_ptr(), scales.data_ptr()
        key_stride, scale_stride = pages.stride()[0], scales.stride()[0]
        streams = launch.only_decodes and (key_address | scale_address | key_stride | 4 * scale_stride) % 16 == 0
        kernel, grid, most_rows = self.decode if streams else self.general
        (q, weights), (requests, width), first_row = queries, table.shape, launch.first_row
        rows = launch.stop_row - first_row
        for row in range(0, rows, most_rows):
            offset = 4 * (first_row + row)
            arguments = Arguments(
                q + row * self._q_bytes,
                weights + row * self._weight_bytes,
                step.request_ids.data_ptr() + offset,
                step.visible.data_ptr() + offset,
                table.data_ptr(),  # block_table
                key_address,  # keys
                scale_address,  # scales
                out + 4 * row * out_stride,
                requests * width,  # table_size
                width,  # table_width
                key_stride,  # key_page_stride
                scale_stride,  # scale_page_stride
                out_stride,
                pages.shape[0],
                self._page_keys,
                min(rows - row, most_rows),
                keys[0],  # first_key
                keys[1],  # stop_key
                unscored,
                sample_start,
            )
            launcher.launch(kernel, grid, arguments)
