"""Builds tiny random models, and finds their indexers."""

from importlib import metadata
from typing import Any

import torch

RELEASE = tuple(map(int, metadata.version("transformers").split(".")[:2]))

# With few heads, many keys score exactly 0, and the stock indexer settles ties arbitrarily.
SHARED = {
    "vocab_size": 64,
    "hidden_size": 32,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "q_lora_rank": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "index_n_heads": 32,
    "index_head_dim": 16,
    "index_topk": 6,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
LATENT = {
    "intermediate_size": 32,
    "num_key_value_heads": 2,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 3,
}
COMPRESSED = {
    "head_dim": 32,
    "partial_rotary_factor": 0.25,
    "o_groups": 1,
    "o_lora_rank": 16,
    "sliding_window": 8,
    "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention", "compressed_sparse_attention"],
    "mlp_layer_types": ["moe"] * 3,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "deepseek_v32": LATENT,
    "glm_moe_dsa": {**LATENT, "indexer_types": ["full", "shared", "full"]},
    "deepseek_v4": COMPRESSED,
}


def build(family: str, **fields: Any) -> Any:
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**SHARED, **FAMILIES[family], **fields})
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    model.get_input_embeddings().weight[config.pad_token_id].normal_()  # as zeros, it would tie all its keys
    return model


def indexers(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__.endswith("Indexer")]
