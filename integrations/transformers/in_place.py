"""A decode over the host's BF16 keys where they lie. With a page for each key, they already are a paged cache."""

import numpy as np
import torch

from dsa_indexer import Cache, Indexer
from dsa_indexer.integrations.transformers.masks import Shape, Visibility
from dsa_indexer.planning.host import upload_all


class InPlaceStep:
    """For one token in each batch entry, and an indexer whose `page_keys` is 1."""

    def __init__(self, indexer: Indexer, visibility: Visibility, shape: Shape) -> None:
        self._indexer, device, ratio = indexer, indexer.device, indexer.config.compress_ratio
        seen = (visibility.seen[:, 0] // ratio * ratio).astype(np.int32)
        starts, lengths = upload_all([np.arange(shape.batch + 1, dtype=np.int32), seen], device)
        if visibility.reported_as is None or visibility.stored_at is None:
            table = torch.arange(shape.batch * shape.keys, dtype=torch.int32, device=device).view(shape.batch, -1)
        else:
            table = visibility.reported_as.add(starts[:-1, None], alpha=shape.keys)
        self._plan = indexer.plan_from_device(starts, lengths, table, shape.batch, 1, max(int(seen.max()), 1))

    def lay_out(self, keys: torch.Tensor) -> Cache:
        return self._indexer.wrap_cache(keys.contiguous().view(-1, 1, keys.shape[2]))

    def select(self, tokens: slice, q: torch.Tensor, cache: Cache, weights: torch.Tensor) -> torch.Tensor:
        """int32 [batch, 1, topk]: ranks, ascending, then -1."""
        return self._indexer.select(self._plan, q.flatten(0, 1), weights.flatten(0, 1), cache)[:, None]
