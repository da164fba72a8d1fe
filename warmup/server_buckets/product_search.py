"""Chooses buckets that pair every chosen row with every chosen column, as data-parallel prompts need.

The ranks pad each dimension to the largest that any of them has, so one's query may meet another's context.
"""

from collections.abc import Iterable

import numpy as np

from dsa_indexer.warmup.server_buckets.search import Grid

SWEEPS = 3


class ProductSearch:
    def __init__(self, grid: Grid, demand: np.ndarray) -> None:
        self._price, self._demand = grid.price, demand
        self._usable_rows = np.ones(len(grid.capped), dtype=bool)
        # Warmup reaches one bucket of a row at or beyond its cap, and that must be the last column.
        self._usable_columns = ~grid.capped.max(axis=0)
        self._usable_columns[-1] = True

    def best(self, starts: Iterable[np.ndarray], count: int) -> np.ndarray:
        """At most `count` buckets, as a mask. It tries the rows of each start."""
        return min((self._improved(start.max(axis=1), count) for start in starts), key=self._cost)

    def _improved(self, rows: np.ndarray, count: int) -> np.ndarray:
        """Given the lines in one direction, the best in the other can be found exactly."""
        across = self._price.swapaxes(1, 2), self._demand.swapaxes(1, 2)
        for _ in range(SWEEPS):
            columns = _best_lines(*across, rows, self._usable_columns, count // int(rows.sum()))
            rows = _best_lines(self._price, self._demand, columns, self._usable_rows, count // int(columns.sum()))
        return np.outer(rows, columns)

    def _cost(self, chosen: np.ndarray) -> float:
        rows, columns = _landing(chosen.max(axis=1)), _landing(chosen.max(axis=0))
        return float((self._demand * self._price[:, rows][:, :, columns]).sum())


def _best_lines(price: np.ndarray, demand: np.ndarray, others: np.ndarray, usable: np.ndarray, most: int) -> np.ndarray:
    """At most `most` rows, the last among them, that cost least beside the columns `others`."""
    size = len(usable)
    before = np.pad(demand.cumsum(axis=1), ((0, 0), (1, 0), (0, 0)))
    paid = np.einsum("tac,tbc->ab", before, price[:, :, _landing(others)])  # by the rows before a, at the price of b
    span = paid[1:].diagonal() - paid[:-1]  # by the rows from a to b
    span[np.tri(size, k=-1, dtype=bool) | ~usable] = np.inf
    totals, firsts = np.append(0, np.full(size, np.inf)), []
    for _ in range(min(most, size)):
        options = totals[:-1, None] + span
        firsts.append(options.argmin(axis=0))
        totals[1:] = options.min(axis=0)
    chosen, last = np.zeros(size, dtype=bool), size - 1
    while last >= 0:
        chosen[last] = True
        last = firsts.pop()[last] - 1
    return chosen


def _landing(lines: np.ndarray) -> np.ndarray:
    """For each line, the first chosen one at or beyond it."""
    chosen = np.flatnonzero(lines)
    return chosen[chosen.searchsorted(np.arange(len(lines)))]
