"""Attention over each row's gathered latents.

A row's slots are cut into segments of a fixed length. Each gets a softmax of its own, and they are folded together in
order. One program may take them all, or each may get a program and a second kernel fold them. Both do the same
arithmetic, so a row's bits do not depend on how many rows there are.
"""


import triton
import triton.language as tl

from dsa_indexer.cuda.triton.formats import narrow, widen_fp8
from dsa_indexer.cuda.triton.jit import INTERPRETED, bound, kernel
from dsa_indexer.latent_format import SCALE_GROUP

_INTERPRETED = tl.constexpr(INTERPRETED)
_SCALE_GROUP = tl.constexpr(SCALE_GROUP)
_NO_LOGIT = tl.constexpr(-3.0e38)  # finite, so that the difference of two is not NaN
_LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, start: tl.tensor) -> tl.tensor:
    if _INTERPRETED:  # NumPy has no BF16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, start)


@triton.jit
def _load_columns(
    rows: tl.tensor, used: tl.tensor, stride: tl.tensor, COUNT: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """[rows, PADDED], and zero in a row that is not `used`."""
    column = tl.arange(0, PADDED)[None, :]
    mask = used[:, None] if COUNT == PADDED else used[:, None] & (column < COUNT)
    return tl.load(rows[:, None] + column * stride, mask, 0)


@triton.jit
def _gather(
    rows: tl.tensor,
    used: tl.tensor,
    stride: tl.tensor,
    dtype: tl.constexpr,
    LATENT: tl.constexpr,
    LATENT_PADDED: tl.constexpr,
    ROPE: tl.constexpr,
    ROPE_PADDED: tl.constexpr,
    PACKED: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Some tokens' latents and rotary parts, in `dtype`."""
    if PACKED:
        GROUPS: tl.constexpr = LATENT // _SCALE_GROUP
        GROUPS_PADDED: tl.constexpr = LATENT_PADDED // _SCALE_GROUP
        group = tl.arange(0, GROUPS_PADDED)[None, :, None]
        mask = used[:, None, None] & (group < GROUPS)
        codes = tl.load(rows[:, None, None] + group * _SCALE_GROUP + tl.arange(0, _SCALE_GROUP)[None, None, :], mask, 0)
        scales = tl.load((rows + LATENT).to(tl.pointer_type(tl.float32))[:, None, None] + group, mask, 0.0)
        latents = tl.reshape(narrow(widen_fp8(codes, NATIVE) * scales, dtype), (rows.numel, LATENT_PADDED))
        rotary = (rows + (LATENT + 4 * GROUPS)).to(tl.pointer_type(tl.bfloat16))
        rotary = _load_columns(rotary, used, 1, ROPE, ROPE_PADDED).to(dtype)
    else:
        latents = _load_columns(rows, used, stride, LATENT, LATENT_PADDED)
        rotary = _load_columns(rows + LATENT * stride, used, stride, ROPE, ROPE_PADDED)
        if latents.dtype == tl.uint8:
            latents, rotary = widen_fp8(latents, NATIVE).to(dtype), widen_fp8(rotary, NATIVE).to(dtype)
    return latents, rotary


@triton.jit
def _by_head(values: tl.tensor, KEYS_FIRST: tl.constexpr) -> tl.tensor:
    return values[None, :] if KEYS_FIRST else values[:, None]


@triton.jit
def _fold(
    total: tl.tensor,
    top: tl.tensor,
    mass: tl.tensor,
    part: tl.tensor,
    part_top: tl.tensor,
    part_mass: tl.tensor,
    KEYS_FIRST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a segment's weighted sum. Each multiply-add is spelt out, so that no compiler fuses another."""
    new_top = tl.maximum(top, part_top)
    old, new = tl.exp2(top - new_top), tl.exp2(part_top - new_top)
    total = tl.fma(part, _by_head(new, KEYS_FIRST), total * _by_head(old, KEYS_FIRST))
    return total, new_top, tl.fma(part_mass, new, mass * old)


@triton.jit
def _normalise(
    total: tl.tensor, top: tl.tensor, mass: tl.tensor, KEYS_FIRST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """With the log-sum-exp. Adding zero turns -0 into 0, as folding an empty segment does."""
    share = tl.where(mass == 0, 0.0, 1.0 / mass)
    return tl.fma(total, _by_head(share, KEYS_FIRST), 0.0), (top + tl.log2(mass)) * _LN_2


@kernel("q", "q_rotary", "latents", "latent_stride", "column_stride", "parts", "out")
def attend_kernel(
    q: tl.tensor,
    q_row_stride: tl.int64,
    q_head_stride: tl.int64,
    q_rotary: tl.tensor,
    rotary_row_stride: tl.int64,
    rotary_head_stride: tl.int64,
    latents: tl.tensor,
    latent_stride: tl.int64,
    column_stride: int,
    capacity: tl.int32,
    slots: tl.tensor,
    slot_row_stride: tl.int64,
    slot_stride: tl.int64,
    scale: tl.float32,
    parts: tl.tensor,
    out: tl.tensor,
    out_row_stride: tl.int64,
    out_head_stride: tl.int64,
    with_lse: tl.int32,
    lse_out: tl.tensor,
    lse_row_stride: tl.int64,
    lse_head_stride: tl.int64,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    LATENT_PADDED: tl.constexpr,
    TOPK: tl.constexpr,
    SEGMENT: tl.constexpr,
    VECTOR: tl.constexpr,
    TOPK_PADDED: tl.constexpr,
    ROPE: tl.constexpr,
    ROPE_PADDED: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    PACKED: tl.constexpr,
    NATIVE: tl.constexpr,
    KEYS_FIRST: tl.constexpr,
    FLAT: tl.constexpr,
) -> None:
    """The strides of the queries and of `out` count VECTORs. `scale` gives logits in base 2."""
    TILES: tl.constexpr = (HEADS + TILE_HEADS - 1) // TILE_HEADS
    SEGMENTS: tl.constexpr = (TOPK + SEGMENT - 1) // SEGMENT
    row = (tl.program_id(0) // TILES).to(tl.int64)
    head = tl.program_id(0) % TILES * TILE_HEADS + tl.arange(0, TILE_HEADS)
    real, split = head < HEADS, tl.num_programs(1) > 1
    slots += row * slot_row_stride
    lane = tl.arange(0, BLOCK)
    first = tl.program_id(1) * SEGMENT
    stop = first + SEGMENT
    next_slot = tl.load(slots + (first + lane) * slot_stride, first + lane < TOPK, -1)
    queries = _load_columns(q + (row * q_row_stride + head * q_head_stride) * VECTOR, real, 1, LATENT, LATENT_PADDED)
    rotary_queries = q_rotary + (row * rotary_row_stride + head * rotary_head_stride) * VECTOR
    rotary_queries = _load_columns(rotary_queries, real, 1, ROPE, ROPE_PADDED)
    if not split:  # a short row ends with the segment of its last slot
        place = tl.arange(0, TOPK_PADDED)
        last = tl.max(tl.where(tl.load(slots + place * slot_stride, place < TOPK, -1) >= 0, place, 0))
        stop = (last // SEGMENT + 1) * SEGMENT

    AXIS: tl.constexpr = 0 if KEYS_FIRST else 1
    total = tl.zeros((LATENT_PADDED, TILE_HEADS) if KEYS_FIRST else (TILE_HEADS, LATENT_PADDED), tl.float32)
    top, mass = tl.full((TILE_HEADS,), _NO_LOGIT, tl.float32), tl.zeros((TILE_HEADS,), tl.float32)
    part, part_top, part_mass = total, top, mass
    for segment in range(bound(first), bound(first + 1 if FLAT else stop), SEGMENT):
        if not FLAT:
            part, part_top, part_mass = (
                tl.zeros_like(total),
                tl.full((TILE_HEADS,), _NO_LOGIT, tl.float32),
                tl.zeros_like(mass),
            )
        for block in range(bound(segment + 0 * first), bound(stop if FLAT else segment + SEGMENT + 0 * first), BLOCK):
            # Read a round early, the slots let the compiler prefetch latents as if they were contiguous.
            slot, ahead = next_slot, block + BLOCK + lane
            next_slot = tl.load(slots + ahead * slot_stride, ahead < TOPK, -1)
            used = (slot >= 0) & (slot < capacity)
            values, rotary = _gather(
                latents + slot.to(tl.int64) * latent_stride,
                used,
                column_stride,
                queries.dtype,
                LATENT,
                LATENT_PADDED,
                ROPE,
                ROPE_PADDED,
                PACKED,
                NATIVE,
            )
            if KEYS_FIRST:
                logits = _product(values, queries.T, _product(rotary, rotary_queries.T, None))
                logits = tl.where(used[:, None], logits * scale, float("-inf"))
            else:
                logits = _product(queries, values.T, _product(rotary_queries, rotary.T, None))
                logits = tl.where(used[None, :], logits * scale, float("-inf"))
            new_top = tl.maximum(part_top, tl.max(logits, AXIS))
            kept, weights = tl.exp2(part_top - new_top), tl.exp2(logits - _by_head(new_top, KEYS_FIRST))
            part_top, part_mass = new_top, part_mass * kept + tl.sum(weights, AXIS)
            if KEYS_FIRST:
                part = _product(values.T, narrow(weights, values.dtype), part * kept[None, :])
            else:
                part = _product(narrow(weights, values.dtype), values, part * kept[:, None])
            if FLAT:
                if (block + BLOCK) % SEGMENT == 0:
                    total, top, mass = _fold(total, top, mass, part, part_top, part_mass, KEYS_FIRST)
                    part, part_top, part_mass = (
                        tl.zeros_like(total),
                        tl.full((TILE_HEADS,), _NO_LOGIT, tl.float32),
                        tl.zeros_like(mass),
                    )
        if not FLAT:
            total, top, mass = _fold(total, top, mass, part, part_top, part_mass, KEYS_FIRST)

    dim = tl.arange(0, LATENT_PADDED)[:, None] if KEYS_FIRST else tl.arange(0, LATENT_PADDED)[None, :]
    if split:  # folded into nothing, the segment is unchanged
        own = parts + ((row * HEADS + head) * SEGMENTS + tl.program_id(1)) * (LATENT_PADDED + 4)
        tl.store(_by_head(own, KEYS_FIRST) + dim, total, _by_head(real, KEYS_FIRST))
        tl.store(own + LATENT_PADDED, top, real)
        tl.store(own + LATENT_PADDED + 1, mass, real)
    else:
        result, lse = _normalise(total, top, mass, KEYS_FIRST)
        rows = out + (row * out_row_stride + head * out_head_stride) * VECTOR
        tl.store(
            _by_head(rows, KEYS_FIRST) + dim, narrow(result, queries.dtype), _by_head(real, KEYS_FIRST) & (dim < LATENT)
        )
        tl.store(lse_out + row * lse_row_stride + head * lse_head_stride, lse, real & (with_lse != 0))


@kernel("parts", "out")
def fold_kernel(
    parts: tl.tensor,
    out: tl.tensor,
    out_row_stride: tl.int64,
    out_head_stride: tl.int64,
    with_lse: tl.int32,
    lse_out: tl.tensor,
    lse_row_stride: tl.int64,
    lse_head_stride: tl.int64,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    LATENT_PADDED: tl.constexpr,
    TOPK: tl.constexpr,
    SEGMENT: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """A program folds the segments of one row and head."""
    SEGMENTS: tl.constexpr = (TOPK + SEGMENT - 1) // SEGMENT
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) + tl.arange(0, 1)
    dim = tl.arange(0, LATENT_PADDED)[None, :]
    total = tl.zeros((1, LATENT_PADDED), tl.float32)
    top, mass = tl.full((1,), _NO_LOGIT, tl.float32), tl.zeros((1,), tl.float32)
    for segment in tl.static_range(SEGMENTS):
        own = parts + ((row * HEADS + head) * SEGMENTS + segment) * (LATENT_PADDED + 4)
        part_top, part_mass = tl.load(own + LATENT_PADDED), tl.load(own + LATENT_PADDED + 1)
        total, top, mass = _fold(total, top, mass, tl.load(own[:, None] + dim), part_top, part_mass, False)
    result, lse = _normalise(total, top, mass, False)
    rows = out + (row * out_row_stride + head * out_head_stride) * VECTOR
    tl.store(rows[:, None] + dim, narrow(result, out.dtype.element_ty), dim < LATENT)
    tl.store(lse_out + row * lse_row_stride + head * lse_head_stride, lse, with_lse != 0)
