"""Lays a chunk's temporaries out in scratch, and cuts steps into chunks that fit it."""

import bisect
import functools
from typing import NamedTuple, Protocol

import numpy as np

from dsa_indexer.chunking import Chunk, chunk_evenly, chunk_requests
from dsa_indexer.config import IndexerConfig, budget_bytes, budget_error, decode_tokens, max_keys
from dsa_indexer.intmath import ceil_div, round_up
from dsa_indexer.plan import HostStep

WINDOW_ALIGNMENT = 1024  # whole blocks of the scoring kernel
ALLOCATOR_BLOCK = 2 << 20
WANTED_ROWS = 64  # keys are cut before a chunk gets shorter than this, since each chunk reads them all again


class Launch(NamedTuple):
    """One chunk. The other row numbers count from its first."""

    first_row: int
    stop_row: int
    keys: int
    window: int  # keys scored at once
    first_decode: int
    stop_decode: int
    first_prefill: int
    stop_prefill: int

    @property
    def only_decodes(self) -> bool:
        return self.first_prefill == self.stop_prefill


class RowBytes(NamedTuple):
    """Scratch that one row takes. Each part is a multiple of 16 bytes."""

    scores: int
    segments: int
    lists: int
    q: int
    weights: int


class SelectionNeeds(Protocol):
    """The most keys that selection takes at once, and the 32-bit words of scratch that it needs for a row."""

    def widest_window(self, keys: int) -> int: ...
    def segment_words(self, window: int) -> int: ...
    def list_words(self, keys: int, window: int) -> int: ...


class Scheduler:
    def __init__(self, config: IndexerConfig, selector: SelectionNeeds) -> None:
        self._config = config
        self._selector = selector
        self._q_bytes = round_up(config.num_heads * config.head_dim * (1 if config.cache_dtype == "fp8" else 2), 16)
        self._weight_bytes = round_up(4 * config.num_heads, 16)
        longest = max(max_keys(config), 1)
        least = sum(self.row_bytes(longest + WINDOW_ALIGNMENT, WINDOW_ALIGNMENT))
        budget = budget_bytes(config)
        if budget < least:
            raise budget_error(config, "cuda", least)
        # The allocator rounds large blocks up, and that counts too.
        budget -= budget % (ALLOCATOR_BLOCK if budget >= 5 * ALLOCATOR_BLOCK else 512)
        needed = config.max_num_batched_tokens * sum(self.row_bytes(longest, selector.widest_window(longest)))
        self.capacity = max(min(budget, needed), least)
        self._room = functools.lru_cache(maxsize=1024)(self._rows_that_fit)

    def row_bytes(self, keys: int, window: int) -> RowBytes:
        return RowBytes(
            scores=4 * round_up(max(window, 1), 64),
            segments=4 * self._selector.segment_words(window),
            lists=4 * self._selector.list_words(keys, window),
            q=self._q_bytes,
            weights=self._weight_bytes,
        )

    def for_lengths(self, step: HostStep) -> tuple[Launch, ...]:
        rows = int(step.query_lens.sum())
        if not rows:
            return ()
        ratio = self._config.compress_ratio
        longest = int(step.seq_lens.max(where=step.query_lens > 0, initial=0)) // ratio
        window = self._window(longest, rows)
        if rows <= self._room(longest, window):
            chunks = [Chunk(0, rows, longest)]
        else:
            chunks = chunk_requests(step, ratio, lambda keys: self._room(min(_coarse(keys), longest), window))
        decoding = step.query_lens <= decode_tokens(self._config)
        decodes, prefills = (_RowRuns(step, kind) for kind in (decoding, ~decoding))
        return tuple(
            Launch(*chunk, min(window, chunk.keys), *decodes.within(chunk), *prefills.within(chunk)) for chunk in chunks
        )

    def for_bounds(self, rows: int, keys: int, max_query_len: int) -> tuple[Launch, ...]:
        window = self._window(keys, rows)
        prefills = max_query_len > decode_tokens(self._config)
        return tuple(
            Launch(first, stop, keys, window, 0, stop - first, 0, stop - first if prefills else 0)
            for first, stop, _ in chunk_evenly(0, rows, keys, self._rows_that_fit(keys, window))
        )

    def widest_window(self, longest: int) -> int:
        """The most keys, up to `longest`, that a single row can take at once."""
        widths = range(1, self._selector.widest_window(longest) + 1)
        return bisect.bisect_right(widths, self.capacity, key=lambda keys: sum(self.row_bytes(keys, keys)))

    def _rows_that_fit(self, keys: int, window: int) -> int:
        return self.capacity // sum(self.row_bytes(keys, min(window, keys)))

    def _window(self, keys: int, rows: int) -> int:
        """Halves until enough rows fit, but not past where the scores stop being most of a row's bytes."""
        window = self._selector.widest_window(keys)
        while window > WINDOW_ALIGNMENT and self._rows_that_fit(keys, window) < min(rows, WANTED_ROWS):
            sizes = self.row_bytes(keys, window)
            if 4 * sizes.scores < 3 * sum(sizes) and sum(sizes) <= self.capacity:
                break
            window = round_up(ceil_div(window, 2), WINDOW_ALIGNMENT)
        return window


def _coarse(keys: int) -> int:
    """Rounded up by at most an eighth, a batch's lengths come down to a few whose room is remembered."""
    return round_up(keys, 1 << max(keys.bit_length() - 4, 0))


class _RowRuns:
    """The rows of some of a step's requests."""

    def __init__(self, step: HostStep, chosen: np.ndarray) -> None:
        chosen = chosen & (step.query_lens > 0)
        self._firsts = step.first_rows[chosen].tolist()
        self._stops = (step.first_rows + step.query_lens)[chosen].tolist()

    def within(self, chunk: Chunk) -> tuple[int, int]:
        """The least range of the chunk's rows that holds them all."""
        first = bisect.bisect_right(self._stops, chunk.first_row)
        last = bisect.bisect_left(self._firsts, chunk.stop_row) - 1
        if first > last:
            return 0, 0
        return max(self._firsts[first] - chunk.first_row, 0), min(self._stops[last], chunk.stop_row) - chunk.first_row
