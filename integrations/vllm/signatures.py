"""The parts of vLLM that the plugin replaces or relies on, as the tested releases have them."""

import inspect
import pkgutil
from collections.abc import Iterable
from typing import Any, NamedTuple


class Replaced(NamedTuple):
    """A function with just these parameters. The replacement would ignore a new one."""

    path: str
    names: str

    def misfit(self, found: Any) -> str | None:
        names = " ".join(inspect.signature(found).parameters)
        return None if names == self.names else f"must take ({self.names}), got ({names})"


class Called(NamedTuple):
    """A function that starts with these parameters, and requires no others."""

    path: str
    names: str = ""

    def misfit(self, found: Any) -> str | None:
        parameters, names = inspect.signature(found).parameters, self.names.split()
        others = list(parameters.values())[len(names) :]
        fits = list(parameters)[: len(names)] == names and all(each.default is not each.empty for each in others)
        return None if fits else f"must take ({self.names}), got ({' '.join(parameters)})"


class Holder(NamedTuple):
    """A module or a class with these attributes or fields."""

    path: str
    names: str

    def misfit(self, found: Any) -> str | None:
        held = {*dir(found), *getattr(found, "__dataclass_fields__", ())}
        missing = [name for name in self.names.split() if name not in held]
        return f"lacks {', '.join(missing)}" if missing else None


Seam = Replaced | Called | Holder

_LAYER, _MLA = "model_executor.layers.sparse_attn_indexer", "v1.attention.backends.mla"
_SPARSE, _V32 = "model_executor.layers.attention.sparse_mla_attention", "models.deepseek_v32"

INDEXER: tuple[Seam, ...] = (
    Replaced(
        f"{_LAYER}:sparse_attn_indexer",
        "hidden_states k_cache_prefix kv_cache q_quant q_scale k weights quant_block_size scale_fmt topk_tokens "
        "head_dim max_model_len total_seq_lens topk_indices_buffer skip_k_cache_insert use_pcp "
        "pcp_shard_decode_requests dense_mha_metadata_layer_name use_fp4_cache dcp_rank dcp_world_size "
        "cp_kv_cache_interleave_size skip_topk_buffer_clear candidate_blocks candidate_block_size candidate_write "
        "topk_backend logits_dtype dcp_direct_topk_max_rows",
    ),
    Replaced(f"{_LAYER}:SparseAttnIndexer.forward_cuda", "self hidden_states q_quant k weights"),
    Holder(_LAYER, "has_deep_gemm"),
    Called(f"{_LAYER}:should_skip_indexer_scoring", "mla_metadata cudagraph_runtime_mode"),
    Holder(
        f"{_MLA}.indexer:DeepseekV32IndexerBackend",
        "get_builder_cls supports_device_cpu_query_lens_mismatch supports_batch_invariance",
    ),
    Replaced(
        "v1.attention.backend:AttentionMetadataBuilder.__init__", "self kv_cache_spec layer_names vllm_config device"
    ),
    Replaced(
        "v1.attention.backend:AttentionMetadataBuilder.build", "self common_prefix_len common_attn_metadata fast_build"
    ),
    Replaced("v1.attention.backend:AttentionMetadataBuilder.update_draft_decode_metadata", "self metadata"),
    Holder(
        "v1.attention.backend:CommonAttentionMetadata",
        "query_start_loc query_start_loc_cpu seq_lens seq_lens_cpu_upper_bound block_table_tensor slot_mapping "
        "num_reqs num_actual_tokens max_query_len max_seq_len req_idx dcp_local_seq_lens_cpu_upper_bound",
    ),
    Holder("v1.kv_cache_interface:MLAAttentionSpec", "tokens_per_state num_states"),
    Called(
        "v1.attention.backends.utils:split_decodes_and_prefills",
        "common_attn_metadata decode_threshold require_uniform treat_short_extends_as_decodes",
    ),
    Called(
        f"{_MLA}.compressor_utils:get_compressed_slot_mapping",
        "num_tokens slot_mapping query_start_loc seq_lens block_table block_size compress_ratio out",
    ),
    Called(f"{_MLA}.sparse_utils:flat_kv_row_view", "kv_cache block_size"),
    Called("v1.attention.ops.shardq:build_shardq_split", "common_attn_metadata vllm_config"),
    Holder("v1.attention.ops.shardq:ShardQSplit", "num_decode_tokens local_token_ids"),
    Called(
        "v1.attention.ops.pcp:maybe_gather_indexer_k",
        "k slot_mapping num_decode_tokens use_pcp pcp_shard_decode_requests",
    ),
    Holder(
        "forward_context:ForwardContext", "no_compile_layers attn_metadata cudagraph_runtime_mode additional_kwargs"
    ),
    Holder(
        "config:AttentionConfig", "indexer_kv_dtype indexer_logits_dtype sparse_mla_shard_q sparse_mla_shard_q_mode"
    ),
    Called("utils.deep_gemm:mqa_logits_use_mx_scales"),
)

PLATFORM: tuple[Seam, ...] = (
    Replaced("platforms:Platform.get_attn_backend_cls", "selected_backend attn_selector_config num_heads"),
    Replaced("platforms:Platform.check_and_update_config", "vllm_config"),
    Replaced("config:AttentionConfig.resolve_indexer_logits_dtype", "self default"),
    Called("v1.attention.backends.registry:register_backend", "backend class_path"),
)

V32_LAYER: tuple[Seam, ...] = (
    Holder(f"{_V32}.attention", "fused_q fused_norm_rope sparse_attn_indexer DeepSeekV2FusedQkvAProjLinear"),
    Replaced(
        f"{_V32}.common.kernels:fused_q",
        "positions q_pe q_pe_cos_sin_cache index_q index_q_cos_sin_cache ql_nope q_scale index_weights "
        "index_weights_softmax_scale index_weights_head_scale has_indexer index_rope_interleave quantize_mqa",
    ),
    Replaced(
        f"{_V32}.common.kernels:fused_norm_rope",
        "positions q_c q_rms_norm_w q_rms_eps kv_c kv_rms_norm_w kv_rms_eps k_pe k_rope_cos_sin_cache index_k "
        "index_k_layer_norm_w index_k_layer_norm_bias index_k_layer_norm_eps index_k_rope_cos_sin_cache "
        "topk_indices_buffer slot_mapping indexer_slot_mapping indexer_k_cache indexer_cache_shuffled mla_kv_cache "
        "mla_kv_cache_dtype mla_k_scale has_indexer index_rope_interleave q_c_out kv_c_out k_pe_out index_k_out "
        "skip_scale",
    ),
    Replaced(f"{_SPARSE}:SparseMLACommonImpl.forward_mqa", "self q kv_c_and_k_pe_cache attn_metadata layer"),
    Replaced(f"{_SPARSE}:SparseMLACommonImpl.prepare_for_batch", "self attn_metadata"),
    Replaced(
        f"{_SPARSE}:SparseMLACommonImpl._forward_mqa_kernel",
        "self q kv_cache topk_indices valid_counts layer block_size is_decode",
    ),
    Holder(
        f"{_SPARSE}:SparseMLACommonImpl",
        "can_return_lse_for_decode lse_base_on_e supports_dense_mha_prefill supports_dcp supports_pcp supports_shardq "
        "get_fp8_ds_mla_row_bytes",
    ),
    Holder(f"{_SPARSE}:SparseMLACommonMetadata", "query_start_loc req_id_per_token num_decode_tokens"),
    Called(f"{_MLA}.sparse_utils:align_blocks_to_rows", "spec"),
    Called(
        "v1.attention.ops.metadata:compute_token_to_req_indices", "query_start_loc out num_mapped_tokens num_tokens"
    ),
)


def check(seams: Iterable[Seam]) -> None:
    """Names every one that has changed. Call it before they are replaced."""
    misfits = []
    for seam in seams:
        try:
            misfit = seam.misfit(pkgutil.resolve_name(f"vllm.{seam.path}"))
        except (ImportError, AttributeError) as error:
            misfit = f"is missing ({error})"
        if misfit:
            misfits.append(f"vllm.{seam.path} {misfit}")
    if misfits:
        raise ValueError("\n".join(misfits))
