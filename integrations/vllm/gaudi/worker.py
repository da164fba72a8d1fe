"""vllm-gaudi's worker, with our indexer and sparse attention in its model. Only worker processes import this."""

import dataclasses
from typing import Any

from vllm.distributed import get_tp_group
from vllm_gaudi.extension.runtime import get_config
from vllm_gaudi.v1.attention.backends.hpu_attn import HPUAttentionMetadataV1
from vllm_gaudi.v1.worker.hpu_worker import HPUWorker

from dsa_indexer import Indexer, __version__
from dsa_indexer.hpu import gaudi
from dsa_indexer.integrations.serving import caches, settings, start_up
from dsa_indexer.integrations.vllm.gaudi import modules, support
from dsa_indexer.integrations.vllm.gaudi.step import DECODE_FIELDS, PREFILL_FIELDS, SparseStep
from dsa_indexer.integrations.vllm.settings import indexer_config
from dsa_indexer.sharding.ranks import GroupRanks

METADATA_FIELDS = {"is_prompt", "block_size", *PREFILL_FIELDS, *DECODE_FIELDS}


class SparseWorker(HPUWorker):
    """The server's warmup runs every bucket through the model, and so warms our programs too."""

    def load_model(self, vllm_config: Any = None, **kwargs: Any) -> None:
        if vllm_config is not None:
            raise support.unsupported("swapping models", "start a server for each")
        compiled = not (self.model_config.enforce_eager or gaudi.is_lazy())
        self._check_host(compiled)
        config = indexer_config(self.vllm_config)
        if config.compress_ratio != 1:
            raise support.unsupported("a model with compressed keys", "it serves DeepSeek V3.2 and GLM-5")
        indexer = Indexer(config, gaudi.current_device(), "hpu", compile=compiled)
        super().load_model(**kwargs)

        # The model is wrapped for compiling or capturing by now, but nothing is traced before its first step.
        runner = self.model_runner
        self._layers = modules.sparse_layers(runner.model)
        divided = self.vllm_config.parallel_config.tensor_parallel_size > 1
        ranks = GroupRanks(get_tp_group().device_group) if divided else None
        shape = modules.layer_shape(self._layers[0].attention)
        layer, routes = start_up.make_layer(indexer, shape, ranks, self._indexers() / len(self._layers))
        self._step, self._proven = SparseStep(layer), False
        modules.take_over(self._layers, self._step, self.vllm_config.compilation_config.static_forward_context)
        self._drop_dense_mask(runner.model)
        # A captured prefill cannot exchange heads for rows, and a long one gains nothing by a replay.
        runner.max_cudagraph_capture_size = min(runner.max_cudagraph_capture_size, max(layer.crossover, config.topk))
        if hasattr(runner, "dsa_index_topk"):  # or its indexer's unread block table multiplies the decode graphs
            runner.dsa_index_topk = None
        # On the runner, since waking from sleep calls it there, and the worker's own method goes on to warm up.
        self._initialize_latents, runner.initialize_kv_cache = runner.initialize_kv_cache, self._initialize_caches
        support.log(
            f"dsa-indexer {__version__} is active: sparse attention in {len(self._layers)} layers, "
            f"{self._indexers()} with an indexer, top-k {config.topk}, FP8 keys, on {gaudi.chip()}"
            + (", sharded by rows" if divided else "")
        )
        support.log(routes)

    def compile_or_warm_up_model(self, *args: Any, **kwargs: Any) -> Any:
        """The self-test follows warmup, which only compiles. It runs once, before any request owns a block."""
        times = super().compile_or_warm_up_model(*args, **kwargs)
        if not self._proven:
            support.log(start_up.prove_routes(self._step.layer, self._step.buckets, self._layers[0].attention.kv_cache))
            self._proven = True
        return times

    def determine_available_memory(self) -> int:
        """What the latents may take, once the layer's memory and their share of the indexer's keys are set aside."""
        config, attention = self._step.layer.indexer.config, self._layers[0].attention
        latent_row = (attention.kv_lora_rank + attention.qk_rope_head_dim) * self.model_config.dtype.itemsize
        latents, keys = len(self._layers) * config.block_size * latent_row, self._indexers() * config.page_bytes
        scratch = self._step.layer.indexer.runtime.budget.bytes + self._step.layer.held_bytes
        available = super().determine_available_memory() - scratch - keys  # the keys' own pad block
        return max(available, 0) * latents // (latents + keys)

    def _check_host(self, compiled: bool) -> None:
        """Before the weights take their minutes to load."""
        support.check_settings(self.vllm_config)
        support.check_features(get_config(), compiled)
        support.require_method(HPUWorker, "load_model")
        for variable in (settings.CROSSOVER, settings.MIN_SAVED_PAIRS):
            settings.whole_number(variable)
        support.require_method(HPUWorker, "compile_or_warm_up_model")
        support.require_method(HPUWorker, "determine_available_memory")
        support.require_method(self.model_runner, "initialize_kv_cache", "kv_cache_config")
        support.require(self.model_runner, "kv_caches", "_PAD_BLOCK_ID", "max_cudagraph_capture_size")
        if hasattr(self.model_runner, "_dsa_index_width"):  # revisions with an indexer of their own
            support.require(self.model_runner, "dsa_index_topk")
        if missing := METADATA_FIELDS - {field.name for field in dataclasses.fields(HPUAttentionMetadataV1)}:
            raise support.mismatch(f"HPUAttentionMetadataV1 has no {', '.join(sorted(missing))}")

    def _indexers(self) -> int:
        return sum(layer.indexer is not None for layer in self._layers)

    @staticmethod
    def _drop_dense_mask(model: Any) -> None:
        """No layer reads the prefill mask now, and at 8,192 tokens of 128K it takes 2 GiB."""
        support.require(model, "metadata_processor")
        support.require_method(model.metadata_processor, "_set_attn_bias", "attn_metadata", takes_more=True)
        model.metadata_processor._set_attn_bias = lambda attn_metadata, *_, **__: attn_metadata

    def _initialize_caches(self, kv_cache_config: Any, *args: Any, **kwargs: Any) -> None:
        """The keys go where the latents are bound, so the server frees both when it sleeps."""
        self._initialize_latents(kv_cache_config, *args, **kwargs)
        runner, dtype = self.model_runner, self.model_config.dtype
        if len(runner.kv_caches) != len(self._layers):
            raise support.mismatch(f"it made {len(runner.kv_caches)} caches for {len(self._layers)} sparse layers")
        slots = (runner._PAD_BLOCK_ID + 1) * self._step.layer.indexer.config.block_size
        for _, attention, indexer in self._layers:
            latents = attention.kv_cache[0]
            shape = [slots, attention.kv_lora_rank + attention.qk_rope_head_dim]
            if list(latents.shape) != shape or latents.dtype != dtype:
                raise support.mismatch(f"a latent cache is {latents.dtype} {list(latents.shape)}, not {dtype} {shape}")
            attention.kv_cache = (
                caches.with_keys(self._step.layer.indexer, latents) if indexer else caches.LayerCaches(latents)
            )
        gaudi.synchronize()
