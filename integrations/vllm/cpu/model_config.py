"""Restates a checkpoint's config in the fields that vLLM's portable model reads."""

from collections.abc import Iterator
from typing import Any

from dsa_indexer import sparse_layers
from dsa_indexer.integrations.vllm.cpu.fp8_weights import block_shape

# transformers builds these families one way, so it saves no such fields. vLLM's defaults are DeepSeek V2's.
ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
IMPLIED: dict[str, dict[str, Any]] = {
    "deepseek_v32": ROUTING,
    "glm_moe_dsa": {**ROUTING, "indexer_rope_interleave": True},
}


def obstacles(vllm_config: Any) -> Iterator[str]:
    model = vllm_config.model_config
    if model.quantization and not (model.quantization == "fp8" and block_shape(model.hf_config)):
        got = "fp8 with no weight_block_size" if model.quantization == "fp8" else model.quantization
        yield f"weights must be unquantised or block-FP8 on a CPU, got {got}"
    kinds = _mlp_kinds(model.hf_config)
    if kinds != sorted(kinds):
        yield f"mlp_layer_types must list its dense layers first, as vLLM builds them, got {kinds}"


def restate(vllm_config: Any) -> None:
    """For the served model, and for its draft layer, which has a copy of the config."""
    target, speculation = vllm_config.model_config, vllm_config.speculative_config
    config = target.hf_config
    fields = {name: getattr(config, name, value) for name, value in IMPLIED.get(config.model_type, {}).items()}
    layers = sparse_layers(config.to_dict())
    # The portable model does not read `indexer_types` or `mlp_layer_types`.
    fields["index_topk_pattern"] = "".join("F" if layer.indices_from == own else "S" for own, layer in layers.items())
    if "sparse" in (kinds := _mlp_kinds(config)):
        fields["first_k_dense_replace"] = kinds.index("sparse")
    elif kinds:
        fields["first_k_dense_replace"] = max(config.first_k_dense_replace, len(kinds))
    drafts = [speculation.draft_model_config] if speculation and speculation.method == "mtp" else []
    for model in (target, *drafts):
        model.hf_config.update(fields)
        model.quantization = None  # the layers hold dequantised weights
    vllm_config.quant_config = None


def _mlp_kinds(config: Any) -> list[str]:
    return list(getattr(config, "mlp_layer_types", None) or ())[: config.num_hidden_layers]
