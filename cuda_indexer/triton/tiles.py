"""How a program's threads hold a tile of scores, and what they work out together. NaN marks an empty place.

A tile is [fours, 4], and each thread holds eight of its fours. The shapes here follow that layout, since the compiler's
own reductions take several trips through shared memory. Under another layout the results would be the same.
"""

import triton
import triton.language as tl

WORD = tl.constexpr(32)  # scores for a thread, whose flags pack into an integer; also the lanes of a warp
_LINES = tl.constexpr(8)  # fours for a thread, and lanes that read a line of WORD scores together


@triton.jit
def tile_fours(TILE: tl.constexpr) -> tl.tensor:
    """[fours, 1]: which four adjacent scores each row holds. Eight lanes hold eight adjacent lines."""
    row = tl.arange(0, TILE // 4)[:, None]
    line, thread = row // (TILE // WORD), row % (TILE // WORD)
    return (thread // _LINES * _LINES + line) * _LINES + thread % _LINES


@triton.jit
def count(flags: tl.tensor) -> tl.tensor:
    """A thread's own in floats, whose adder is idle while the integer unit compares. A warp sums integers at once."""
    own = tl.sum(tl.sum(_by_thread(tl.where(flags, 1.0, 0.0)), 3), 0).to(tl.int32)
    return tl.sum(tl.where(tl.arange(0, WORD) < own.shape[0], _by_lane(tl.sum(own, 1)), 0))


@triton.jit
def greatest(scores: tl.tensor) -> tl.tensor:
    """Its ordinal, or that of -inf if there is none."""
    return tl.max(_by_lane(_greatest_in_warps(scores)))


@triton.jit
def greatest_of_threads(integers: tl.tensor) -> tl.tensor:
    return tl.max(_by_lane(tl.max(tl.reshape(integers, (integers.numel // WORD, WORD)), 1)))


@triton.jit
def least(scores: tl.tensor) -> tl.tensor:
    return -greatest(-scores)


@triton.jit
def ends(scores: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The least and the greatest score, in one trip."""
    lows, highs = _greatest_in_warps(-scores), _greatest_in_warps(scores)
    negated_least, most = gather_pairs(lows, highs, tl.arange(0, WORD) % highs.numel)
    return from_ordinal(-tl.max(negated_least)), from_ordinal(tl.max(most))


@triton.jit
def pack(flags: tl.tensor) -> tl.tensor:
    """A word for each line, in order. Each eight lanes transpose their fours."""
    bit = (4 * tl.arange(0, _LINES)[:, None, None, None] + tl.arange(0, 4)[None, None, None, :]).to(tl.uint32)
    words = tl.sum(tl.sum(tl.where(_by_thread(flags), 1 << bit, 0), 3), 0)
    lane = tl.broadcast_to(tl.arange(0, WORD)[None, :], words.shape)
    for level in tl.static_range(3):
        other = tl.gather(words, lane ^ (1 << level), 1)
        lower = tl.full((), 0xFFFFFFFF // ((1 << (4 << level)) + 1), tl.uint32)
        upper = lower ^ 0xFFFFFFFF  # some of Triton's interpreters cannot invert an unsigned number
        words = tl.where(
            lane & (1 << level) != 0,
            words & upper | other >> (4 << level) & lower,
            words & lower | other << (4 << level) & upper,
        )
    return tl.reshape(words, (words.numel,))


@triton.jit
def gather_pairs(one: tl.tensor, other: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of 32-bit integers."""
    pairs = tl.gather(one.to(tl.int64) << 32 | other.to(tl.uint32, bitcast=True).to(tl.int64), index, 0)
    return (pairs >> 32).to(one.dtype), pairs.to(other.dtype)


@triton.jit
def to_ordinal(value: tl.tensor) -> tl.tensor:
    """Consecutive floats get consecutive integers, and both zeros get 0."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def from_ordinal(ordinal: tl.tensor) -> tl.tensor:
    return tl.where(ordinal < 0, -ordinal | -(1 << 31), ordinal).to(tl.float32, bitcast=True)


@triton.jit
def _by_thread(tile: tl.tensor) -> tl.tensor:
    """[line, warp, lane, 4]"""
    return tl.reshape(tile, (_LINES, tile.numel // WORD // WORD, WORD, 4))


@triton.jit
def _by_lane(of_warps: tl.tensor) -> tl.tensor:
    """Gives every warp all the warps' values, repeated over its lanes."""
    return tl.gather(of_warps, tl.arange(0, WORD) % of_warps.numel, 0)


@triton.jit
def _greatest_in_warps(scores: tl.tensor) -> tl.tensor:
    own = tl.max(tl.max(_by_thread(scores), 3), 0)
    return tl.max(to_ordinal(tl.where(own == own, own, float("-inf"))), 1)
