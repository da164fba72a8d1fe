"""The settings that the plugin settles for a server on CUDA, and those that it refuses there."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm import envs
from vllm.config import AttentionConfig
from vllm.logger import init_logger

from dsa_indexer.cuda.target import FIRST_FP8_CAPABILITY, OLDEST_CAPABILITY
from dsa_indexer.integrations.vllm import support
from dsa_indexer.integrations.vllm.cuda.backend_choice import CACHE_DTYPES, HOPPER, NAME

V4 = "DeepseekV4ForCausalLM"
ARCHITECTURES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", V4)
PACKED_ALIASES = ("fp8", "fp8_e4m3")
PLAIN_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}

logger = init_logger("vllm.dsa_indexer")


def default_to_fp32_scores() -> None:
    """On sm_100 vLLM turns `auto` into BF16 before any check, which could then not tell it from a user's choice."""
    resolve = AttentionConfig.resolve_indexer_logits_dtype
    AttentionConfig.resolve_indexer_logits_dtype = lambda self, default: resolve(self, "float32")


def settle(vllm_config: Any, capability: tuple[int, int]) -> None:
    cache, attention = vllm_config.cache_config, vllm_config.attention_config
    if _needs_our_attention(vllm_config, capability) and cache.cache_dtype in PACKED_ALIASES:
        cache.cache_dtype = "fp8_ds_mla"  # as for FlashMLA; vLLM translates it for its own back ends alone
    if vllm_config.parallel_config.decode_context_parallel_size > 1 and attention.sparse_mla_shard_q:
        # It would attend to a gathered context, and read the rows of the index buffer in another order.
        attention.sparse_mla_shard_q = False
        logger.info_once("dsa-indexer turns sparse_mla_shard_q off under decode context parallelism")


def obstacles(vllm_config: Any, capability: tuple[int, int]) -> Iterator[str]:
    yield from support.obstacles(vllm_config, ARCHITECTURES)
    gpu = f"sm_{capability[0]}{capability[1]}"
    if capability < OLDEST_CAPABILITY:
        yield f"the GPU must be sm_80 or later, got {gpu}"
    elif vllm_config.model_config.architecture == V4:
        if capability < HOPPER:  # its attention needs FlashMLA, and its output projection DeepGEMM
            yield f"for DeepSeek V4, the GPU must be sm_90 or later, got {gpu}"
        yield from _obstacles_to_v4(vllm_config)
    elif _needs_our_attention(vllm_config, capability):
        yield from _obstacles_to_our_attention(vllm_config)
        model = vllm_config.model_config.hf_text_config
        # The prologue leaves any other shape to vLLM's kernels, which need FP8 instructions.
        if capability < FIRST_FP8_CAPABILITY and model.index_head_dim != 2 * model.qk_rope_head_dim:
            yield (
                f"on {gpu}, index_head_dim must be twice qk_rope_head_dim, "
                f"got {model.index_head_dim} and {model.qk_rope_head_dim}"
            )


def _needs_our_attention(vllm_config: Any, capability: tuple[int, int]) -> bool:
    if vllm_config.model_config.architecture not in ARCHITECTURES or vllm_config.model_config.architecture == V4:
        return False
    backend = vllm_config.attention_config.backend
    return backend.name == NAME if backend else capability < HOPPER or envs.VLLM_BATCH_INVARIANT


def _obstacles_to_v4(vllm_config: Any) -> Iterator[str]:
    for kind in ("prefill", "decode"):
        if (size := getattr(vllm_config.parallel_config, f"{kind}_context_parallel_size")) > 1:
            yield f"for DeepSeek V4, --{kind}-context-parallel-size must be 1, got {size}"
    if (backend := vllm_config.attention_config.backend) and backend.name == NAME:  # its layers would ignore it
        yield f"for DeepSeek V4, --attention-backend must be one of vLLM's own, got {NAME}"


def _obstacles_to_our_attention(vllm_config: Any) -> Iterator[str]:
    given = f"with the {NAME} attention back end"
    dtype, cache = vllm_config.model_config.dtype, vllm_config.cache_config.cache_dtype
    if dtype not in PLAIN_DTYPES.values():
        yield f"{given}, --dtype must be bfloat16 or float16, got {dtype}"
    elif PLAIN_DTYPES.get(cache, dtype) != dtype:  # the kernels multiply the queries with the cache as it is
        yield f"{given}, a 16-bit --kv-cache-dtype must be the model's {dtype}, got {cache}"
    if cache not in CACHE_DTYPES:
        yield f"{given}, --kv-cache-dtype must be one of {', '.join(CACHE_DTYPES + PACKED_ALIASES)}, got {cache}"
    if (size := vllm_config.parallel_config.prefill_context_parallel_size) > 1:
        yield f"{given}, --prefill-context-parallel-size must be 1, got {size}"
    if vllm_config.attention_config.hisparse_config is not None:
        yield f"{given}, HiSparse must be off"
