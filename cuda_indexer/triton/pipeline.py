"""Launches a layer's Triton kernels, chunk by chunk, in one block of scratch."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from dsa_indexer.budget import Budget
from dsa_indexer.checks import FLOATS
from dsa_indexer.config import IndexerConfig, max_keys
from dsa_indexer.cuda.pipeline import Operands, Pipeline, pad_results
from dsa_indexer.cuda.scheduling import WINDOW_ALIGNMENT, Launch, Scheduler
from dsa_indexer.cuda.target import Target
from dsa_indexer.cuda.triton import quantize
from dsa_indexer.cuda.triton.jit import launching
from dsa_indexer.cuda.triton.scoring import TritonScorer
from dsa_indexer.cuda.triton.selection import Selector, Workspace


class _Space(NamedTuple):
    """A chunk's share of scratch, part for part as `RowBytes` counts it."""

    scores: torch.Tensor
    segments: torch.Tensor
    lists: torch.Tensor
    q: torch.Tensor
    weights: torch.Tensor


class TritonPipeline(Pipeline):
    def __init__(self, config: IndexerConfig, device: torch.device, target: Target, budget: Budget) -> None:
        self.selector = Selector(config.topk)
        super().__init__(config, device, Scheduler(config, self.selector, budget), budget)
        self._native_fp8 = target.has_fp8
        self.decode_scorer = TritonScorer(config, target, decoding=True)
        self.prefill_scorer = TritonScorer(config, target, decoding=False)
        fp8 = "FP8 tensor cores" if target.has_fp8 else "FP8 decoded in the kernel"
        self.detail = f"Triton kernels on {target.name}, {fp8 if config.key_format.is_fp8 else 'BF16 keys'}"

    def warmup_launches(self) -> list[Launch]:
        """No kernel depends on a step's sizes, so one row warms each: every tile of selection, and the merge."""
        longest = max_keys(self.config)
        widest = self.scheduler.widest_window(max(longest, 1))
        shapes = [(window, window) for window in sorted(self.selector.distinct_windows(widest))]
        if longest > self.config.topk:
            shapes.append((max(self.config.topk, WINDOW_ALIGNMENT) + 1, WINDOW_ALIGNMENT))
        return [Launch(0, 1, *shape, 0, 1, 0, 1) for shape in shapes]

    def warmup_kernels(self) -> int:
        kernels = {name for each in self.warmup_launches() for name in self.selector.kernels(each.keys, each.window)}
        scorers = {self.decode_scorer.tokens, self.prefill_scorer.tokens}
        queries = (len(FLOATS) + 1) * len(FLOATS)  # each dtype of q with each of the weights
        return len(FLOATS) + queries + len(scorers) + len(kernels) + 1  # storing comes first, and slots last

    def store(self, k: torch.Tensor, key_slots: torch.Tensor, keys: torch.Tensor, scales: torch.Tensor | None) -> None:
        with launching(self._device):
            quantize.store_keys(self.config, self._native_fp8, k, key_slots, keys, scales)

    def select(
        self, launches: Iterable[Launch], step: Operands, out: torch.Tensor, scores_out: torch.Tensor | None
    ) -> None:
        stop_row, unscored = 0, self.config.topk if scores_out is None else 0
        with launching(self._device):
            for launch in launches:
                stop_row = launch.stop_row
                space = self._carve(launch)
                rows = slice(launch.first_row, stop_row)
                scored = launch.keys > unscored
                operands = self._chunk_operands(step, rows, space) if scored else None
                visible, outputs = step.visible[rows], (out[rows], None if scores_out is None else scores_out[rows])
                workspace = Workspace(space.segments, space.lists)
                for first_key in range(0, launch.keys, launch.window) if scored else (0,):
                    if operands is not None:
                        keys = range(first_key, min(first_key + launch.window, launch.keys))
                        self._score(launch, operands, keys, unscored, space.scores)
                    self.selector.select(
                        space.scores, visible, launch.keys, first_key, launch.window, workspace, *outputs
                    )
            if stop_row < out.shape[0]:
                pad_results(stop_row, out, scores_out)

    def scores(self, launches: Iterable[Launch], step: Operands, out: torch.Tensor) -> None:
        with launching(self._device):
            for launch in launches:
                if launch.keys:
                    rows = slice(launch.first_row, launch.stop_row)
                    operands = self._chunk_operands(step, rows, self._carve(launch))
                    self._score(launch, operands, range(launch.keys), 0, out[rows])

    def _score(self, launch: Launch, operands: Operands, keys: range, unscored: int, out: torch.Tensor) -> None:
        for scorer, rows in (
            (self.decode_scorer, range(launch.first_decode, launch.stop_decode)),
            (self.prefill_scorer, range(launch.first_prefill, launch.stop_prefill)),
        ):
            if rows:
                scorer.score(operands, rows, keys, unscored, out)

    def _chunk_operands(self, step: Operands, rows: slice, space: _Space) -> Operands:
        q, weights = step.q[rows], step.weights[rows]
        ready = q.dtype == self.config.key_format.dtype and weights.dtype == torch.float32
        if not (ready and q.is_contiguous() and weights.is_contiguous() and q.data_ptr() % 16 == 0):
            quantize.quantize_queries(self.config, self._native_fp8, q, weights, space.q, space.weights)
            q, weights = space.q, space.weights
        return step._replace(
            q=quantize.as_bytes(q),
            weights=weights,
            request_ids=step.request_ids[rows],
            visible=step.visible[rows],
            decoding=step.decoding[rows],
        )

    def _carve(self, launch: Launch) -> _Space:
        rows = launch.stop_row - launch.first_row
        sizes = [rows * size for size in self.scheduler.row_bytes(launch.keys, launch.window)]
        scores, segments, lists, q, weights = self._scratch.take()[: sum(sizes)].split(sizes)
        return _Space(
            scores.view(torch.float32).view(rows, sizes[0] // (4 * rows)),
            segments.view(torch.int32),
            lists.view(torch.int32),
            q if self.config.key_format.is_fp8 else q.view(torch.bfloat16),
            weights.view(torch.float32),
        )
