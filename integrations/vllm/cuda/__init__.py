"""The plugin on NVIDIA GPUs: this package's indexer, prologue and attention, on vLLM's own caches."""

import functools
from collections.abc import Iterator
from typing import Any

from dsa_indexer.integrations.vllm import support
from dsa_indexer.integrations.vllm.settings import has_indexer

ARCHITECTURES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "DeepseekV4ForCausalLM")
OLDEST_CAPABILITY = (8, 0)


@functools.cache
def install() -> None:
    support.check_release()
    from vllm.platforms import current_platform

    from dsa_indexer.integrations.vllm import seams
    from dsa_indexer.integrations.vllm.cuda import backend_choice, gpu

    gpu.pretend_if_asked()
    seams.install()
    backend_choice.install()
    platform = type(current_platform)
    stock_check = platform.check_and_update_config

    def check_and_update_config(vllm_config: Any) -> None:
        stock_check(vllm_config)
        if not support.is_target(vllm_config):
            return
        if has_indexer(vllm_config.model_config):
            support.refuse(list(obstacles(vllm_config, gpu.capability())))
            backend_choice.settle_cache_dtype(vllm_config)
        else:
            seams.logger.info_once("dsa-indexer is idle: the model has no indexer")

    platform.check_and_update_config = staticmethod(check_and_update_config)


def obstacles(vllm_config: Any, capability: tuple[int, ...]) -> Iterator[str]:
    yield from support.obstacles(vllm_config, ARCHITECTURES)
    size = vllm_config.parallel_config.prefill_context_parallel_size
    if size > 1 and vllm_config.model_config.architecture == "DeepseekV4ForCausalLM":
        yield f"for DeepSeek V4, --prefill-context-parallel-size must be 1, got {size}"
    gpu = f"sm_{capability[0]}{capability[1]}"
    if capability < OLDEST_CAPABILITY:
        yield f"the GPU must be sm_80 or later, got {gpu}"
