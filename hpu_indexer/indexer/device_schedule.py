"""Tiles for steps known by their bounds alone.

Those that join the caller's graph are cut to measure. A long prefill would swamp that graph, so it loops outside it,
over the tiles of host plans: their programs serve every bucket and layer.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from dsa_indexer.config import decode_tokens
from dsa_indexer.hpu.indexer.buckets import MAX_TILE_ROWS, Buckets, Tile
from dsa_indexer.hpu.indexer.footprint import Footprint, TileShape
from dsa_indexer.hpu.indexer.host_schedule import Tiles
from dsa_indexer.intmath import ceil_div, round_up
from dsa_indexer.planning.plan import BlockStep, DeviceStep, Schedule
from dsa_indexer.planning.rows import count_reached, iota, take

GATHER_COST = 4  # fetching a request's keys costs about as much as scoring this many rows
LAUNCH_COST = 32  # what a looped tile is charged, in rows, for its launches
MAX_TRACED_SWEEPS = 2  # of a tile over a span; each is a few hundred nodes
TIER_SCORES = 1 << 22  # ranking this many costs about what a further tier's operators would
TIER_STEP = 0.6  # a tier of requests ends where the bound on their length has fallen to this share


def blocks_at_once(footprint: Footprint, requests: int, listed: int) -> int:
    """How many blocks of a flat list to score at once. It is 0 if the list's scores would take half the budget."""
    held = footprint.query_bytes(requests) + listed * (8 * footprint.config.page_keys + 8)
    most = (footprint.budget - held) // footprint.listed_block_bytes() if held <= footprint.budget // 2 else 0
    return most and ceil_div(listed, ceil_div(listed, most))


def schedule_device(buckets: Buckets, step: DeviceStep) -> Schedule:
    footprint, starts = buckets.footprint, step.query_start_loc
    requests = starts.shape[0] - 1
    spans = _even_spans(footprint, step.max_keys, buckets.widest_span)

    def most_lines(rows: int) -> int:
        by_tokens = (step.num_tokens + min(requests, step.num_tokens) * (rows - 1)) // rows
        return min(requests * ceil_div(step.max_query_len, rows), by_tokens)

    def cost(rows: int, overhead: int = GATHER_COST) -> int:
        return most_lines(rows) * (rows + overhead)

    rows = 1
    for height in (*(1 << power for power in range(MAX_TILE_ROWS.bit_length())), step.max_query_len):
        if cost(height) <= cost(rows) and footprint.fits(TileShape(1, height), spans[0]):
            rows = height
    batch = _batch(most_lines(rows), lambda count: footprint.fits(TileShape(count, rows), spans[0]))
    tiles = ((TileShape(batch, rows), spans),) * ceil_div(most_lines(rows), batch)
    scored, prefill = step.max_keys > footprint.config.topk, step.max_query_len > decode_tokens(footprint.config)
    looped = scored and prefill and len(tiles) * len(spans) > MAX_TRACED_SWEEPS
    if looped:
        shape = buckets.prefill_shapes[0]
        for shorter in buckets.prefill_shapes[1:]:
            shape = shorter if cost(shorter.rows, LAUNCH_COST) < cost(shape.rows, LAUNCH_COST) else shape
        batch, rows = shape
        tiles = (buckets.tile(shape, step.max_keys),) * most_lines(rows)
    elif requests == len(tiles) == 1 and (batch, rows) == (1, step.num_tokens):
        return Schedule(Tiles(tiles, whole=True) if scored else Tiles((), tiles, whole=True), (starts.new_zeros(1, 1),))

    # Spare lines come first: a tile of nothing else writes to the last row, which a real tile then corrects.
    line = torch.arange(len(tiles) * batch - 1, -1, -1, dtype=torch.int32, device=starts.device)
    counts = (starts[1:] - starts[:-1] + (rows - 1)).clamp(min=0) // rows
    ends = counts.cumsum(0, dtype=torch.int32)
    request = take(count_reached(ends, line.shape[0]), line).clamp(max=requests - 1)
    first = take(starts, request) + (line - take(ends - counts, request)) * rows
    tokens = (take(starts, request + 1) - first).clamp(0, rows)
    tile_table = torch.stack((torch.where(tokens > 0, first, step.num_tokens - 1), tokens, request), 1)
    if looped:  # the programs take a tile table of the host plans' size
        tile_table = torch.nn.functional.pad(tile_table, (0, 0, 0, -len(tiles) % buckets.tile_table_lines))
    return Schedule(Tiles(tiles, looped=looped) if scored else Tiles((), tiles), (tile_table,))


def schedule_blocks(buckets: Buckets, step: BlockStep) -> Schedule:
    """Scores the list block by block, then selects in tiers: the i-th longest request has at most 1/i of the list."""
    footprint = buckets.footprint
    config = footprint.config
    requests, listed = step.visible.shape[0], step.blocks.shape[0]
    half = replace(footprint, budget=footprint.budget // 2)
    by_block = blocks_at_once(footprint, requests, listed) > 0 and half.fits_selection(1, buckets.widest_span)

    def most_keys(rank: int) -> int:
        return min(listed // (rank + 1) * config.page_keys, step.max_keys)

    def fits(count: int, span: int) -> bool:
        return half.fits_selection(count, span) if by_block else footprint.fits(TileShape(count, 1), span)

    scored: list[Tile] = []
    unscored: list[Tile] = []
    first = 0
    while first < requests and most_keys(first):
        keys = most_keys(first)
        stop = min(max(2 * first, 2, first + by_block * TIER_SCORES // keys), requests)
        while stop < requests and most_keys(stop) > TIER_STEP * keys:
            stop = min(2 * stop, requests)
        whole = round_up(keys, config.page_keys)
        spans = (whole,) if fits(1, whole) else _even_spans(footprint, keys, buckets.widest_span)
        batch = _batch(stop - first, lambda count: fits(count, spans[0]))  # noqa: B023 (called at once)
        (scored if keys > config.topk else unscored).extend(
            (TileShape(min(batch, stop - rank), 1), spans) for rank in range(first, stop, batch)
        )
        first = stop

    tiles = Tiles(tuple(scored), tuple(unscored), by_block, whole=first == requests and len(scored + unscored) == 1)
    if tiles.whole:
        tile_table = iota(requests, step.blocks)[:, None]
    else:
        order = _longest_first(step.visible)
        tile_table = torch.stack((order, torch.ones_like(order), order), 1)
    return Schedule(tiles, (tile_table, step.blocks, step.owners, step.entries))


def _longest_first(lengths: torch.Tensor) -> torch.Tensor:
    """An argsort by comparing all pairs, which leaves no tie to the device."""
    index = iota(lengths.shape[0], lengths)
    mine, theirs = lengths[:, None], lengths[None, :]
    ahead = (theirs > mine) | ((theirs == mine) & (index[None, :] < index[:, None]))
    rank = ahead.int().sum(1, dtype=torch.int32)
    return torch.where(rank[None, :] == index[:, None], index[None, :], 0).amax(1)


def _even_spans(footprint: Footprint, keys: int, widest: int) -> tuple[int, ...]:
    count = max(ceil_div(keys, widest), 1)
    span = round_up(max(ceil_div(keys, count), 1), footprint.config.page_keys)
    return (span if footprint.fits(TileShape(1, 1), span) else widest,) * count


def _batch(lines: int, fits: Callable[[int], bool]) -> int:
    """How many of `lines` to take at once: as many as fit, evened out over the tiles."""
    low, high = 1, lines
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle) else (low, middle - 1)
    return ceil_div(lines, ceil_div(lines, low))
