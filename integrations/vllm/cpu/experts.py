"""Routed experts in plain PyTorch, since only vLLM's CPU builds have a kernel for them.

vLLM still routes the tokens, runs the shared experts and sums over the ranks.
"""

from typing import Any

import torch
from torch.nn.functional import linear, silu
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod


def install() -> None:
    UnquantizedFusedMoEMethod.register_oot(Experts)


class Experts(UnquantizedFusedMoEMethod):
    def __init__(self, moe: Any) -> None:
        FusedMoEMethodBase.__init__(self, moe)  # the parent would look for a kernel that takes these sizes
        self.unquantized_backend = UnquantizedMoeBackend.OOT  # whose weights vLLM leaves as they were loaded

    def forward(
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **shared: Any
    ) -> torch.Tensor:
        """`x` is [tokens, hidden]; the routing's weights and ids are [tokens, experts per token]."""
        if layer.expert_map is not None:  # expert parallelism: -1 for another rank's
            topk_ids = layer.expert_map[topk_ids]
        output = torch.zeros_like(x, dtype=torch.float32)
        for expert in topk_ids[topk_ids >= 0].unique().tolist():
            tokens, choices = torch.where(topk_ids == expert)
            gate, up = linear(x[tokens], layer.w13_weight[expert]).chunk(2, dim=1)
            result = linear(silu(gate) * up, layer.w2_weight[expert])
            output.index_add_(0, tokens, result.float() * topk_weights[tokens, choices, None])
        return output.to(x.dtype)
