"""The adapter for vllm-gaudi. docs/vllm-gaudi.md describes it."""

from typing import Any

from dsa_indexer.integrations.vllm.gaudi import support
from dsa_indexer.integrations.vllm.settings import has_indexer

STOCK_WORKER = "vllm_gaudi.v1.worker.hpu_worker.HPUWorker"
WORKER = f"{__name__}.worker.SparseWorker"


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


def _choose_worker(vllm_config: Any) -> None:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    if model is None:
        return
    if not has_indexer(model):
        support.log(f"dsa-indexer is not active: {model.model} has no indexer")
        return
    support.check_settings(vllm_config)
    if parallel.worker_cls not in (STOCK_WORKER, WORKER):
        raise support.unsupported(f"--worker-cls {parallel.worker_cls}", f"leave it out, or give {WORKER}")
    parallel.worker_cls = WORKER
