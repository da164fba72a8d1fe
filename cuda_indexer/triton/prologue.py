"""What a V3.2 layer does to its queries and keys before selection: norms, rotation, FP8, and the caches' rows.

The scales follow vLLM's formulas step for step, so that the same values get the same bytes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dsa_indexer.checks import FP8
from dsa_indexer.cuda.triton.formats import encode_fp8, narrow, pack_scale
from dsa_indexer.cuda.triton.jit import kernel, launching
from dsa_indexer.intmath import ceil_div, pow2_ceil
from dsa_indexer.key_format import E4M3_MAX, MIN_AMAX
from dsa_indexer.latent_format import SCALE_GROUP

_E4M3_MAX, _MIN_AMAX, _SCALE_GROUP = tl.constexpr(E4M3_MAX), tl.constexpr(MIN_AMAX), tl.constexpr(SCALE_GROUP)
TILE_HEADS = 16


class Rotation(NamedTuple):
    table: torch.Tensor  # [positions, rope]: the cosines, then the sines
    interleaved: bool  # pairs are adjacent values, and not the two halves


class IndexQueries(NamedTuple):
    q: torch.Tensor
    rotation: Rotation
    weights: torch.Tensor
    weight_scales: tuple[float, float]


class Norm(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor
    epsilon: float


class IndexKeys(NamedTuple):
    norm: Norm
    bias: torch.Tensor
    rotation: Rotation
    out: torch.Tensor | None
    slots: torch.Tensor | None
    pages: torch.Tensor | None  # vLLM's uint8 [blocks, keys a block, dim + 4]
    exponent_bytes: bool


class Latents(NamedTuple):
    norm: Norm
    rotary: torch.Tensor
    rotation: Rotation
    out: torch.Tensor
    rotary_out: torch.Tensor
    slots: torch.Tensor | None
    pages: torch.Tensor | None  # [blocks, tokens a block, width], or packed rows in uint8


def prepare_queries(
    positions: torch.Tensor, q_rotary: torch.Tensor, table: torch.Tensor, index: IndexQueries | None, native_fp8: bool
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor]:
    """The indexer's FP8 queries, its weights with their scales folded in, and attention's rotated `q_rotary`."""
    tokens, heads, rope = q_rotary.shape
    rotated = q_rotary.new_empty(q_rotary.shape)
    codes = weights = None
    index_heads, dim = 0, 2 * rope
    own: tuple = (None, 0, 0, None, None, 0, 0.0, 0.0)
    if index is not None:
        _, index_heads, dim = index.q.shape
        codes = index.q.new_empty(index.q.shape, dtype=torch.uint8)
        weights = index.q.new_empty((tokens, index_heads), dtype=torch.float32)
        own = (
            index.q,
            *index.q.stride()[:2],
            index.rotation.table,
            index.weights,
            index.weights.stride(0),
            *index.weight_scales,
        )
    with launching(positions.device):
        _query_kernel[(tokens, ceil_div(index_heads, TILE_HEADS) + ceil_div(heads, TILE_HEADS))](
            positions,
            q_rotary,
            *q_rotary.stride()[:2],
            table,
            rotated,
            *own,
            codes,
            weights,
            HEADS=heads,
            INDEX_HEADS=index_heads,
            TILE=TILE_HEADS,
            ROPE=rope,
            DIM=dim,
            INTERLEAVED=index is not None and index.rotation.interleaved,
            NATIVE=native_fp8,
            num_warps=2,
        )
    return None if codes is None else codes.view(FP8), weights, rotated


def prepare_keys(
    positions: torch.Tensor, q: Norm, latents: Latents, index: IndexKeys | None, native_fp8: bool
) -> torch.Tensor:
    """Writes the outputs and the caches that are given, but for slots below 0. Returns the normalised `q`."""
    q_out = q.x.new_empty(q.x.shape)
    rope, pages = latents.rotary.shape[1], latents.pages
    own: tuple = (*_norm_arguments(None), None, None, None, 0, None, None, 0)
    if index is not None:
        own = (
            *_norm_arguments(index.norm),
            index.bias,
            index.rotation.table,
            *_rows(index.out),
            index.slots,
            *_rows(index.pages),
        )
    with launching(positions.device):
        _key_kernel[(len(positions), 2 + (index is not None))](
            positions,
            *_norm_arguments(q),
            q_out,
            *_norm_arguments(latents.norm),
            *_rows(latents.rotary),
            latents.rotation.table,
            *_rows(latents.out),
            *_rows(latents.rotary_out),
            latents.slots,
            *_rows(pages),
            *own,
            Q_DIM=q.x.shape[1],
            Q_PADDED=pow2_ceil(q.x.shape[1]),
            LATENT=latents.norm.x.shape[1],
            ROPE=rope,
            PAGE=1 if pages is None else pages.shape[1],
            ROW=0 if pages is None else pages.stride(1),
            DIM=2 * rope if index is None else index.norm.x.shape[1],
            INDEX_PAGE=1 if index is None or index.pages is None else index.pages.shape[1],
            INTERLEAVED=index is not None and index.rotation.interleaved,
            EXPONENT_BYTES=index is not None and index.exponent_bytes,
            NATIVE=native_fp8,
            num_warps=2,
        )
    return q_out


def _rows(tensor: torch.Tensor | None) -> tuple[torch.Tensor | None, int]:
    return tensor, 0 if tensor is None else tensor.stride(0)


def _norm_arguments(norm: Norm | None) -> tuple[torch.Tensor | None, int, torch.Tensor | None, float]:
    return (None, 0, None, 0.0) if norm is None else (*_rows(norm.x), norm.weight, norm.epsilon)


@triton.jit
def _load_pairs(
    rows: tl.tensor, real: tl.tensor, ROPE: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Both members of each pair that rotates, [rows, ROPE / 2] in FP32. `rows` and `real` are columns."""
    if INTERLEAVED:
        values = tl.load(rows + tl.arange(0, ROPE)[None, :], real, 0.0)
        first, second = tl.split(tl.reshape(values, (rows.shape[0], ROPE // 2, 2)))
    else:
        half = rows + tl.arange(0, ROPE // 2)[None, :]
        first, second = tl.load(half, real, 0.0), tl.load(half + ROPE // 2, real, 0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _store_pairs(
    rows: tl.tensor, real: tl.tensor, first: tl.tensor, second: tl.tensor, INTERLEAVED: tl.constexpr
) -> None:
    HALF: tl.constexpr = first.shape[1]
    if first.dtype == tl.float32:
        first, second = narrow(first, rows.dtype.element_ty), narrow(second, rows.dtype.element_ty)
    if INTERLEAVED:
        tl.store(rows + tl.arange(0, 2 * HALF)[None, :], tl.interleave(first, second), real)
    else:
        half = rows + tl.arange(0, HALF)[None, :]
        tl.store(half, first, real)
        tl.store(half + HALF, second, real)


@triton.jit
def _rotate(first: tl.tensor, second: tl.tensor, table: tl.tensor, position: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    HALF: tl.constexpr = first.shape[1]
    angles = table + position * (2 * HALF) + tl.arange(0, HALF)[None, :]
    cos, sin = tl.load(angles).to(tl.float32), tl.load(angles + HALF).to(tl.float32)
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def _power_above(scale: tl.tensor) -> tl.tensor:
    return tl.exp2(tl.ceil(tl.log2(scale)))


@triton.jit
def _store_quantised(
    rows: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    rest: tl.tensor,
    INTERLEAVED: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """Stores vectors in FP8, and returns their scales. `rest` is the part that does not rotate."""
    ROPE: tl.constexpr = 2 * first.shape[1]
    amax = tl.maximum(tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1), tl.max(tl.abs(rest), 1))
    scale = _power_above(tl.div_rn(tl.maximum(amax, _MIN_AMAX), _E4M3_MAX))
    inverse = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)[:, None]  # exact, as a power of two
    _store_pairs(rows, real, encode_fp8(first * inverse, NATIVE), encode_fp8(second * inverse, NATIVE), INTERLEAVED)
    tl.store(rows + ROPE + tl.arange(0, rest.shape[1])[None, :], encode_fp8(rest * inverse, NATIVE), real)
    return scale


@kernel(
    "q_rotary",
    "row_stride",
    "head_stride",
    "table",
    "rotated",
    "q",
    "q_row_stride",
    "q_head_stride",
    "index_table",
    "codes",
)
def _query_kernel(
    positions: tl.tensor,
    q_rotary: tl.tensor,
    row_stride: tl.int64,
    head_stride: tl.int64,
    table: tl.tensor,
    rotated: tl.tensor,
    q: tl.tensor,
    q_row_stride: tl.int64,
    q_head_stride: tl.int64,
    index_table: tl.tensor,
    weights: tl.tensor,
    weight_stride: tl.int64,
    softmax_scale: tl.float32,
    head_scale: tl.float32,
    codes: tl.tensor,
    weights_out: tl.tensor,
    HEADS: tl.constexpr,
    INDEX_HEADS: tl.constexpr,
    TILE: tl.constexpr,
    ROPE: tl.constexpr,
    DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """A program takes a tile of one token's heads: the indexer's first, and then attention's."""
    INDEX_TILES: tl.constexpr = (INDEX_HEADS + TILE - 1) // TILE
    token, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(positions + token)
    if tile >= INDEX_TILES:
        head = ((tile - INDEX_TILES) * TILE + tl.arange(0, TILE))[:, None]
        even, odd = _load_pairs(q_rotary + token * row_stride + head * head_stride, head < HEADS, ROPE, True)
        even, odd = _rotate(even, odd, table, position)
        _store_pairs(rotated + (token * HEADS + head) * ROPE, head < HEADS, even, odd, True)
    elif q is not None:
        own = tile * TILE + tl.arange(0, TILE)
        real, rows = (own < INDEX_HEADS)[:, None], (q + token * q_row_stride + own * q_head_stride)[:, None]
        first, second = _load_pairs(rows, real, ROPE, INTERLEAVED)
        rest = tl.load(rows + ROPE + tl.arange(0, DIM - ROPE)[None, :], real, 0.0).to(tl.float32)
        weight = tl.load(weights + token * weight_stride + own, own < INDEX_HEADS).to(tl.float32)
        first, second = _rotate(first, second, index_table, position)
        vector = token * INDEX_HEADS + own
        scale = _store_quantised((codes + vector * DIM)[:, None], real, first, second, rest, INTERLEAVED, NATIVE)
        tl.store(weights_out + vector, weight * scale * softmax_scale * head_scale, own < INDEX_HEADS)


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, epsilon: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    dim = tl.arange(0, PADDED)
    values = tl.load(x + dim, dim < DIM, 0.0).to(tl.float32)
    return values * tl.rsqrt(tl.sum(values * values) / DIM + epsilon) * tl.load(weight + dim, dim < DIM).to(tl.float32)


@triton.jit
def _one_row(pointer: tl.tensor) -> tl.tensor:
    return pointer + tl.zeros((1, 1), tl.int32)


@triton.jit
def _store_latent(row: tl.tensor, latent: tl.tensor, even: tl.tensor, odd: tl.tensor, NATIVE: tl.constexpr) -> None:
    LATENT: tl.constexpr = latent.numel
    if row.dtype.element_ty == tl.uint8:
        GROUPS: tl.constexpr = LATENT // _SCALE_GROUP
        groups = tl.reshape(latent, (GROUPS, _SCALE_GROUP))
        scales = _power_above(tl.maximum(tl.max(tl.abs(groups), 1) * (1.0 / _E4M3_MAX), _MIN_AMAX))
        tl.store(row + tl.arange(0, LATENT), tl.reshape(encode_fp8(groups / scales[:, None], NATIVE), (LATENT,)))
        tl.store((row + LATENT).to(tl.pointer_type(tl.float32)) + tl.arange(0, GROUPS), scales)
        rotary = (row + LATENT + 4 * GROUPS).to(tl.pointer_type(tl.bfloat16))
    else:
        tl.store(row + tl.arange(0, LATENT), narrow(latent, row.dtype.element_ty))
        rotary = row + LATENT
    _store_pairs(_one_row(rotary), True, even, odd, True)


@kernel(
    *("q", "q_stride", "q_weight", "q_out", "latents", "latent_stride", "latent_weight"),
    *("latents_out", "latent_out_stride", "pages", "page_stride"),
)
def _key_kernel(
    positions: tl.tensor,
    q: tl.tensor,
    q_stride: tl.int64,
    q_weight: tl.tensor,
    q_epsilon: tl.float32,
    q_out: tl.tensor,
    latents: tl.tensor,
    latent_stride: tl.int64,
    latent_weight: tl.tensor,
    latent_epsilon: tl.float32,
    rotary: tl.tensor,
    rotary_stride: tl.int64,
    table: tl.tensor,
    latents_out: tl.tensor,
    latent_out_stride: tl.int64,
    rotary_out: tl.tensor,
    rotary_out_stride: tl.int64,
    slots: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.int64,
    k: tl.tensor,
    k_stride: tl.int64,
    k_weight: tl.tensor,
    k_epsilon: tl.float32,
    k_bias: tl.tensor,
    index_table: tl.tensor,
    k_out: tl.tensor,
    k_out_stride: tl.int64,
    index_slots: tl.tensor,
    index_pages: tl.tensor,
    index_page_stride: tl.int64,
    Q_DIM: tl.constexpr,
    Q_PADDED: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE: tl.constexpr,
    ROW: tl.constexpr,
    DIM: tl.constexpr,
    INDEX_PAGE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    EXPONENT_BYTES: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """A token has a program for its query, one for its latent, and one for the indexer's key."""
    token, job = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(positions + token)
    if job == 0:
        column = tl.arange(0, Q_PADDED)
        normalised = _rms_norm(q + token * q_stride, q_weight, q_epsilon, Q_DIM, Q_PADDED)
        tl.store(q_out + token * Q_DIM + column, narrow(normalised, q_out.dtype.element_ty), column < Q_DIM)
    elif job == 1:
        slot = -1 if pages is None else tl.load(slots + token).to(tl.int64)
        even, odd = _load_pairs(_one_row(rotary + token * rotary_stride), True, ROPE, True)
        even, odd = _rotate(even, odd, table, position)
        latent = _rms_norm(latents + token * latent_stride, latent_weight, latent_epsilon, LATENT, LATENT)
        tl.store(
            latents_out + token * latent_out_stride + tl.arange(0, LATENT), narrow(latent, latents_out.dtype.element_ty)
        )
        _store_pairs(_one_row(rotary_out + token * rotary_out_stride), True, even, odd, True)
        if pages is not None:  # noqa: SIM102 (the outer test is made as the kernel compiles)
            if slot >= 0:
                _store_latent(pages + slot // PAGE * page_stride + slot % PAGE * ROW, latent, even, odd, NATIVE)
    elif k is not None:
        key_slot = -1 if index_pages is None else tl.load(index_slots + token).to(tl.int64)
        row, tail = k + token * k_stride, ROPE + tl.arange(0, DIM - ROPE)[None, :]
        values = tl.load(row + tl.arange(0, DIM)).to(tl.float32)
        first, second = _load_pairs(_one_row(row), True, ROPE, INTERLEAVED)
        first_weight, second_weight = _load_pairs(_one_row(k_weight), True, ROPE, INTERLEAVED)
        first_bias, second_bias = _load_pairs(_one_row(k_bias), True, ROPE, INTERLEAVED)
        rest, rest_weight, rest_bias = tl.load(row + tail), tl.load(k_weight + tail), tl.load(k_bias + tail)
        mean = tl.sum(values) / DIM
        inverse = tl.rsqrt(tl.sum((values - mean) * (values - mean)) / DIM + k_epsilon)
        rest = (rest.to(tl.float32) - mean) * inverse * rest_weight.to(tl.float32) + rest_bias.to(tl.float32)
        first, second = (
            (first - mean) * inverse * first_weight + first_bias,
            (second - mean) * inverse * second_weight + second_bias,
        )
        first, second = _rotate(first, second, index_table, position)
        if k_out is not None:
            _store_pairs(_one_row(k_out + token * k_out_stride), True, first, second, INTERLEAVED)
            tl.store(k_out + token * k_out_stride + tail, narrow(rest, k_out.dtype.element_ty))
        if index_pages is not None:  # noqa: SIM102
            if key_slot >= 0:
                page, offset = index_pages + key_slot // INDEX_PAGE * index_page_stride, key_slot % INDEX_PAGE
                scale = _store_quantised(_one_row(page + offset * DIM), True, first, second, rest, INTERLEAVED, NATIVE)
                scales = (page + INDEX_PAGE * DIM).to(tl.pointer_type(tl.float32))
                tl.store(scales + offset + tl.arange(0, 1), pack_scale(scale, EXPONENT_BYTES))
