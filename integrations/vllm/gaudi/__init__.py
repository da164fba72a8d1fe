"""The adapter for vllm-gaudi. docs/vllm-gaudi.md describes it."""

import os
import sys
from typing import Any

from dsa_indexer.hpu import gaudi
from dsa_indexer.integrations.vllm.gaudi import limits, support
from dsa_indexer.integrations.vllm.settings import has_indexer


def install() -> None:
    """Gives models with an indexer our worker. It may be called again, and before vllm-gaudi's own general plugins."""
    from vllm_gaudi.platform import HpuPlatform

    support.require_method(HpuPlatform, "check_and_update_config", "vllm_config")
    stock = HpuPlatform.check_and_update_config.__func__
    if stock.__module__ == __name__:
        return

    def check_and_update_config(cls: type, vllm_config: Any) -> None:
        stock(cls, vllm_config)
        _choose_worker(vllm_config)

    HpuPlatform.check_and_update_config = classmethod(check_and_update_config)


def check_settings(vllm_config: Any) -> None:
    model, cache, parallel = vllm_config.model_config, vllm_config.cache_config, vllm_config.parallel_config
    speculation = vllm_config.speculative_config
    launch = limits.Launch(
        model.hf_text_config.to_dict(),
        os.environ,
        block_size=cache.block_size,
        cache_dtype=cache.cache_dtype,
        drafter=speculation.method if speculation else None,
        has_lora=vllm_config.lora_config is not None,
        has_connector=vllm_config.kv_transfer_config is not None,
        pipeline_parallel=parallel.pipeline_parallel_size,
        decode_context_parallel=parallel.decode_context_parallel_size,
        prefill_context_parallel=parallel.prefill_context_parallel_size,
        worker_cls=parallel.worker_cls,
        compiled=not (model.enforce_eager or gaudi.is_lazy()),
    )
    limits.check(launch)
    # A swapped-in model keeps the first one's worker, which may be the stock one. This hook is set before any config.
    if hasattr(getattr(sys.modules.get("vllm.v1.engine.core"), "EngineCore", None), "gaudi_reconfigure_engine"):
        raise limits.unsupported("swapping models", "serve this one without MultiModelAsyncLLM")


def _choose_worker(vllm_config: Any) -> None:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    if model is None:
        return
    if not has_indexer(model):
        support.log(f"dsa-indexer is not active: {model.model} has no indexer")
        return
    check_settings(vllm_config)
    parallel.worker_cls = limits.WORKER
    # Drafts and later stages need each step's tokens on the host. Some revisions would not wait for them.
    if vllm_config.speculative_config is not None or parallel.pipeline_parallel_size > 1:
        vllm_config.scheduler_config.async_scheduling = False
