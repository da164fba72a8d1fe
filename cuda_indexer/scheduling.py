"""Lays a chunk's temporaries out in scratch, and cuts steps into chunks that fit it."""

import bisect
import functools
import sys
from typing import NamedTuple, Protocol

import numpy as np

from dsa_indexer.budget import Budget
from dsa_indexer.config import IndexerConfig, decode_tokens, max_keys
from dsa_indexer.intmath import ceil_div, largest, round_up
from dsa_indexer.planning.chunking import Chunk, chunk_evenly, chunk_requests
from dsa_indexer.planning.plan import HostStep

WINDOW_ALIGNMENT = 1024  # whole blocks of the scoring kernel
ALLOCATOR_BLOCK = 2 << 20
UNIFORM_DECODE_TOKENS = 8  # where a decode may be this long, prefills get the arithmetic of decodes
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

    def windows(self) -> list[range]:
        """Of a chunk that has keys."""
        return [range(first, min(first + self.window, self.keys)) for first in range(0, self.keys, self.window)]


class RowBytes(NamedTuple):
    """Scratch that one row takes. Each part is a multiple of 16 bytes."""

    scores: int
    segments: int
    lists: int
    q: int
    weights: int
    counts: int  # this and the next two are for the families: see `Space`
    aside: int
    blocks: int


class SelectionNeeds(Protocol):
    """The most keys that selection takes at once, and the 32-bit words of scratch that it needs for a row."""

    def widest_window(self, keys: int) -> int: ...
    def segment_words(self, window: int) -> int: ...
    def list_words(self, keys: int, window: int) -> int: ...


def ranking_bytes(selector: SelectionNeeds, keys: int, window: int) -> tuple[int, int, int]:
    """A row's scores, segments and lists."""
    return 4 * round_up(max(window, 1), 64), 4 * selector.segment_words(window), 4 * selector.list_words(keys, window)


class Scheduler:
    def __init__(
        self,
        config: IndexerConfig,
        selector: SelectionNeeds,
        budget: Budget,
        block_selector: SelectionNeeds | None = None,
        scorer_bytes: int = 0,
    ) -> None:
        """`block_selector` ranks a source layer's candidate blocks. `scorer_bytes` count with a row's weights."""
        self._config = config
        self._selector, self._block_selector = selector, block_selector
        self._block_size = config.candidate_block_size or 1
        self._aside_bytes = round_up(4 * config.topk, 16) if config.first_keys or config.recent_keys else 0
        self._count_bytes = 16 if self._aside_bytes or block_selector is not None else 0
        self._q_bytes = round_up(config.num_heads * config.head_dim * config.key_format.dtype.itemsize, 16)
        self._weight_bytes = round_up(4 * config.num_heads, 16) + scorer_bytes
        longest = max(max_keys(config), 1)
        least = sum(self.row_bytes(longest + WINDOW_ALIGNMENT, WINDOW_ALIGNMENT))
        if budget.bytes < least:
            raise budget.too_small("this geometry on the cuda back end", least)
        # The allocator rounds large blocks up, and that counts too.
        room = budget.bytes - budget.bytes % (ALLOCATOR_BLOCK if budget.bytes >= 5 * ALLOCATOR_BLOCK else 512)
        needed = config.max_num_batched_tokens * sum(self.row_bytes(longest, self._widest_ranked(longest)))
        self.capacity = max(min(room, needed), least)
        self._room = functools.lru_cache(maxsize=1024)(self._rows_that_fit)

    def row_bytes(self, keys: int, window: int) -> RowBytes:
        blocks, size = 0, self._block_size
        if self._block_selector is not None:
            blocks = sum(ranking_bytes(self._block_selector, ceil_div(keys, size), ceil_div(window, size)))
        scores, segments, lists = ranking_bytes(self._selector, keys, window)
        return RowBytes(
            scores, segments, lists, self._q_bytes, self._weight_bytes, self._count_bytes, self._aside_bytes, blocks
        )

    def for_lengths(self, step: HostStep) -> tuple[Launch, ...]:
        rows = step.tokens
        if not rows:
            return ()
        ratio = self._config.compress_ratio
        longest = largest(step.scheduled_seq_lens) // ratio
        window, least_room = self._window(longest, rows)

        def room(keys: int) -> int:
            keys = _coarse(keys)
            return least_room if keys >= longest else self._room(keys, min(window, keys))

        chunks = [Chunk(0, rows, longest)] if rows <= least_room else chunk_requests(step, ratio, room)
        kinds = _rows_by_kind(step, decode_tokens(self._config), chunks)
        return tuple(Launch(*chunk, min(window, chunk.keys), *own) for chunk, own in zip(chunks, kinds, strict=True))

    def for_bounds(self, rows: int, keys: int, max_query_len: int) -> tuple[Launch, ...]:
        window, room = self._window(keys, rows)
        prefills = max_query_len > decode_tokens(self._config)
        return tuple(
            Launch(first, stop, keys, window, 0, stop - first, 0, stop - first if prefills else 0)
            for first, stop, _ in chunk_evenly(0, rows, keys, room)
        )

    def widest_window(self, longest: int) -> int:
        """The most keys, up to `longest`, that a single row can take at once."""
        widths = range(1, self._widest_ranked(longest) + 1)
        return bisect.bisect_right(widths, self.capacity, key=lambda keys: sum(self.row_bytes(keys, keys)))

    def _widest_ranked(self, keys: int) -> int:
        """A source layer ranks keys and blocks in the same windows."""
        window, size = self._selector.widest_window(keys), self._block_size
        if self._block_selector is None:
            return window
        block_window = size * self._block_selector.widest_window(ceil_div(keys, size))
        if min(window, block_window) == keys:
            return keys
        return min(self._selector.widest_window(sys.maxsize), size * self._block_selector.widest_window(sys.maxsize))

    def _rows_that_fit(self, keys: int, window: int) -> int:
        return self.capacity // sum(self.row_bytes(keys, window))

    def _window(self, keys: int, rows: int) -> tuple[int, int]:
        """With the rows that then fit. It halves until enough do, but not past where the scores stop being most of a
        row's bytes."""
        window = self._widest_ranked(keys)
        while True:
            sizes = self.row_bytes(keys, window)
            room = self.capacity // sum(sizes)
            gains_little = room > 0 and 4 * sizes.scores < 3 * (sum(sizes) - sizes.blocks)
            if window <= WINDOW_ALIGNMENT or room >= min(rows, WANTED_ROWS) or gains_little:
                return window, room
            window = round_up(ceil_div(window, 2), WINDOW_ALIGNMENT)


def _coarse(keys: int) -> int:
    """Rounded up by at most an eighth, a batch's lengths come down to a few whose room is remembered."""
    shift = max(keys.bit_length() - 4, 0)
    return -(-keys >> shift) << shift


def _rows_by_kind(step: HostStep, most_decoded: int, chunks: list[Chunk]) -> list[tuple[int, ...]]:
    """For each chunk, the least range of its rows that holds its decodes, and then its prefills."""
    prefilling = step.query_lens > most_decoded
    prefills = np.count_nonzero(prefilling)
    if not prefills:
        return [(0, stop - first, 0, 0) for first, stop, _ in chunks]
    if prefills == np.count_nonzero(step.query_lens):
        return [(0, 0, 0, stop - first) for first, stop, _ in chunks]
    # A byte for each row, since bytes are searched faster than any array.
    kinds = prefilling.repeat(step.query_lens).tobytes()
    return [(*_extent(kinds[first:stop], 0), *_extent(kinds[first:stop], 1)) for first, stop, _ in chunks]


def _extent(kinds: bytes, kind: int) -> tuple[int, int]:
    return max(kinds.find(kind), 0), kinds.rfind(kind) + 1
