"""Gathers all ranks' shards of one request's keys into a temporary cache, in order of position."""

from typing import NamedTuple

import numpy as np
import torch

from dsa_indexer.budget import Budget
from dsa_indexer.cache import Cache, unit_scales
from dsa_indexer.checks import FP8
from dsa_indexer.config import IndexerConfig
from dsa_indexer.intmath import ceil_div, pow2_ceil
from dsa_indexer.planning.host import upload_all
from dsa_indexer.planning.plan import Plan
from dsa_indexer.planning.rows import iota, take
from dsa_indexer.platforms import Platform
from dsa_indexer.sharding.base import sharded_purpose
from dsa_indexer.sharding.key_shard import KeyShard
from dsa_indexer.sharding.ranks import Ranks

TRANSFER_COPIES = 6  # as gathered, then reordered, each perhaps widened to BF16 and back


class Transfer(NamedTuple):
    blocks: torch.Tensor  # some of this rank's
    pages: torch.Tensor  # where they go in the temporary cache, with the other ranks'


class WholeContext:
    def __init__(
        self,
        config: IndexerConfig,
        platform: Platform,
        ranks: Ranks,
        shard: KeyShard,
        budget: Budget,
        backend_name: str,
    ) -> None:
        self._config, self._shard, self._device = config, shard, platform.device
        self._ranks, self._platform = ranks, platform
        self._most_blocks = self._blocks(config.max_model_len)
        round_bytes = shard.ranks * (config.page_bytes + 4 * config.page_keys)
        whole_bytes = self._most_blocks * round_bytes
        fit = budget.how_many_fit(sharded_purpose(backend_name), (TRANSFER_COPIES + 1) * round_bytes, 1, whole_bytes)
        self._at_once = min(fit, pow2_ceil(self._most_blocks))
        self._pages = ceil_div(self._most_blocks, self._at_once) * self._at_once * shard.ranks
        self.table = iota(self._pages, torch.empty(0, device=self._device)).repeat(2, 1)  # for a request's two pieces

    def transfers(self, plan: Plan, block_table: torch.Tensor, request: int, seq_len: int) -> tuple[Transfer, ...]:
        count = self._blocks(seq_len)
        return tuple(
            self._transfer(plan, block_table, request, first, min(self._at_once, pow2_ceil(count - first)))
            for first in range(0, count, self._at_once)
        )

    def every_transfer(self, plan: Plan) -> tuple[Transfer, ...]:
        counts = (1 << power for power in range(self._at_once.bit_length()))
        return tuple(self._transfer(plan, plan.block_table, 0, 0, count) for count in counts)

    def new_cache(self, plan: Plan, like: Cache) -> Cache:
        """Always of one size, on which Gaudi's graphs depend. Pages that nothing fills lie past every row's end."""
        shape = (self._pages, self._config.page_keys)
        keys = torch.empty((*shape, self._config.head_dim), dtype=self._config.key_format.dtype, device=self._device)
        if keys.dtype != FP8:
            return Cache((keys,), self._pages, None, keys, None)
        scales = (
            unit_scales(keys) if like.scales is None else torch.empty(shape, dtype=torch.float32, device=self._device)
        )
        self._platform.end_graph(plan)
        return Cache((keys, scales), self._pages, None, keys, scales)

    def fill(self, plan: Plan, transfer: Transfer, cache: Cache, whole: Cache) -> None:
        blocks = transfer.blocks.clamp(0, cache.keys.shape[0] - 1)
        turn = self._shard.in_keys(self._config).interleave
        for source, target in ((cache.keys, whole.keys), (cache.scales, whole.scales)):
            if source is None or target is None:
                continue
            own = self._platform.movable(source).index_select(0, blocks)
            # No collective is sure to take FP8, and Gaudi cannot view it as bytes. BF16 holds every value.
            gathered = self._ranks.gather(own.bfloat16() if own.dtype == FP8 else own)
            in_order = gathered.view(self._ranks.size, -1, turn, *own.shape[2:]).transpose(0, 1)
            pages = in_order.reshape(gathered.shape).to(own.dtype)
            self._platform.movable(target).index_copy_(0, transfer.pages, pages)
        self._platform.end_graph(plan)

    def _blocks(self, seq_len: int) -> int:
        return ceil_div(self._shard.most(seq_len), self._config.block_size)

    def _transfer(self, plan: Plan, block_table: torch.Tensor, request: int, first: int, count: int) -> Transfer:
        width, size = block_table.shape[1], self._ranks.size
        entries = request * width + np.arange(first, first + count, dtype=np.int32).clip(max=width - 1)
        pages = np.arange(first * size, (first + count) * size, dtype=np.int32)
        own_entries, own_pages = upload_all([entries, pages], self._device)
        transfer = Transfer(take(block_table, own_entries), own_pages.long())
        self._platform.end_graph(plan)
        return transfer
