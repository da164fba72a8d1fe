"""The plugin on NVIDIA GPUs: this package's indexer, prologue and attention, on vLLM's own caches."""

import functools
from typing import Any

from dsa_indexer.integrations.vllm import releases, signatures, support
from dsa_indexer.integrations.vllm.settings import has_indexer


@functools.cache
def install() -> None:
    if releases.is_later():
        with releases.on_trial():
            signatures.check(signatures.INDEXER + signatures.PLATFORM)
    from vllm.platforms import current_platform

    from dsa_indexer.integrations.vllm.cuda import gpu

    gpu.pretend_if_asked()  # first, since some of vLLM's modules look at the GPU as they are imported
    from dsa_indexer.integrations.vllm import seams
    from dsa_indexer.integrations.vllm.cuda import backend_choice, server_settings

    seams.install()
    backend_choice.install()
    server_settings.default_to_fp32_scores()
    platform = type(current_platform)
    stock_check = platform.check_and_update_config

    def check_and_update_config(vllm_config: Any) -> None:
        stock_check(vllm_config)
        if not support.is_target(vllm_config):
            return
        if has_indexer(vllm_config.model_config):
            server_settings.settle(vllm_config, gpu.capability())
            support.refuse(list(server_settings.obstacles(vllm_config, gpu.capability())))
        else:
            seams.logger.info_once("dsa-indexer is idle: the model has no indexer")

    platform.check_and_update_config = staticmethod(check_and_update_config)
