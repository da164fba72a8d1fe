"""What the CUDA and CPU adapters cannot serve. A server that asks for it stops before it loads any weights."""

from collections.abc import Iterator, Sequence
from typing import Any

from dsa_indexer.integrations.vllm import SWITCH
from dsa_indexer.integrations.vllm.settings import has_indexer, indexer_config

INDEXED_DRAFTS = ("mtp", "draft_model", "eagle", "eagle3")  # the methods that may build the target's kind of layer


def is_target(vllm_config: Any) -> bool:
    """Whether this is the served model's config. vLLM also makes some with no model, and some for a draft model."""
    model, speculation = vllm_config.model_config, vllm_config.speculative_config
    return model is not None and (speculation is None or model is speculation.target_model_config)


def obstacles(vllm_config: Any, architectures: Sequence[str]) -> Iterator[str]:
    """Those of any device."""
    parallel, attention = vllm_config.parallel_config, vllm_config.attention_config
    if (architecture := vllm_config.model_config.architecture) not in architectures:
        yield f"the architecture must be one of {', '.join(architectures)}, got {architecture}"
    else:
        config = indexer_config(vllm_config, block_size=256)  # raises for a geometry or a budget out of bounds
        if config.candidate_block_size is not None:
            yield "the model must not use candidate blocks (candidate_source_layer_id)"
        if config.first_keys or config.recent_keys:
            yield "the model must not always select some keys (index_init_tokens, index_local_tokens)"
    size = parallel.decode_context_parallel_size
    if size > 1 and vllm_config.kv_transfer_config is not None:
        # vLLM may then change the keys' interleaving after the model is built.
        yield f"with KV transfer, --decode-context-parallel-size must be 1, got {size}"
    speculation = vllm_config.speculative_config
    if speculation and speculation.method in INDEXED_DRAFTS and has_indexer(speculation.draft_model_config):
        own = speculation.draft_decode_context_parallel_size
        if own not in (None, size):  # the draft shares the target's indexer, and often its metadata
            yield f"the draft's draft_decode_context_parallel_size must be the target's, {size}, got {own}"
    if parallel.use_ubatching:
        yield "micro-batches (--enable-dbo, --ubatch-size) must be off, since they would share the indexer's scratch"
    for name, allowed in (
        ("indexer_kv_dtype", ("auto", "fp8")),
        ("indexer_logits_dtype", ("auto", "float32")),
        ("sparse_mla_shard_q_mode", ("default",)),
    ):
        if (value := getattr(attention, name)) not in allowed:
            yield f"--attention-config.{name} must be {' or '.join(allowed)}, got {value}"


def refuse(reasons: Sequence[str]) -> None:
    if reasons:
        lines = "".join(f"\n  {reason}" for reason in reasons)
        raise ValueError(f"dsa-indexer cannot serve these settings. Change them, or unset {SWITCH}:{lines}")
