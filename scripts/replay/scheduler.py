"""A chunked-prefill scheduler after vLLM's. It deals in lengths and page numbers alone, and touches no device."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dsa_indexer.config import IndexerConfig, decode_tokens
from dsa_indexer.intmath import ceil_div
from dsa_indexer.scripts.replay.pages import PagePool
from dsa_indexer.scripts.support.traces import Request

DRAFT_ACCEPTANCE = 0.7

PageName = tuple[int, int]
"""A prefix of whole hash blocks, and the place of a page that ends within the last of them."""


class Chunk(NamedTuple):
    """One request's tokens in one step."""

    request: int  # its index among the scheduler's requests
    start: int
    stop: int
    kept: int  # positions from here to `stop` hold rejected drafts, and are computed again
    prefix_hit: int  # in a request's first chunk, the tokens found in the cache; else 0
    decoding: bool

    @property
    def tokens(self) -> int:
        return self.stop - self.start


class Step(NamedTuple):
    chunks: list[Chunk]
    block_table: np.ndarray  # int32 [chunks, blocks], -1 past a chunk's last block

    @property
    def query_lens(self) -> list[int]:
        return [chunk.tokens for chunk in self.chunks]

    @property
    def seq_lens(self) -> list[int]:
        return [chunk.stop for chunk in self.chunks]


@dataclass
class _Running:
    index: int
    request: Request
    pages: np.ndarray
    page_names: list[PageName]
    computed: int

    @property
    def decoding(self) -> bool:
        return self.computed >= self.request.prompt_tokens


class Scheduler:
    """Serves requests in order, all waiting from the start: each step takes decodes, then prefills, then new requests.

    A request is admitted once all the pages it will need are free, so none is ever preempted.
    """

    def __init__(self, config: IndexerConfig, requests: Sequence[Request], num_pages: int, seed: int) -> None:
        room = min(config.max_model_len, num_pages * config.block_size)
        for index, request in enumerate(requests):
            if request.prompt_tokens < 1 or request.length > room:
                raise ValueError(
                    f"requests[{index}] must have a prompt, and at most the {room} tokens that both max_model_len and "
                    f"the cache allow, got {request.prompt_tokens} + {request.output_tokens}"
                )
        self._config = config
        self._requests = requests
        self._rng = random.Random(seed)
        self._pool = PagePool(num_pages, self._rng)
        self._admitted = 0
        self._running: list[_Running] = []
        self._prefixes: dict[tuple[int, int], int] = {}

    @property
    def evictions(self) -> int:
        """Cached prefix pages that were given over to other tokens."""
        return self._pool.evictions

    def steps(self) -> Iterator[Step]:
        """Each step counts as computed once the next is asked for."""
        while batch := self._fill_batch():
            yield Step([chunk for _, chunk in batch], self._block_table(batch))
            for running, chunk in batch:
                self._advance(running, chunk)

    def _fill_batch(self) -> list[tuple[_Running, Chunk]]:
        batch = []
        budget = self._config.max_num_batched_tokens
        started = iter(sorted(self._running, key=lambda running: not running.decoding))
        while budget:
            if running := next(started, None):
                chunk = self._next_chunk(running, budget, prefix_hit=0)
            elif running := self._admit():
                chunk = self._next_chunk(running, budget, prefix_hit=running.computed)
            else:
                break
            batch.append((running, chunk))
            budget -= chunk.tokens
        return batch

    def _next_chunk(self, running: _Running, budget: int, prefix_hit: int) -> Chunk:
        start, request = running.computed, running.request
        if not running.decoding:
            stop = min(start + budget, request.prompt_tokens)
            return Chunk(running.index, start, stop, stop, prefix_hit, decoding=False)
        stop = min(start + budget, start + decode_tokens(self._config), request.fed_tokens)
        kept = start + 1
        while kept < stop and self._rng.random() < DRAFT_ACCEPTANCE:
            kept += 1
        return Chunk(running.index, start, stop, kept, prefix_hit, decoding=True)

    def _admit(self) -> _Running | None:
        if self._admitted == len(self._requests) or len(self._running) == self._config.max_num_seqs:
            return None
        request, block_size = self._requests[self._admitted], self._config.block_size
        names = self._page_names(request)
        # The prompt's last token is always computed, since the first output is sampled from it.
        shared = self._pool.find_prefix(names[: (request.prompt_tokens - 1) // block_size])
        pages = self._pool.acquire(shared, ceil_div(request.fed_tokens, block_size))
        if pages is None:
            return None
        running = _Running(self._admitted, request, np.array(pages, dtype=np.int32), names, len(shared) * block_size)
        self._running.append(running)
        self._admitted += 1
        return running

    def _page_names(self, request: Request) -> list[PageName]:
        """Names for the pages that lie wholly within the hashed part of the prompt."""
        prefixes, prefix = [], -1
        for hash_id in request.hash_ids:  # chained, since an id may recur after another prefix
            prefix = self._prefixes.setdefault((prefix, hash_id), len(self._prefixes))
            prefixes.append(prefix)
        hashed = min(request.prompt_tokens, len(prefixes) * request.hash_block_size)
        last_tokens = range(self._config.block_size - 1, hashed, self._config.block_size)
        return [(prefixes[token // request.hash_block_size], page) for page, token in enumerate(last_tokens)]

    def _block_table(self, batch: list[tuple[_Running, Chunk]]) -> np.ndarray:
        widths = [ceil_div(chunk.stop, self._config.block_size) for _, chunk in batch]
        table = np.full((len(batch), max(widths)), -1, dtype=np.int32)
        for row, ((running, _), width) in enumerate(zip(batch, widths, strict=True)):
            table[row, :width] = running.pages[:width]
        return table

    def _advance(self, running: _Running, chunk: Chunk) -> None:
        block_size = self._config.block_size
        for page in range(chunk.start // block_size, min(chunk.kept // block_size, len(running.page_names))):
            self._pool.publish(int(running.pages[page]), running.page_names[page])
        running.computed = chunk.kept
        if running.computed == running.request.fed_tokens:
            self._pool.release(running.pages.tolist())
            self._running = [other for other in self._running if other is not running]
