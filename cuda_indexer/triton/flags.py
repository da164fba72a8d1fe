"""Works on a tile's flags, which each thread holds as a word."""

import triton
import triton.language as tl

from dsa_indexer.cuda.triton.jit import bound
from dsa_indexer.cuda.triton.tiles import WORD, gather_pairs, greatest_of_threads

_SPARSE = tl.constexpr(8)  # scores for each one kept, from which it pays to visit only the set bits


@triton.jit
def write_columns(words: tl.tensor, out: tl.tensor, DEPTH: tl.constexpr) -> None:
    """Those of up to DEPTH flags, ascending, which can then be read at once."""
    if words.numel * WORD >= _SPARSE * DEPTH:
        _write_sparse_columns(words, out)
    else:
        _write_dense_columns(words, out)
    tl.debug_barrier()


@triton.jit
def _popcount(words: tl.tensor) -> tl.tensor:
    """The compiler knows this idiom, and emits one instruction."""
    words -= (words >> 1) & 0x55555555
    words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
    return ((((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def first_bits(words: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Only the first `wanted` set bits, counting across the words."""
    counts = _popcount(words)
    own = wanted - (tl.cumsum(counts, 0) - counts)
    rest = words
    for cleared in range(WORD):
        rest = tl.where(cleared < own, rest & (rest - 1), rest)
    return words ^ rest


@triton.jit
def _write_sparse_columns(words: tl.tensor, out: tl.tensor) -> None:
    """A thread lists its word, a bit at a time."""
    counts = _popcount(words)
    place, first = tl.cumsum(counts, 0) - counts, tl.arange(0, words.numel) * WORD
    for _ in range(bound(greatest_of_threads(counts))):
        rest = words & (words - 1)
        tl.store(out + place, first + _popcount((words ^ rest) - 1), words != 0)
        words, place = rest, place + 1


@triton.jit
def _write_dense_columns(words: tl.tensor, out: tl.tensor) -> None:
    """A warp lists one word at a time, a bit to a thread, so that its stores are adjacent."""
    counts, column = _popcount(words), tl.arange(0, words.numel * WORD)
    word, last = gather_pairs(words, tl.cumsum(counts, 0) - counts - 1, column // WORD)
    up_to_own = word << (~column & (WORD - 1)).to(tl.uint32)
    tl.store(out + (last + _popcount(up_to_own)), column, up_to_own.to(tl.int32, bitcast=True) < 0)
