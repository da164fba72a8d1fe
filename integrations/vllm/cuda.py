"""The plugin on NVIDIA GPUs: vLLM's own attention and caches, with this package's indexer."""

import functools
from collections.abc import Iterator
from typing import Any

from dsa_indexer.integrations.vllm import support
from dsa_indexer.integrations.vllm.settings import has_indexer

ARCHITECTURES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "DeepseekV4ForCausalLM")
OLDEST_CAPABILITY = (8, 0)
EXPONENT_SCALES_MAJOR = 10


@functools.cache
def install() -> None:
    support.check_release()
    from vllm.platforms import current_platform

    from dsa_indexer.integrations.vllm import seams

    seams.install()
    platform = type(current_platform)
    stock_check = platform.check_and_update_config

    def check_and_update_config(vllm_config: Any) -> None:
        stock_check(vllm_config)
        if not support.is_target(vllm_config):
            return
        if has_indexer(vllm_config.model_config):
            support.refuse(list(obstacles(vllm_config, tuple(current_platform.get_device_capability()))))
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
    if capability[0] == EXPONENT_SCALES_MAJOR:
        yield f"on {gpu} vLLM stores the keys' scales as exponent bytes, which the indexer does not read"
