"""This package's attention kernels in vLLM: as a back end of their own, and within Hopper's where they are faster."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.utils.torch_utils import kv_cache_dtype_str_to_dtype
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, MultipleOf
from vllm.v1.attention.backends.mla.sparse_utils import (
    align_blocks_to_rows,
    flat_kv_row_view,
    triton_convert_req_index_to_global_index,
)
from vllm.v1.attention.ops.metadata import compute_token_to_req_indices

from dsa_indexer.cuda import attention
from dsa_indexer.integrations.vllm import seams
from dsa_indexer.integrations.vllm.attention_name import NAME
from dsa_indexer.integrations.vllm.cuda import gpu
from dsa_indexer.integrations.vllm.cuda.backend_choice import CACHE_DTYPES
from dsa_indexer.latent_format import AttentionShape

BLOCK_SIZE = 64
# On Hopper the kernels are faster than vLLM's with few heads: for few tokens and, on a 16-bit cache, for many.
FASTER_HEADS, FEW_TOKENS, MANY_TOKENS = 16, 32, 1024


def _shape_of(impl: Any) -> AttentionShape:
    return AttentionShape(impl.num_heads, impl.kv_lora_rank, impl.qk_rope_head_dim, impl.scale)


class Kernels:
    """A layer's, for each count of heads that it may be given. The scratch is the indexer's."""

    def __init__(self, impl: Any, head_counts: Collection[int]) -> None:
        config = get_current_vllm_config()
        indexer = seams.adapter_for(config, BLOCK_SIZE, compress_ratio=1).indexer
        self._shape, self._topk, self._device = _shape_of(impl), indexer.config.topk, indexer.device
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


@dataclass
class SparseMetadata(SparseMLACommonMetadata):
    pass


class SparseMetadataBuilder(SparseMLACommonMetadataBuilder):
    metadata_cls = SparseMetadata
    _cudagraph_support: ClassVar = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True, supports_dcp_with_varlen=True)
        self.supports_draft_decode_metadata_update = self.dcp_world_size == 1

    def update_draft_decode_metadata(self, metadata: SparseMetadata) -> None:
        if tokens := metadata.num_decode_tokens:
            compute_token_to_req_indices(metadata.query_start_loc, metadata.req_id_per_token, tokens, tokens)


class SparseImpl(SparseMLACommonImpl):
    can_return_lse_for_decode = True
    lse_base_on_e = True
    supports_dense_mha_prefill = False  # one kernel for every token, whose bits then do not depend on the step
    supports_pcp = False
    supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True
    group_conversion_decode_only: ClassVar = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.supports_shardq = not envs.VLLM_BATCH_INVARIANT  # it changes the heads' tiles from step to step
        super().__init__(*args, **kwargs)
        self.supports_quant_query_input = False
        if not attention.serves(_shape_of(self)):
            raise ValueError(
                f"the {NAME} attention back end takes a kv_lora_rank up to {attention.MOST_LATENT} and a "
                f"qk_rope_head_dim up to {attention.MOST_ROPE}, got {self.kv_lora_rank} and {self.qk_rope_head_dim}"
            )
        # Context parallelism and ShardQ bring other ranks' heads.
        head_counts = [self.num_heads * self.dcp_world_size]
        if self.use_shardq:
            head_counts.append(self.num_heads * get_current_vllm_config().parallel_config.tensor_parallel_size)
        self._kernels = Kernels(self, head_counts)

    def prepare_for_batch(self, metadata: SparseMetadata | None) -> None:
        self._kernels.compile()
        super().prepare_for_batch(metadata)

    def _forward_mqa_kernel(
        self, q: Any, kv_cache: torch.Tensor, topk_indices: torch.Tensor, *_: Any, block_size: int, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        return self._kernels.attend(q, kv_cache, block_size, topk_indices, self.need_to_return_lse_for_decode)


class SparseBackend(AttentionBackend):
    supported_dtypes: ClassVar = list(attention.DTYPES)
    supported_kv_cache_dtypes: ClassVar = list(CACHE_DTYPES)

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_builder_cls() -> type[SparseMetadataBuilder]:
        return SparseMetadataBuilder

    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(BLOCK_SIZE)]

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return align_blocks_to_rows(spec)

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


@functools.cache
def take_over_faster_steps(backend: Any) -> None:
    """Has one of vLLM's own back ends give these kernels the steps on which they are faster."""
    stock, stock_spec = backend.get_impl_cls(), backend.customize_spec

    def customize_spec(spec: Any) -> Any:
        """FlashMLA lets FP8 blocks start anywhere, but these kernels address the cache by rows."""
        spec = stock_spec(spec)
        return align_blocks_to_rows(spec) if spec.get_block_stride_alignment() == 1 else spec

    class Impl(stock):  # type: ignore[valid-type, misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            is_plain = (
                self.dcp_world_size == self.pcp_world_size == 1
                and get_current_vllm_config().attention_config.hisparse_config is None
            )
            is_read = self.kv_cache_dtype in CACHE_DTYPES and attention.serves(_shape_of(self))
            is_faster = is_plain and is_read and self.num_heads <= FASTER_HEADS
            self._kernels = Kernels(self, [self.num_heads]) if is_faster else None

        def prepare_for_batch(self, metadata: Any) -> None:
            if self._kernels is not None:
                self._kernels.compile()
            super().prepare_for_batch(metadata)

        def forward_mqa(self, q: Any, cache: torch.Tensor, metadata: Any, layer: Any) -> tuple[torch.Tensor, Any]:
            tokens, heads, _ = (q[0] if isinstance(q, tuple) else q).shape
            is_faster = 0 < tokens <= FEW_TOKENS or (tokens >= MANY_TOKENS and self.kv_cache_dtype != "fp8_ds_mla")
            if self._kernels is None or heads != self.num_heads or not is_faster:  # ShardQ brings other ranks' heads
                return super().forward_mqa(q, cache, metadata, layer)
            indices, block_size = self.topk_indices_buffer[:tokens], metadata.block_size
            _, block_stride = flat_kv_row_view(cache, block_size)
            if (
                self.index_group.num_layers > 1 and tokens <= metadata.num_decode_tokens
            ):  # layers that share a selection convert it once
                slots = self._convert_logical_to_physical_topk(
                    indices, metadata, block_stride_rows=block_stride, return_valid_counts=False
                )
            else:
                slots = triton_convert_req_index_to_global_index(
                    metadata.req_id_per_token[:tokens],
                    metadata.block_table,
                    indices,
                    BLOCK_SIZE=block_size,
                    BLOCK_STRIDE_ROWS=block_stride,
                    NUM_TOPK_TOKENS=indices.shape[1],
                )
            return self._kernels.attend(q, cache, block_size, slots, with_lse=False)

    backend.get_impl_cls = staticmethod(lambda: Impl)
    backend.customize_spec = staticmethod(customize_spec)
