"""A selection as bits, in FP32 words that an all-reduce adds exactly.

Key j is bit `j // words` of word `j % words`, so that packing and unpacking move along whole vectors.
"""

import torch

from dsa_indexer.intmath import ceil_div
from dsa_indexer.planning.rows import iota

WORD_BITS = 24  # FP32's precision


def word_count(keys: int) -> int:
    return ceil_div(keys, WORD_BITS)


def marked(positions: torch.Tensor, length: int) -> torch.Tensor:
    """FP32 [rows, length]: 1 at each of a row's `positions`, of which -1 marks nothing."""
    places = positions.masked_fill((positions < 0) | (positions > length), length).long()
    marks = positions.new_zeros((positions.shape[0], length + 1), dtype=torch.float32)
    return marks.scatter(1, places, marks.new_zeros(positions.shape) + 1)[:, :length]


def pack(positions: torch.Tensor, *, keys: int) -> torch.Tensor:
    """FP32 [rows, words], from int32 [rows, topk]."""
    marks = marked(positions, WORD_BITS * word_count(keys)).unflatten(1, (WORD_BITS, -1))
    return (marks * _bit_values(WORD_BITS, positions).float()).sum(1)


def unpack(words: torch.Tensor, keys: int) -> torch.Tensor:
    """Which of the first `keys` are selected, [..., keys], from [..., words]."""
    bits = _bit_values(ceil_div(keys, words.shape[-1]), words)
    return ((words.int()[..., None, :] & bits) > 0).flatten(-2)[..., :keys]


def _bit_values(count: int, like: torch.Tensor) -> torch.Tensor:
    bit = iota(count, like)[:, None]
    return torch.bitwise_left_shift(torch.ones_like(bit), bit)
