"""The base of features that every back end gets alike."""

import torch

from dsa_indexer.backend import Backend, WarmupStep
from dsa_indexer.cache import Cache
from dsa_indexer.config import IndexerConfig
from dsa_indexer.planning.plan import BlockStep, DeviceStep, HostStep, Plan, Schedule


class Wrapper(Backend):
    """Serves `config` through a back end of a plainer one, to which it passes whatever a subclass leaves alone."""

    def __init__(self, config: IndexerConfig, inner: Backend) -> None:
        super().__init__(config, inner.device, inner.scratch)
        self.inner = inner
        self.name, self.detail = inner.name, inner.detail
        self.fp8_max, self.wants_pad_block, self.compiles = inner.fp8_max, inner.wants_pad_block, inner.compiles
        self.key_shard = inner.key_shard

    def padded_tokens(self, tokens: int) -> int:
        return self.inner.padded_tokens(tokens)

    def table_shape(self, requests: int, blocks: int) -> tuple[int, int]:
        return self.inner.table_shape(requests, blocks)

    def schedule_host(self, step: HostStep) -> Schedule:
        return self.inner.schedule_host(step)

    def schedule_device(self, step: DeviceStep) -> Schedule:
        return self.inner.schedule_device(step)

    def schedule_blocks(self, step: BlockStep) -> Schedule:
        return self.inner.schedule_blocks(step)

    def warmup_steps(self, token_totals: list[int]) -> list[WarmupStep]:
        return self.inner.warmup_steps(token_totals)

    def warmup_plan(self, plan: Plan, step: WarmupStep) -> Plan:
        return self.inner.warmup_plan(plan, step)

    def warmup_graphs(self, token_totals: list[int]) -> int:
        return self.inner.warmup_graphs(token_totals)

    def compilations(self) -> int:
        return self.inner.compilations()

    def scored_pairs(self, plan: Plan) -> int:
        return self.inner.scored_pairs(plan)

    def chip(self) -> str:
        return self.inner.chip()

    def synchronize(self) -> None:
        self.inner.synchronize()

    def reserve(self) -> None:
        self.inner.reserve()

    def adopt(self, cache: Cache) -> None:
        self.inner.adopt(cache)

    def store(self, plan: Plan, k: torch.Tensor, cache: Cache) -> None:
        self.inner.store(plan, k, cache)

    def select(
        self,
        plan: Plan,
        q: torch.Tensor,
        weights: torch.Tensor,
        cache: Cache,
        out: torch.Tensor,
        scores_out: torch.Tensor | None,
    ) -> None:
        self.inner.select(plan, q, weights, cache, out, scores_out)

    def scores(self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache, out: torch.Tensor) -> None:
        self.inner.scores(plan, q, weights, cache, out)

    def to_slots(self, plan: Plan, indices: torch.Tensor, block_stride: int, out: torch.Tensor) -> None:
        self.inner.to_slots(plan, indices, block_stride, out)
