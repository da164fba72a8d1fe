"""A vLLM platform for sparse attention on a CPU. It needs none of vLLM's compiled kernels, so PyPI's wheel will do."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform

from dsa_indexer.integrations.vllm import support
from dsa_indexer.integrations.vllm.cpu import model_config
from dsa_indexer.intmath import round_up

ARCHITECTURES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")
DTYPES = (torch.bfloat16, torch.float32)
BLOCK_SIZE = 64  # the only one that vLLM's indexer has; it splits larger blocks
DEFAULT_CACHE_BYTES = 1 << 30
ATTENTION_BACKEND = "dsa_indexer.integrations.vllm.cpu.attention.SparseBackend"


class RehearsalPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        return ATTENTION_BACKEND

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode  # it imports the platform

        if support.is_target(vllm_config):
            support.refuse(list(_obstacles(vllm_config)))
            model_config.restate(vllm_config)
        scheduler, cache, parallel = vllm_config.scheduler_config, vllm_config.cache_config, vllm_config.parallel_config
        compilation = vllm_config.compilation_config
        compilation.mode, compilation.custom_ops = CompilationMode.NONE, ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        # The parent overrides these for its dense attention, which can neither chunk nor reuse a prefix.
        kept = [
            (section, name, getattr(section, name))
            for section, name in (
                (scheduler, "enable_chunked_prefill"),
                (scheduler, "max_num_batched_tokens"),
                (cache, "enable_prefix_caching"),
                (cache, "block_size"),
                (parallel, "distributed_executor_backend"),
            )
        ]
        with _quiet():
            super().check_and_update_config(vllm_config)
        for section, name, value in kept:
            setattr(section, name, value)
        cache.block_size = round_up(cache.block_size, BLOCK_SIZE)
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or DEFAULT_CACHE_BYTES  # not most of the machine's

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        pass


@contextmanager
def _quiet() -> Iterator[None]:
    """The parent announces the overrides that are undone here."""
    logger = logging.getLogger(CpuPlatform.__module__)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _obstacles(vllm_config: Any) -> Iterator[str]:
    yield from support.obstacles(vllm_config, ARCHITECTURES)
    yield from model_config.obstacles(vllm_config)
    cache, model = vllm_config.cache_config, vllm_config.model_config
    if model.dtype not in DTYPES:
        yield f"--dtype must be bfloat16 or float32 on a CPU, got {model.dtype}"
    if cache.cache_dtype != "auto":
        yield f"--kv-cache-dtype must be auto on a CPU, got {cache.cache_dtype}"
    if cache.user_specified_block_size and cache.block_size % BLOCK_SIZE:
        yield f"--block-size must be a multiple of {BLOCK_SIZE}, got {cache.block_size}"
    for kind in ("pipeline", "data", "prefill_context", "decode_context"):
        if (size := getattr(vllm_config.parallel_config, f"{kind}_parallel_size")) > 1:
            yield f"--{kind.replace('_', '-')}-parallel-size must be 1 on a CPU, got {size}"
    if vllm_config.kv_transfer_config is not None:
        yield "KV transfer and offloading must be off on a CPU, where the indexer's keys lie outside vLLM's blocks"
