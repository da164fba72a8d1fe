"""Launches a layer's kernels. It passes bare addresses, since making a view costs as much as a launch."""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import torch

from dsa_indexer.backend import Scratch
from dsa_indexer.checks import FP8
from dsa_indexer.config import IndexerConfig, decode_tokens
from dsa_indexer.cuda.hopper import selection, source
from dsa_indexer.cuda.hopper.selection import HopperSelector
from dsa_indexer.cuda.pipeline import Operands, Pipeline
from dsa_indexer.cuda.scheduling import Launch, Scheduler
from dsa_indexer.cuda.target import Target
from dsa_indexer.cuda.triton.jit import note_compiled

if TYPE_CHECKING:
    from dsa_indexer.cuda.hopper.driver import Launcher

FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, FP8: 3}
VECTORS_PER_BLOCK = source.QUANTIZING_THREADS // source.QUANTIZING_LANES


class Scorer(NamedTuple):
    kernel: str
    grid: source.Grid
    most_rows: int


class HopperPipeline(Pipeline):
    def __init__(self, config: IndexerConfig, device: torch.device, target: Target, scratch: Scratch) -> None:
        self._selector = HopperSelector(config.topk)
        super().__init__(config, device, Scheduler(config, self._selector), scratch)
        self.detail = f"Hopper kernels on {target.name}, FP8 tensor cores"
        self._multiprocessors = target.multiprocessors
        grid = target.multiprocessors, 1, source.SCORING_THREADS, source.SCORING_SHARED_BYTES
        self._any_scorer = self._decode_scorer = Scorer("score_keys", grid, source.MOST_SCORED_ROWS)
        if config.page_keys % source.WARP_KEYS == 0 and decode_tokens(config) * config.num_heads <= source.HELD_VECTORS:
            grid = target.multiprocessors, 1, source.DECODING_THREADS, source.DECODING_SHARED_BYTES
            self._decode_scorer = Scorer("score_decodes", grid, source.DECODING_THREADS)
        self._page_keys, self._power_of_two = config.page_keys, config.scale_format == "ue8m0"
        self._q_bytes, self._weight_bytes = config.num_heads * config.head_dim, 4 * config.num_heads
        self._layout = functools.lru_cache(maxsize=1024)(self._row_layout)
        self._selection_grid = functools.lru_cache(maxsize=1024)(self._choose_selection_grid)

    def warmup_launches(self) -> list[Launch]:
        return [Launch(0, 1, 0, 0, 0, 0, 0, 0)]  # any launch loads them all

    def warmup_kernels(self) -> int:
        return len(source.KERNELS) + 1  # and Triton's, for slots

    def store(self, k: torch.Tensor, key_slots: torch.Tensor, keys: torch.Tensor, scales: torch.Tensor | None) -> None:
        assert scales is not None
        launcher, rows = self._launcher, k.shape[0]
        if not rows:
            return
        addresses = k.data_ptr(), key_slots.data_ptr(), keys.data_ptr(), scales.data_ptr()
        strides = *k.stride(), keys.stride()[0], scales.stride()[0]
        sizes = rows, scales.numel(), self._page_keys, FORMATS[k.dtype], self._power_of_two
        with launcher:
            launcher.launch("store_keys", _quantizing_grid(rows), addresses + strides + sizes)

    def select(self, launches: Iterable[Launch], step: Operands, out: torch.Tensor) -> None:
        launcher, scratch, topk = self._launcher, self._scratch.take().data_ptr(), self.config.topk
        out_strides, stop_row = out.stride(), 0
        with launcher:
            for launch in launches:
                first_row, stop_row, keys, window = launch[:4]
                rows, (carried, sample_start, stride) = stop_row - first_row, self._layout(keys, window)
                scores, scored = scratch + 4 * carried, keys > topk
                if scored:
                    queries = self._queries(step, first_row, rows, scratch + 4 * rows * stride)
                grid, bitmap_words = self._selection_grid(
                    rows, window + carried // 2 if scored else 0, launch.only_decodes
                )
                own_out = out.data_ptr() + 4 * first_row * out_strides[0]
                places = scores, step.visible.data_ptr() + 4 * first_row, own_out, stride
                for first_key in range(0, keys, window) if scored else (0,):
                    stop_key = min(first_key + window, keys)
                    if scored:  # directly before selection, which then reads `visible` without waiting
                        self._score(step, launch, queries, first_key, stop_key, topk, scores, stride, sample_start)
                    sizes = first_key, stop_key, topk, carried // 2, bitmap_words, sample_start
                    launcher.launch("select_best", grid, places + out_strides + sizes)
        if stop_row < out.shape[0]:
            with torch.inference_mode():  # `out` may have been made there
                out[stop_row:].fill_(-1)

    def scores(self, launches: Iterable[Launch], step: Operands, out: torch.Tensor) -> None:
        scratch = self._scratch.take().data_ptr()
        with self._launcher:
            for launch in launches:
                first_row, stop_row, keys = launch[:3]
                if keys:
                    queries = self._queries(step, first_row, stop_row - first_row, scratch)
                    self._score(step, launch, queries, 0, keys, 0, out[first_row].data_ptr(), out.stride(0), 0)

    @functools.cached_property
    def _launcher(self) -> "Launcher":
        from dsa_indexer.cuda.hopper.driver import Launcher

        launcher = Launcher(self.config.num_heads, self._device)
        note_compiled((name, self.config.num_heads, self._device) for name in source.KERNELS)
        return launcher

    def _choose_selection_grid(self, rows: int, keys: int, only_decodes: bool) -> tuple[source.Grid, int]:
        return selection.choose_grid(rows, keys, only_decodes, self._multiprocessors, self._launcher.clusters_at_once)

    def _row_layout(self, keys: int, window: int) -> tuple[int, int, int]:
        """The words before a row's scores, from them to their sample if it has one, and in the whole row."""
        sizes = self.scheduler.row_bytes(keys, window)
        sampled = window + sizes.lists // 8 > selection.ALWAYS_HELD
        sample_start = sizes.scores // 4 + self._selector.depth // source.SAMPLE_STRIDE if sampled else 0
        return sizes.lists // 4, sample_start, (sizes.lists + sizes.scores + sizes.segments) // 4

    def _queries(self, step: Operands, first_row: int, rows: int, space: int) -> tuple[int, int]:
        """Where the rows' contiguous FP8 queries and FP32 weights are: in `space`, unless they came that way."""
        q, weights = step.q, step.weights
        q_strides, weight_strides, q_dtype, weight_dtype = q.stride(), weights.stride(), q.dtype, weights.dtype
        given = (
            q.data_ptr() + first_row * q_strides[0] * q_dtype.itemsize,
            weights.data_ptr() + first_row * weight_strides[0] * weight_dtype.itemsize,
        )
        ready = q_dtype is FP8 and weight_dtype is torch.float32 and given[0] % 16 == 0
        if ready and q.is_contiguous() and weights.is_contiguous():
            return given
        prepared = space, space + rows * self._q_bytes
        sizes = rows, FORMATS[q_dtype], FORMATS[weight_dtype], self._power_of_two
        grid = _quantizing_grid(rows * self.config.num_heads)
        self._launcher.launch("quantize_queries", grid, given + prepared + q_strides + weight_strides + sizes)
        return prepared

    def _score(
        self,
        step: Operands,
        launch: Launch,
        queries: tuple[int, int],
        first_key: int,
        stop_key: int,
        unscored: int,
        out: int,
        out_stride: int,
        sample_start: int,
    ) -> None:
        table, keys, scales = step.block_table, step.keys, step.scales
        assert scales is not None
        key_address, scale_address = keys.data_ptr(), scales.data_ptr()
        key_stride, scale_stride = keys.stride()[0], scales.stride()[0]
        streams = launch.only_decodes and (key_address | scale_address | key_stride | 4 * scale_stride) % 16 == 0
        kernel, grid, most_rows = self._decode_scorer if streams else self._any_scorer
        (q, weights), (requests, width), first_row = queries, table.shape, launch.first_row
        rows = launch.stop_row - first_row
        for row in range(0, rows, most_rows):
            offset = 4 * (first_row + row)
            arguments = (
                q + row * self._q_bytes, weights + row * self._weight_bytes,
                step.request_ids.data_ptr() + offset, step.visible.data_ptr() + offset,
                table.data_ptr(), key_address, scale_address, out + 4 * row * out_stride,
                requests * width, width, key_stride, scale_stride, out_stride, keys.shape[0], self._page_keys,
                min(rows - row, most_rows), first_key, stop_key, unscored, sample_start,
            )  # fmt: skip
            self._launcher.launch(kernel, grid, arguments)


def _quantizing_grid(vectors: int) -> source.Grid:
    return -(-vectors // VECTORS_PER_BLOCK), 1, source.QUANTIZING_THREADS, 0
