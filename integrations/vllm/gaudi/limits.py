"""The one list of what the adapter serves. The launcher and the worker both check it, so it imports no vLLM."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from dsa_indexer import IndexerConfig, sparse_layers
from dsa_indexer.families.model_config import read_config
from dsa_indexer.integrations.serving import settings
from dsa_indexer.warmup.server_buckets.upstream.ranges import switch

STOCK_WORKER = "vllm_gaudi.v1.worker.hpu_worker.HPUWorker"
WORKER = "dsa_indexer.integrations.vllm.gaudi.worker.SparseWorker"
FAMILIES = ("deepseek_v32", "glm_moe_dsa")
CACHE_DTYPES = ("auto", "bfloat16", "fp8_inc")
DRAFTERS = ("mtp", "ngram")
MAX_BLOCK_SIZE = 256  # the runner counts a block's tokens in BF16
PARTITION = "VLLM_PP_LAYER_PARTITION"


class Launch(NamedTuple):
    model: Mapping[str, Any] | None
    """Its config, if that can be read."""
    environ: Mapping[str, str]
    block_size: int = 128
    cache_dtype: str = "auto"
    drafter: str | None = None
    """The method of `--speculative-config`."""
    has_lora: bool = False
    has_connector: bool = False
    pipeline_parallel: int = 1
    decode_context_parallel: int = 1
    prefill_context_parallel: int = 1
    worker_cls: str = "auto"
    compiled: bool = True
    """Whether it runs under `torch.compile`: neither in lazy mode nor with `--enforce-eager`."""


def unsupported(what: str, remedy: str) -> ValueError:
    return ValueError(f"dsa-indexer does not support {what} on vllm-gaudi: {remedy}")


def check(launch: Launch) -> None:
    if launch.model is not None:
        _check_model(launch.model)
        _check_partition(launch.model, launch.pipeline_parallel, launch.environ)
    if launch.cache_dtype not in CACHE_DTYPES:
        raise unsupported(f"--kv-cache-dtype {launch.cache_dtype}", "use auto or fp8_inc")
    if launch.block_size > MAX_BLOCK_SIZE:
        raise unsupported(f"--block-size {launch.block_size}", f"a decode counts to {MAX_BLOCK_SIZE} at most; use 128")
    if launch.has_connector and launch.pipeline_parallel > 1:  # NIXL takes a stage's layers to have equally many caches
        raise unsupported("KV transfer or offloading with pipeline parallelism", "leave out one of them")
    if launch.drafter is not None:
        _check_drafter(launch, launch.drafter)
    for kind, size in (("decode", launch.decode_context_parallel), ("prefill", launch.prefill_context_parallel)):
        if size > 1:
            raise unsupported(f"--{kind}-context-parallel-size {size}", "use 1")
    if launch.worker_cls not in ("auto", STOCK_WORKER, WORKER):
        raise unsupported(f"--worker-cls {launch.worker_cls}", f"leave it out, or give {WORKER}")
    _check_variables(launch.environ, launch.compiled)


def pipeline_cut(model: Mapping[str, Any], stages: int) -> list[int]:
    """Each stage's number of layers, as even as can be if every stage starts with a layer that selects."""
    starts, count = _selecting_layers(model)
    if stages > len(starts):
        raise unsupported(f"{stages} pipeline stages", f"each needs an indexer, and the model has {len(starts)}")
    cuts = [0]
    for stage in range(1, stages):
        later = [layer for layer in starts[: len(starts) - (stages - 1 - stage)] if layer > cuts[-1]]
        cuts.append(min((abs(layer * stages - count * stage), layer) for layer in later)[1])
    return [stop - start for start, stop in itertools.pairwise([*cuts, count])]


def _check_model(model: Mapping[str, Any]) -> None:
    keys = read_config(model)
    if keys.family not in FAMILIES or (config := IndexerConfig.from_model(model)).compress_ratio != 1:
        raise unsupported(f"a model of type {keys.get('model_type')!r}", "it serves DeepSeek V3.2 and GLM-5")
    if blocks := config.candidate_topk_blocks:
        raise unsupported(f"candidate_topk_blocks={blocks}", "its layers pass no candidate blocks to each other")


def _check_drafter(launch: Launch, method: str) -> None:
    if method.strip("[]").rpartition("_")[2] not in DRAFTERS:  # vLLM also takes "[ngram]" and "deepseek_mtp"
        raise unsupported(f"the drafting method {method!r}", f"use {' or '.join(DRAFTERS)}")
    if launch.pipeline_parallel > 1:
        raise unsupported("drafts with pipeline parallelism", "leave out --speculative-config")
    if launch.has_lora:
        raise unsupported("drafts with LoRA", "leave out --speculative-config or --enable-lora")


def _check_partition(model: Mapping[str, Any], stages: int, environ: Mapping[str, str]) -> None:
    if stages == 1:
        return
    (starts, count), working = _selecting_layers(model), ",".join(map(str, pipeline_cut(model, stages)))
    if text := environ.get(PARTITION):
        sizes = [int(size) if size.strip().isdecimal() and len(size) < 9 else 0 for size in text.split(",")]
        if len(sizes) != stages or sum(sizes) != count or not all(sizes):
            raise ValueError(f"{PARTITION} must list {stages} sizes that add up to {count}, as {working}; got {text!r}")
    else:  # vLLM gives the remainder to the stages before the last
        sizes = [count // stages + (0 < stages - 1 - stage <= count % stages) for stage in range(stages)]
    if not set(itertools.accumulate(sizes[:-1])) <= set(starts):
        raise unsupported("a pipeline stage whose first layer shares indices", f"set {PARTITION}={working}")


def _selecting_layers(model: Mapping[str, Any]) -> tuple[list[int], int]:
    """Also gives the number of all layers."""
    layers = sparse_layers(model)
    return [number for number, layer in layers.items() if layer.indices_from == number], len(layers)


def _check_variables(environ: Mapping[str, str], compiled: bool) -> None:
    if switch(environ, "VLLM_MERGED_PREFILL", False):
        raise unsupported("merged prefill", "set VLLM_MERGED_PREFILL=false")
    if environ.get("VLLM_HPU_MULTI_MODEL_CONFIG"):
        raise unsupported("swapping models", "unset VLLM_HPU_MULTI_MODEL_CONFIG")
    if environ.get("VLLM_HPU_HETERO_KV_LAYOUT", "").lower() == "true":  # its connector wants caches of one size
        raise unsupported("KV transfer from other devices", "unset VLLM_HPU_HETERO_KV_LAYOUT")
    fallback = environ.get("PT_HPU_USE_EAGER_FALLBACK", "1")
    if compiled and fallback.lower() in ("0", "off", "no", "n", "false", "f"):
        raise unsupported(f"PT_HPU_USE_EAGER_FALLBACK={fallback}", "its operator runs between recipes; unset it")
    for variable in (settings.CROSSOVER, settings.MIN_SAVED_PAIRS):
        settings.whole_number(variable, environ)
