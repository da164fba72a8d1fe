"""Reads an `IndexerConfig` from a vLLM server's settings."""

from typing import Any

from dsa_indexer import IndexerConfig
from dsa_indexer.families.screening import names_an_indexer


def has_indexer(model_config: Any) -> bool:
    return names_an_indexer(lambda key: getattr(model_config.hf_text_config, key, None))


def indexer_config(vllm_config: Any, **overrides: Any) -> IndexerConfig:
    """The model's geometry with the server's limits. The budget is `VLLM_SPARSE_INDEXER_MAX_LOGITS_MB`.

    Some platforms settle the block size only after the model is built: call this later, or pass `block_size`.
    """
    scheduler, speculation = vllm_config.scheduler_config, vllm_config.speculative_config
    limits = {
        "block_size": vllm_config.cache_config.block_size,
        "max_model_len": vllm_config.model_config.max_model_len,
        "max_num_batched_tokens": scheduler.max_num_batched_tokens,
        "max_num_seqs": scheduler.max_num_seqs,
        "num_speculative_tokens": (speculation.num_speculative_tokens or 0) if speculation else 0,
    }
    return IndexerConfig.from_model(vllm_config.model_config.hf_text_config.to_dict(), **{**limits, **overrides})
