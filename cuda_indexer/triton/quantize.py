"""Quantises keys into the cache, and queries into scratch."""

import torch
import triton
import triton.language as tl

from dsa_indexer.config import IndexerConfig
from dsa_indexer.cuda.triton.formats import decode_fp8, encode_bf16, encode_fp8, pack_scale
from dsa_indexer.cuda.triton.jit import INTERPRETED, kernel
from dsa_indexer.intmath import ceil_div, pow2_ceil
from dsa_indexer.key_format import E4M3_MAX, MIN_AMAX

_E4M3_MAX = tl.constexpr(E4M3_MAX)
_MIN_AMAX = tl.constexpr(MIN_AMAX)
VECTORS_PER_PROGRAM = 256 if INTERPRETED else 16  # the interpreter's cost is per program


class TritonQuantizer:
    def __init__(self, config: IndexerConfig, native_fp8: bool) -> None:
        self._heads, self._page_keys = config.num_heads, config.page_keys
        constants = {
            "DIM": config.head_dim,
            "DIM_PADDED": pow2_ceil(config.head_dim),
            "VECTORS": VECTORS_PER_PROGRAM,
            "POWER_OF_TWO": config.key_format.power_of_two_scales,
            "NATIVE": native_fp8,
        }
        page = {"PAGE": config.page_keys, "EXPONENT_BYTES": config.key_format.exponent_bytes}
        self._store = _store_kernel.with_constants(**page, **constants)
        self._quantize_queries = _query_kernel.with_constants(**constants)

    def store(self, k: torch.Tensor, slots: torch.Tensor, keys: torch.Tensor, scales: torch.Tensor | None) -> None:
        rows = k.shape[0]
        self._store(
            (ceil_div(rows, VECTORS_PER_PROGRAM),),
            k,
            *k.stride(),
            rows,
            slots,
            keys.shape[0] * self._page_keys,
            keys,
            keys.stride(0),
            scales,
            0 if scales is None else scales.stride(0),
        )

    def queries(
        self, q: torch.Tensor, weights: torch.Tensor, rows: int, q_out: torch.Tensor, weights_out: torch.Tensor
    ) -> None:
        """Writes contiguous queries in the cache's format, and FP32 weights with the queries' scales folded in."""
        vectors = rows * self._heads
        self._quantize_queries(
            (ceil_div(vectors, VECTORS_PER_PROGRAM),),
            q,
            *q.stride(),
            weights,
            *weights.stride(),
            vectors,
            self._heads,
            q_out,
            weights_out,
        )


@triton.jit
def _quantize(x: tl.tensor, POWER_OF_TWO: tl.constexpr, NATIVE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    # As integers, magnitudes keep their order and NaN tops them all.
    bits = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
    amax = tl.maximum(bits.to(tl.float32, bitcast=True), _MIN_AMAX)
    if POWER_OF_TWO:
        # 448 is 1.75 * 2^8, so a mantissa above 1.75 must carry into the exponent.
        scale_bits = ((amax.to(tl.int32, bitcast=True) + 0x1FFFFF) & 0x7F800000) - (8 << 23)
        scale = scale_bits.to(tl.float32, bitcast=True)
        scaled = x * ((254 << 23) - scale_bits).to(tl.float32, bitcast=True)[:, None]
    else:
        scale = tl.div_rn(amax, tl.full(amax.shape, _E4M3_MAX, tl.float32))
        scaled = tl.div_rn(x, tl.broadcast_to(scale[:, None], x.shape))
    return encode_fp8(scaled, NATIVE), tl.where(bits < 0x7F800000, scale, float("nan"))


@kernel()
def _store_kernel(
    k: tl.tensor,
    k_row_stride: tl.int64,
    k_dim_stride: tl.int64,
    rows: tl.int32,
    slots: tl.tensor,
    capacity: tl.int32,
    keys: tl.tensor,
    key_page_stride: tl.int64,
    scales: tl.tensor,
    scale_page_stride: tl.int64,
    PAGE: tl.constexpr,
    EXPONENT_BYTES: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PADDED: tl.constexpr,
    VECTORS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)
    dim = tl.arange(0, DIM_PADDED)[None, :]
    slot = tl.load(slots + row, row < rows, -1)
    stored = (slot >= 0) & (slot < capacity)
    mask = stored[:, None] & (dim < DIM)
    x = tl.load(k + row[:, None] * k_row_stride + dim * k_dim_stride, mask, 0.0).to(tl.float32)
    page, offset = (slot // PAGE).to(tl.int64), slot % PAGE
    if scales is None:
        values = encode_bf16(x)
    else:
        values, scale = _quantize(x, POWER_OF_TWO, NATIVE)
        tl.store(scales + page * scale_page_stride + offset, pack_scale(scale, EXPONENT_BYTES), stored)
    tl.store(keys + (page * key_page_stride + offset * DIM)[:, None] + dim, values, mask)


@kernel()
def _query_kernel(
    q: tl.tensor,
    q_row_stride: tl.int64,
    q_head_stride: tl.int64,
    q_dim_stride: tl.int64,
    weights: tl.tensor,
    weight_row_stride: tl.int64,
    weight_head_stride: tl.int64,
    vectors: tl.int64,
    heads: tl.int32,
    q_out: tl.tensor,
    weights_out: tl.tensor,
    DIM: tl.constexpr,
    DIM_PADDED: tl.constexpr,
    VECTORS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    vector = tl.program_id(0).to(tl.uint32) * VECTORS + tl.arange(0, VECTORS).to(tl.uint32)
    row, head = (vector // heads.to(tl.uint32)).to(tl.int64), (vector % heads.to(tl.uint32)).to(tl.int64)
    vector = vector.to(tl.int64)
    dim = tl.arange(0, DIM_PADDED)[None, :]
    mask = (vector < vectors)[:, None] & (dim < DIM)
    x = tl.load(q + (row * q_row_stride + head * q_head_stride)[:, None] + dim * q_dim_stride, mask, 0.0)
    weight = tl.load(weights + row * weight_row_stride + head * weight_head_stride, vector < vectors).to(tl.float32)
    if q_out.dtype.element_ty == tl.bfloat16:
        if x.dtype == tl.uint8:
            x = decode_fp8(x)
        x = encode_bf16(x.to(tl.float32))
    elif x.dtype != tl.uint8:
        x, scale = _quantize(x.to(tl.float32), POWER_OF_TWO, NATIVE)
        weight *= scale
    tl.store(q_out + vector[:, None] * DIM + dim, x, mask)
    tl.store(weights_out + vector, weight, vector < vectors)
