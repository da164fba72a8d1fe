"""This package's attention kernels, on the queries and the cache of one of vLLM's layers."""

import functools
from collections.abc import Collection
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.utils.torch_utils import kv_cache_dtype_str_to_dtype
from vllm.v1.attention.backends.mla.sparse_utils import flat_kv_row_view

from dsa_indexer.cuda import attention
from dsa_indexer.integrations.vllm import seams
from dsa_indexer.integrations.vllm.cuda import gpu
from dsa_indexer.latent_format import AttentionShape

BLOCK_SIZE = 64


def shape_of(impl: Any) -> AttentionShape:
    return AttentionShape(impl.num_heads, impl.kv_lora_rank, impl.qk_rope_head_dim, impl.scale)


class LayerKernels:
    """Has kernels for each count of heads that the layer may be given. The scratch is the indexer's."""

    def __init__(self, impl: Any, head_counts: Collection[int]) -> None:
        config = get_current_vllm_config()
        indexer = seams.adapter_for(config, BLOCK_SIZE, compress_ratio=1).indexer
        self._shape, self._topk, self._device = shape_of(impl), indexer.config.topk, indexer.device
        self._dtype, self._is_packed = config.model_config.dtype, impl.kv_cache_dtype == "fp8_ds_mla"
        self._cache_dtype = kv_cache_dtype_str_to_dtype(impl.kv_cache_dtype, config.model_config)
        self._row_width = impl.get_fp8_ds_mla_row_bytes() if self._is_packed else impl.head_size
        self._by_heads = {
            heads: attention.TritonAttention(
                self._shape._replace(num_heads=heads), self._topk, gpu.describe(self._device), indexer.runtime.budget
            )
            for heads in head_counts
        }
        self._compiled = False

    def compile(self) -> None:
        """A layer's first step is vLLM's profile run, which attends to nothing and precedes every graph."""
        if self._compiled:
            return
        zeros = functools.partial(torch.zeros, device=self._device)
        cache = zeros((1, BLOCK_SIZE, self._row_width), dtype=self._cache_dtype)
        for heads in self._by_heads:
            q = zeros((1, heads, self._shape.latent_dim + self._shape.rope_dim), dtype=self._dtype)
            self.attend(q, cache, BLOCK_SIZE, zeros((1, self._topk), dtype=torch.int32), with_lse=False)
        self._compiled = True

    def attend(
        self, q: Any, cache: torch.Tensor, block_size: int, slots: torch.Tensor, with_lse: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        parts = q if isinstance(q, tuple) else q.tensor_split([self._shape.latent_dim], dim=-1)
        kernels = self._by_heads[parts[0].shape[1]]
        q, q_rotary = (
            part if kernels.takes(part) else part.clone(memory_format=torch.contiguous_format) for part in parts
        )
        out = q.new_empty(q.shape)
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if with_lse else None
        if len(q):
            rows, _ = flat_kv_row_view(cache.view(torch.uint8) if self._is_packed else cache, block_size)
            kernels.attend(q, q_rotary, rows, slots, out, lse)
        return out, lse
