"""Attention over each row's gathered latents.

A row's slots are cut into blocks of a fixed length. Each is attended to alone, and the results are folded together in
order. Many rows get a program each, which folds as it goes. Few rows spread their blocks over several programs, and a
second kernel folds them. The arithmetic is the same, so a row's bits do not depend on how many rows there are.
"""

import triton
import triton.language as tl

from dsa_indexer.cuda.triton.formats import narrow, widen_fp8
from dsa_indexer.cuda.triton.jit import INTERPRETED, bound, kernel
from dsa_indexer.latent_format import SCALE_GROUP

PART_EXTRA = 16  # 16-bit places after a block's result: its two numbers, and the rest of a memory sector

_PART_EXTRA = tl.constexpr(PART_EXTRA)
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
    rows: tl.tensor, used: tl.tensor, stride: tl.constexpr, COUNT: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """[rows, PADDED], and zero in a row that is not `used`."""
    column = tl.arange(0, PADDED)[None, :]
    mask = used[:, None] if COUNT == PADDED else used[:, None] & (column < COUNT)
    return tl.load(rows[:, None] + column * stride, mask, 0)


@triton.jit
def _settled(values: tl.tensor) -> tl.tensor:
    """Keeps the compiler from widening the bytes again for each product, in layouts that it reads a byte at a time."""
    if not _INTERPRETED:
        values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, is_pure=False, pack=2)
    return values


@triton.jit
def _gather(
    rows: tl.tensor,
    used: tl.tensor,
    stride: tl.constexpr,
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
        codes = _load_columns(rows, used, 1, LATENT, LATENT_PADDED)
        scales = _load_columns((rows + LATENT).to(tl.pointer_type(tl.float32)), used, 1, GROUPS, GROUPS_PADDED)
        scales = tl.reshape(tl.broadcast_to(scales[:, :, None], (rows.numel, GROUPS_PADDED, _SCALE_GROUP)), codes.shape)
        latents = _settled(narrow(widen_fp8(codes, NATIVE) * scales, dtype))
        rotary = (rows + (LATENT + 4 * GROUPS)).to(tl.pointer_type(tl.bfloat16))
        rotary = _load_columns(rotary, used, 1, ROPE, ROPE_PADDED).to(dtype)
    else:
        latents = _load_columns(rows, used, stride, LATENT, LATENT_PADDED)
        rotary = _load_columns(rows + LATENT * stride, used, stride, ROPE, ROPE_PADDED)
        if latents.dtype == tl.uint8:
            latents, rotary = _settled(widen_fp8(latents, NATIVE).to(dtype)), widen_fp8(rotary, NATIVE).to(dtype)
    return latents, rotary


@triton.jit
def _fold(
    total: tl.tensor, top: tl.tensor, mass: tl.tensor, part: tl.tensor, part_top: tl.tensor, part_mass: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a block's result, whose weight is `part_mass` times 2^`part_top`. No compiler can fuse this otherwise."""
    new_top = tl.maximum(top, part_top)
    kept, weight = tl.exp2(top - new_top), tl.exp2(part_top - new_top) * part_mass
    return tl.fma(part.to(tl.float32), weight[:, None], total * kept[:, None]), new_top, tl.fma(mass, kept, weight)


@triton.jit
def _reciprocal(mass: tl.tensor) -> tl.tensor:
    return tl.where(mass == 0, 0.0, 1.0 / mass)[:, None]


@triton.jit
def _write_result(
    total: tl.tensor,
    top: tl.tensor,
    mass: tl.tensor,
    real: tl.tensor,
    out: tl.tensor,
    with_lse: tl.tensor,
    lse_out: tl.tensor,
    LATENT: tl.constexpr,
) -> None:
    dim = tl.arange(0, total.shape[1])[None, :]
    result = tl.fma(total, _reciprocal(mass), 0.0)  # which turns -0 into 0, as folding an empty block does
    tl.store(out[:, None] + dim, narrow(result, out.dtype.element_ty), real[:, None] & (dim < LATENT))
    if with_lse != 0:
        tl.store(lse_out, (top + tl.log2(mass)) * _LN_2, real)


@triton.jit
def _block_of(
    slots: tl.tensor, block: tl.tensor, TOPK: tl.constexpr, BLOCK: tl.constexpr, PIPELINED: tl.constexpr
) -> tl.tensor:
    """Unsigned, so that -1 lies past any cache."""
    lane = tl.arange(0, BLOCK)
    places = slots + block * BLOCK + lane
    own = tl.load(places) if TOPK % BLOCK == 0 else tl.load(places, block * BLOCK + lane < TOPK, -1)
    if PIPELINED:  # else each layout loads its own copy, in registers that a pipelined loop cannot spare
        own = tl.gather(own, lane, 0)
    return own.to(tl.uint32)


@triton.jit
def _prefetch(latents: tl.tensor, slot: tl.tensor, capacity: tl.tensor, ROW: tl.constexpr, BYTES: tl.constexpr) -> None:
    """Asks the L2 cache for each line of some rows of bytes."""
    if not _INTERPRETED:
        rows = latents + tl.where(slot < capacity.to(tl.uint32), slot, 0).to(tl.int64) * ROW
        lines = rows[:, None] + tl.minimum(tl.arange(0, 8) * 128, BYTES - 1)[None, :]
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, is_pure=False, pack=1)


@triton.jit
def _part_at(parts: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where a block's result for a head lies, and where its two FP32 numbers do."""
    values = parts + index * (WIDTH + _PART_EXTRA)
    return values, (values + WIDTH).to(tl.pointer_type(tl.float32))


@kernel("q", "q_rotary", "latents", "parts", "out")
def attend_kernel(
    q: tl.tensor,
    q_row_stride: tl.int64,
    q_head_stride: tl.int64,
    q_rotary: tl.tensor,
    rotary_row_stride: tl.int64,
    rotary_head_stride: tl.int64,
    latents: tl.tensor,
    capacity: tl.int32,
    slots: tl.tensor,
    slot_row_stride: tl.int64,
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
    BLOCKS: tl.constexpr,
    VECTOR: tl.constexpr,
    TOPK: tl.constexpr,
    TOPK_PADDED: tl.constexpr,
    ROPE: tl.constexpr,
    ROPE_PADDED: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    PACKED: tl.constexpr,
    NATIVE: tl.constexpr,
    PIPELINED: tl.constexpr,
) -> None:
    """The strides of the queries and of `out` count VECTORs. `scale` gives logits in base 2."""
    TILES: tl.constexpr = (HEADS + TILE_HEADS - 1) // TILE_HEADS
    row = (tl.program_id(0) // TILES).to(tl.int64)
    head = tl.program_id(0) % TILES * TILE_HEADS + tl.arange(0, TILE_HEADS)
    real, spread = head < HEADS, tl.num_programs(1) > 1
    first = tl.program_id(1) * BLOCKS // tl.num_programs(1)
    stop = (tl.program_id(1) + 1) * BLOCKS // tl.num_programs(1)
    slots += row * slot_row_stride
    next_slot = _block_of(slots, first, TOPK, BLOCK, PIPELINED)
    queries = _load_columns(q + (row * q_row_stride + head * q_head_stride) * VECTOR, real, 1, LATENT, LATENT_PADDED)
    rotary_queries = q_rotary + (row * rotary_row_stride + head * rotary_head_stride) * VECTOR
    rotary_queries = _load_columns(rotary_queries, real, 1, ROPE, ROPE_PADDED)
    if not spread:  # a short row ends with the block of its last slot
        place = tl.arange(0, TOPK_PADDED)
        stop = tl.max(tl.where(tl.load(slots + place, place < TOPK, -1) >= 0, place, 0)) // BLOCK + 1

    total = tl.zeros((TILE_HEADS, LATENT_PADDED), tl.float32)
    top, mass = tl.full((TILE_HEADS,), _NO_LOGIT, tl.float32), tl.zeros((TILE_HEADS,), tl.float32)
    for block in range(bound(first), bound(stop)):
        # Read a round early, the slots let the compiler prefetch latents as if they were contiguous.
        slot, next_slot = next_slot, _block_of(slots, tl.minimum(block + 1, BLOCKS - 1), TOPK, BLOCK, PIPELINED)
        used = slot < capacity.to(tl.uint32)
        rows = latents + slot.to(tl.int64) * ROW_STRIDE
        values, rotary = _gather(
            rows, used, COLUMN_STRIDE, queries.dtype, LATENT, LATENT_PADDED, ROPE, ROPE_PADDED, PACKED, NATIVE
        )
        if not PIPELINED and block + 1 < stop:
            _prefetch(latents, next_slot, capacity, ROW_STRIDE, ROW_BYTES)
        logits = _product(queries, values.T, _product(rotary_queries, rotary.T, None))
        logits = tl.where(used[None, :], logits * scale, float("-inf"))
        part_top = tl.maximum(tl.max(logits, 1), _NO_LOGIT)
        weights = tl.exp2(logits - part_top[:, None])
        part_mass = tl.sum(weights, 1)
        # A weighted mean fits the latents' own dtype, which halves what a spread row writes and reads again.
        part = narrow(_product(narrow(weights * _reciprocal(part_mass), values.dtype), values, None), values.dtype)
        if spread:
            own, numbers = _part_at(parts, (row * HEADS + head) * BLOCKS + block, LATENT_PADDED)
            tl.store(own[:, None] + tl.arange(0, LATENT_PADDED)[None, :], part, real[:, None])
            tl.store(numbers, part_top, real)
            tl.store(numbers + 1, part_mass, real)
        else:
            total, top, mass = _fold(total, top, mass, part, part_top, part_mass)
    if not spread:
        out_rows = out + (row * out_row_stride + head * out_head_stride) * VECTOR
        _write_result(
            total, top, mass, real, out_rows, with_lse, lse_out + row * lse_row_stride + head * lse_head_stride, LATENT
        )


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
    BLOCKS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """A program folds the blocks of one row and head. It loads them all first, or each would wait for the last."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) + tl.arange(0, 1)
    loaded = ()  # type: tuple
    for block in tl.static_range(BLOCKS):
        own, numbers = _part_at(parts, (row * HEADS + head) * BLOCKS + block, LATENT_PADDED)
        loaded += (
            (
                tl.load(own[:, None] + tl.arange(0, LATENT_PADDED)[None, :]),
                tl.load(numbers),
                tl.load(numbers + 1),
            ),
        )
    total = tl.zeros((1, LATENT_PADDED), tl.float32)
    top, mass = tl.full((1,), _NO_LOGIT, tl.float32), tl.zeros((1,), tl.float32)
    for block in tl.static_range(BLOCKS):
        total, top, mass = _fold(total, top, mass, loaded[block][0], loaded[block][1], loaded[block][2])
    out_rows = out + (row * out_row_stride + head * out_head_stride) * VECTOR
    lse_rows = lse_out + row * lse_row_stride + head * lse_head_stride
    _write_result(total, top, mass, head < HEADS, out_rows, with_lse, lse_rows, LATENT)
