"""A model with one tensor-parallel rank's attention sizes, whose weights are drawn as a vLLM engine loads it."""

import functools
import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dsa_indexer.checks import FP8

LOAD_FORMAT = "random"
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the loader is registered in the caller's process alone
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it would be compiled first
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
"""To be set before vLLM is imported."""
VOCABULARY, LATENT_DIM, ROPE_DIM, HEAD_DIM = 1024, 512, 64, 128
KV_STD = 0.1  # over twice the usual, so that attention is peaked and its choice of keys shows in the logits


class RandomModel(NamedTuple):
    glm: bool = False  # GLM-5, or else DeepSeek V3.2; either as one of eight ranks has its heads
    layers: int = 16
    experts: int = 0  # routed ones, in every layer but the first
    drafts: int = 0  # the tokens that an MTP layer proposes in each step
    fp8: bool = False  # weights in blocks of 128 x 128
    hidden_size: int = 7168
    mlp_size: int = 2304
    topk: int = 2048
    max_length: int = 132096

    @property
    def cached_token_bytes(self) -> int:
        """With a BF16 attention cache."""
        return (self.layers + bool(self.drafts)) * (2 * (LATENT_DIM + ROPE_DIM) + HEAD_DIM + 4)

    def config(self) -> dict[str, Any]:
        heads = 8 if self.glm else 16
        blocks = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        return {
            "architectures": ["GlmMoeDsaForCausalLM" if self.glm else "DeepseekV32ForCausalLM"],
            "model_type": "glm_moe_dsa" if self.glm else "deepseek_v32",
            "dtype": "bfloat16",
            **({"quantization_config": blocks} if self.fp8 else {}),
            "vocab_size": VOCABULARY,
            "max_position_embeddings": self.max_length,
            "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
            "num_hidden_layers": self.layers,
            "num_nextn_predict_layers": 1,
            "hidden_size": self.hidden_size,
            "hidden_act": "silu",
            "intermediate_size": self.mlp_size,
            "first_k_dense_replace": 1 if self.experts else self.layers + 1,  # the MTP layer comes after the last
            "n_routed_experts": self.experts or 8,
            "n_shared_experts": 1,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 256,
            "n_group": 1,
            "topk_group": 1,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "q_lora_rank": 1536,
            "kv_lora_rank": LATENT_DIM,
            "qk_nope_head_dim": HEAD_DIM,
            "qk_rope_head_dim": ROPE_DIM,
            "v_head_dim": HEAD_DIM,
            "index_n_heads": 32 if self.glm else 64,
            "index_head_dim": HEAD_DIM,
            "index_topk": self.topk,
            "indexer_rope_interleave": self.glm,
        }

    def start(self, folder: Path, **settings: Any) -> Any:
        """vLLM's `LLM`, in this process. The config goes into `folder`, and `settings` are more of its arguments."""
        from vllm import LLM

        _register_loader()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config()))
        arguments = {
            "load_format": LOAD_FORMAT,
            "skip_tokenizer_init": True,
            "kernel_config": {"enable_flashinfer_autotune": False},
        }
        if self.drafts:
            arguments["speculative_config"] = {"method": "mtp", "num_speculative_tokens": self.drafts}
        return LLM(str(folder), **{**arguments, **settings})


def draw_weights(model: torch.nn.Module) -> None:
    """Each follows from its name alone, so every engine gets the same. vLLM's dummy ones only repeat one token."""
    weights = {name: parameter.data for name, parameter in model.named_parameters()}
    for name, weight in weights.items():
        if name.endswith("_scale_inv"):
            weight.fill_(_spread(name, weights[name.removesuffix("_scale_inv")]))
        elif weight.ndim >= 2:
            generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
            noise = torch.randn(weight.shape, generator=generator, dtype=torch.float32, device=weight.device)
            weight.copy_(noise if weight.dtype == FP8 else noise.mul_(_spread(name, weight)))
        elif name.endswith(("norm.weight", "bias")):  # the rest are the cache's scales, which have defaults
            weight.fill_(name.endswith("weight"))


def _spread(name: str, weight: torch.Tensor) -> float:
    if "embed_tokens" in name:
        return 1.0
    return KV_STD if "kv_b_proj" in name else weight.shape[-1] ** -0.5


@functools.cache
def _register_loader() -> None:
    """A loader also serves the draft model, and runs before vLLM derives other weights from these."""
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    @register_model_loader(LOAD_FORMAT)
    class RandomLoader(BaseModelLoader):
        def download_model(self, model_config: Any) -> None:
            pass

        def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
            draw_weights(model)
