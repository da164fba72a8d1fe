"""Takes a call's tokens through tiles of a few heights. In a caller's compiled graph a call is one node."""

import torch

from dsa_indexer.backend import AttentionBackend
from dsa_indexer.budget import Budget
from dsa_indexer.config import IndexerConfig
from dsa_indexer.hpu.attention.programs import attend_rows, row_bytes
from dsa_indexer.hpu.indexer.buckets import MAX_TILE_ROWS
from dsa_indexer.hpu.opaque import OpaqueWriter
from dsa_indexer.hpu.runner import Tensors, choose_runner
from dsa_indexer.intmath import pow2_ceil, pow2_ladder
from dsa_indexer.latent_format import AttentionShape
from dsa_indexer.planning.rows import iota, own_copy
from dsa_indexer.platforms import Platform


class HpuAttention(AttentionBackend):
    def __init__(
        self, config: IndexerConfig, shape: AttentionShape, platform: Platform, budget: Budget, compile: bool | None
    ) -> None:
        self._config, self._shape, self._platform, self._budget = config, shape, platform, budget
        self._tallest(torch.bfloat16, torch.bfloat16)  # refuses a budget that fits no dtype
        self._runner = choose_runner(platform, compile, graph_budget=None)  # so that a caller can capture it
        self._opaque = OpaqueWriter(self._attend)

    def warmup_tokens(self, q_dtype: torch.dtype, latents: torch.Tensor, token_totals: list[int]) -> list[int]:
        totals = {*token_totals, *pow2_ladder(self._config.max_num_batched_tokens)}
        if not self._platform.on_gaudi:  # there, the copies in and out of a tile compile for each total
            totals = {min(total, self._tallest(q_dtype, latents.dtype)) for total in totals}
        return sorted(totals)

    def attend(
        self,
        q: torch.Tensor,
        latents: torch.Tensor,
        slots: torch.Tensor,
        out: torch.Tensor,
        lse_out: torch.Tensor | None,
    ) -> None:
        if self._platform.on_gaudi and latents.dtype == torch.uint8:
            raise ValueError("on Gaudi, latents must be floating point, got vLLM's uint8 layout")
        self._opaque.into(out, lse_out, (q, latents, slots))

    def _tallest(self, q_dtype: torch.dtype, cache_dtype: torch.dtype) -> int:
        each = row_bytes(self._shape, self._config.topk, q_dtype, cache_dtype)
        rows = self._budget.usable_bytes // each
        if not rows:
            raise self._budget.too_small("attention of this geometry", each * 4 // 3 + 1)
        return min(1 << rows.bit_length() - 1, MAX_TILE_ROWS)

    def _attend(self, tensors: Tensors, outs: Tensors) -> None:
        q, latents, slots = tensors
        tokens, tallest = q.shape[0], self._tallest(q.dtype, latents.dtype)
        self._runner.flush()
        if tokens <= tallest and tokens == pow2_ceil(tokens):  # a decode batch, as a rule
            results = self._tile(own_copy(q, q.dtype), latents, own_copy(slots), len(outs))
            for out, result in zip(outs, results, strict=True):
                out.copy_(result)
        else:
            # As a constant, each offset would need its own graph. Spare places repeat the last token.
            first = torch.zeros(1, dtype=torch.int32, device=q.device)
            for done in range(0, tokens, tallest):
                rows = min(pow2_ceil(tokens - done), tallest)
                self._attend_some(outs, tensors, (first + iota(rows, first)).clamp(max=tokens - 1))
                first = first + rows
                self._runner.flush()
        self._runner.flush()

    def _attend_some(self, outs: Tensors, tensors: Tensors, index: torch.Tensor) -> None:
        q, latents, slots = tensors
        results = self._tile(q.index_select(0, index), latents, slots.index_select(0, index), len(outs))
        for out, result in zip(outs, results, strict=True):
            out.index_copy_(0, index.long(), result)

    def _tile(self, q: torch.Tensor, latents: torch.Tensor, slots: torch.Tensor, results: int) -> Tensors:
        constants = {"shape": self._shape, "tile_rows": q.shape[0], "with_lse": results > 1}
        return self._runner.run(attend_rows, q, latents, slots, **constants)
