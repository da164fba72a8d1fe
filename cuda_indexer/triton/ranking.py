"""Exact top-k of one tile of scores held in registers. NaN marks an empty place.

A search finds the cut-off by counting, so no bin can overflow and no atomic decides an order.
"""

import triton
import triton.language as tl

WORD = tl.constexpr(32)  # a tile's row is as wide as an integer, so that its flags pack into one
_MOST_GUESSES = tl.constexpr(24)


@triton.jit
def tile_columns(TILE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, TILE // WORD)[:, None] * WORD + tl.arange(0, WORD)[None, :]


@triton.jit
def keep_best(
    scores: tl.tensor, size: tl.tensor, k: tl.tensor, floor: tl.tensor, columns_out: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Writes the columns of the best k scores, ascending; the lowest win among equals.

    `size` bounds the number of scores, and either k of them or all reach `floor`.
    Returns how many were kept and a value that they all reach. Their columns can be read at once.
    """
    low, high, at_low, at_high = _find_cutoff(scores, size, k, floor)
    kept = _pack(scores >= _from_ordinal(low))
    if at_low > k:
        above = _pack(scores >= _from_ordinal(high))
        kept = above | _first_bits(kept ^ above, k - at_high)
    _write_columns(kept, columns_out)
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
    """Up to a factor. A float's bits are close enough to its logarithm, and take no time."""
    inside, outside = count.to(tl.float32) + 0.5, tl.maximum(size - count, 0).to(tl.float32) + 0.5
    return (inside.to(tl.int32, bitcast=True) - outside.to(tl.int32, bitcast=True)).to(tl.float32)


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
    """A thread's own in floats, whose adder is idle while the integer unit compares. A warp sums integers at once."""
    by_thread = tl.reshape(tl.where(flags, 1.0, 0.0), (WORD // 4, flags.numel // WORD, 4))
    return tl.sum(tl.sum(tl.sum(by_thread, 2), 0).to(tl.int32))


@triton.jit
def _pack(flags: tl.tensor) -> tl.tensor:
    words = tl.sum(tl.where(flags, (1 << tl.arange(0, WORD).to(tl.uint32))[None, :], 0), 1)
    # The sum leaves each word copied across eight threads. This deals them out, one to a thread.
    return tl.gather(words, tl.arange(0, words.numel), 0)


@triton.jit
def _popcount(words: tl.tensor) -> tl.tensor:
    """The compiler knows this idiom, and emits one instruction."""
    words -= (words >> 1) & 0x55555555
    words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
    return ((((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _first_bits(words: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Only the first `wanted` set bits, counting across the words."""
    counts = _popcount(words)
    own = wanted - (tl.cumsum(counts, 0) - counts)
    rest = words
    for cleared in range(WORD):
        rest = tl.where(cleared < own, rest & (rest - 1), rest)
    return words ^ rest


@triton.jit
def _write_columns(words: tl.tensor, columns_out: tl.tensor) -> None:
    """A warp lists one word at a time, a bit to a thread, so that its stores are adjacent."""
    counts = _popcount(words)
    column = tl.arange(0, words.numel * WORD)
    up_to_own = tl.gather(words, column // WORD, 0) << (~column & (WORD - 1)).to(tl.uint32)
    rank = tl.gather(tl.cumsum(counts, 0) - counts - 1, column // WORD, 0) + _popcount(up_to_own)
    tl.store(columns_out + rank, column, up_to_own.to(tl.int32, bitcast=True) < 0)
