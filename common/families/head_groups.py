"""A selection for each group of heads: one plan, run once a group."""

import torch

from dsa_indexer.backend import Call, Wrapper
from dsa_indexer.cache import Cache
from dsa_indexer.planning.plan import Plan


class HeadGroups(Wrapper):
    """The inner back end has one group's heads. Results have a group axis after the tokens."""

    def run(self, plan: Plan, call: Call, cache: Cache) -> None:
        for group in range(call.out.shape[1]):
            self.inner.run(plan, self._of_group(call, group), cache)

    def to_slots(self, plan: Plan, indices: torch.Tensor, block_stride: int, out: torch.Tensor) -> None:
        if indices.ndim == 2:
            self.inner.to_slots(plan, indices, block_stride, out)
            return
        for group in range(indices.shape[1]):
            self.inner.to_slots(plan, indices[:, group], block_stride, out[:, group])

    def _of_group(self, call: Call, group: int) -> Call:
        size = self.inner.config.num_heads

        def heads(tensor: torch.Tensor) -> torch.Tensor:
            return tensor[:, group * size : (group + 1) * size]

        def own(tensor: torch.Tensor) -> torch.Tensor:
            return tensor[:, group]

        return call.map(heads, own, own)
