"""Lays out a decode with several tokens a request, as single-token rows that each list their own blocks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dsa_indexer.integrations.serving.operands import Bucket


class Run(NamedTuple):
    """Consecutive tokens of one request."""

    first: int  # position
    length: int
    blocks: np.ndarray  # all that the request owns


class Rows(NamedTuple):
    """Apart from the positions, these are fields of the runner's metadata."""

    positions: np.ndarray
    slot_mapping: np.ndarray
    block_list: np.ndarray
    block_groups: np.ndarray
    block_usage: np.ndarray


def lay_out(runs: Sequence[Run], width: int, bucket: Bucket, block_size: int, pad_block: int, limit: int) -> Rows:
    """Each run gets `width` rows. A token beyond its request's blocks, or at `limit` or later, is padding."""
    positions, slots = np.zeros(bucket.requests, np.int64), np.full(bucket.requests, pad_block * block_size)
    blocks, owners, usage = (np.full(bucket.blocks, padding) for padding in (pad_block, -1, 1))
    stop = 0
    for number, (first, count, table) in enumerate(runs):
        reach = min(first + count, len(table) * block_size, limit)
        for row, position in enumerate(range(first, reach), number * width):
            column, offset = divmod(position, block_size)
            positions[row], slots[row] = position, table[column] * block_size + offset
            start, stop = stop, stop + column + 1
            blocks[start:stop], owners[start:stop], usage[start:stop] = table[: column + 1], row, block_size
            usage[stop - 1] = offset + 1
    return Rows(positions[:, None], slots[:, None], blocks, owners, usage)


def by_row(tokens: Sequence[Sequence[int]], requests: int, width: int) -> np.ndarray:
    """[requests, width], padded with token 0."""
    padded = np.zeros((requests, width), np.int32)
    for number, own in enumerate(tokens):
        padded[number, : len(own)] = own
    return padded
