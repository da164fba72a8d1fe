"""Replaces the two kernels with which vLLM's V3.2 layer prepares queries and keys.

Its query kernel starts a program for every head of every token, and neither compiles for a GPU without FP8.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.models.deepseek_v32.common import kernels as stock
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales

from dsa_indexer.cuda.triton import prologue
from dsa_indexer.cuda.triton.prologue import IndexKeys, IndexQueries, Latents, Norm, Rotation
from dsa_indexer.integrations.vllm.cuda.backend_choice import CACHE_DTYPES
from dsa_indexer.integrations.vllm.cuda.gpu import has_fp8


def install() -> None:
    from vllm.models.deepseek_v32 import attention

    attention.fused_q, attention.fused_norm_rope = fused_q, fused_norm_rope
    if envs.VLLM_BATCH_INVARIANT:
        # The projection that feeds them has another kernel for a few BF16 tokens, which that mode overlooks.
        attention.DeepSeekV2FusedQkvAProjLinear.forward = MergedColumnParallelLinear.forward


def _in_place_of(original: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The replacement takes the arguments by name, and returns None to leave a call to `original`."""
    parameters = inspect.signature(original).parameters
    defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}

    def replace(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(**{**defaults, **dict(zip(parameters, args, strict=False)), **kwargs})
            return original(*args, **kwargs) if result is None else result

        return call

    return replace


@_in_place_of(stock.fused_q)
def fused_q(
    *,
    positions: torch.Tensor,
    q_pe: torch.Tensor,
    q_pe_cos_sin_cache: torch.Tensor,
    index_q: torch.Tensor,
    index_q_cos_sin_cache: torch.Tensor,
    index_weights: torch.Tensor,
    index_weights_softmax_scale: float,
    index_weights_head_scale: float,
    has_indexer: bool,
    index_rope_interleave: bool,
    quantize_mqa: bool,
    ql_nope: torch.Tensor,
    q_scale: torch.Tensor,
) -> tuple[torch.Tensor | None, ...] | None:
    """`ql_nope` and `q_scale` serve attention back ends that take FP8 queries."""
    if quantize_mqa or (has_indexer and index_q.shape[2] != 2 * q_pe.shape[2]):
        return None
    index = None
    if has_indexer:
        scales = index_weights_softmax_scale, index_weights_head_scale
        index = IndexQueries(index_q, Rotation(index_q_cos_sin_cache, index_rope_interleave), index_weights, scales)
    return prologue.prepare_queries(positions, q_pe, q_pe_cos_sin_cache, index, has_fp8())


@_in_place_of(stock.fused_norm_rope)
def fused_norm_rope(
    *,
    positions: torch.Tensor,
    q_c: torch.Tensor,
    q_rms_norm_w: torch.Tensor,
    q_rms_eps: float,
    kv_c: torch.Tensor,
    kv_rms_norm_w: torch.Tensor,
    kv_rms_eps: float,
    k_pe: torch.Tensor,
    k_rope_cos_sin_cache: torch.Tensor,
    index_k: torch.Tensor,
    index_k_layer_norm_w: torch.Tensor,
    index_k_layer_norm_bias: torch.Tensor,
    index_k_layer_norm_eps: float,
    index_k_rope_cos_sin_cache: torch.Tensor,
    slot_mapping: torch.Tensor | None,
    indexer_slot_mapping: torch.Tensor | None,
    indexer_k_cache: torch.Tensor | None,
    mla_kv_cache: torch.Tensor | None,
    mla_kv_cache_dtype: str,
    has_indexer: bool,
    index_rope_interleave: bool,
    kv_c_out: torch.Tensor,
    k_pe_out: torch.Tensor,
    index_k_out: torch.Tensor | None,
    topk_indices_buffer: torch.Tensor,
    indexer_cache_shuffled: bool,
    q_c_out: torch.Tensor | None,
    mla_k_scale: torch.Tensor | None,
    skip_scale: bool,
) -> torch.Tensor | None:
    """It does not clear `topk_indices_buffer`, of which `select` writes every row. The last two serve other caches."""
    is_usual = mla_kv_cache_dtype in CACHE_DTYPES and not indexer_cache_shuffled and q_c_out is None
    if not is_usual or len(q_c) != len(positions) or (has_indexer and index_k.shape[1] != 2 * k_pe.shape[1]):
        return None
    if mla_kv_cache is not None and mla_kv_cache_dtype == "fp8_ds_mla":
        mla_kv_cache = mla_kv_cache.view(torch.uint8)
    norm, rotation = Norm(kv_c, kv_rms_norm_w, kv_rms_eps), Rotation(k_rope_cos_sin_cache, interleaved=True)
    latents = Latents(norm, k_pe, rotation, kv_c_out, k_pe_out, slot_mapping, mla_kv_cache)
    index = None
    if has_indexer:
        index = IndexKeys(
            Norm(index_k, index_k_layer_norm_w, index_k_layer_norm_eps),
            index_k_layer_norm_bias,
            Rotation(index_k_rope_cos_sin_cache, index_rope_interleave),
            index_k_out,
            slot_mapping if indexer_slot_mapping is None else indexer_slot_mapping,
            indexer_k_cache,
            mqa_logits_use_mx_scales(),
        )
    return prologue.prepare_keys(positions, Norm(q_c, q_rms_norm_w, q_rms_eps), latents, index, has_fp8())
