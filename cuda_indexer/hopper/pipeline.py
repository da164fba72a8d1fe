"""Launches a layer's kernels. It passes bare addresses, since making a view costs as much as a launch."""

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch

from dsa_indexer.budget import Budget
from dsa_indexer.config import IndexerConfig
from dsa_indexer.cuda.hopper.quantization.launch import Quantizer
from dsa_indexer.cuda.hopper.runtime.build import Grid
from dsa_indexer.cuda.hopper.scoring.launch import Scorer, Window
from dsa_indexer.cuda.hopper.selection import grids
from dsa_indexer.cuda.hopper.selection import launch as selection
from dsa_indexer.cuda.hopper.selection.grids import HopperSelector
from dsa_indexer.cuda.pipeline import Operands, Pipeline, RowTensors, pad_results
from dsa_indexer.cuda.scheduling import Launch, Scheduler
from dsa_indexer.cuda.target import Target
from dsa_indexer.cuda.triton.jit import note_compiled

if TYPE_CHECKING:
    from dsa_indexer.cuda.hopper.runtime.driver import Launcher


class HopperPipeline(Pipeline):
    def __init__(self, config: IndexerConfig, device: torch.device, target: Target, budget: Budget) -> None:
        self._selector = HopperSelector(config.topk)
        super().__init__(config, device, Scheduler(config, self._selector, budget), budget)
        self.detail = f"Hopper kernels on {target.name}, FP8 tensor cores"
        self._multiprocessors = target.multiprocessors
        self._quantizer, self.scorer = Quantizer(config), Scorer(config, device, target.multiprocessors)
        self.builds = self._quantizer.build, self.scorer.build, selection.BUILD
        self._layout = functools.lru_cache(maxsize=1024)(self._row_layout)
        self._selection_grid = functools.lru_cache(maxsize=1024)(self._choose_selection_grid)

    def warmup_launches(self) -> list[Launch]:
        return [Launch(0, 1, 0, 0, 0, 0, 0, 0)]  # any launch loads them all

    def warmup_kernels(self) -> int:
        return sum(len(build.kernels) for build in self.builds) + 1  # and Triton's, for slots

    def job_words(self, launches: Iterable[Launch]) -> list[int]:
        return [words for *_, words in self.scorer.job_lists(launches)]

    def list_jobs(self, launches: Iterable[Launch], rows: RowTensors, jobs: Sequence[torch.Tensor]) -> None:
        launcher = self._launcher
        with launcher:
            for (launch, piece, _), own in zip(self.scorer.job_lists(launches), jobs, strict=True):
                self.scorer.list_jobs(launcher, rows, launch, piece, own)

    def store(self, k: torch.Tensor, key_slots: torch.Tensor, keys: torch.Tensor, scales: torch.Tensor | None) -> None:
        assert scales is not None
        launcher = self._launcher
        if k.shape[0]:
            with launcher:
                self._quantizer.store(launcher, k, key_slots, keys, scales)

    def select(
        self, launches: Iterable[Launch], step: Operands, out: torch.Tensor, scores_out: torch.Tensor | None
    ) -> None:
        launcher, scratch, topk = self._launcher, self._scratch.take().data_ptr(), self.config.topk
        out_strides, stop_row = out.stride(), 0
        if scores_out is None:
            kernel, unscored, scores_address, scores_strides = selection.SELECT_BEST, topk, 0, (0, 0)
        else:
            kernel, unscored = selection.SELECT_WITH_SCORES, 0
            scores_address, scores_strides = scores_out.data_ptr(), (scores_out.stride(0), scores_out.stride(1))
        listed = {}
        if step.jobs and scores_out is None:  # they pass over the rows within top-k
            starts = (launch.first_row + piece.first for launch, piece, _ in self.scorer.job_lists(launches))
            listed = dict(zip(starts, step.jobs, strict=True))
        with launcher:
            for launch in launches:
                first_row, stop_row, keys, window = launch[:4]
                rows, (carried, sample_start, stride) = stop_row - first_row, self._layout(keys, window)
                scores, scored = scratch + 4 * carried, keys > unscored
                if scored:
                    space = scratch + 4 * rows * stride
                    queries = self._quantizer.queries(launcher, step.q, step.weights, first_row, rows, space)
                ranked = window + carried // 2 if keys > topk else 0
                grid, bitmap_words = self._selection_grid(rows, ranked, launch.only_decodes)
                for first_key in range(0, keys, window) if scored else (0,):
                    span = first_key, min(first_key + window, keys)
                    if scored:  # directly before selection, which then reads `visible` without waiting
                        own = Window(*span, unscored, scores, stride, sample_start)
                        self.scorer.score(launcher, step, launch, queries, own, listed)
                    arguments = selection.Arguments(
                        scores,
                        step.visible.data_ptr() + 4 * first_row,
                        out.data_ptr() + 4 * first_row * out_strides[0],
                        stride,  # score_stride
                        out_strides[0],  # out_row_stride
                        out_strides[1],  # out_column_stride
                        first_key,
                        span[1],  # stop_key
                        topk,
                        carried // 2,  # depth
                        bitmap_words,
                        sample_start,
                        keys,
                        scores_address + 4 * first_row * scores_strides[0],  # scores_out
                        scores_strides[0],  # scores_out_row_stride
                        scores_strides[1],  # scores_out_column_stride
                    )
                    launcher.launch(kernel, grid, arguments)
        if stop_row < out.shape[0]:
            with torch.inference_mode():  # the outputs may have been made there
                pad_results(stop_row, out, scores_out)

    def scores(self, launches: Iterable[Launch], step: Operands, out: torch.Tensor) -> None:
        launcher, scratch = self._launcher, self._scratch.take().data_ptr()
        with launcher:
            for launch in launches:
                first_row, stop_row, keys = launch[:3]
                if keys:
                    rows, own_out = stop_row - first_row, out[first_row].data_ptr()
                    queries = self._quantizer.queries(launcher, step.q, step.weights, first_row, rows, scratch)
                    self.scorer.score(
                        launcher, step, launch, queries, Window(0, keys, 0, own_out, out.stride(0), 0), {}
                    )

    @functools.cached_property
    def _launcher(self) -> "Launcher":
        from dsa_indexer.cuda.hopper.runtime.driver import Launcher

        launcher = Launcher(self.builds, self._device)
        note_compiled((build, kernel, self._device) for build in self.builds for kernel in build.kernels)
        return launcher

    def _choose_selection_grid(self, rows: int, keys: int, only_decodes: bool) -> tuple[Grid, int]:
        clusters_at_once = functools.partial(self._launcher.clusters_at_once, selection.SELECT_BEST)
        return grids.choose_grid(rows, keys, only_decodes, self._multiprocessors, clusters_at_once)

    def _row_layout(self, keys: int, window: int) -> tuple[int, int, int]:
        """The words before a row's scores, from them to their sample if it has one, and in the whole row."""
        sizes = self.scheduler.row_bytes(keys, window)
        sampled = window + sizes.lists // 8 > grids.ALWAYS_HELD
        sample_start = sizes.scores // 4 + self._selector.depth // selection.SAMPLE_STRIDE if sampled else 0
        return sizes.lists // 4, sample_start, (sizes.lists + sizes.scores + sizes.segments) // 4
