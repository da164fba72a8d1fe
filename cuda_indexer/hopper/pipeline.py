"""Launches a layer's kernels. It passes bare addresses, since making a view costs as much as a launch."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from dsa_indexer.budget import Budget
from dsa_indexer.config import IndexerConfig
from dsa_indexer.cuda.hopper.quantization.launch import Quantizer
from dsa_indexer.cuda.hopper.runtime.build import Grid, Kernel
from dsa_indexer.cuda.hopper.scoring.launch import Scorer, Window, share_bytes
from dsa_indexer.cuda.hopper.selection import grids, two_pass_grids
from dsa_indexer.cuda.hopper.selection import launch as selection
from dsa_indexer.cuda.hopper.selection.grids import HopperSelector
from dsa_indexer.cuda.hopper.selection.ranking import HopperRanking
from dsa_indexer.cuda.pipeline import Operands, Pipeline, Ranking, RowTensors, Space, from_row, pad_results
from dsa_indexer.cuda.scheduling import Launch
from dsa_indexer.cuda.target import Target
from dsa_indexer.cuda.triton.jit import note_compiled

if TYPE_CHECKING:
    from dsa_indexer.cuda.hopper.runtime.driver import Launcher


class HopperPipeline(Pipeline[HopperSelector]):
    def __init__(self, config: IndexerConfig, device: torch.device, target: Target, budget: Budget) -> None:
        super().__init__(config, device, HopperSelector, budget, share_bytes(config))
        self.detail = f"Hopper kernels on {target.name}, FP8 tensor cores"
        self._multiprocessors = target.multiprocessors
        self._quantizer, self.scorer = Quantizer(config), Scorer(config, device, target.multiprocessors)
        self.builds = self._quantizer.build, self.scorer.build, selection.BUILD
        self._layout = functools.lru_cache(maxsize=1024)(self._selector.row_layout)
        self._selection = functools.lru_cache(maxsize=1024)(self._choose_selection)

    def warmup_launches(self) -> list[Launch]:
        return [Launch(0, 1, 1, 1, 0, 0, 0, 0)]  # any launch loads them all, but the families score only if it has keys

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
        self, launches: Sequence[Launch], step: Operands, out: torch.Tensor, scores_out: torch.Tensor | None
    ) -> None:
        launcher, scratch, topk = self._launcher, self._scratch.take().data_ptr(), self.config.topk
        out_strides, stop_row = out.stride(), 0
        if scores_out is None:
            unscored, scores_address, scores_strides = topk, 0, (0, 0)
        else:
            unscored, scores_address = 0, scores_out.data_ptr()
            scores_strides = scores_out.stride(0), scores_out.stride(1)
        listed = self._listed_jobs(launches, step) if step.jobs and unscored else {}
        with launcher:
            for launch in launches:
                first_row, stop_row, keys, window = launch[:4]
                rows, (carried, sample_start, stride) = stop_row - first_row, self._layout(keys, window)
                scores, scored = scratch + 4 * carried, keys > unscored
                if scored:
                    space = scratch + 4 * rows * stride
                    queries = self._quantizer.queries(launcher, step.q, step.weights, first_row, rows, space)
                kernel, grid = self._selection(
                    self._selector, rows, keys, window, launch.only_decodes, scores_out is not None
                )
                with_maxima = scored and kernel is selection.SELECT_BEST and self._selector.wants_maxima(window)
                for first_key in range(0, keys, window) if scored else (0,):
                    span, decoded = (first_key, min(first_key + window, keys)), 0
                    if scored:  # directly before selection, which then reads `visible` without waiting
                        own = Window(*span, unscored, scores, stride, sample_start, with_maxima)
                        decoded = self.scorer.score(launcher, step, launch, queries, space, own, listed)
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
                        sample_start,
                        False,  # visible_is_new
                        scores_address + 4 * first_row * scores_strides[0],  # scores_out
                        scores_strides[0],  # scores_out_row_stride
                        scores_strides[1],  # scores_out_column_stride
                        decoded,  # first_row_with_maxima
                        not launch.only_decodes,  # discards, which a decode would only have to wait for
                    )
                    has_maxima = with_maxima and decoded < rows
                    launcher.launch(selection.SELECT_BY_MAXIMA if has_maxima else kernel, grid, arguments)
        if stop_row < out.shape[0]:
            pad_results(launches, out, scores_out)

    def scores(self, launches: Iterable[Launch], step: Operands, out: torch.Tensor) -> None:
        launcher, scratch = self._launcher, self._scratch.take().data_ptr()
        with launcher:
            for launch in launches:
                first_row, stop_row, keys = launch[:3]
                if keys:
                    rows, own_out = stop_row - first_row, out[first_row].data_ptr()
                    queries = self._quantizer.queries(launcher, step.q, step.weights, first_row, rows, scratch)
                    window = Window(0, keys, 0, own_out, out.stride(0), sample_start=0, in_scratch=False)
                    self.scorer.score(launcher, step, launch, queries, scratch, window, {})

    def queries(self, launch: Launch, step: Operands, space: Space) -> tuple[torch.Tensor, torch.Tensor]:
        launcher, first_row, address = self._launcher, launch.first_row, space.q.data_ptr()
        with launcher:
            if self._quantizer.queries(launcher, step.q, step.weights, first_row, space.rows, address)[0] == address:
                return space.q, space.weights
        return from_row(first_row, step.q), from_row(first_row, step.weights)

    def score_windows(
        self, launches: Sequence[Launch], step: Operands, unscored: int
    ) -> Iterator[tuple[Launch, Space, range]]:
        launcher, listed = self._launcher, self._listed_jobs(launches, step) if step.jobs and unscored else {}
        for launch in launches:
            space = self.space(launch)
            if launch.keys <= unscored:
                yield launch, space, range(launch.keys)
                continue
            q, weights = self.queries(launch, step, space)
            queries = q.data_ptr(), weights.data_ptr()
            target = space.keys.scores.data_ptr(), space.keys.scores.stride(0), space.keys.sample_start
            for keys in launch.windows():
                window = Window(keys.start, keys.stop, unscored, *target)
                with launcher:
                    self.scorer.score(launcher, step, launch, queries, space.q.data_ptr(), window, listed)
                yield launch, space, keys

    @functools.cached_property
    def _launcher(self) -> "Launcher":
        from dsa_indexer.cuda.hopper.runtime.driver import Launcher

        launcher = Launcher(self.builds, self.device)
        note_compiled((build, kernel, self.device) for build in self.builds for kernel in build.kernels)
        return launcher

    def _choose_selection(
        self, selector: HopperSelector, rows: int, keys: int, window: int, only_decodes: bool, with_scores: bool
    ) -> tuple[Kernel, Grid]:
        ranked = window + selector.depth * (keys > window) if keys > selector.topk else 0
        if not with_scores and window >= keys and (only_decodes or not selector.wants_maxima(window)):
            at_once = functools.partial(self._launcher.clusters_at_once, selection.SELECT_IN_TWO_PASSES)
            if grid := two_pass_grids.choose_grid(rows, ranked, selector.topk, self._multiprocessors, at_once):
                return selection.SELECT_IN_TWO_PASSES, grid
        at_once = functools.partial(self._launcher.clusters_at_once, selection.SELECT_BEST)
        grid = grids.choose_grid(rows, ranked, only_decodes, self._multiprocessors, at_once)
        return selection.SELECT_WITH_SCORES if with_scores else selection.SELECT_BEST, grid

    def _listed_jobs(self, launches: Iterable[Launch], step: Operands) -> dict[int, torch.Tensor]:
        """By their first row. They pass over the rows within top-k."""
        starts = (launch.first_row + piece.first for launch, piece, _ in self.scorer.job_lists(launches))
        return dict(zip(starts, step.jobs, strict=True))

    def _ranking(self, selector: HopperSelector, memory: torch.Tensor, launch: Launch) -> Ranking:
        return HopperRanking(self._launcher, self._selection, selector, memory, launch)
