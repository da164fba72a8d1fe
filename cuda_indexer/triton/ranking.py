"""Exact top-k of one tile of scores held in registers. NaN marks an empty place.

A search finds the cut-off by counting, so no bin can overflow and no atomic decides an order.
"""

import triton
import triton.language as tl

from dsa_indexer.cuda.triton.flags import first_bits
from dsa_indexer.cuda.triton.jit import bound
from dsa_indexer.cuda.triton.tiles import count, from_ordinal, greatest, least, pack, to_ordinal

_PATIENCE = tl.constexpr(24)  # guesses; one that learns nothing uses up a third
_NEAR = tl.constexpr(2)  # ranks, which take less time to step over than to hit by guessing


@triton.jit
def keep_best(
    scores: tl.tensor,
    size: tl.tensor,
    k: tl.tensor,
    slack: tl.tensor,
    floor: tl.tensor,
    most: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Flags the best k scores that reach `floor`; the first win among equals.

    It may keep up to `slack` fewer, and then it leaves out only scores below all of those. `size` bounds the number of
    scores, and `most` is the greatest. Returns the flags in words, how many are set, and a value that they all reach.
    """
    low, high, at_low, at_high = _close_in(scores, size, k, slack, floor, most)
    if (at_low > k) & (at_high >= k - slack):
        low, at_low = high, at_high
    kept = pack(scores >= from_ordinal(low))
    if at_low > k:
        above = pack(scores >= from_ordinal(high))
        kept = above | first_bits(kept ^ above, k - at_high)
    return kept, tl.minimum(at_low, k), from_ordinal(low)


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
    reached, above_most, at_low, at_high = _guess(scores, size, k, slack, floor, most)
    low, high = to_ordinal(reached), to_ordinal(above_most) + tl.where(at_high == 0, 1, 0)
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
        at_probe = count(scores >= from_ordinal(probe))
        low, at_low = tl.where(at_probe >= k, probe, low), tl.where(at_probe >= k, at_probe, at_low)
        high, at_high = tl.where(at_probe >= k, high, probe), tl.where(at_probe >= k, at_high, at_probe)
        rounds += 1
    return low, high, at_low, at_high


@triton.jit
def _guess(
    scores: tl.tensor, size: tl.tensor, k: tl.tensor, slack: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Moves the ends in until one is near. No score exceeds `high`, which counts as reached by none until it moves.

    It stays in floats and has no branch, since a round's time goes mostly on such scalar work.
    """
    at_low, at_high = count(scores >= low), 0
    aim, near_high = _logit(k - slack // 2, size), k - tl.maximum(slack, _NEAR)
    earlier, earlier_miss, latest, latest_miss = high, _logit(k * 0, size) - aim, low, _logit(at_low, size) - aim
    patience = _PATIENCE
    while (at_low > k + _NEAR) & (at_high < near_high) & (patience > 0):
        probe = latest + (earlier - latest) * tl.fdiv(latest_miss, latest_miss - earlier_miss)
        probe = tl.where((probe > low) & (probe < high), probe, low * 0.5 + high * 0.5)
        at_probe = count(scores >= probe)
        # A probe that is NaN, or beyond the ends, moves neither.
        rises, falls = (at_probe >= k) & (probe > low), (at_probe < k) & (at_probe > 0) & (probe <= high)
        patience -= tl.where((at_probe == at_low) | (at_probe == at_high), _PATIENCE // 3, 1)
        earlier, earlier_miss, latest, latest_miss = latest, latest_miss, probe, _logit(at_probe, size) - aim
        low, at_low = tl.where(rises, probe, low), tl.where(rises, at_probe, at_low)
        high, at_high = tl.where(falls, probe, high), tl.where(falls, at_probe, at_high)
    return low, high, at_low, at_high


@triton.jit
def _least_from(scores: tl.tensor, ordinal: tl.tensor) -> tl.tensor:
    return least(tl.where(scores >= from_ordinal(ordinal), scores, float("nan")))


@triton.jit
def _greatest_below(scores: tl.tensor, ordinal: tl.tensor) -> tl.tensor:
    return greatest(tl.where(scores >= from_ordinal(ordinal), float("nan"), scores))


@triton.jit
def _logit(reaching: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Up to a factor. A float's bits are close enough to its logarithm, and take no time."""
    inside, outside = reaching.to(tl.float32) + 0.5, tl.maximum(size - reaching, 0).to(tl.float32) + 0.5
    return (inside.to(tl.int32, bitcast=True) - outside.to(tl.int32, bitcast=True)).to(tl.float32)
