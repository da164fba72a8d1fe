"""Lays a phase's steps on a grid of candidate buckets, and searches it."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from dsa_indexer.warmup.server_buckets.bucket_set import Bucket
from dsa_indexer.warmup.server_buckets.phases import Phase
from dsa_indexer.warmup.server_buckets.search import Grid, Search

MAX_ROWS, MAX_COLUMNS = 64, 160
TRACE_ROWS, TRACE_COLUMNS = 16, 64  # more candidates, where a trace's steps gather
TYPICAL_SHARE = 0.05  # of the weight beside a trace, so that other traffic is not left with the coarsest buckets
START_ROWS = (0.6, 0.85, 1.1)  # as multiples of the square root of the count
TOKEN_WEIGHTS = (1, 3, 9)  # tried in turn, until tokens are padded no more than by the rival

Skeleton = dict[int, list[int]]
"""The columns that each row must have."""


def bounded_skeleton(phase: Phase, max_padding: float, most: int) -> Skeleton:
    """The buckets that keep padding within the bound. Gives up once there are more than `most`."""
    skeleton: Skeleton = {}
    least_row = 1
    for row in phase.bounded_rows(max_padding):
        last = phase.columns_of(least_row, row)[1]
        below_cap = min(last, phase.cap(row) - 1)
        columns = phase.bounded_columns(row, last, max_padding)
        if sum(column > below_cap for column in columns) > 1:
            lower = phase.bounded_columns(row, below_cap, max_padding) if below_cap >= phase.least_column(row) else []
            columns = [*lower, last]
        skeleton[row], least_row = columns, row + 1
        if (most := most - len(columns)) < 0:
            break
    return skeleton


def fit(
    phase: Phase,
    count: int,
    typical: Sequence[np.ndarray],
    trace: np.ndarray | None,
    rival: Sequence[Bucket],
    skeleton: Skeleton | None,
) -> list[Bucket]:
    """At most `count` buckets that cover the phase, suit the steps and include the skeleton."""
    share = 1.0 if trace is None else TYPICAL_SHARE
    traffic = [(steps, share / len(typical)) for steps in typical] + ([] if trace is None else [(trace, 1 - share)])
    rows, columns = _candidates(phase, trace, skeleton)
    grid = _grid(phase, rows, columns, traffic)
    if skeleton:
        for row, sizes in skeleton.items():
            grid.pinned[rows.searchsorted(row), columns.searchsorted(sizes)] = True
        starts = [grid.pinned]
    else:
        starts = [_start(grid, rows, max(round(factor * count**0.5), 1)) for factor in START_ROWS]
    if phase.whole_rows and not skeleton:
        starts = [_start(grid, rows, max(round(0.7 * count**0.5), 1))]
        grid.pinned = starts[0]
        grid.allowed &= grid.pinned.any(axis=1, keepdims=True)

    judged = typical if trace is None else [trace]
    to_beat = [phase.padding(rival, steps).tokens for steps in judged] if count >= len(rival) > 0 else []
    for weight in TOKEN_WEIGHTS:
        weighted = dataclasses.replace(grid, demand=grid.demand * np.array([weight, 1])[:, None, None])
        chosen = Search(weighted).best(starts, count)
        buckets = sorted({phase.bucket(int(rows[row]), int(columns[column])) for row, column in np.argwhere(chosen)})
        beaten = (phase.padding(buckets, steps).tokens <= most for steps, most in zip(judged, to_beat, strict=False))
        if grid.pinned.any() or all(beaten):  # pinned rows fix the tokens
            break
    return buckets


def _candidates(phase: Phase, trace: np.ndarray | None, skeleton: Skeleton | None) -> tuple[np.ndarray, np.ndarray]:
    step = phase.row_step
    multiples = _thinned(-(-phase.last_row // step), MAX_ROWS)
    columns = [phase.first_column, *_thinned(phase.last_column, MAX_COLUMNS)]
    if trace is not None:
        trace_rows, trace_columns = phase.place(trace)
        multiples += _quantiles(-(-trace_rows // step), np.ones(len(trace)), TRACE_ROWS)
        work = phase.weights(trace)[1] * phase.price(trace_rows, trace_columns)
        columns += _quantiles(trace_columns, work, TRACE_COLUMNS)
    if skeleton:  # a new row could take steps from a closer bucket, and break the bound
        return np.array(list(skeleton)), np.unique(np.concatenate([columns, *skeleton.values()]))
    rows = phase.distinct_rows(sorted({min(multiple * step, phase.last_row) for multiple in multiples}))
    return np.array(rows), np.unique(columns)


def _thinned(last: int, most: int) -> list[int]:
    """1 to `last`: all of them, or `most` whose gaps grow in proportion."""
    sizes = [1]
    while sizes[-1] < last:
        growth = (last / sizes[-1]) ** (1 / max(most - len(sizes), 1))
        sizes.append(min(max(int(sizes[-1] * growth + 0.5), sizes[-1] + 1), last))
    return sizes


def _quantiles(sizes: np.ndarray, weights: np.ndarray, count: int) -> list[int]:
    order = sizes.argsort()
    shares = weights[order].cumsum()
    return sizes[order][shares.searchsorted(np.arange(1, count + 1) / count * shares[-1])].tolist()


def _grid(phase: Phase, rows: np.ndarray, columns: np.ndarray, traffic: Sequence[tuple[np.ndarray, float]]) -> Grid:
    row, column = np.meshgrid(rows, columns, indexing="ij")
    demand = np.zeros((2, row.size))
    for steps, share in traffic:
        step_rows, step_columns = phase.place(steps)
        cells = rows.searchsorted(step_rows) * len(columns) + columns.searchsorted(step_columns)
        demand += [np.bincount(cells, weights * share, row.size) for weights in phase.weights(steps)]
    least_columns = np.append(phase.first_column, columns[:-1] + 1)
    spans = np.array(list(map(phase.columns_of, [1, *(rows[:-1] + 1)], rows)))
    widest = np.array([[phase.columns_of(1, size)[1]] for size in rows])
    return Grid(
        demand=demand.reshape(2, *row.shape),
        price=np.stack([row, phase.price(row, column)]).astype(float),
        needed=(column >= spans[:, :1]) & (least_columns <= spans[:, 1:]),
        allowed=(column >= [[phase.least_column(size)] for size in rows]) & (least_columns <= widest),
        capped=column >= [[phase.cap(size)] for size in rows],
        pinned=np.zeros(row.shape, dtype=bool),
    )


def _start(grid: Grid, rows: np.ndarray, count: int) -> np.ndarray:
    """About `count` rows, closer at the small end, each with the one bucket that covers all its steps."""
    targets = rows[-1] * (np.arange(1, count + 1) / count) ** 2
    start = np.zeros_like(grid.needed)
    first = 0
    for row in np.unique(rows.searchsorted(targets)):
        start[row, np.flatnonzero(grid.needed[first : row + 1].any(axis=0))[-1]] = True
        first = row + 1
    return start
