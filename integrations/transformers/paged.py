"""A step through an `Indexer`: the host's keys are laid out in pages, and its rows grouped into requests."""

import functools
from collections.abc import Iterator

import numpy as np
import torch

from dsa_indexer import Cache, Indexer, Plan
from dsa_indexer.integrations.transformers.masks import Shape, Visibility
from dsa_indexer.integrations.transformers.rounded_keys import Rounded

STORED_AT_ONCE = 1 << 16
PAGES_AT_ONCE = 8  # a sequence grows by this many, so that most decodes find their pages as the last one left them


class PagedStep:
    """A *sequence* is the keys from one first key on. A batch entry has several only where they are packed."""

    def __init__(self, indexer: Indexer, visibility: Visibility, shape: Shape) -> None:
        self._indexer, self._visibility, self._shape = indexer, visibility, shape
        config = indexer.config
        self._seen = np.where(visibility.seen < config.compress_ratio, 0, visibility.seen)
        self._origins, sequences = np.unique(
            visibility.first + np.arange(shape.batch)[:, None] * shape.keys, return_inverse=True
        )
        self._sequences = sequences.reshape(shape[:2])
        self._lengths = np.zeros(len(self._origins), dtype=np.int64)
        np.maximum.at(self._lengths, self._sequences.ravel(), self._seen.ravel())

        packed = bool(visibility.first.any())
        unit = 1 if packed else PAGES_AT_ONCE
        self._pages = np.maximum(-(-self._lengths // (config.block_size * unit)), 1) * unit
        self._first_pages = self._pages.cumsum() - self._pages
        self._offsets = (
            torch.from_numpy(visibility.first[..., None]).to(indexer.device, torch.int32) if packed else None
        )
        self._planned: dict[int, list[tuple[slice, Plan]]] = {}

    def lay_out(self, keys: torch.Tensor) -> Cache:
        cache = self._indexer.new_cache(int(self._pages.sum()))
        for plan, sources in self._storing:
            self._store(plan, keys, sources, cache)
        return cache

    def update(self, keys: torch.Tensor, earlier: Rounded | None) -> Rounded:
        """As `lay_out`. A decode that follows the step which left `earlier` adds its own key to that."""
        if earlier is not None and self._follows(earlier):
            cache = earlier.cache
            for rows, plan in self._plans(slice(0, 1)):
                self._store(plan, keys, self._newest[rows], cache)
        else:
            cache = self.lay_out(keys)
        return Rounded(cache, self._pages, self._lengths, self._visibility.real)

    def select(self, tokens: slice, q: torch.Tensor, cache: Cache, weights: torch.Tensor) -> torch.Tensor:
        """int32 [batch, tokens, topk]: ranks, ascending, then -1. `q` and `weights` have only the step's `tokens`."""
        ranks = torch.empty((*q.shape[:2], self._indexer.config.topk), dtype=torch.int32, device=q.device)
        q, weights, out = q.flatten(0, 1), weights.flatten(0, 1), ranks.flatten(0, 1)
        for rows, plan in self._plans(tokens):
            self._indexer.select(plan, _at_most_fp32(q[rows]), weights[rows], cache, out[rows])
        return ranks if self._offsets is None else torch.where(ranks < 0, ranks, ranks + self._offsets[:, tokens])

    def _follows(self, earlier: Rounded) -> bool:
        if self._shape.tokens > 1 or self._offsets is not None or not np.array_equal(self._pages, earlier.pages):
            return False
        real, before = self._visibility.real, earlier.real
        if real is None or before is None:
            same_padding = real is before
        else:
            same_padding = np.array_equal(real[:, :-1], before[:, : real.shape[1] - 1])
        return same_padding and bool((self._lengths <= earlier.tokens + 1).all())

    def _plans(self, tokens: slice) -> list[tuple[slice, Plan]]:
        if tokens.start not in self._planned:
            seen, first_pages = self._seen[:, tokens].ravel(), self._first_pages[self._sequences[:, tokens].ravel()]
            self._planned[tokens.start] = list(self._plan(seen, first_pages, int(self._pages.max())))
        return self._planned[tokens.start]

    def _plan(self, seen: np.ndarray, first_pages: np.ndarray, width: int) -> Iterator[tuple[slice, Plan]]:
        """Rows that each see one token more are one request; rows that see nothing are one request of padding."""
        config, rows = self._indexer.config, len(seen)
        before, after = seen[:-1], seen[1:]
        follows = np.where(before > 0, (after == before + 1) & (np.diff(first_pages) == 0), after == 0)
        starts = np.flatnonzero(np.append(True, ~follows))
        start = 0
        while start < rows:
            later = starts[starts.searchsorted(start, "right") :][: config.max_num_seqs]
            stop = int(later[-1]) if len(later) == config.max_num_seqs else rows
            stop = min(stop, start + config.max_num_batched_tokens)
            edges = np.concatenate(([start], later[later < stop], [stop]))
            last_rows = edges[1:] - 1
            table = torch.from_numpy((first_pages[last_rows, None] + np.arange(width)).astype(np.int32))
            yield slice(start, stop), self._indexer.plan(np.diff(edges), seen[last_rows], table)
            start = stop

    @functools.cached_property
    def _storing(self) -> list[tuple[Plan, torch.Tensor]]:
        """Plans that fill every page, each with the host's keys that it stores."""
        indexer, page_keys = self._indexer, self._indexer.config.page_keys
        page_origins = np.repeat(self._origins - self._first_pages * page_keys, self._pages)
        page_origins += np.arange(len(page_origins)) * page_keys
        offsets = torch.arange(page_keys, device=indexer.device)
        sources = self._sources((torch.from_numpy(page_origins).to(indexer.device)[:, None] + offsets).view(-1))
        slots = torch.arange(len(sources), dtype=torch.int32, device=indexer.device)
        plans = map(indexer.plan_from_slots, slots.split(STORED_AT_ONCE))
        return list(zip(plans, sources.split(STORED_AT_ONCE), strict=True))

    @functools.cached_property
    def _newest(self) -> torch.Tensor:
        """Each sequence's last key, among the host's."""
        ranks = self._origins + self._lengths // self._indexer.config.compress_ratio - 1
        return self._sources(torch.from_numpy(ranks).to(self._indexer.device))

    def _sources(self, ranks: torch.Tensor) -> torch.Tensor:
        """Where keys stand among the host's. Both they and their `ranks` count on through the batch."""
        stored_at, (batch, _, keys) = self._visibility.stored_at, self._shape
        ranks = ranks.clamp(0, batch * keys - 1)  # no row sees past its sequence
        return ranks if stored_at is None else stored_at.take(ranks) + ranks // keys * keys

    def _store(self, plan: Plan, keys: torch.Tensor, sources: torch.Tensor, cache: Cache) -> None:
        self._indexer.store(plan, _at_most_fp32(keys.flatten(0, 1).index_select(0, sources)), cache)


def _at_most_fp32(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype == torch.float64 else x
