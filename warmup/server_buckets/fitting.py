"""Lays a phase's steps on a grid of candidate buckets, and searches it."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from dsa_indexer.warmup.server_buckets.bucket_set import Bucket
from dsa_indexer.warmup.server_buckets.phases import Phase
from dsa_indexer.warmup.server_buckets.product_search import ProductSearch
from dsa_indexer.warmup.server_buckets.search import Grid, Search

MAX_ROWS, MAX_COLUMNS = 64, 224
TRACE_ROWS, TRACE_COLUMNS = 16, 64  # more candidates, where a trace's steps gather
TYPICAL_SHARE = 0.05  # of the weight beside a trace, so that other traffic is not left with the coarsest buckets
START_ROWS = (0.6, 0.85, 1.1)  # as multiples of the square root of the count
ROUNDS, BOOST = 4, 1.5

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


def listed(phase: Phase, skeleton: Skeleton | None) -> list[Bucket]:
    """The skeleton's buckets, or else the one that covers everything."""
    skeleton = skeleton or {phase.last_row: [phase.last_column]}
    return [phase.bucket(row, column) for row, columns in skeleton.items() for column in columns]


def fit(
    phase: Phase,
    count: int,
    typical: Sequence[np.ndarray],
    trace: np.ndarray | None,
    rival: Sequence[Bucket],
    skeleton: Skeleton | None,
) -> list[Bucket]:
    """At most `count` buckets that cover the phase, suit the steps and include the skeleton."""
    rows, columns = _candidates(phase, trace, skeleton)
    grid = _grid(phase, rows, columns)
    starts = _starts(phase, grid, rows, columns, count, skeleton)
    services, weights = weigh_services(typical, trace, phase.importance)
    demands = np.array([_demand(phase, rows, columns, steps) for steps in services])

    # Whichever cost of whichever service is padded more than by the rival weighs more in the next round.
    judged = typical if trace is None else [trace]
    to_beat = np.array([phase.padding(rival, steps) for steps in judged])
    search = ProductSearch if phase.same_columns and not skeleton else Search
    attempts = []
    for _ in range(ROUNDS if 0 < len(rival) <= count and not skeleton else 1):
        chosen = search(grid, np.einsum("st,strc->trc", weights, demands)).best(starts, count)
        buckets = sorted({phase.bucket(int(rows[row]), int(columns[column])) for row, column in np.argwhere(chosen)})
        paddings = np.array([phase.padding(buckets, steps) for steps in judged])
        behind = paddings > to_beat
        attempts.append(((paddings - to_beat)[behind].sum(), buckets))
        if not behind.any():
            break
        weights[: len(judged)][behind] *= BOOST
        starts = [chosen, *starts[-1:]]
    return min(attempts)[1]


def weigh_services(
    typical: Sequence[np.ndarray], trace: np.ndarray | None, importance: Callable[[np.ndarray], ArrayLike]
) -> tuple[list[np.ndarray], np.ndarray]:
    """Each service's steps, the trace's first, and its weight."""
    services = [*typical] if trace is None else [trace, *typical]
    weights = np.array([importance(steps) for steps in services]) / len(typical)
    if trace is not None:
        weights *= TYPICAL_SHARE
        weights[0] = 1 - TYPICAL_SHARE
    return services, weights


def _candidates(phase: Phase, trace: np.ndarray | None, skeleton: Skeleton | None) -> tuple[np.ndarray, np.ndarray]:
    step = phase.row_step
    multiples = thinned(-(-phase.last_row // step), MAX_ROWS)
    columns = [phase.first_column, *thinned(phase.last_column, MAX_COLUMNS)]
    if trace is not None:
        trace_rows, trace_columns = phase.place(trace)
        multiples += quantiles(-(-trace_rows // step), np.ones(len(trace)), TRACE_ROWS)
        work = phase.weights(trace)[1] * phase.price(trace_rows, trace_columns)
        columns += quantiles(trace_columns, work, TRACE_COLUMNS)
    if skeleton:  # a new row could take steps from a closer bucket, and break the bound
        return np.array(list(skeleton)), np.unique(np.concatenate([columns, *skeleton.values()]))
    rows = phase.distinct_rows(sorted({min(multiple * step, phase.last_row) for multiple in multiples}))
    return np.array(rows), np.unique(columns)


def thinned(last: int, most: int) -> list[int]:
    """1 to `last`: all of them, or `most` whose gaps grow in proportion."""
    sizes = [1]
    while sizes[-1] < last:
        growth = (last / sizes[-1]) ** (1 / max(most - len(sizes), 1))
        sizes.append(min(max(int(sizes[-1] * growth + 0.5), sizes[-1] + 1), last))
    return sizes


def quantiles(sizes: np.ndarray, weights: np.ndarray, count: int) -> list[int]:
    order = sizes.argsort()
    shares = weights[order].cumsum()
    return sizes[order][shares.searchsorted(np.arange(1, count + 1) / count * shares[-1])].tolist()


def _demand(phase: Phase, rows: np.ndarray, columns: np.ndarray, steps: np.ndarray) -> np.ndarray:
    step_rows, step_columns = phase.place(steps)
    cells = rows.searchsorted(step_rows) * len(columns) + columns.searchsorted(step_columns)
    layers = [np.bincount(cells, weights, len(rows) * len(columns)) for weights in phase.weights(steps)]
    return np.reshape(layers, (2, len(rows), len(columns)))


def _grid(phase: Phase, rows: np.ndarray, columns: np.ndarray) -> Grid:
    row, column = np.meshgrid(rows, columns, indexing="ij")
    least_columns = np.append(phase.first_column, columns[:-1] + 1)
    spans = np.array(list(map(phase.columns_of, [1, *(rows[:-1] + 1)], rows)))
    widest = np.array([[phase.columns_of(1, size)[1]] for size in rows])
    allowed = (column >= [[phase.least_column(size)] for size in rows]) & (least_columns <= widest)
    capped = column >= [[phase.cap(size)] for size in rows]
    return Grid(
        price=np.stack([row, phase.price(row, column)]).astype(float),
        needed=(column >= spans[:, :1]) & (least_columns <= spans[:, 1:]),
        allowed=allowed,
        capped=capped,
        pinned=np.zeros(row.shape, dtype=bool),
    )


def _starts(
    phase: Phase, grid: Grid, rows: np.ndarray, columns: np.ndarray, count: int, skeleton: Skeleton | None
) -> list[np.ndarray]:
    """Where the search begins. Buckets that must stay are pinned in `grid`, and then no other row may be used."""
    if skeleton:
        for row, sizes in skeleton.items():
            grid.pinned[rows.searchsorted(row), columns.searchsorted(sizes)] = True
        grid.allowed &= grid.pinned.cumsum(axis=1) > 0  # the bound starts from the smallest bucket
        return [grid.pinned]
    starts = [_start(grid, rows, min(round(factor * count**0.5), count)) for factor in START_ROWS]
    # A data-parallel rank looks for its blocks in the row of the largest batch, so no row may end early.
    if phase.same_columns or not (phase.whole_rows or phase.limits.data_parallel):
        return starts
    grid.pinned |= starts[1]
    grid.allowed &= grid.pinned.any(axis=1, keepdims=True)
    return [grid.pinned]


def _start(grid: Grid, rows: np.ndarray, count: int) -> np.ndarray:
    """About `count` rows, closer at the small end, each with the one bucket that covers all its steps."""
    targets = rows[-1] * (np.arange(1, count + 1) / count) ** 2
    start = np.zeros_like(grid.needed)
    first = 0
    for row in np.unique(rows.searchsorted(targets)):
        start[row, np.flatnonzero(grid.needed[first : row + 1].any(axis=0))[-1]] = True
        first = row + 1
    return start
