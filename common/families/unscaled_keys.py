"""FP8 keys without scales. The back ends score them against scales of one."""

import torch

from dsa_indexer.backend import Backend, Call, Wrapper
from dsa_indexer.cache import Cache, unit_scales, write_slots
from dsa_indexer.config import IndexerConfig, derived
from dsa_indexer.planning.plan import Plan
from dsa_indexer.planning.rows import repeat_a_write


class UnscaledKeys(Wrapper):
    def __init__(self, config: IndexerConfig, inner: Backend) -> None:
        super().__init__(config, inner, inner.budget)
        self._ones: dict[int, torch.Tensor] = {}  # by the number of blocks, so that layers share them

    @staticmethod
    def inner_config(config: IndexerConfig) -> IndexerConfig:
        return derived(config, scale_format="ue8m0")  # which the queries get

    def adopt(self, cache: Cache) -> None:
        blocks = cache.keys.shape[0]
        if blocks not in self._ones:
            self._ones[blocks] = unit_scales(cache.keys)
        self.inner.adopt(self._scaled(cache))

    def store(self, plan: Plan, k: torch.Tensor, cache: Cache) -> None:
        platform, page_keys = self.platform, self.config.page_keys
        platform.end_graph(plan)
        pages = platform.movable(cache.keys)
        values = platform.movable(self.config.key_format.quantize(k.float(), self.traits.fp8_max, platform.to_fp8)[0])
        slots = plan.slots[: k.shape[0]]
        slots, source = repeat_a_write(slots, (slots >= 0) & (slots < pages.shape[0] * page_keys))
        write_slots(pages, slots, torch.cat((pages[0, :1], values)).index_select(0, source))
        platform.end_graph(plan)

    def run(self, plan: Plan, call: Call, cache: Cache) -> None:
        self.inner.run(plan, call, self._scaled(cache))

    def _scaled(self, cache: Cache) -> Cache:
        if cache.scales is not None:  # a temporary copy of some keys, which brings its own
            return cache
        ones = self._ones[cache.keys.shape[0]]
        return Cache((cache.keys, ones), cache.num_blocks, cache.pad_block, cache.keys, ones)
