"""FP8 keys without scales. The back ends score them against scales of one."""

import torch

from dsa_indexer.backend import Backend
from dsa_indexer.cache import Cache, unit_scales, write_slots
from dsa_indexer.config import IndexerConfig
from dsa_indexer.planning.plan import Plan
from dsa_indexer.planning.rows import repeat_a_write
from dsa_indexer.portable import Portable
from dsa_indexer.wrapper import Wrapper


class UnscaledKeys(Wrapper):
    def __init__(self, config: IndexerConfig, inner: Backend, portable: Portable) -> None:
        super().__init__(config, inner)
        self._portable = portable
        self._ones: dict[int, torch.Tensor] = {}  # by the number of blocks, so that layers share them

    def adopt(self, cache: Cache) -> None:
        blocks = cache.keys.shape[0]
        if blocks not in self._ones:
            self._ones[blocks] = unit_scales(cache.keys)
        self.inner.adopt(self._scaled(cache))

    def store(self, plan: Plan, k: torch.Tensor, cache: Cache) -> None:
        portable, page_keys = self._portable, self.config.page_keys
        portable.end_graph(plan)
        pages = portable.movable(cache.keys)
        values = portable.movable(portable.to_fp8(k.float().clamp(-self.fp8_max, self.fp8_max)))
        slots = plan.slots[: k.shape[0]]
        slots, source = repeat_a_write(slots, (slots >= 0) & (slots < pages.shape[0] * page_keys))
        write_slots(pages, slots, torch.cat((pages[0, :1], values)).index_select(0, source))
        portable.end_graph(plan)

    def select(
        self,
        plan: Plan,
        q: torch.Tensor,
        weights: torch.Tensor,
        cache: Cache,
        out: torch.Tensor,
        scores_out: torch.Tensor | None,
    ) -> None:
        self.inner.select(plan, q, weights, self._scaled(cache), out, scores_out)

    def scores(self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache, out: torch.Tensor) -> None:
        self.inner.scores(plan, q, weights, self._scaled(cache), out)

    def _scaled(self, cache: Cache) -> Cache:
        if cache.scales is not None:  # a temporary copy of some keys, which brings its own
            return cache
        ones = self._ones[cache.keys.shape[0]]
        return Cache((cache.keys, ones), cache.num_blocks, cache.pad_block, cache.keys, ones)
