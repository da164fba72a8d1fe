"""Tiles for a step whose lengths the host knows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from dsa_indexer.hpu.indexer.buckets import Buckets, Tile
from dsa_indexer.hpu.indexer.footprint import TileShape
from dsa_indexer.intmath import largest
from dsa_indexer.planning.host import upload
from dsa_indexer.planning.plan import HostStep, Schedule

LEAST_DECODE_FILL = 0.7


class Tiles(NamedTuple):
    """A schedule's launches, in the order of its tile table, which has one line for each request of each tile."""

    scored: tuple[Tile, ...]
    unscored: tuple[Tile, ...] = ()  # their rows see at most topk keys; they run only if scores are asked for
    by_block: bool = False  # whether a flat block list is scored first, as a whole
    looped: bool = False  # whether a device plan's tiles, all alike, run outside the caller's graph
    whole: bool = False  # whether one tile has all rows in order; its table then holds only each line's request
    warming: bool = False  # whether a source layer ranks blocks in short tiles too, whose spans long ones share


class _Run(NamedTuple):
    """Tiles of one shape."""

    shape: TileShape
    lines: np.ndarray  # [tiles, requests, 3]
    keys: np.ndarray  # [tiles]


def schedule_host(buckets: Buckets, step: HostStep, device: torch.device) -> Schedule:
    config = buckets.footprint.config
    live = step.scheduled_seq_lens >= config.compress_ratio
    prefilling = live & (step.query_lens > buckets.decode_rows)
    runs = _decode_runs(buckets, step, (live ^ prefilling).nonzero()[0])
    runs += _prefill_runs(buckets, step, prefilling.nonzero()[0])

    if not config.pad:
        runs = [trimmed for run in runs for trimmed in _trimmed(run)]

    scored: list[Tile] = []
    unscored: list[Tile] = []
    scored_lines, unscored_lines = [], []
    for shape, lines, keys in runs:
        tiles = buckets.tiles if config.pad else buckets.unpadded_tiles
        if keys.item(keys.argmin()) <= config.topk:
            short = keys <= config.topk
            unscored += tiles(shape, keys[short])
            unscored_lines.append(lines[short].reshape(-1, 3))
            lines, keys = lines[~short], keys[~short]
        scored += tiles(shape, keys)
        scored_lines.append(lines.reshape(-1, 3))
    return with_lines(buckets, Tiles(tuple(scored), tuple(unscored)), scored_lines + unscored_lines, device)


def with_lines(buckets: Buckets, tiles: Tiles, lines: list[np.ndarray], device: torch.device) -> Schedule:
    """One upload of fixed shape serves every tile, however many there are."""
    tile_table = np.zeros((buckets.tile_table_lines, 3), dtype=np.int32)
    if lines:
        np.concatenate(lines, out=tile_table[: sum(map(len, lines))])
    return Schedule(tiles, (upload(tile_table, device),))


def _trimmed(run: _Run) -> Iterator[_Run]:
    """Each tile without its spare lines and rows."""
    for lines, keys in zip(run.lines, run.keys, strict=True):
        real = lines[lines[:, 1] > 0]
        yield _Run(TileShape(len(real), int(real[:, 1].max())), real[None], keys[None])


def _prefill_runs(buckets: Buckets, step: HostStep, requests: np.ndarray) -> list[_Run]:
    """Covers each request with the tallest tiles that it fills to three quarters, then with shorter ones."""
    if not len(requests):
        return []
    runs = []
    left = step.query_lens[requests]
    stops, seq_lens = step.first_rows[requests] + left, step.seq_lens[requests]
    for shape in buckets.prefill_shapes:
        spare = shape.rows - 1 if shape == buckets.prefill_shapes[-1] else (shape.rows - 1) // 4
        if largest(left) + spare < shape.rows:
            continue
        counts = (left + spare) // shape.rows
        covered = counts * shape.rows
        reach = np.add.accumulate(covered)
        ends, stop, seq_len, request = np.array((left + reach - covered, stops, seq_lens, requests)).repeat(counts, 1)
        to_go = ends - np.arange(0, reach.item(-1), shape.rows)
        rows = np.minimum(to_go, shape.rows)
        lines = np.array((stop - to_go, rows, request), dtype=np.int32).T[:, None]
        runs.append(_Run(shape, lines, (seq_len - to_go + rows) // buckets.footprint.config.compress_ratio))
        left = np.maximum(left - covered, 0)
    return runs


def _decode_runs(buckets: Buckets, step: HostStep, requests: np.ndarray) -> list[_Run]:
    """Batches requests of like length, so that the work follows the sum of their lengths."""
    if not len(requests):
        return []
    requests = requests[(-step.seq_lens[requests]).argsort(kind="stable")]
    keys = step.seq_lens[requests] // buckets.footprint.config.compress_ratio
    # Spare lines at the end fill the last tile. Below the narrowest span, every length costs the same.
    widest = buckets.decode_shapes[0]
    lines = np.zeros((len(requests) + widest.requests, 3), dtype=np.int32)
    lines[: len(requests)].T[:] = step.first_rows[requests], step.query_lens[requests], requests
    costs = np.maximum(keys, buckets.spans[widest][0])
    totals = np.add.accumulate(costs)

    runs: list[tuple[TileShape, int]] = []  # each shape, and where its run starts
    first = 0
    while first < len(costs):
        cost = costs.item(first)
        before = totals.item(first) - cost
        for shape, most_keys in buckets.decode_limits:  # the last holds one request, which always fills it
            filled = totals.item(min(first + shape.requests, len(costs)) - 1) - before
            if cost <= most_keys and filled >= LEAST_DECODE_FILL * shape.requests * cost:
                break
        if not runs or runs[-1][0] != shape:
            runs.append((shape, first))
        first += shape.requests
    stops = [start for _, start in runs[1:]] + [first]
    return [
        _Run(shape, lines[start:stop].reshape(-1, shape.requests, 3), keys[start : stop : shape.requests])
        for (shape, start), stop in zip(runs, stops, strict=True)
    ]
