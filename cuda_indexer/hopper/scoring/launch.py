"""Defines and launches the kernels of scoring.cu."""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, NamedTuple

import torch

from dsa_indexer.config import IndexerConfig, decode_tokens
from dsa_indexer.cuda.hopper.runtime.build import Build, Grid, Int32, Int64, Kernel, TensorMap
from dsa_indexer.cuda.hopper.selection.launch import SAMPLE_STRIDE
from dsa_indexer.cuda.pipeline import Operands, RowTensors
from dsa_indexer.cuda.scheduling import UNIFORM_DECODE_TOKENS, Launch
from dsa_indexer.intmath import ceil_div

if TYPE_CHECKING:
    from dsa_indexer.cuda.hopper.runtime.driver import Launcher

HEAD_COUNTS, HEAD_DIM = (32, 64), 128
GENERAL_THREADS = 384
LEAST_DECODE_THREADS, MOST_DECODE_THREADS = 256, 384
MOST_ROWS = 32768  # in one launch of the general kernel
MOST_DECODES = 512  # in one launch of the decode kernel; LIST_JOBS has a thread for each
SHORT_DECODE_PAIRS = 1 << 21  # of a row and a key
WARP_KEYS, PAGE_RUN = 32, 16  # that a warp of the decode kernel takes in a step, and how many must lie in one page
HELD_VECTORS = 512  # tokens times heads, for one pass of the decode kernel over their keys
JOB_WORDS = 12
SLICE_HEADS = 32  # of a token, which one lane of the general kernel sums at once
SHARE_THREADS = 128


class Arguments(NamedTuple):
    key_map: TensorMap  # for SCORE_DECODES
    q: Annotated[int, "const uint8_t*"]
    weights: Annotated[int, "const float*"]
    request_ids: Annotated[int, "const int*"]
    visible: Annotated[int, "const int*"]
    decoding: Annotated[int, "const int*"]
    shares: Annotated[int, "uint8_t*"]  # which PREPARE_SHARES writes
    block_table: Annotated[int, "const int*"]
    keys: Annotated[int, "const uint8_t*"]
    scales: Annotated[int, "const float*"]
    out: Annotated[int, "float*"]  # [row, key - first_key]
    jobs: Annotated[int, "int*"]  # which LIST_JOBS writes, and SCORE_DECODES reads
    tickets: Annotated[int, "int*"]  # LIST_JOBS counts its finished blocks here, and leaves 0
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
    blocks: Int32  # that the jobs are dealt to
    step_keys: Int32  # that a block of SCORE_DECODES takes at once: one for each thread
    in_scratch: Int32


# By whether they read shares, and whether they write maxima.
GENERAL_KERNELS = {
    (False, False): Kernel("score_keys", Arguments),
    (False, True): Kernel("score_keys_with_maxima", Arguments),
    (True, False): Kernel("score_shares", Arguments),
    (True, True): Kernel("score_shares_with_maxima", Arguments),
}
PREPARE_SHARES = Kernel("prepare_shares", Arguments)
# With all the shared memory, selection's blocks can start beside this kernel's, as they do for many rows.
SCORE_DECODES = Kernel("score_decodes", Arguments, full_carveout=True)
LIST_JOBS = Kernel("list_jobs", Arguments)


@functools.cache
def build(heads: int) -> Build:
    constants = {
        "HEADS": heads,
        "DIM": HEAD_DIM,
        "GENERAL_THREADS": GENERAL_THREADS,
        "MOST_DECODE_THREADS": MOST_DECODE_THREADS,
        "MOST_ROWS": MOST_ROWS,
        "MOST_DECODES": MOST_DECODES,
        "WARP_KEYS": WARP_KEYS,
        "PAGE_RUN": PAGE_RUN,
        "HELD_VECTORS": HELD_VECTORS,
        "JOB_WORDS": JOB_WORDS,
        "SLICE_HEADS": SLICE_HEADS,
        "SHARE_BYTES": _share_size(heads),
        "SHARE_THREADS": SHARE_THREADS,
        "SAMPLE_STRIDE": SAMPLE_STRIDE,
    }
    return Build("scoring", constants, (*GENERAL_KERNELS.values(), PREPARE_SHARES, SCORE_DECODES, LIST_JOBS))


def share_bytes(config: IndexerConfig) -> int:
    """For a row, or 0 if prefills are to round as decodes do."""
    return _share_size(config.num_heads) if decode_tokens(config) < UNIFORM_DECODE_TOKENS else 0


def _share_size(heads: int) -> int:
    """See shares.cuh."""
    return 2 * HEAD_DIM + heads // SLICE_HEADS * 4 * (SLICE_HEADS + 4)


class Piece(NamedTuple):
    """The rows of one launch of a scorer, within their chunk."""

    first: int
    rows: int
    decodes: bool
    window: int

    @property
    def decode_threads(self) -> int:
        """More score shared pages faster, but fewer take shorter steps, and so end a short launch sooner."""
        return MOST_DECODE_THREADS if self.rows * self.window > SHORT_DECODE_PAIRS else LEAST_DECODE_THREADS


class Window(NamedTuple):
    """Keys to score, and where their scores go."""

    first_key: int
    stop_key: int
    unscored: int
    out: int
    out_stride: int
    sample_start: int
    with_maxima: bool = False
    in_scratch: bool = True  # whose rows are aligned and padded, and may hold scores of keys that they do not see


class Scorer:
    def __init__(self, config: IndexerConfig, device: torch.device, multiprocessors: int) -> None:
        self.build = build(config.num_heads)
        self.streams = config.page_keys % PAGE_RUN == 0 and decode_tokens(config) * config.num_heads <= HELD_VECTORS
        self._share_bytes = share_bytes(config)
        self._page_keys, self._topk, self._blocks = config.page_keys, config.topk, multiprocessors
        self._q_bytes, self._weight_bytes = config.num_heads * HEAD_DIM, 4 * config.num_heads
        self._general_grid = Grid(multiprocessors, 1, GENERAL_THREADS)
        self._tickets = torch.zeros(1, dtype=torch.int32, device=device)
        self._unplanned_jobs = torch.empty(self._job_words(MOST_DECODES), dtype=torch.int32, device=device)
        self._pieces = functools.lru_cache(maxsize=1024)(self._cut)

    def job_lists(self, launches: Iterable[Launch]) -> list[tuple[Launch, Piece, int]]:
        """The pieces whose jobs a plan lists, with the words that each takes."""
        pieces = self._cut if torch.compiler.is_compiling() else self._pieces  # a cache cannot be traced
        return [
            (launch, piece, self._job_words(piece.rows))
            for launch in launches
            if launch.window >= launch.keys > self._topk and launch.stop_decode > launch.first_decode
            for piece in pieces(launch, self.streams)
            if piece.decodes
        ]

    def list_jobs(
        self, launcher: "Launcher", rows: RowTensors, launch: Launch, piece: Piece, jobs: torch.Tensor
    ) -> None:
        request_ids, visible, table = rows
        offset = 4 * (launch.first_row + piece.first)
        arguments = Arguments._make([0] * len(Arguments._fields))._replace(
            key_map=b"",
            request_ids=request_ids.data_ptr() + offset,
            visible=visible.data_ptr() + offset,
            block_table=table.data_ptr(),
            jobs=jobs.data_ptr(),
            tickets=self._tickets.data_ptr(),
            table_width=table.shape[1],
            page_keys=self._page_keys,
            rows=piece.rows,
            stop_key=launch.keys,
            unscored=self._topk,
            blocks=self._blocks,
            step_keys=piece.decode_threads,
        )
        launcher.launch(LIST_JOBS, Grid(piece.rows, 1, MOST_DECODES), arguments)

    def score(
        self,
        launcher: "Launcher",
        step: Operands,
        launch: Launch,
        queries: tuple[int, int],
        space: int,
        window: Window,
        listed: dict[int, torch.Tensor],
    ) -> int:
        """Returns how many of the first rows went to the decode kernel, which writes no maxima.

        `queries` come from the `Quantizer`, which was given `space`. The shares follow its part of that, and last from
        the first window on. `listed` has the jobs that hold for `window`, by their first row.
        """
        table, pages, scales = step.block_table, step.keys, step.scales
        assert scales is not None
        key_address, scale_address = pages.data_ptr(), scales.data_ptr()
        key_stride, scale_stride = pages.stride()[0], scales.stride()[0]
        streams = self.streams and (key_address | scale_address | key_stride | 4 * scale_stride) % 16 == 0
        (q, weights), (requests, width), first_row = queries, table.shape, launch.first_row
        first_key, stop_key, unscored, out, out_stride, sample_start, with_maxima, in_scratch = window
        shares = space + (launch.stop_row - first_row) * (self._q_bytes + self._weight_bytes)
        by_shares, decoded = self._share_bytes > 0 and not launch.only_decodes, 0
        # A lone page may have any stride, but the copy engine wants a real one.
        paging = key_address, pages.shape[0], max(key_stride, self._page_keys * HEAD_DIM), self._page_keys
        for piece in self._pieces(launch, streams):
            row, rows, decodes, _ = piece
            offset, jobs = 4 * (first_row + row), listed.get(first_row + row, self._unplanned_jobs)
            arguments = Arguments(
                launcher.swizzled_map(*paging, PAGE_RUN) if decodes else b"",
                q + row * self._q_bytes,
                weights + row * self._weight_bytes,
                step.request_ids.data_ptr() + offset,
                step.visible.data_ptr() + offset,
                step.decoding.data_ptr() + offset,
                shares + row * self._share_bytes,
                table.data_ptr(),  # block_table
                key_address,  # keys
                scale_address,  # scales
                out + 4 * row * out_stride,
                jobs.data_ptr(),
                0,  # tickets
                requests * width,  # table_size
                width,  # table_width
                key_stride,  # key_page_stride
                scale_stride,  # scale_page_stride
                out_stride,
                pages.shape[0],
                self._page_keys,
                rows,
                first_key,
                stop_key,
                unscored,
                sample_start,
                self._blocks,
                piece.decode_threads,  # step_keys
                in_scratch,
            )
            if not decodes:
                if by_shares and first_key == 0:
                    grid = Grid(ceil_div(rows, SHARE_THREADS // 32), 1, SHARE_THREADS)
                    launcher.launch(PREPARE_SHARES, grid, arguments)
                launcher.launch(GENERAL_KERNELS[by_shares, with_maxima], self._general_grid, arguments)
                continue
            if jobs is self._unplanned_jobs:
                launcher.launch(LIST_JOBS, Grid(1, 1, MOST_DECODES), arguments)
            launcher.launch(SCORE_DECODES, Grid(self._blocks, 1, arguments.step_keys), arguments)
            decoded += rows
        return decoded

    def _cut(self, launch: Launch, streams: bool) -> tuple[Piece, ...]:
        """Decodes get their own kernel if they all precede the prefills, as in a server's step."""
        rows = launch.stop_row - launch.first_row
        decodes = rows if launch.only_decodes else launch.stop_decode
        if not streams or (decodes > launch.first_prefill and not launch.only_decodes):
            decodes = 0
        kinds = (0, decodes, MOST_DECODES, True), (decodes, rows, MOST_ROWS, False)
        return tuple(
            Piece(first, min(most, stop - first), kind, launch.window)
            for start, stop, most, kind in kinds
            for first in range(start, stop, most)
        )

    def _job_words(self, rows: int) -> int:
        return JOB_WORDS * (self._blocks + 2 * rows) + 2 * rows
