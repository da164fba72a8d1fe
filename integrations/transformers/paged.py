"""A step through an `Indexer`: the host's keys are laid out in pages, and its rows grouped into requests."""

from collections.abc import Iterator

import numpy as np
import torch

from dsa_indexer import Cache, Indexer, Plan
from dsa_indexer.integrations.transformers.masks import Shape, Visibility

STORED_AT_ONCE = 1 << 16


class PagedStep:
    """A *sequence* is the keys from one first key on. A batch entry has several only where they are packed."""

    def __init__(self, indexer: Indexer, visibility: Visibility, shape: Shape) -> None:
        self._indexer = indexer
        config, device = indexer.config, indexer.device
        seen = np.where(visibility.seen < config.compress_ratio, 0, visibility.seen).ravel()
        origins, sequences = np.unique(
            visibility.first + np.arange(shape.batch)[:, None] * shape.keys, return_inverse=True
        )
        sequences = sequences.ravel()
        lengths = np.zeros(len(origins), dtype=np.int64)
        np.maximum.at(lengths, sequences, seen)

        pages = np.maximum(-(-lengths // config.block_size), 1)
        first_pages = pages.cumsum() - pages
        page_origins = np.repeat(origins - first_pages * config.page_keys, pages)
        page_origins += np.arange(pages.sum()) * config.page_keys
        sources = torch.from_numpy(page_origins).to(device)[:, None] + torch.arange(config.page_keys, device=device)
        self._sources = sources.view(-1).clamp_(max=shape.batch * shape.keys - 1)  # no row sees past its sequence
        slots = torch.arange(len(self._sources), dtype=torch.int32, device=device)
        self._storing = [indexer.plan_from_slots(some) for some in slots.split(STORED_AT_ONCE)]
        self._offsets = (
            torch.from_numpy(visibility.first[..., None]).to(device, torch.int32) if visibility.first.any() else None
        )
        self._plans = list(self._plan(seen, first_pages[sequences], int(pages.max())))

    def select(self, q: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """int32 [batch, tokens, topk]: ranks, ascending, then -1."""
        cache = self._cache(keys)
        ranks = torch.empty((*q.shape[:2], self._indexer.config.topk), dtype=torch.int32, device=q.device)
        q, weights, out = q.flatten(0, 1), weights.flatten(0, 1), ranks.flatten(0, 1)
        for rows, plan in self._plans:
            some = q[rows].float() if q.dtype == torch.float64 else q[rows]
            self._indexer.select(plan, some, weights[rows], cache, out[rows])
        return ranks if self._offsets is None else torch.where(ranks < 0, ranks, ranks + self._offsets)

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

    def _cache(self, keys: torch.Tensor) -> Cache:
        cache = self._indexer.new_cache(len(self._sources) // self._indexer.config.page_keys)
        keys = keys.flatten(0, 1).float() if keys.dtype == torch.float64 else keys.flatten(0, 1)
        for plan, sources in zip(self._storing, self._sources.split(STORED_AT_ONCE), strict=True):
            self._indexer.store(plan, keys.index_select(0, sources), cache)
        return cache
