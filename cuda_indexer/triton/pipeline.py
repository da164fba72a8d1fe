"""Launches a layer's Triton kernels, chunk by chunk, in one block of scratch."""

from collections.abc import Iterable, Iterator, Sequence

import torch

from dsa_indexer.budget import Budget
from dsa_indexer.checks import FLOATS
from dsa_indexer.config import IndexerConfig, max_keys
from dsa_indexer.cuda.pipeline import Operands, Pipeline, Ranking, Space, from_row, pad_results, results_from_row
from dsa_indexer.cuda.scheduling import WINDOW_ALIGNMENT, Launch
from dsa_indexer.cuda.target import Target
from dsa_indexer.cuda.triton.jit import launching
from dsa_indexer.cuda.triton.quantize import TritonQuantizer
from dsa_indexer.cuda.triton.scoring import TritonScorer
from dsa_indexer.cuda.triton.selection import TritonRanking
from dsa_indexer.cuda.triton.tiling import Selector
from dsa_indexer.intmath import ceil_div


class TritonPipeline(Pipeline[Selector]):
    def __init__(self, config: IndexerConfig, device: torch.device, target: Target, budget: Budget) -> None:
        super().__init__(config, device, Selector, budget)
        self._quantizer, self._q_dtype = TritonQuantizer(config, target.has_fp8), config.key_format.dtype
        self.decode_scorer = TritonScorer(config, target, decoding=True)
        self.prefill_scorer = TritonScorer(config, target, decoding=False)
        self._has_dependent_launch = target.has_dependent_launch
        fp8 = "FP8 tensor cores" if target.has_fp8 else "FP8 decoded in the kernel"
        self.detail = f"Triton kernels on {target.name}, {fp8 if config.key_format.is_fp8 else 'BF16 keys'}"

    def warmup_launches(self) -> list[Launch]:
        """No kernel depends on a step's sizes, so one row warms each: every tile of selection, and the merge."""
        longest = max_keys(self.config)
        widest = self.scheduler.widest_window(max(longest, 1))
        windows = {widest} if not self.ranked_keys else set()
        for selector, size in self._selectors():
            windows |= {min(size * each, widest) for each in selector.distinct_windows(ceil_div(widest, size))}
        shapes = [(window, window) for window in sorted(windows)]
        if longest > min(self.config.topk, WINDOW_ALIGNMENT):
            shapes.append((max(self.config.topk, WINDOW_ALIGNMENT) + 1, WINDOW_ALIGNMENT))
        return [Launch(0, 1, *shape, 0, 1, 0, 1) for shape in shapes]

    def warmup_kernels(self) -> int:
        kernels = {
            (selector.depth, variant)
            for selector, size in self._selectors()
            for each in self.warmup_launches()
            for variant in selector.kernels(ceil_div(each.keys, size), ceil_div(each.window, size))
        }
        scorers = {self.decode_scorer.tokens, self.prefill_scorer.tokens}
        queries = (len(FLOATS) + 1) * len(FLOATS)  # each dtype of q with each of the weights
        return len(FLOATS) + queries + len(scorers) + len(kernels) + 1  # storing comes first, and slots last

    def store(self, k: torch.Tensor, key_slots: torch.Tensor, keys: torch.Tensor, scales: torch.Tensor | None) -> None:
        with launching(self.device):
            self._quantizer.store(k, key_slots, keys, scales)

    def select(
        self, launches: Sequence[Launch], step: Operands, out: torch.Tensor, scores_out: torch.Tensor | None
    ) -> None:
        unscored = self.config.topk if scores_out is None else 0
        with launching(self.device):
            for launch, space, keys in self.score_windows(launches, step, unscored):
                first = launch.first_row
                visible, results = from_row(first, step.visible), results_from_row(first, out, scores_out)
                space.keys.select(visible, keys.start, *results, visible_is_new=launch.keys <= unscored)
        pad_results(launches, out, scores_out)

    def scores(self, launches: Iterable[Launch], step: Operands, out: torch.Tensor) -> None:
        with launching(self.device):
            for launch in launches:
                if launch.keys:
                    queries = self.queries(launch, step, self.space(launch))
                    self._score(launch, step, queries, range(launch.keys), 0, from_row(launch.first_row, out))

    def queries(self, launch: Launch, step: Operands, space: Space) -> tuple[torch.Tensor, torch.Tensor]:
        q, weights = from_row(launch.first_row, step.q), from_row(launch.first_row, step.weights)
        ready = q.dtype == self._q_dtype and weights.dtype == torch.float32
        if ready and q.is_contiguous() and weights.is_contiguous() and q.data_ptr() % 16 == 0:
            return q, weights
        self._quantizer.queries(q, weights, space.rows, space.q, space.weights)
        return space.q, space.weights

    def score_windows(
        self, launches: Sequence[Launch], step: Operands, unscored: int
    ) -> Iterator[tuple[Launch, Space, range]]:
        for launch in launches:
            space = self.space(launch)
            if launch.keys <= unscored:
                yield launch, space, range(launch.keys)
                continue
            queries = self.queries(launch, step, space)
            for keys in launch.windows():
                self._score(launch, step, queries, keys, unscored, space.keys.scores)
                yield launch, space, keys

    def _score(
        self,
        launch: Launch,
        step: Operands,
        queries: tuple[torch.Tensor, torch.Tensor],
        keys: range,
        unscored: int,
        out: torch.Tensor,
    ) -> None:
        for scorer, rows in (
            (self.decode_scorer, range(launch.first_decode, launch.stop_decode)),
            (self.prefill_scorer, range(launch.first_prefill, launch.stop_prefill)),
        ):
            if rows:
                scorer.score(step, launch.first_row, queries, rows, keys, unscored, out)

    def _ranking(self, selector: Selector, memory: torch.Tensor, launch: Launch) -> Ranking:
        rows = launch.stop_row - launch.first_row
        return TritonRanking(selector, memory, rows, launch.keys, launch.window, self._has_dependent_launch)

    def _selectors(self) -> list[tuple[Selector, int]]:
        """Those that run, each with the keys that one of its scores stands for."""
        selectors = [(self._selector, 1)] if self.ranked_keys else []
        if self._block_selector is not None and self.ranked_blocks:
            selectors.append((self._block_selector, self.config.candidate_block_size or 1))
        return selectors
