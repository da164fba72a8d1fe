"""Exact top-k of one tile of scores held in registers. NaN marks an empty place.

A search finds the cut-off by counting, so no bin can overflow and no atomic decides an order.
"""

import triton
import triton.language as tl

from dsa_indexer.cuda.triton.jit import bound

WORD = tl.constexpr(32)  # a tile's row is as wide as an integer, so that its flags pack into one
_PATIENCE = tl.constexpr(24)  # guesses; one that learns nothing uses up a third
_SPARSE = tl.constexpr(8)  # scores for each one kept, from which it pays to visit only the set bits
_NEAR = tl.constexpr(2)  # ranks, which take less time to step over than to hit by guessing


@triton.jit
def tile_columns(TILE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, TILE // WORD)[:, None] * WORD + tl.arange(0, WORD)[None, :]


@triton.jit
def keep_best(
    scores: tl.tensor,
    size: tl.tensor,
    k: tl.tensor,
    slack: tl.tensor,
    floor: tl.tensor,
    most: tl.tensor,
    columns_out: tl.tensor,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Writes the columns of the best k scores that reach `floor`, ascending; the lowest win among equals.

    It may keep up to `slack` fewer, and then it leaves out only scores below all of those. `size` bounds the number of
    scores, and `most` is the greatest. Returns how many were kept and a value that they all reach. Their columns can be
    read at once.
    """
    low, high, at_low, at_high = _close_in(scores, size, k, slack, floor, most)
    if (at_low > k) & (at_high >= k - slack):
        low, at_low = high, at_high
    kept = _pack(scores >= _from_ordinal(low))
    if at_low > k:
        above = _pack(scores >= _from_ordinal(high))
        kept = above | _first_bits(kept ^ above, k - at_high)
    if scores.numel >= _SPARSE * DEPTH:
        _write_sparse_columns(kept, columns_out)
    else:
        _write_dense_columns(kept, columns_out)
    tl.debug_barrier()
    return tl.minimum(at_low, k), _from_ordinal(low)


@triton.jit
def _close_in(
    scores: tl.tensor, size: tl.tensor, k: tl.tensor, slack: tl.tensor, floor: tl.tensor, most: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Narrows [low, high) around the k-th best, and returns it with how many scores reach each end. It stops when k
    reach `low`, or within `slack` of k reach `high`, or the range holds a single value.

    Guesses follow the secant of the counts' logits, which are near linear for bell-shaped scores, and come near in
    about four rounds. The last ranks are stepped over. If either stalls, bisection of the floats' ordinals takes over,
    and ends within 32 more rounds.
    """
    least, above_most, at_low, at_high = _guess(scores, size, k, slack, floor, most)
    low, high = _to_ordinal(least), _to_ordinal(above_most) + tl.where(at_high == 0, 1, 0)
    rounds = 0
    while (at_low > k) & (at_high < k - slack) & (low + 1 < high):
        if (rounds > 1) | (tl.minimum(k - at_high, at_low - k) > _NEAR):
            # Moving both ends onto real scores ends a run of ties at once.
            low, high = _least_from(scores, low), _greatest_below(scores, high) + 1
            probe = (low >> 1) + (high >> 1)
        elif k - at_high <= _NEAR:
            probe = high
            for _ in range(bound(k - at_high)):
                probe = _greatest_below(scores, probe)
        else:
            probe = low
            for _ in range(bound(at_low - k)):
                probe = _least_from(scores, probe) + 1
        probe = tl.minimum(tl.maximum(probe, low + 1), high - 1)
        count = _count(scores >= _from_ordinal(probe))
        low, at_low = tl.where(count >= k, probe, low), tl.where(count >= k, count, at_low)
        high, at_high = tl.where(count >= k, high, probe), tl.where(count >= k, at_high, count)
        rounds += 1
    return low, high, at_low, at_high


@triton.jit
def _guess(
    scores: tl.tensor, size: tl.tensor, k: tl.tensor, slack: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Moves the ends in until one is near. No score exceeds `high`, which counts as reached by none until it moves.

    It stays in floats and has no branch, since a round's time goes mostly on such scalar work.
    """
    at_low, at_high = _count(scores >= low), 0
    aim, near_high = _logit(k - slack // 2, size), k - tl.maximum(slack, _NEAR)
    earlier, earlier_miss, latest, latest_miss = high, _logit(k * 0, size) - aim, low, _logit(at_low, size) - aim
    patience = _PATIENCE
    while (at_low > k + _NEAR) & (at_high < near_high) & (patience > 0):
        probe = latest + (earlier - latest) * tl.fdiv(latest_miss, latest_miss - earlier_miss)
        probe = tl.where((probe > low) & (probe < high), probe, low * 0.5 + high * 0.5)
        count = _count(scores >= probe)
        # A probe that is NaN, or beyond the ends, moves neither.
        rises, falls = (count >= k) & (probe > low), (count < k) & (count > 0) & (probe <= high)
        patience -= tl.where((count == at_low) | (count == at_high), _PATIENCE // 3, 1)
        earlier, earlier_miss, latest, latest_miss = latest, latest_miss, probe, _logit(count, size) - aim
        low, at_low = tl.where(rises, probe, low), tl.where(rises, count, at_low)
        high, at_high = tl.where(falls, probe, high), tl.where(falls, count, at_high)
    return low, high, at_low, at_high


@triton.jit
def _least_from(scores: tl.tensor, ordinal: tl.tensor) -> tl.tensor:
    return _to_ordinal(tl.min(tl.where(scores >= _from_ordinal(ordinal), scores, float("nan"))))


@triton.jit
def _greatest_below(scores: tl.tensor, ordinal: tl.tensor) -> tl.tensor:
    return _to_ordinal(tl.max(tl.where(scores >= _from_ordinal(ordinal), float("nan"), scores)))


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
def _write_sparse_columns(words: tl.tensor, columns_out: tl.tensor) -> None:
    """A thread lists its word, a bit at a time."""
    counts = _popcount(words)
    place, first = tl.cumsum(counts, 0) - counts, tl.arange(0, words.numel) * WORD
    for _ in range(bound(tl.max(counts))):
        rest = words & (words - 1)
        tl.store(columns_out + place, first + _popcount((words ^ rest) - 1), words != 0)
        words, place = rest, place + 1


@triton.jit
def _write_dense_columns(words: tl.tensor, columns_out: tl.tensor) -> None:
    """A warp lists one word at a time, a bit to a thread, so that its stores are adjacent."""
    counts = _popcount(words)
    column = tl.arange(0, words.numel * WORD)
    up_to_own = tl.gather(words, column // WORD, 0) << (~column & (WORD - 1)).to(tl.uint32)
    rank = tl.gather(tl.cumsum(counts, 0) - counts - 1, column // WORD, 0) + _popcount(up_to_own)
    tl.store(columns_out + rank, column, up_to_own.to(tl.int32, bitcast=True) < 0)
