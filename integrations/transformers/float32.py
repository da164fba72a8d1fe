"""A step in plain PyTorch: FP32 scores, a tile at a time, and the same exact selection.

It serves queries and keys that BF16 would round, and decodes on a CPU.
"""

import itertools

import torch

from dsa_indexer.budget import Budget
from dsa_indexer.config import IndexerConfig
from dsa_indexer.hpu.indexer import programs, selection
from dsa_indexer.integrations.transformers.masks import Shape, Visibility
from dsa_indexer.intmath import pow2_ceil
from dsa_indexer.planning.rows import iota, joined

SELECTION_BYTES = 48  # for each score or kept key: its copies, flags and running counts
LEAST_WINDOW = 64
CACHED_BYTES = 1 << 20  # this much of one token's keys and products stays in a CPU's cache


class Float32Step:
    def __init__(self, config: IndexerConfig, visibility: Visibility, shape: Shape, device: torch.device) -> None:
        self._topk, self._stored_at = config.topk, visibility.stored_at
        self._first, self._stop = visibility.first, visibility.first + visibility.seen // config.compress_ratio
        self._bounds = [torch.from_numpy(each[..., None]).to(device, torch.int32) for each in (self._first, self._stop)]
        self._entries, self._tokens, self._window = tile_shape(config, Budget.on(device, config.max_scratch_mb), shape)

    def lay_out(self, keys: torch.Tensor) -> torch.Tensor:
        return keys

    def select(self, tokens: slice, q: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """int32 [batch, tokens, topk]: ranks, ascending, then -1. `q` and `weights` have only the step's `tokens`."""
        batch, count = q.shape[:2]
        ranks = torch.empty((batch, count, self._topk), dtype=torch.int32, device=q.device)
        for entry, token in itertools.product(range(0, batch, self._entries), range(0, count, self._tokens)):
            entries, stop = slice(entry, entry + self._entries), min(token + self._tokens, count)
            own, tile = (entries, slice(token, stop)), (entries, slice(tokens.start + token, tokens.start + stop))
            out = ranks[own]
            out.copy_(self._select_tile(tile, q[own].float(), keys[entries], weights[own]).view(out.shape))
        return ranks

    def _select_tile(
        self, tile: tuple[slice, slice], q: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        first, stop = (bound[tile] for bound in self._bounds)
        end = int(self._stop[tile].max())
        if 0 < end <= self._window and not self._first[tile].any():  # there is nothing to merge
            scores, stop = self._scores(q, keys, weights, tile[0], range(end)).flatten(0, 1), stop.reshape(-1, 1)
            found = _untied(scores, stop, self._topk) if q.is_cpu and self._stop[tile].min() > self._topk else None
            return selection.best_positions(scores, stop, self._topk) if found is None else found
        best = selection.Keys(*programs.empty_selection(q, q.shape[0] * q.shape[1], self._topk)[:2])
        # A row that starts late hides its first keys as NaN, which only rows within top-k would keep.
        visible = torch.full((len(best.scores), 1), max(end, self._topk + 1), dtype=torch.int32, device=q.device)
        for start in range(int(self._first[tile].min()), end, self._window):
            scores = self._scores(q, keys, weights, tile[0], range(start, min(start + self._window, end)))
            ranks = iota(scores.shape[2], scores) + start
            scores.masked_fill_((ranks < first) | (ranks >= stop), torch.nan)
            best = selection.merged(best, scores.flatten(0, 1), ranks[:1], visible)
        return programs.close_tile(best.positions)[0]

    def _scores(
        self, q: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor, entries: slice, ranks: range
    ) -> torch.Tensor:
        _, tokens, heads, dim = q.shape
        size = CACHED_BYTES // (4 * (heads + dim)) if q.is_cpu and tokens == 1 else len(ranks)
        parts = (slice(start, min(start + size, ranks.stop)) for start in ranks[::size])
        return joined([_score(q, self._keys(keys, entries, part), weights) for part in parts], 2)

    def _keys(self, keys: torch.Tensor, entries: slice, ranks: slice) -> torch.Tensor:
        if self._stored_at is None:
            return keys[:, ranks].float()
        return keys.gather(1, self._stored_at[entries, ranks, None].expand(-1, -1, keys.shape[2])).float()


def tile_shape(config: IndexerConfig, budget: Budget, shape: Shape) -> tuple[int, int, int]:
    """The batch entries, tokens and keys of a tile that fits the budget."""
    room, key_bytes = budget.bytes, 4 * config.head_dim
    pair_bytes = 4 * config.num_heads + SELECTION_BYTES
    row_bytes = 2 * config.num_heads * key_bytes + 2 * pow2_ceil(config.topk) * SELECTION_BYTES
    window = (room - row_bytes) // (2 * key_bytes + pair_bytes)
    if window < LEAST_WINDOW:
        raise budget.too_small("FP32 scores at this geometry", row_bytes + LEAST_WINDOW * (2 * key_bytes + pair_bytes))
    window = min(window, shape.keys)
    row_bytes += window * pair_bytes
    tokens = min((room - 2 * window * key_bytes) // row_bytes, shape.tokens)
    return room // (2 * window * key_bytes + tokens * row_bytes), tokens, window


def _untied(scores: torch.Tensor, visible: torch.Tensor, k: int) -> torch.Tensor | None:
    """Each row's best k, without a sort, unless a tie or a NaN leaves it to the general rule. It reads the device."""
    scores.masked_fill_(iota(scores.shape[1], scores) >= visible, -torch.inf)
    kept = scores >= scores.topk(k, 1, sorted=False).values.amin(1, keepdim=True)
    return kept.nonzero()[:, 1] if (kept.sum(1) == k).all() else None


def _score(q: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    products = torch.bmm(q.flatten(1, 2), keys.transpose(1, 2)).relu_().unflatten(1, q.shape[1:3])
    return torch.matmul(weights[:, :, None], products)[:, :, 0]
