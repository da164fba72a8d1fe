"""Prefill and decode context parallelism together: `shard="prefill+keys"`, on a step that vLLM has cut already.

A rank's prefill rows are its own, so no merge can serve them. It gathers each request's keys, and selects there.
Nothing here imports vLLM.
"""

from dataclasses import replace
from typing import Any

import torch

from dsa_indexer import Cache, Indexer, Plan
from dsa_indexer.integrations.vllm.step import CutRequest, Plans
from dsa_indexer.sharding import by_keys, by_rows
from dsa_indexer.sharding.whole_context import Transfer, WholeContext

# The two indexers share a scratch. The merge's room then holds the gathered keys, beside the rows that ranks exchange.
SELECTION_SHARE = 1 - by_keys.EXCHANGE_SHARE
CONTEXT_SHARE = by_keys.EXCHANGE_SHARE - SELECTION_SHARE * by_rows.EXCHANGE_SHARE


class CutPrefills:
    def __init__(self, sharded: Indexer, row_sharding: dict[str, Any]) -> None:
        """`sharded` holds this rank's turns of the keys. `row_sharding` names the ranks that have the same pieces."""
        config, runtime = sharded.config, sharded.runtime
        assert runtime.ranks is not None
        selection, context = runtime.budget.part(SELECTION_SHARE), runtime.budget.part(CONTEXT_SHARE)
        self.indexer = Indexer(config, sharded.device, sharded.backend, share_scratch_with=selection, **row_sharding)
        self._context = WholeContext(
            config, runtime.platform, runtime.ranks, runtime.key_shard, context, sharded.backend
        )

    def select(
        self, request: CutRequest, plans: Plans, q: torch.Tensor, weights: torch.Tensor, cache: Cache, out: torch.Tensor
    ) -> None:
        """The tensors are the whole step's."""
        if (self, request.pieces) not in plans:
            plans[self, request.pieces] = self._plan(request)
        plan, transfers = plans[self, request.pieces]
        whole = self._context.new_cache(plan, cache)
        for transfer in transfers:
            self._context.fill(plan, transfer, cache, whole)
        self.indexer.select(plan, q[request.rows], weights[request.rows], whole, out=out[request.rows])

    def _plan(self, request: CutRequest) -> tuple[Plan, tuple[Transfer, ...]]:
        config, pieces = self.indexer.config, request.pieces
        plan = replace(pieces, block_table=self._context.table).plan(self.indexer, replayed=False)
        length = min(request.most_tokens, config.max_model_len)
        if length // config.compress_ratio <= config.topk:  # no rank scores a key
            return plan, ()
        return plan, self._context.transfers(plan, pieces.block_table[:1], 0, length)
