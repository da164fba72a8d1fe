"""This package's attention kernels as one of vLLM's attention back ends."""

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
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, MultipleOf
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows
from vllm.v1.attention.ops.metadata import compute_token_to_req_indices

from dsa_indexer.cuda import attention
from dsa_indexer.integrations.vllm.attention_name import NAME
from dsa_indexer.integrations.vllm.cuda.backend_choice import CACHE_DTYPES
from dsa_indexer.integrations.vllm.cuda.layer_kernels import BLOCK_SIZE, LayerKernels, shape_of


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
        if not attention.serves(shape_of(self)):
            raise ValueError(
                f"the {NAME} attention back end takes a kv_lora_rank up to {attention.MOST_LATENT} and a "
                f"qk_rope_head_dim up to {attention.MOST_ROPE}, got {self.kv_lora_rank} and {self.qk_rope_head_dim}"
            )
        # Context parallelism and ShardQ bring other ranks' heads.
        head_counts = [self.num_heads * self.dcp_world_size]
        if self.use_shardq:
            head_counts.append(self.num_heads * get_current_vllm_config().parallel_config.tensor_parallel_size)
        self._kernels = LayerKernels(self, head_counts)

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
