"""What the back end asks of a set of kernels. It takes plain tensors, so that it can stand behind custom operators."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from dsa_indexer.budget import Budget
from dsa_indexer.config import IndexerConfig
from dsa_indexer.cuda.scheduling import Launch, Scheduler
from dsa_indexer.cuda.triton import slots
from dsa_indexer.cuda.triton.jit import launching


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


def pad_results(first_row: int, out: torch.Tensor, scores_out: torch.Tensor | None) -> None:
    """Answers the rows of padding, which no launch covers."""
    out[first_row:].fill_(-1)
    if scores_out is not None:
        scores_out[first_row:].fill_(-torch.inf)


class Pipeline(ABC):
    detail: str

    def __init__(self, config: IndexerConfig, device: torch.device, scheduler: Scheduler, budget: Budget) -> None:
        self.config = config
        self.scheduler = scheduler
        self._device = device
        self._scratch = budget.scratch
        budget.hold(scheduler.capacity)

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
        self, launches: Iterable[Launch], step: Operands, out: torch.Tensor, scores_out: torch.Tensor | None
    ) -> None:
        pass

    @abstractmethod
    def scores(self, launches: Iterable[Launch], step: Operands, out: torch.Tensor) -> None:
        pass

    def to_slots(
        self,
        indices: torch.Tensor,
        request_ids: torch.Tensor,
        block_table: torch.Tensor,
        table_blocks: torch.Tensor,
        block_stride: int,
        out: torch.Tensor,
    ) -> None:
        with launching(self._device):
            slots.to_slots(self.config.page_keys, indices, request_ids, block_table, table_blocks, block_stride, out)
