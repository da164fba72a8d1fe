"""Cuts a step's rows into chunks whose scores fit a budget."""

from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from dsa_indexer.intmath import ceil_div, largest
from dsa_indexer.planning.plan import HostStep

RowsThatFit = Callable[[int], int]
"""How many rows fit the budget together, given the keys that the longest sees. At least 1, and never more for more."""


class Chunk(NamedTuple):
    first_row: int
    stop_row: int
    keys: int  # seen by its longest row


def chunk_requests(step: HostStep, compress_ratio: int, rows_that_fit: RowsThatFit) -> list[Chunk]:
    """Groups whole requests while they fit, and cuts one that is too large. Each row lands in one chunk."""
    seq_lens = step.scheduled_seq_lens
    stops, own_keys = (step.first_rows + step.query_lens).tolist(), (seq_lens // compress_ratio).tolist()
    least_room = rows_that_fit(largest(seq_lens) // compress_ratio)
    chunks: list[Chunk] = []
    first, tokens = 0, step.tokens
    while first < tokens:
        request = bisect_right(stops, first)
        # Those that would fit beside the step's longest need no look of their own.
        following = max(bisect_right(stops, first + least_room), request + 1)
        keys = max(own_keys[request:following])
        room, stop = rows_that_fit(keys), stops[following - 1]
        if stop - first > room:
            for piece in chunk_evenly(first, stop, keys, room):
                piece_seq_len = max(seq_lens.item(request) - (stop - piece.stop_row), 0)
                chunks.append(Chunk(piece.first_row, piece.stop_row, piece_seq_len // compress_ratio))
        else:
            for later in range(following, len(stops)):
                if own_keys[later] > keys:
                    room = rows_that_fit(own_keys[later])
                if stops[later] - first > room:
                    break
                stop, keys = stops[later], max(keys, own_keys[later])
            chunks.append(Chunk(first, stop, keys))
        first = stop
    return chunks


def chunk_evenly(first_row: int, stop_row: int, keys: int, room: int) -> list[Chunk]:
    """As few chunks as `room` rows each allow, of nearly one height so that none leaves the device idle."""
    rows = stop_row - first_row
    height = ceil_div(rows, ceil_div(rows, room))
    return [Chunk(row, min(row + height, stop_row), keys) for row in range(first_row, stop_row, height)]
