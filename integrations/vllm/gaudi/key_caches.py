"""Has the server own the indexer's keys and scales, so that whatever moves a block of latents moves them too."""

from typing import Any

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from dsa_indexer import IndexerConfig
from dsa_indexer.integrations.serving.caches import LayerCaches
from dsa_indexer.integrations.vllm.gaudi import support
from dsa_indexer.integrations.vllm.gaudi.modules import Layer

# vLLM numbers a cache by the integer in its name, and on Gaudi refuses two caches with one number.
FIRST_KEYS, FIRST_SCALES = 10000, 20000


class CacheHolder(AttentionLayerBase):
    kv_cache: Any = None

    def __init__(self, attention: Any, spec: Any) -> None:
        self._attention, self.spec = attention, spec

    def get_attn_backend(self) -> Any:
        return self._attention.get_attn_backend()

    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        return self.spec


class KeyCaches:
    def __init__(self, runner: Any, layers: list[Layer], config: IndexerConfig, latent_dtype: torch.dtype) -> None:
        self._runner, self._layers, self._config, self._latent_dtype = runner, layers, config, latent_dtype
        self._holders: dict[str, CacheHolder] = {}
        registry = runner.vllm_config.compilation_config.static_forward_context
        formats = (config.head_dim, config.key_format.dtype), (1, torch.float32)
        for _, attention, indexer in layers:
            if indexer is not None:
                registry.pop(indexer.k_cache.prefix, None)  # or later revisions would allocate their BF16 keys as well
                for name, (width, dtype) in zip(_names(attention), formats, strict=True):
                    spec = MLAAttentionSpec(block_size=config.block_size, num_kv_heads=1, head_size=width, dtype=dtype)
                    registry[name] = self._holders[name] = CacheHolder(attention, spec)
        # On the runner, since waking from sleep calls it there.
        support.intercept(runner, "initialize_kv_cache", self._initialize, "kv_cache_config")
        support.intercept(runner, "get_kv_cache_spec", self._specs)

    def _specs(self, host: Any) -> dict[str, Any]:
        return {**host(), **{name: holder.spec for name, holder in self._holders.items()}}

    def _initialize(self, host: Any, *args: Any, **kwargs: Any) -> None:
        host(*args, **kwargs)
        made, wanted = len(self._runner.kv_caches), len(self._layers) + len(self._holders)
        if made != wanted:
            raise support.mismatch(f"it made {made} caches for {len(self._layers)} sparse layers, not {wanted}")
        for _, attention, indexer in self._layers:
            latents = self._tensor(attention, attention.kv_lora_rank + attention.qk_rope_head_dim, self._latent_dtype)
            holders = [self._holders[name] for name in _names(attention)] if indexer is not None else []
            keys = (self._tensor(holder, holder.spec.head_size, holder.spec.dtype) for holder in holders)
            attention.kv_cache = LayerCaches(latents, *keys)

    def _tensor(self, owner: Any, width: int, dtype: torch.dtype) -> torch.Tensor:
        tensor, shape = owner.kv_cache[0], [(self._runner._PAD_BLOCK_ID + 1) * self._config.block_size, width]
        if list(tensor.shape) != shape or tensor.dtype != dtype:
            raise support.mismatch(f"a cache is {tensor.dtype} {list(tensor.shape)}, not {dtype} {shape}")
        return tensor


def _names(attention: Any) -> tuple[str, str]:
    number = next(int(part) for part in attention.layer_name.split(".") if part.isdecimal())
    return f"indexer.keys.{FIRST_KEYS + number}", f"indexer.scales.{FIRST_SCALES + number}"
