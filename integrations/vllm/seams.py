"""Where the indexer enters vLLM, on CUDA and on a CPU: its metadata builder, its layer and its function."""

import functools
import inspect
import sys
import warnings
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.distributed import get_pcp_group
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers import sparse_attn_indexer as stock
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales
from vllm.utils.torch_utils import _resolve_layer_name, set_default_torch_dtype
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend
from vllm.v1.attention.ops.pcp import maybe_gather_indexer_k

import dsa_indexer
from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.cuda.scheduling import UNIFORM_DECODE_TOKENS
from dsa_indexer.integrations.vllm import SWITCH, releases, signatures
from dsa_indexer.integrations.vllm.adapter import Adapter
from dsa_indexer.integrations.vllm.builder import StepBuilder
from dsa_indexer.integrations.vllm.cuda import gpu
from dsa_indexer.integrations.vllm.cut_prefills import CutPrefills
from dsa_indexer.integrations.vllm.parallel import most_requests, row_options, shard_options
from dsa_indexer.integrations.vllm.settings import indexer_config
from dsa_indexer.integrations.vllm.step import Plans

DIRECT_CALLER = "vllm.models.deepseek_v32.attention"
STOCK_FUNCTION = stock.sparse_attn_indexer
PARAMETERS = tuple(inspect.signature(STOCK_FUNCTION).parameters)

logger = init_logger("vllm.dsa_indexer")  # vLLM shows only the loggers under its own
_adapters: "weakref.WeakValueDictionary[IndexerConfig, Adapter]" = weakref.WeakValueDictionary()


@functools.cache
def install() -> torch.library.Library:
    """The library is returned for the cache to keep: its kernel lasts as long as it does."""
    stock.SparseAttnIndexer.register_oot(IndexerOp)
    stock.has_deep_gemm = lambda: True  # only the layer's constructor asks, on behalf of the kernels replaced here
    stock.sparse_attn_indexer = sparse_attn_indexer
    if DIRECT_CALLER in sys.modules:  # otherwise it will import the replacement
        vars(sys.modules[DIRECT_CALLER])["sparse_attn_indexer"] = sparse_attn_indexer
    DeepseekV32IndexerBackend.get_builder_cls = staticmethod(lambda: StepBuilder)
    DeepseekV32IndexerBackend.supports_device_cpu_query_lens_mismatch = classmethod(lambda cls: True)
    DeepseekV32IndexerBackend.supports_batch_invariance = classmethod(lambda cls: True)
    # The operator keeps vLLM's name, at which torch.compile splits piecewise graphs.
    library = torch.library.Library("vllm", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        library.impl("sparse_attn_indexer", sparse_attn_indexer, current_platform.dispatch_key, allow_override=True)
    return library


def adapter_for(vllm_config: Any, block_size: int, compress_ratio: int) -> Adapter:
    """One for all layers alike, a draft model's too."""
    config = indexer_config(
        vllm_config, block_size=block_size, compress_ratio=compress_ratio, max_num_seqs=most_requests(vllm_config)
    )
    if mqa_logits_use_mx_scales():
        config = replace(config, scale_format="ue8m0x4")
    if envs.VLLM_BATCH_INVARIANT:  # a prefill's last piece may be as short as a decode
        config = replace(config, num_speculative_tokens=max(config.num_speculative_tokens, UNIFORM_DECODE_TOKENS - 1))
    adapter = _adapters.get(config)
    if adapter is None:
        sibling = next((other.indexer for other in _adapters.values()), None)
        sharding = shard_options(vllm_config)
        emulate_fp8 = current_platform.is_cuda() and not gpu.has_fp8()
        indexer = Indexer(
            config, current_platform.device_type, emulate_fp8=emulate_fp8, share_scratch_with=sibling, **sharding
        )
        cuts_prefills = indexer.shard == "keys" and vllm_config.parallel_config.prefill_context_parallel_size > 1
        cut_prefills = CutPrefills(indexer, row_options(vllm_config)) if cuts_prefills else None
        adapter = _adapters[config] = Adapter(indexer, cut_prefills)
        logger.info(_announcement(indexer))
    return adapter


def _announcement(indexer: Indexer) -> str:
    config, sharding = indexer.config, f", sharded by {indexer.shard}" if indexer.shard else ""
    return (
        f"dsa-indexer {dsa_indexer.__version__} is active: {indexer.backend} back end "
        f"({indexer.runtime.traits.detail}), "
        f"top-{config.topk}, {config.max_num_batched_tokens} tokens a step, "
        f"{config.max_scratch_mb:g} MiB of scratch{sharding}"
    )


def current_plans() -> Plans:
    return get_forward_context().additional_kwargs.setdefault(__name__, {})


class IndexerOp(stock.SparseAttnIndexer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kernels = get_current_vllm_config().kernel_config
        warms, kernels.enable_jit_warmup = kernels.enable_jit_warmup, False  # for kernels that sm_80 cannot compile
        super().__init__(*args, **kwargs)
        kernels.enable_jit_warmup = warms
        has_prologue = current_platform.is_cuda() and DIRECT_CALLER in sys.modules
        if not _adapters and releases.is_later():
            _try_release(self, has_prologue)
        if has_prologue:  # not sooner: importing a model is slow
            from dsa_indexer.integrations.vllm.cuda import prologue

            prologue.install()
        # Blocks of any other size are split into these, so this holds before vLLM has settled its own.
        (block_size,) = self.k_cache.get_attn_backend().get_supported_kernel_block_sizes()
        self.k_cache.dsa_adapter = adapter_for(get_current_vllm_config(), block_size, self.compress_ratio)

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.forward_cuda(*args, **kwargs)  # which only calls the operator, on any device


def _try_release(layer: IndexerOp, has_prologue: bool) -> None:
    """In a worker, since it needs the device, and before any weights load."""
    device = torch.device(current_platform.device_type)
    # vLLM changes both defaults while it builds a model.
    with releases.on_trial(), torch.device("cpu"), set_default_torch_dtype(torch.float32):
        if has_prologue:
            signatures.check(signatures.V32_LAYER)
        from dsa_indexer.integrations.vllm.self_test import check_selection

        check_selection(layer, device)
        if has_prologue and gpu.has_fp8():  # vLLM's kernels compile nowhere else
            from dsa_indexer.integrations.vllm.cuda.self_test import check_prologue

            check_prologue(device)
    logger.warning(
        f"dsa-indexer is tested with vLLM {releases.TESTED_NAMES}, not {releases.installed()}. "
        "The parts that it replaces are unchanged, and its self-test passed"
    )


def _by_name(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Gives a function vLLM's own order of arguments."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> torch.Tensor:
        return function(**dict(zip(PARAMETERS, args, strict=False)), **kwargs)

    return call


def _keys_of_all_ranks(metadata: Any, k: torch.Tensor, decodes_are_dealt: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """With their slots. Every rank drafts for every request, so a draft's slots are only its own."""
    slots = metadata.slot_mapping
    rows = len(slots) // get_pcp_group().world_size if len(slots) > len(k) else len(slots)
    return maybe_gather_indexer_k(k[:rows], slots, metadata.num_decode_tokens, True, decodes_are_dealt)


@eager_break_during_capture
@_by_name
def sparse_attn_indexer(
    *,
    k_cache_prefix: Any,
    q_quant: torch.Tensor,
    k: torch.Tensor,
    weights: torch.Tensor,
    topk_indices_buffer: torch.Tensor,
    skip_k_cache_insert: bool,
    use_pcp: bool,
    pcp_shard_decode_requests: bool,
    dense_mha_metadata_layer_name: Any,
    **fixed_at_start_up: Any,
) -> torch.Tensor:
    context, prefix = get_forward_context(), _resolve_layer_name(k_cache_prefix)
    layer = context.no_compile_layers[prefix]
    adapter: Adapter | None = getattr(layer, "dsa_adapter", None)
    if adapter is None:
        raise RuntimeError(f"dsa-indexer cannot serve {prefix}, which has no SparseAttnIndexer layer: unset {SWITCH}")
    if not isinstance(context.attn_metadata, dict):
        adapter.profile()
        return topk_indices_buffer
    adapter.prepare()
    metadata = context.attn_metadata[prefix]
    step, plans = metadata.step, current_plans()
    if use_pcp and not skip_k_cache_insert:
        k, slots = _keys_of_all_ranks(metadata, k, pcp_shard_decode_requests)
        adapter.store_at(step, plans, slots, k, layer.kv_cache)
    elif not skip_k_cache_insert:
        adapter.store(step, plans, k, layer.kv_cache)
    attention = context.attn_metadata.get(_resolve_layer_name(dense_mha_metadata_layer_name))
    if not stock.should_skip_indexer_scoring(attention, context.cudagraph_runtime_mode):
        adapter.select(step, plans, q_quant, weights, layer.kv_cache, topk_indices_buffer)
    return topk_indices_buffer
