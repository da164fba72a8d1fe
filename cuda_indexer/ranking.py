"""Exact top-k of one tile of scores held in registers. NaN marks an empty place.

A search finds the cut-off by counting, so no bin can overflow and no atomic decides an order.
"""

import triton
import triton.language as tl

LANES = tl.constexpr(128)  # a tile's row is one warp's load, four scores a thread
import os
FLOATS = tl.constexpr(int(os.environ.get("FLOATS", 1)))
_MOST_GUESSES = tl.constexpr(24)


@triton.jit
def tile_columns(TILE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, TILE // LANES)[:, None] * LANES + tl.arange(0, LANES)[None, :]


@triton.jit
def keep_best(
    scores: tl.tensor, size: tl.tensor, k: tl.tensor, floor: tl.tensor, columns_out: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Writes the columns of the best k scores, ascending; the lowest win among equals.

    `size` bounds the number of scores, and either k of them or all reach `floor`.
    Returns how many were kept and a value that they all reach. Their columns can be read at once.
    """
    low, high, at_low, at_high = _find_cutoff(scores, size, k, floor)
    keep = scores >= _from_ordinal(low)
    if at_low > k:
        above = scores >= _from_ordinal(high)
        keep = above | (keep & (_count_before(keep & ~above) < k - at_high))
    _scatter_columns(tl.where(keep, _count_before(keep), -1), columns_out)
    tl.debug_barrier()
    return tl.minimum(at_low, k), _from_ordinal(low)


@triton.jit
def _find_cutoff(
    scores: tl.tensor, size: tl.tensor, k: tl.tensor, floor: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Narrows [low, high) until exactly k scores reach `low`, or it holds a single value. Returns it with the counts.

    Guesses interpolate the counts' logits, which are near linear for bell-shaped scores, and take about seven
    rounds. When they stall, bisection of the floats' ordinals takes over, and ends within 32 more.
    """
    low, high = _to_ordinal(floor), _to_ordinal(tl.max(scores)) + 1
    at_low, at_high = _count(scores >= floor), 0
    target = _logit(k, size)
    low_gap, high_gap = _logit(at_low, size) - target, target - _logit(k * 0, size)
    rounds, stalls, last_side = 0, 0, 0
    while (at_low > k) & (low + 1 < high):
        if stalls < 2 and rounds < _MOST_GUESSES:
            share = low_gap / tl.maximum(low_gap + high_gap, 1e-30)
            probe = _to_ordinal(_from_ordinal(low) * (1.0 - share) + _from_ordinal(high - 1) * share)
        else:
            # Moving both ends onto real scores ends a run of ties at once.
            low = _to_ordinal(tl.min(tl.where(scores >= _from_ordinal(low), scores, float("nan"))))
            high = _to_ordinal(tl.max(tl.where(scores >= _from_ordinal(high), float("nan"), scores))) + 1
            probe = (low >> 1) + (high >> 1)
        probe = tl.minimum(tl.maximum(probe, low + 1), high - 1)
        count = _count(scores >= _from_ordinal(probe))
        gap = _logit(count, size) - target
        stalls = tl.where((count == at_low) | (count == at_high), stalls + 1, 0)
        # An end that stays put twice counts for half, or the guesses would creep up from one side.
        if count >= k:
            low, at_low, low_gap = probe, count, gap
            high_gap *= tl.where(last_side > 0, 0.5, 1.0)
            last_side = 1
        else:
            high, at_high, high_gap = probe, count, -gap
            low_gap *= tl.where(last_side < 0, 0.5, 1.0)
            last_side = -1
        rounds += 1
    return low, high, at_low, at_high


@triton.jit
def _logit(count: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.log2((count.to(tl.float32) + 0.5) / (tl.maximum(size - count, 0).to(tl.float32) + 0.5))


@triton.jit
def _to_ordinal(value: tl.tensor) -> tl.tensor:
    """Consecutive floats get consecutive integers, and both zeros get 0."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _from_ordinal(ordinal: tl.tensor) -> tl.tensor:
    return tl.where(ordinal < 0, -ordinal | -(1 << 31), ordinal).to(tl.float32, bitcast=True)


@triton.jit
def _count(flags: tl.tensor) -> tl.tensor:
    if FLOATS:
        return tl.sum(tl.where(flags, 1.0, 0.0)).to(tl.int32)
    else:
        return tl.sum(flags.to(tl.int32))


@triton.jit
def _count_before(flags: tl.tensor) -> tl.tensor:
    ones = flags.to(tl.int32)
    row_totals = tl.sum(ones, 1)
    return tl.cumsum(ones, 1) - ones + (tl.cumsum(row_totals, 0) - row_totals)[:, None]


@triton.jit
def _scatter_columns(ranks: tl.tensor, columns_out: tl.tensor) -> None:
    """A thread's four ranks go out one by one. Stored as one tensor, they would first cross shared memory."""
    QUADS: tl.constexpr = ranks.numel // 4
    evens, odds = tl.split(tl.reshape(ranks, (QUADS, 2, 2)))
    first, third = tl.split(evens)
    second, fourth = tl.split(odds)
    column = tl.arange(0, QUADS) * 4
    tl.store(columns_out + first, column, first >= 0)
    tl.store(columns_out + second, column + 1, second >= 0)
    tl.store(columns_out + third, column + 2, third >= 0)
    tl.store(columns_out + fourth, column + 3, fourth >= 0)
