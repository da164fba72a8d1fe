"""A step for queries and keys that BF16 would round: FP32 scores, a tile at a time, and the same exact selection."""

import itertools

import torch

from dsa_indexer.budget import Budget
from dsa_indexer.config import IndexerConfig
from dsa_indexer.hpu.indexer import programs, selection
from dsa_indexer.integrations.transformers.masks import Shape, Visibility
from dsa_indexer.intmath import pow2_ceil
from dsa_indexer.planning.rows import iota

SELECTION_BYTES = 48  # for each score or kept key: its copies, flags and running counts
LEAST_WINDOW = 64


class Float32Step:
    def __init__(self, config: IndexerConfig, visibility: Visibility, shape: Shape, device: torch.device) -> None:
        self._topk = config.topk
        self._first, self._stop = visibility.first, visibility.first + visibility.seen // config.compress_ratio
        self._bounds = [torch.from_numpy(each[..., None]).to(device, torch.int32) for each in (self._first, self._stop)]
        self._entries, self._tokens, self._window = tile_shape(config, Budget.on(device, config.max_scratch_mb), shape)

    def select(self, q: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """int32 [batch, tokens, topk]: ranks, ascending, then -1."""
        batch, tokens = q.shape[:2]
        ranks = torch.empty((batch, tokens, self._topk), dtype=torch.int32, device=q.device)
        for entry, token in itertools.product(range(0, batch, self._entries), range(0, tokens, self._tokens)):
            tile = slice(entry, entry + self._entries), slice(token, token + self._tokens)
            self._select_tile(tile, q[tile].float(), keys[tile[0]], weights[tile], ranks[tile])
        return ranks

    def _select_tile(
        self, tile: tuple[slice, slice], q: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor, out: torch.Tensor
    ) -> None:
        first, stop = (bound[tile] for bound in self._bounds)
        scores_so_far, ranks_so_far, _ = programs.empty_selection(q, q.shape[0] * q.shape[1], self._topk)
        best, end = selection.Keys(scores_so_far, ranks_so_far), int(self._stop[tile].max())
        # A row that starts late hides its first keys as NaN, which only rows within top-k would keep.
        visible = torch.full((len(best.scores), 1), max(end, self._topk + 1), dtype=torch.int32, device=q.device)
        for start in range(int(self._first[tile].min()), end, self._window):
            scores = _score(q, keys[:, start : min(start + self._window, end)].float(), weights)
            ranks = iota(scores.shape[2], scores) + start
            scores.masked_fill_((ranks < first) | (ranks >= stop), torch.nan)
            best = selection.merged(best, scores.flatten(0, 1), ranks[:1], visible)
        out.copy_(programs.close_tile(best.positions)[0].view(out.shape))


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


def _score(q: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    products = torch.bmm(q.flatten(1, 2), keys.transpose(1, 2)).relu_().unflatten(1, q.shape[1:3])
    return torch.matmul(weights[:, :, None], products)[:, :, 0]
