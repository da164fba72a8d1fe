"""Prompts and decodes, each as the same problem: rows of one size, columns of blocks, and two costs.

The first cost is tokens and the second attention. Methods take arrays that broadcast.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from dsa_indexer.intmath import ceil_div
from dsa_indexer.warmup.server_buckets import drafts, padding
from dsa_indexer.warmup.server_buckets.bucket_set import Bucket
from dsa_indexer.warmup.server_buckets.limits import ServerLimits
from dsa_indexer.warmup.server_buckets.padding import Padding
from dsa_indexer.warmup.server_buckets.upstream import server

QUERY_STEP = 64
FINEST_QUERY_STEP = 32  # that of vllm-gaudi's own fallback
SMALLEST_BOUNDED_QUERY, SMALLEST_BOUNDED_BLOCKS = 128, 32
TOKEN_IMPORTANCE, BATCH_IMPORTANCE = 0.4, 1.25
# Padded pairs matter more where a token sees more keys. The power is below 1, or short prompts would get no buckets.
UNIT_KEYS, KEYS_POWER = 32768, 0.55


def ladder(first: int, last: int, step: int, max_padding: float, offset: float = 0) -> list[int]:
    """The fewest multiples of `step` such that, past `first`, padding is at most that share of `offset` + size."""
    sizes = [min(first, last)]
    while sizes[-1] < last:
        reach = math.floor((sizes[-1] + 1 + max_padding * offset) / (1 - max_padding))
        sizes.append(last if reach >= last else min(max(reach // step * step, sizes[-1] + step), last))
    return sizes


class Phase(ABC):
    name: str
    row_step: int
    last_row: int
    first_column: int
    last_column: int
    whole_rows = False
    """Whether each row must reach the last column."""
    same_columns = False
    """Whether all rows must have the same columns."""

    def __init__(self, limits: ServerLimits) -> None:
        self.limits = limits

    @abstractmethod
    def bucket(self, row: int, column: int) -> Bucket: ...

    @abstractmethod
    def place(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each step's row and column."""

    @abstractmethod
    def weights(self, steps: np.ndarray) -> np.ndarray:
        """`[2, steps]`, such that each cost would sum to 1 without padding."""

    @abstractmethod
    def importance(self, steps: np.ndarray) -> tuple[float, float]:
        """How much each cost matters to a service with these steps."""

    @abstractmethod
    def price(self, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        """The attention cost of a bucket. Its token cost is its row."""

    @abstractmethod
    def columns_of(self, least_row: int, row: int) -> tuple[int, int]:
        """The first and last column of the steps from `least_row` to `row`."""

    @abstractmethod
    def cap(self, row: int) -> int:
        """The last column that warmup's dummy requests can have."""

    @abstractmethod
    def padding(self, buckets: Sequence[Bucket], steps: np.ndarray) -> Padding: ...

    @abstractmethod
    def bounded_rows(self, max_padding: float) -> list[int]: ...

    @abstractmethod
    def bounded_columns(self, row: int, last: int, max_padding: float) -> list[int]: ...

    def least_column(self, row: int) -> int:
        """The server drops buckets below this."""
        return self.first_column

    def distinct_rows(self, rows: Sequence[int]) -> list[int]:
        """Those of the ascending `rows` that warmup can tell apart."""
        return list(rows)


class Prompts(Phase):
    """Single prompts: rows are query tokens, and columns context blocks."""

    name = "prompt"

    def __init__(self, limits: ServerLimits) -> None:
        super().__init__(limits)
        self.row_step = max(min(QUERY_STEP, limits.block_size), 2)
        self.last_row = limits.max_query
        self.first_column, self.last_column = 0, limits.max_context_blocks
        self.same_columns = limits.data_parallel

    def bucket(self, row: int, column: int) -> Bucket:
        return 1, row, column

    def place(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return steps[:, 0], -(-steps[:, 1] // self.limits.block_size)

    def weights(self, steps: np.ndarray) -> np.ndarray:
        query, context = steps.T.astype(float)
        return np.ones(len(steps)) / [[query.sum()], [(query * (query + context)).sum()]]

    def importance(self, steps: np.ndarray) -> tuple[float, float]:
        keys = np.average(steps.sum(axis=1), weights=steps[:, 0])
        return TOKEN_IMPORTANCE, (keys / UNIT_KEYS) ** KEYS_POWER

    def price(self, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        return row * (row + column * self.limits.block_size)

    def columns_of(self, least_row: int, row: int) -> tuple[int, int]:
        return 0, ceil_div(self.limits.max_model_len - least_row, self.limits.block_size)

    def cap(self, row: int) -> int:
        return server.dummy_context_cap(self.limits, row)

    def padding(self, buckets: Sequence[Bucket], steps: np.ndarray) -> Padding:
        return padding.prompt_padding(buckets, steps, self.limits)

    def bounded_rows(self, max_padding: float, last: int | None = None) -> list[int]:
        first = max(min(SMALLEST_BOUNDED_QUERY, self.limits.block_size), 2)
        return self.distinct_rows(ladder(first, last or self.last_row, min(first, FINEST_QUERY_STEP), max_padding))

    def bounded_columns(self, row: int, last: int, max_padding: float) -> list[int]:
        return ladder(0, last, 1, max_padding, offset=row / self.limits.block_size)

    def distinct_rows(self, rows: Sequence[int]) -> list[int]:
        # A dummy prompt is shorter than its bucket by the drafts, and must not fit the bucket below.
        lookahead = self.limits.speculative_tokens
        kept = [rows[-1]]
        for row in reversed(rows[:-1]):
            if lookahead < row < kept[-1] - lookahead:
                kept.append(row)
        return kept[::-1]


class Decodes(Phase):
    """Rows are sequences, and columns their blocks together."""

    name = "decode"

    def __init__(self, limits: ServerLimits) -> None:
        super().__init__(limits)
        self.row_step, self.last_row = 1, limits.max_decode_batch
        self.first_column, self.last_column = 1, limits.decode_ceiling
        # The runner then looks up the batch by the count of blocks, and the blocks by their highest id.
        self.whole_rows = limits.contiguous_pa

    def bucket(self, row: int, column: int) -> Bucket:
        column = min(column, self.columns_of(row, row)[1])
        # Warmup reaches one bucket of a row past its cap, so that must be the one which the server adds for drafts.
        if self.limits.speculative_tokens and not self.whole_rows and column >= self.cap(row):
            column = row * self.limits.sequence_blocks
        return row, 1, column

    def place(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return steps[:, 0], steps[:, 1]

    def weights(self, steps: np.ndarray) -> np.ndarray:
        # Each step counts by its own share of padding, or a lightly loaded server would count for nothing.
        return 1 / (steps.T * len(steps))

    def importance(self, steps: np.ndarray) -> tuple[float, float]:
        return BATCH_IMPORTANCE, 1

    def price(self, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        return column if self.whole_rows else np.minimum(column, row * self.limits.sequence_blocks)

    def columns_of(self, least_row: int, row: int) -> tuple[int, int]:
        if self.whole_rows:
            return least_row, self.last_column
        return least_row, min(row * self.limits.sequence_blocks, self.last_column)

    def cap(self, row: int) -> int:
        return server.dummy_blocks_cap(self.limits, row)

    def padding(self, buckets: Sequence[Bucket], steps: np.ndarray) -> Padding:
        return padding.decode_padding(buckets, steps)

    def bounded_rows(self, max_padding: float) -> list[int]:
        return drafts.closed_rows(ladder(1, self.last_row, 1, max_padding), self.limits)

    def bounded_columns(self, row: int, last: int, max_padding: float) -> list[int]:
        return ladder(max(row, min(SMALLEST_BOUNDED_BLOCKS, self.limits.sequence_blocks)), last, 1, max_padding)

    def least_column(self, row: int) -> int:
        return row
