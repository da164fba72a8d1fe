"""This package's sparse attention, as one of vLLM's attention back ends."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder, MLAAttentionImpl
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows, flat_kv_row_view

from dsa_indexer import SparseAttention
from dsa_indexer.integrations.vllm import seams
from dsa_indexer.integrations.vllm.cpu.platform import BLOCK_SIZE, DTYPES
from dsa_indexer.integrations.vllm.step import Step


@dataclass
class SparseMetadata:
    """vLLM's layer attends sparsely for decodes alone, so every token is presented as one."""

    step: Step
    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0


class SparseMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the parent
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> SparseMetadata:
        step = Step.of(common_attn_metadata, speculating=self.vllm_config.speculative_config is not None)
        return SparseMetadata(step, step.num_tokens, step.num_tokens, len(step.seq_lens))


class SparseImpl(MLAAttentionImpl, SharedTopkIndicesBuffer):
    is_sparse = True

    def __init__(self, num_heads: int, head_size: int, scale: float, *unused: Any, **layer: Any) -> None:
        self.init_topk_indices_buffer(layer.get("indexer"), layer.get("topk_indices_buffer"))
        self._adapter = seams.adapter_for(get_current_vllm_config(), BLOCK_SIZE, compress_ratio=1)
        latent_dim, rope_dim = layer["kv_lora_rank"], layer["qk_rope_head_dim"]
        self._attention = SparseAttention(self._adapter.indexer, num_heads, latent_dim, rope_dim, scale)

    def record_logical_topk_ready(self) -> None:
        """vLLM's layer calls this for back ends that overlap work across streams."""

    def do_kv_cache_update(
        self,
        latent: torch.Tensor,
        rope: torch.Tensor,
        cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        *quantization: Any,
        **more_quantization: Any,
    ) -> None:
        if cache.numel():  # a profile run has none
            slots = slot_mapping.flatten()
            stored = slots >= 0
            rows = torch.cat((latent, rope.flatten(1)), dim=1)[: len(slots)]
            cache[slots[stored] // cache.shape[1], slots[stored] % cache.shape[1]] = rows[stored]

    def forward_mqa(
        self, q: torch.Tensor | tuple[torch.Tensor, ...], cache: torch.Tensor, metadata: SparseMetadata, layer: Any
    ) -> tuple[torch.Tensor, None]:
        q = torch.cat(q, dim=-1) if isinstance(q, tuple) else q
        rows, block_stride = flat_kv_row_view(cache, BLOCK_SIZE)
        plan = self._adapter.plan(metadata.step, seams.current_plans())
        slots = self._adapter.indexer.to_slots(plan, self.topk_indices_buffer[: len(q)], block_stride)
        return self._attention(q, rows, slots), None


class SparseBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = list(DTYPES)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM's name for any back end that it does not ship

    @staticmethod
    def get_builder_cls() -> type[SparseMetadataBuilder]:
        return SparseMetadataBuilder

    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [BLOCK_SIZE]

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return align_blocks_to_rows(spec)

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True
