"""What the back end asks of a set of kernels. It takes plain tensors, so that it can stand behind custom operators."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

from dsa_indexer.budget import Budget
from dsa_indexer.config import IndexerConfig
from dsa_indexer.cuda.scheduling import Launch, Scheduler, SelectionNeeds
from dsa_indexer.cuda.triton import slots
from dsa_indexer.cuda.triton.jit import launching
from dsa_indexer.intmath import ceil_div

MOST_SPACES = 1024  # that are remembered
AnySelector = TypeVar("AnySelector", bound=SelectionNeeds)


class Operands(NamedTuple):
    """What scoring reads. The rows' metadata and the table are contiguous."""

    q: torch.Tensor
    weights: torch.Tensor
    request_ids: torch.Tensor
    visible: torch.Tensor
    decoding: torch.Tensor
    block_table: torch.Tensor
    keys: torch.Tensor
    scales: torch.Tensor | None
    jobs: Sequence[torch.Tensor] = ()  # from `Pipeline.list_jobs`, if the plan has them


RowTensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # `request_ids`, `visible` and `block_table`


class Ranking(ABC):
    """Selection from the scores in a chunk's scratch."""

    scores: torch.Tensor  # FP32 [rows, at least a window]; each row starts on 16 bytes
    sample_start: int = 0  # from a row's first score to its sample, if selection reads one

    @abstractmethod
    def select(
        self,
        visible: torch.Tensor,
        first_key: int,
        out: torch.Tensor,
        scores_out: torch.Tensor | None,
        visible_is_new: bool = True,
    ) -> None:
        """Takes in one window. Call it on each in order. It writes the first k columns of the chunk's rows, with
        which the tensors begin. `visible` is new unless a scorer was launched after it was written."""


class Space(NamedTuple):
    """A chunk's share of scratch."""

    rows: int
    keys: Ranking
    q: torch.Tensor
    weights: torch.Tensor
    counts: torch.Tensor  # int32 [rows]: how many keys or blocks compete, where that is not `visible`
    aside: torch.Tensor  # FP32 [rows, topk]: the scores of keys that are selected without competing
    blocks: Ranking | None  # a source layer's


def from_row(first: int, tensor: torch.Tensor) -> torch.Tensor:
    """Kernels take an address and strides, so the first chunk needs no view."""
    return tensor[first:] if first else tensor


def results_from_row(
    first: int, out: torch.Tensor, scores_out: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    return (out[first:], None if scores_out is None else scores_out[first:]) if first else (out, scores_out)


def pad_results(launches: Sequence[Launch], out: torch.Tensor, scores_out: torch.Tensor | None) -> None:
    """Answers the rows of padding, which no launch covers."""
    first_row = launches[-1].stop_row if launches else 0
    if first_row < out.shape[0]:
        with torch.inference_mode():  # the outputs may have been made there
            out[first_row:].fill_(-1)
            if scores_out is not None:
                scores_out[first_row:].fill_(-torch.inf)


class Pipeline(ABC, Generic[AnySelector]):
    detail: str

    def __init__(
        self,
        config: IndexerConfig,
        device: torch.device,
        make_selector: Callable[[int], AnySelector],
        budget: Budget,
        scorer_bytes: int = 0,
    ) -> None:
        """`scorer_bytes` is what a scorer takes for each row, after the chunk's weights."""
        self.config, self.device = config, device
        # The places that first keys, recent keys and the newest block leave to selection.
        self.ranked_keys = config.topk - config.first_keys - config.recent_keys
        self.ranked_blocks = (config.candidate_topk_blocks or 1) - 1
        self._selector = make_selector(max(self.ranked_keys, 1))
        self._block_selector = make_selector(max(self.ranked_blocks, 1)) if config.candidate_topk_blocks else None
        self.scheduler = Scheduler(config, self._selector, budget, self._block_selector, scorer_bytes)
        self._scratch = budget.scratch
        self._spaces: dict[Launch, Space] = {}
        budget.hold(self.scheduler.capacity)

    @abstractmethod
    def warmup_launches(self) -> list[Launch]:
        """Chunks of one row that between them reach every kernel."""

    @abstractmethod
    def warmup_kernels(self) -> int:
        """How many those are."""

    def job_words(self, launches: Iterable[Launch]) -> list[int]:
        """The sizes of the int32 tensors that `list_jobs` fills, for kernels that score a shared page once."""
        return []

    def list_jobs(self, launches: Iterable[Launch], rows: RowTensors, jobs: Sequence[torch.Tensor]) -> None:
        raise NotImplementedError

    @abstractmethod
    def store(self, k: torch.Tensor, key_slots: torch.Tensor, keys: torch.Tensor, scales: torch.Tensor | None) -> None:
        pass

    @abstractmethod
    def select(
        self, launches: Sequence[Launch], step: Operands, out: torch.Tensor, scores_out: torch.Tensor | None
    ) -> None:
        pass

    @abstractmethod
    def scores(self, launches: Iterable[Launch], step: Operands, out: torch.Tensor) -> None:
        pass

    @abstractmethod
    def queries(self, launch: Launch, step: Operands, space: Space) -> tuple[torch.Tensor, torch.Tensor]:
        """The chunk's contiguous queries in the cache's format, and FP32 weights: in `space`, unless they came so."""

    @abstractmethod
    def score_windows(
        self, launches: Sequence[Launch], step: Operands, unscored: int
    ) -> Iterator[tuple[Launch, Space, range]]:
        """Scores each window into `space.keys`, in rows that see more than `unscored` keys, and then yields its keys.

        A chunk without such rows is yielded once, with all its keys.
        """

    def space(self, launch: Launch) -> Space:
        """Remembered, since making its views takes longer than a decode's launches."""
        if (space := self._spaces.get(launch)) is None:
            if len(self._spaces) == MOST_SPACES:
                self._spaces.clear()
            space = self._spaces[launch] = self._carve(launch)
        return space

    def to_slots(
        self,
        indices: torch.Tensor,
        request_ids: torch.Tensor,
        block_table: torch.Tensor,
        table_blocks: torch.Tensor,
        block_stride: int,
        out: torch.Tensor,
    ) -> None:
        with launching(self.device):
            slots.to_slots(self.config.page_keys, indices, request_ids, block_table, table_blocks, block_stride, out)

    @abstractmethod
    def _ranking(self, selector: AnySelector, memory: torch.Tensor, launch: Launch) -> Ranking:
        """`memory` has the `ranking_bytes` of each of the rows."""

    def _carve(self, launch: Launch) -> Space:
        rows = launch.stop_row - launch.first_row
        scores, segments, lists, *others = self.scheduler.row_bytes(launch.keys, launch.window)
        sizes = [rows * size for size in (scores + segments + lists, *others)]
        keys, q, weights, counts, aside, blocks = self._scratch.take()[: sum(sizes)].split_with_sizes(sizes)
        block_ranking = None
        if self._block_selector is not None:
            size = self.config.candidate_block_size or 1
            in_blocks = launch._replace(keys=ceil_div(launch.keys, size), window=ceil_div(launch.window, size))
            block_ranking = self._ranking(self._block_selector, blocks, in_blocks)
        return Space(
            rows,
            self._ranking(self._selector, keys, launch),
            q if self.config.key_format.is_fp8 else q.view(torch.bfloat16),
            weights.view(torch.float32),
            counts.view(torch.int32),
            aside.view(torch.float32),
            block_ranking,
        )
