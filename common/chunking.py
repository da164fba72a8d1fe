"""Cuts a step's rows into chunks whose scores fit a budget."""

from collections.abc import Callable
from typing import NamedTuple

from dsa_indexer.intmath import ceil_div
from dsa_indexer.plan import HostStep

RowsThatFit = Callable[[int], int]
"""How many rows fit the budget together, given the keys that the longest sees. At least 1."""


class Chunk(NamedTuple):
    first_row: int
    stop_row: int
    keys: int  # seen by its longest row


def chunk_requests(step: HostStep, compress_ratio: int, rows_that_fit: RowsThatFit) -> list[Chunk]:
    """Groups whole requests while they fit, and cuts one that is too large. Each row lands in one chunk."""
    chunks: list[Chunk] = []
    first = stop = keys = 0
    room = rows_that_fit(keys)
    for rows, seq_len in zip(step.query_lens.tolist(), step.seq_lens.tolist(), strict=True):
        if rows == 0:
            continue
        own_keys = seq_len // compress_ratio
        keys_together, room_together = (own_keys, rows_that_fit(own_keys)) if own_keys > keys else (keys, room)
        if stop + rows - first <= room_together:
            stop, keys, room = stop + rows, keys_together, room_together
            continue
        if stop > first:
            chunks.append(Chunk(first, stop, keys))
        first, stop, keys, room = stop, stop + rows, own_keys, rows_that_fit(own_keys)
        if rows > room:
            for piece in chunk_evenly(first, stop, keys, room):
                piece_seq_len = max(seq_len - (stop - piece.stop_row), 0)
                chunks.append(piece._replace(keys=piece_seq_len // compress_ratio))
            first, keys, room = stop, 0, rows_that_fit(0)
    if stop > first:
        chunks.append(Chunk(first, stop, keys))
    return chunks


def chunk_evenly(first_row: int, stop_row: int, keys: int, room: int) -> list[Chunk]:
    """As few chunks as `room` rows each allow, of nearly one height so that none leaves the device idle."""
    rows = stop_row - first_row
    height = ceil_div(rows, ceil_div(rows, room))
    return [Chunk(row, min(row + height, stop_row), keys) for row in range(first_row, stop_row, height)]
