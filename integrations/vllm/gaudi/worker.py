"""vllm-gaudi's worker, with our indexer and sparse attention in its model. Only worker processes import this."""

import dataclasses
from typing import Any

from vllm.distributed import get_pp_group, get_tp_group
from vllm.v1.outputs import DraftTokenIds
from vllm_gaudi.attention.backends.hpu_attn import HPUMLAImpl
from vllm_gaudi.extension.runtime import get_config
from vllm_gaudi.v1.attention.backends.hpu_attn import HPUAttentionMetadataV1
from vllm_gaudi.v1.worker.hpu_worker import HPUWorker

from dsa_indexer import Indexer, __version__
from dsa_indexer.checks import FP8
from dsa_indexer.hpu import gaudi
from dsa_indexer.integrations.serving import start_up
from dsa_indexer.integrations.vllm.gaudi import check_settings, limits, modules, quantization, support
from dsa_indexer.integrations.vllm.gaudi.drafts.speculation import Speculation
from dsa_indexer.integrations.vllm.gaudi.key_caches import KeyCaches
from dsa_indexer.integrations.vllm.gaudi.pipeline import Stage
from dsa_indexer.integrations.vllm.gaudi.repairs import Repairs
from dsa_indexer.integrations.vllm.gaudi.step import DECODE_FIELDS, PREFILL_FIELDS, SparseStep
from dsa_indexer.integrations.vllm.settings import indexer_config
from dsa_indexer.sharding.ranks import GroupRanks

METADATA_FIELDS = {"is_prompt", "block_size", *PREFILL_FIELDS, *DECODE_FIELDS}


class SparseWorker(HPUWorker):
    """The server's warmup runs every bucket through the model, and so warms our programs too."""

    _proven = False

    def load_model(self, vllm_config: Any = None, **kwargs: Any) -> None:
        if vllm_config is not None:
            raise limits.unsupported("swapping models", "start a server for each")
        self._check_host()
        compiled = not (self.model_config.enforce_eager or gaudi.is_lazy())
        indexer = Indexer(indexer_config(self.vllm_config), gaudi.current_device(), "hpu", compile=compiled)
        with quantization.indexer_left_alone(), quantization.fp8_latents_allowed(HPUMLAImpl):
            super().load_model(**kwargs)

        # The model is wrapped for compiling or capturing by now, but nothing is traced before its first step.
        runner, speculation = self.model_runner, self.vllm_config.speculative_config
        self._take_over(indexer, [runner.model, *([runner.drafter.model] if _is_mtp(speculation) else [])])
        # Contiguous lists lose the order of a request's blocks, and save nothing where blocks are gathered anyway.
        runner.use_contiguous_pa = get_config().use_contiguous_pa = False
        # A captured prefill cannot exchange heads for rows, and a long one gains nothing by a replay.
        most_captured = max(self._step.layer.crossover, indexer.config.topk)
        runner.max_cudagraph_capture_size = min(runner.max_cudagraph_capture_size, most_captured)
        if hasattr(runner, "dsa_index_topk"):  # or its indexer's unread block table multiplies the decode graphs
            runner.dsa_index_topk = None
        if self.vllm_config.parallel_config.pipeline_parallel_size > 1:
            self._stage = Stage(runner, get_pp_group(), indexer.runtime.platform)
        self._repairs = Repairs(runner)
        self._speculation = Speculation(runner, indexer.config, _is_mtp(speculation)) if speculation else None

    def compile_or_warm_up_model(self, *args: Any, **kwargs: Any) -> Any:
        """The self-test follows warmup, which only compiles. It runs once, before any request owns a block."""
        times = super().compile_or_warm_up_model(*args, **kwargs)
        if not self._proven:
            support.log(start_up.prove_routes(self._step.layer, self._step.buckets, self._layers[0].attention.kv_cache))
            self._proven = True
        return times

    def determine_available_memory(self) -> int:
        layer = self._step.layer
        return max(super().determine_available_memory() - layer.indexer.runtime.budget.bytes - layer.held_bytes, 0)

    def take_draft_token_ids(self) -> Any:
        drafts = self._speculation.take_drafts() if self._speculation else None
        return DraftTokenIds(list(drafts), list(drafts.values())) if drafts else None

    def _check_host(self) -> None:
        """Before the weights take their minutes to load."""
        check_settings(self.vllm_config)
        if "merged_prefill" not in (features := get_config()).get_all():
            raise support.mismatch("its config has no merged_prefill")
        if features.merged_prefill:
            raise limits.unsupported("merged prefill", "set VLLM_MERGED_PREFILL=false")
        for method in ("load_model", "compile_or_warm_up_model", "determine_available_memory"):
            support.require_method(HPUWorker, method)
        support.require_method(self.model_runner, "initialize_kv_cache", "kv_cache_config")
        support.require(self.model_runner, "kv_caches", "_PAD_BLOCK_ID", "max_cudagraph_capture_size")
        support.require(self.model_runner, "use_contiguous_pa", "get_kv_cache_spec")
        if hasattr(self.model_runner, "_dsa_index_width"):  # revisions with an indexer of their own
            support.require(self.model_runner, "dsa_index_topk")
        if missing := METADATA_FIELDS - {field.name for field in dataclasses.fields(HPUAttentionMetadataV1)}:
            raise support.mismatch(f"HPUAttentionMetadataV1 has no {', '.join(sorted(missing))}")

    def _take_over(self, indexer: Indexer, models: list[Any]) -> None:
        passes = [modules.sparse_layers(model) for model in models]
        self._layers = layers = [layer for each in passes for layer in each]
        indexers = sum(layer.indexer is not None for layer in layers)
        divided = self.vllm_config.parallel_config.tensor_parallel_size > 1
        ranks = GroupRanks(get_tp_group().device_group) if divided else None
        shape = modules.layer_shape(layers[0].attention)
        cache_dtype = FP8 if self.vllm_config.cache_config.cache_dtype == "fp8_inc" else shape.dtype
        layer, routes = start_up.make_layer(indexer, shape, ranks, indexers / len(layers), cache_dtype)
        self._step = SparseStep(layer)
        for model, own_layers in zip(models, passes, strict=True):
            modules.take_over(own_layers, self._step)
            _drop_dense_masks(model)
        if cache_dtype == FP8:
            for _, attention, _ in layers:
                attention.dsa_latent_scale = quantization.latent_scale(attention, indexer.runtime.platform)
        self._key_caches = KeyCaches(self.model_runner, layers, indexer.config, cache_dtype)
        support.log(
            f"dsa-indexer {__version__} is active: sparse attention in {len(layers)} layers, "
            f"{indexers} with an indexer, top-k {indexer.config.topk}, FP8 keys, on {gaudi.chip()}"
            + (", sharded by rows" if divided else "")
        )
        support.log(routes)


def _is_mtp(speculation: Any) -> bool:
    return speculation is not None and speculation.method == "mtp"


def _drop_dense_masks(model: Any) -> None:
    """No layer reads them now, and a prefill's takes 2 GiB at 8,192 tokens of 128K."""
    support.require(model, "metadata_processor")
    for method, metadata in (("_set_attn_bias", "attn_metadata"), ("_set_block_mapping", "metadata")):
        support.require_method(model.metadata_processor, method, metadata, takes_more=True)
        setattr(model.metadata_processor, method, lambda unchanged, *_, **__: unchanged)
