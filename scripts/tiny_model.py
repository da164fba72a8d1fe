"""Checkpoints of the published shape with random weights, small enough for vLLM on a CPU.

Each has a dense layer, two layers of shared and routed experts, a draft (MTP) layer, and a token for each byte.
"""

import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from dsa_indexer.key_format import E4M3_MAX

MAX_POSITIONS = 163840
END_OF_TEXT = "<|end|>"
CHAT_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant: "
BLOCK = 128
# Two tensor-parallel ranks get whole blocks of every projection, which FP8 kernels demand.
GEOMETRY: dict[str, Any] = {
    "vocab_size": 257,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": None,
    "max_position_embeddings": MAX_POSITIONS,
    "num_hidden_layers": 3,
    "num_nextn_predict_layers": 1,
    "hidden_size": 128,
    "first_k_dense_replace": 1,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "n_shared_experts": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 64,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 32,
}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
FAMILIES: dict[str, dict[str, Any]] = {
    "tiny-deepseek": {
        "model_type": "deepseek_v32",
        "n_group": 2,
        "topk_group": 1,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 40.0,
            "original_max_position_embeddings": 4096,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
        "quantization_config": {**FP8, "scale_fmt": "ue8m0"},
    },
    "tiny-glm": {
        "model_type": "glm_moe_dsa",
        "n_group": 1,
        "topk_group": 1,
        "indexer_rope_interleave": True,
        # The last layer reads the indices of the one before. Like GLM-5.2, the config says so in two ways.
        "indexer_types": ["full", "full", "shared"],
        "index_topk_freq": 4,
        "index_skip_topk_offset": 2,
        "quantization_config": FP8,
    },
}
NEVER_QUANTIZED = ("embed_tokens", "lm_head", "shared_head.head", "eh_proj", "mlp.gate", "indexer.weights_proj")

Weights = dict[str, torch.Tensor]


def write_tiny_model(name: str, folder: Path, fp8: bool = True) -> None:
    """The folder appears whole, or not at all. Without `fp8` it holds the same weights, dequantised to FP32."""
    from safetensors.torch import save_file
    from transformers import AutoConfig

    config = AutoConfig.for_model(**GEOMETRY, **FAMILIES[name], dtype="float32")
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    weights = _random_weights(config)
    for key in [key for key, value in weights.items() if value.dim() == 2]:
        if not key.removesuffix(".weight").endswith(NEVER_QUANTIZED):
            values, scales = _quantize(weights[key], powers_of_two="scale_fmt" in config.quantization_config)
            weights[key] = values if fp8 else values.float() * _over_blocks(scales, values)
            if fp8:
                weights[f"{key}_scale_inv"] = scales
    if not fp8:
        del config.quantization_config
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        written = Path(scratch, name)
        config.save_pretrained(written)
        _byte_tokenizer().save_pretrained(written)
        save_file(weights, written / "model.safetensors", metadata={"format": "pt"})
        try:
            os.rename(written, folder)
        except OSError:
            if not (folder / "config.json").is_file():  # otherwise another launch was first
                raise


def _shapes(config: Any) -> dict[str, tuple[int, ...]]:
    """Under the names that published checkpoints use."""
    hidden, heads, vocabulary = config.hidden_size, config.num_attention_heads, config.vocab_size
    attention = {
        "q_a_proj.weight": (config.q_lora_rank, hidden),
        "q_a_layernorm.weight": (config.q_lora_rank,),
        "q_b_proj.weight": (heads * (config.qk_nope_head_dim + config.qk_rope_head_dim), config.q_lora_rank),
        "kv_a_proj_with_mqa.weight": (config.kv_lora_rank + config.qk_rope_head_dim, hidden),
        "kv_a_layernorm.weight": (config.kv_lora_rank,),
        "kv_b_proj.weight": (heads * (config.qk_nope_head_dim + config.v_head_dim), config.kv_lora_rank),
        "o_proj.weight": (hidden, heads * config.v_head_dim),
    }
    indexer = {
        "wq_b.weight": (config.index_n_heads * config.index_head_dim, config.q_lora_rank),
        "wk.weight": (config.index_head_dim, hidden),
        "k_norm.weight": (config.index_head_dim,),
        "k_norm.bias": (config.index_head_dim,),
        "weights_proj.weight": (config.index_n_heads, hidden),
    }
    draft = {
        **{f"{norm}.weight": (hidden,) for norm in ("enorm", "hnorm", "shared_head.norm")},
        **{f"{table}.weight": (vocabulary, hidden) for table in ("embed_tokens", "shared_head.head")},
        "eh_proj.weight": (hidden, 2 * hidden),
    }

    def mlp(width: int) -> dict[str, tuple[int, ...]]:
        wide = (width, hidden)
        return {"gate_proj.weight": wide, "up_proj.weight": wide, "down_proj.weight": (hidden, width)}

    experts = {
        "gate.weight": (config.n_routed_experts, hidden),
        "gate.e_score_correction_bias": (config.n_routed_experts,),
        **_under("shared_experts", mlp(config.n_shared_experts * config.moe_intermediate_size)),
    }
    for expert in range(config.n_routed_experts):
        experts |= _under(f"experts.{expert}", mlp(config.moe_intermediate_size))

    shapes: dict[str, tuple[int, ...]] = {"model.norm.weight": (hidden,)}
    shapes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (vocabulary, hidden))
    shared = [layer for layer, kind in enumerate(getattr(config, "indexer_types", ())) if kind == "shared"]
    for layer in range(config.num_hidden_layers + config.num_nextn_predict_layers):
        own = {
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
            **_under("self_attn", attention),
            **_under("self_attn.indexer", {} if layer in shared else indexer),
            **_under("mlp", mlp(config.intermediate_size) if layer < config.first_k_dense_replace else experts),
            **(draft if layer >= config.num_hidden_layers else {}),
        }
        shapes |= _under(f"model.layers.{layer}", own)
    return shapes


def _under(prefix: str, shapes: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _random_weights(config: Any) -> Weights:
    """No norm is 1, no bias is 0 and blocks differ in size, so that a server which misreads any gives other tokens."""
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, shape in _shapes(config).items():
        noise = torch.randn(shape, generator=generator)
        if len(shape) == 1:
            weights[name] = 0.1 * noise + name.endswith(".weight")
        else:
            gains = 0.5 + torch.rand([-(-size // BLOCK) for size in shape], generator=generator)
            weights[name] = noise * _over_blocks(gains, noise) * shape[1] ** -0.5
    return weights


def _quantize(weight: torch.Tensor, powers_of_two: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """E4M3 values, and a scale for each block. The last blocks may be partial."""
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], BLOCK, ceil_mode=True)[0] / E4M3_MAX
    if powers_of_two:
        scales = scales.log2().ceil().exp2()
    return (weight / _over_blocks(scales, weight)).to(torch.float8_e4m3fn), scales


def _over_blocks(factors: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    rows, columns = weight.shape
    return factors.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:rows, :columns]


def _byte_tokenizer() -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    by_byte = Tokenizer(models.BPE({symbol: token for token, symbol in enumerate(alphabet)}, merges=[]))
    by_byte.pre_tokenizer, by_byte.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=by_byte, eos_token=END_OF_TEXT, chat_template=CHAT_TEMPLATE)
