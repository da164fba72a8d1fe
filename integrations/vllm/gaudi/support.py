"""Refuses settings that the adapter cannot serve, and a host that differs from the source it was written for."""

import inspect
import logging
import os
import sys
from typing import Any

MAX_BLOCK_SIZE = 256  # the runner counts a block's tokens in BF16


def log(message: str) -> None:
    logging.getLogger("vllm.dsa_indexer").info(message)  # vLLM prints the loggers below its own


def unsupported(what: str, remedy: str) -> ValueError:
    return ValueError(f"dsa-indexer does not support {what} on vllm-gaudi: {remedy}")


def mismatch(problem: str) -> RuntimeError:
    return RuntimeError(
        f"dsa-indexer does not fit this vllm-gaudi and vLLM: {problem}. "
        "Install a revision that its docs/vllm-gaudi.md names, or unset DSA_INDEXER"
    )


def check_settings(vllm_config: Any) -> None:
    cache_dtype, parallel = vllm_config.cache_config.cache_dtype, vllm_config.parallel_config
    if cache_dtype not in ("auto", "bfloat16"):
        raise unsupported(f"--kv-cache-dtype {cache_dtype}", "sparse attention reads BF16 latents; use auto")
    if (size := vllm_config.cache_config.block_size) > MAX_BLOCK_SIZE:
        raise unsupported(f"--block-size {size}", f"its decode steps count to {MAX_BLOCK_SIZE} at most; use 128")
    if vllm_config.speculative_config is not None:
        raise unsupported("speculative decoding", "leave out --speculative-config")
    if vllm_config.kv_transfer_config is not None:
        raise unsupported("KV transfer or offloading", "it would leave the indexer's keys behind; turn it off")
    for kind in ("decode", "prefill"):
        if (size := getattr(parallel, f"{kind}_context_parallel_size")) > 1:
            raise unsupported(f"--{kind}-context-parallel-size {size}", "use 1")
    if os.environ.get("VLLM_HPU_MULTI_MODEL_CONFIG"):
        raise unsupported("swapping models", "unset VLLM_HPU_MULTI_MODEL_CONFIG")
    # A swapped-in model keeps the first one's worker, which may be the stock one. This hook is set before any config.
    if hasattr(getattr(sys.modules.get("vllm.v1.engine.core"), "EngineCore", None), "gaudi_reconfigure_engine"):
        raise unsupported("swapping models", "serve this one without MultiModelAsyncLLM")


def check_features(features: Any, compiled: bool) -> None:
    """`features` is vllm-gaudi's own config, which is settled only in a worker."""
    if missing := {"use_contiguous_pa", "defrag", "merged_prefill"} - set(features.get_all()):
        raise mismatch(f"its config has no {', '.join(sorted(missing))}")
    if features.use_contiguous_pa:
        raise unsupported(
            "contiguous paged attention", "it loses the order of a request's blocks; set VLLM_CONTIGUOUS_PA=false"
        )
    if features.defrag:
        raise unsupported("defragmentation", "it would leave the indexer's keys behind; set VLLM_DEFRAG=false")
    if features.merged_prefill:
        raise unsupported("merged prefill", "set VLLM_MERGED_PREFILL=false")
    fallback = os.environ.get("PT_HPU_USE_EAGER_FALLBACK", "1")
    if compiled and fallback.lower() in ("0", "off", "no", "n", "false", "f"):
        raise unsupported(f"PT_HPU_USE_EAGER_FALLBACK={fallback}", "its operator runs between recipes; unset it")


def require(owner: Any, *names: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise mismatch(f"{_name(owner)} has no {', '.join(missing)}")


def require_method(owner: Any, name: str, *parameters: str, takes_more: bool = False) -> None:
    """The method must take `parameters` in this order, and need no other unless it `takes_more`."""
    require(owner, name)
    actual = [each for each in inspect.signature(getattr(owner, name)).parameters.values() if each.name != "self"]
    needs_more = not takes_more and any(
        each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        for each in actual[len(parameters) :]
    )
    names = [each.name for each in actual]
    if needs_more or tuple(names[: len(parameters)]) != parameters:
        raise mismatch(f"{_name(owner)}.{name} takes ({', '.join(names)}), not ({', '.join(parameters)})")


def _name(owner: Any) -> str:
    return (owner if isinstance(owner, type) else type(owner)).__name__
