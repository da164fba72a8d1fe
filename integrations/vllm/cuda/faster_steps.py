"""vLLM's own Hopper back ends, with this package's attention kernels on the steps where those are faster."""

import functools
from typing import Any

import torch
from vllm.v1.attention.backends.mla.sparse_utils import (
    align_blocks_to_rows,
    flat_kv_row_view,
    triton_convert_req_index_to_global_index,
)

from dsa_indexer.integrations.vllm.cuda.layer_kernels import LayerKernels

# They are faster for few tokens and, on a 16-bit cache, for many. Each limit is a measured size.
FEW_FP8_TOKENS, FEW_TOKENS, MANY_TOKENS = 32, 16, 1024


@functools.cache
def derive_from(stock: Any) -> str:
    """Returns the path of a subclass, since a layer that names `stock` must still get vLLM's kernels alone."""

    class Impl(stock.get_impl_cls()):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._kernels = LayerKernels(self, [self.num_heads])

        def prepare_for_batch(self, metadata: Any) -> None:
            self._kernels.compile()
            super().prepare_for_batch(metadata)

        def forward_mqa(self, q: Any, cache: torch.Tensor, metadata: Any, layer: Any) -> tuple[torch.Tensor, Any]:
            tokens, heads, _ = (q[0] if isinstance(q, tuple) else q).shape
            # ShardQ brings other ranks' heads.
            if heads != self.num_heads or not _is_faster(tokens, self.kv_cache_dtype):
                return super().forward_mqa(q, cache, metadata, layer)
            slots = _slots(self, tokens, cache, metadata)
            return self._kernels.attend(q, cache, metadata.block_size, slots, with_lse=False)

    def customize_spec(spec: Any) -> Any:
        """FlashMLA lets FP8 blocks start anywhere, but these kernels address the cache by rows."""
        spec = stock.customize_spec(spec)
        return align_blocks_to_rows(spec) if spec.get_block_stride_alignment() == 1 else spec

    members = {"get_impl_cls": staticmethod(lambda: Impl), "customize_spec": staticmethod(customize_spec)}
    globals()[stock.__name__] = type(stock.__name__, (stock,), {**members, "__module__": __name__})
    return f"{__name__}.{stock.__name__}"


def _is_faster(tokens: int, cache_dtype: str) -> bool:
    if cache_dtype == "fp8_ds_mla":
        return 0 < tokens <= FEW_FP8_TOKENS
    return 0 < tokens <= FEW_TOKENS or tokens >= MANY_TOKENS


def _slots(impl: Any, tokens: int, cache: torch.Tensor, metadata: Any) -> torch.Tensor:
    """Without the counts of used slots that vLLM's own kernels need."""
    indices = impl.topk_indices_buffer[:tokens]
    _, block_stride = flat_kv_row_view(cache, metadata.block_size)
    if impl.index_group.num_layers > 1 and tokens <= metadata.num_decode_tokens:  # the layers convert only once
        return impl._convert_logical_to_physical_topk(
            indices, metadata, block_stride_rows=block_stride, return_valid_counts=False
        )
    return triton_convert_req_index_to_global_index(
        metadata.req_id_per_token[:tokens],
        metadata.block_table,
        indices,
        BLOCK_SIZE=metadata.block_size,
        BLOCK_STRIDE_ROWS=block_stride,
        NUM_TOPK_TOKENS=indices.shape[1],
    )
