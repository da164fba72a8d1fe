"""A selection for each group of heads: one plan, run once a group."""

import torch

from dsa_indexer.backend import Wrapper
from dsa_indexer.cache import Cache
from dsa_indexer.planning.plan import Plan


class HeadGroups(Wrapper):
    """The inner back end has one group's heads. Results have a group axis after the tokens."""

    def select(
        self,
        plan: Plan,
        q: torch.Tensor,
        weights: torch.Tensor,
        cache: Cache,
        out: torch.Tensor,
        scores_out: torch.Tensor | None,
    ) -> None:
        for group, heads in enumerate(self._heads()):
            scores = None if scores_out is None else scores_out[:, group]
            self.inner.select(plan, q[:, heads], weights[:, heads], cache, out[:, group], scores)

    def scores(self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache, out: torch.Tensor) -> None:
        for group, heads in enumerate(self._heads()):
            self.inner.scores(plan, q[:, heads], weights[:, heads], cache, out[:, group])

    def to_slots(self, plan: Plan, indices: torch.Tensor, block_stride: int, out: torch.Tensor) -> None:
        if indices.ndim == 2:
            self.inner.to_slots(plan, indices, block_stride, out)
            return
        for group in range(indices.shape[1]):
            self.inner.to_slots(plan, indices[:, group], block_stride, out[:, group])

    def _heads(self) -> list[slice]:
        size = self.inner.config.num_heads
        return [slice(first, first + size) for first in range(0, self.config.num_heads, size)]
