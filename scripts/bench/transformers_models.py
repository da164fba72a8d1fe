"""Builds random models of three layers, tiny or of real size, and finds their modules."""

from importlib import metadata
from typing import Any

import torch

RELEASE = tuple(map(int, metadata.version("transformers").split(".")[:2]))
CACHE_ARGUMENT = "cache" if RELEASE >= (5, 24) else "past_key_values"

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
# These stay small at real size. Neither the indexer nor attention depends on them.
ALWAYS_TINY = ("num_hidden_layers", "n_routed_experts", "num_experts_per_tok", "n_group", "topk_group")


def real_sizes(family: str) -> dict[str, Any]:
    """Fields for `build`, from the defaults of transformers' config class."""
    import transformers

    defaults, tiny = transformers.AutoConfig.for_model(family), {**SHARED, **FAMILIES[family]}
    sizes = (name for name, value in tiny.items() if isinstance(value, (int, float)) and not name.endswith("_token_id"))
    return {name: getattr(defaults, name) for name in sizes if name not in ALWAYS_TINY}


def build(family: str, dtype: torch.dtype = torch.float32, **fields: Any) -> Any:
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**SHARED, **FAMILIES[family], **fields})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    model.get_input_embeddings().weight[config.pad_token_id].normal_()  # as zeros, it would tie all its keys
    return model


def indexers(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__.endswith("Indexer")]


def latent_attentions(model: torch.nn.Module) -> list[Any]:
    """V4 has none."""
    return [module for module in model.modules() if hasattr(module, "kv_b_proj")]
