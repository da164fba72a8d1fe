"""Chooses cells of a grid as buckets, by local search, so that the steps which land on them cost least.

Rows are the dimension that the server's lookup tries first. A step lands in the first row, from its own on, that has
a bucket at or beyond its column, and there on the nearest. Prefix sums price every possible new bucket at once.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

UNCOVERED_COST = 1e6
LEAST_GAIN = 1e-6
MAX_SWEEPS = 4
MAX_MOVES = 1200  # bounds the time for large sets, which have little left to gain
ROW_SHIFTS = (-1, 1, -2, 2)


@dataclass
class Grid:
    """Each array is `[rows, columns]`; `price` has one such layer for each term of the cost."""

    price: np.ndarray  # what a unit of weight pays for landing on a cell
    needed: np.ndarray  # cells that hold a possible step, which must land somewhere
    allowed: np.ndarray  # cells that may be buckets
    capped: np.ndarray  # cells at or beyond warmup's cap: it reaches only one bucket among a row's
    pinned: np.ndarray  # buckets that stay


class Search:
    def __init__(self, grid: Grid, demand: np.ndarray) -> None:
        """`demand` is shaped like the prices, and holds the weight of the steps in each cell."""
        self._grid = grid
        self._height, self._width = grid.needed.shape
        self._rows, self._columns = np.indices(grid.needed.shape)
        # Coverage is one more term, which only steps that land nowhere pay. They read an extra row of prices.
        self._demand = np.concatenate([demand, grid.needed[None]])
        self._price = np.concatenate([grid.price, np.zeros_like(grid.price[:1])])
        nowhere = np.append(grid.price.max(axis=(1, 2)), UNCOVERED_COST)
        self._landing_price = np.column_stack([self._price.reshape(len(nowhere), -1), nowhere])
        self._demand_through = self._demand.cumsum(axis=1)
        self._demand_before = np.pad(self._demand_through, ((0, 0), (1, 0), (0, 0))).reshape(len(nowhere), -1)

    def best(self, starts: Iterable[np.ndarray], count: int) -> np.ndarray:
        """At most `count` buckets, as a mask. Each start must cover every needed cell within that count."""
        chosen = min((self._shift_rows(self._fill(start.copy(), count)) for start in starts), key=self.cost)
        for _ in range(min(MAX_SWEEPS, MAX_MOVES // int(chosen.sum()))):
            before = self.cost(chosen)
            chosen = self._fill(self._shift_rows(self._move_buckets(chosen)), count)
            if self.cost(chosen) > before - LEAST_GAIN:
                break
        return chosen

    def cost(self, chosen: np.ndarray) -> float:
        landing = self._landing(chosen)
        if (landing[self._grid.needed] == chosen.size).any():
            return np.inf
        return float((self._demand * self._landing_price.take(landing, axis=1)).sum())

    def _fill(self, chosen: np.ndarray, count: int) -> np.ndarray:
        for _ in range(count - int(chosen.sum())):
            gains = self._gains(chosen)
            if gains.max() < LEAST_GAIN:
                break
            chosen.flat[gains.argmax()] = True
        return chosen

    def _move_buckets(self, chosen: np.ndarray) -> np.ndarray:
        """Takes out each bucket in turn, and puts it back wherever it gains most."""
        for cell in np.flatnonzero(chosen & ~self._grid.pinned):
            trial = chosen.copy()
            trial.flat[cell] = False
            gains = self._gains(trial)
            if gains.max() > gains.flat[cell] + LEAST_GAIN:
                trial.flat[gains.argmax()] = True
                if np.isfinite(self.cost(trial)):
                    chosen = trial
        return chosen

    def _shift_rows(self, chosen: np.ndarray) -> np.ndarray:
        """Moves whole rows, which no move of a single bucket can begin."""
        cost = self.cost(chosen)
        for row in np.flatnonzero(chosen.any(axis=1) & ~self._grid.pinned.any(axis=1)).tolist():
            for shift in ROW_SHIFTS:
                while 0 <= row + shift < self._height and self._may_hold(chosen, row + shift, chosen[row]):
                    trial = chosen.copy()
                    trial[row + shift], trial[row] = chosen[row], False
                    trial_cost = self.cost(trial)
                    if trial_cost > cost - LEAST_GAIN:
                        break
                    chosen, cost, row = trial, trial_cost, row + shift
        return chosen

    def _may_hold(self, chosen: np.ndarray, row: int, buckets: np.ndarray) -> bool:
        grid = self._grid
        return not chosen[row].any() and grid.allowed[row, buckets].all() and grid.capped[row, buckets].sum() <= 1

    def _landing(self, chosen: np.ndarray) -> np.ndarray:
        """The flat index of the bucket that each cell lands on, or the grid's size."""
        index = np.where(chosen, self._rows * self._width + self._columns, chosen.size)[::-1, ::-1]
        return np.minimum.accumulate(np.minimum.accumulate(index, axis=1), axis=0)[::-1, ::-1]

    def _gains(self, chosen: np.ndarray) -> np.ndarray:
        """What one more bucket would save, for each cell."""
        landing = self._landing(chosen)
        # The demand that reaches a cell: its column's, since the last row above that stops it.
        stops = np.where(landing // self._width == self._rows, self._rows + 1, 0)
        first_row = np.zeros_like(stops)
        np.maximum.accumulate(stops[:-1], axis=0, out=first_row[1:])
        arriving = self._demand_through - self._demand_before.take(first_row * self._width + self._columns, axis=1)
        paid = (arriving * self._landing_price.take(landing, axis=1)).sum(axis=0)
        # A new bucket takes whatever arrives between it and the bucket before it in its row.
        sums = np.zeros((len(arriving), self._height, self._width + 1))
        np.cumsum([paid, *arriving[:-1]], axis=2, out=sums[..., 1:])
        first_column = np.maximum.accumulate(np.where(chosen, self._columns + 1, 0), axis=1)
        taken = sums[..., 1:] - sums.reshape(len(sums), -1).take(self._rows * (self._width + 1) + first_column, axis=1)
        gains = taken[0] - (taken[1:] * self._grid.price).sum(axis=0)
        barred = self._grid.capped & (chosen & self._grid.capped).any(axis=1, keepdims=True)
        return np.where(self._grid.allowed & ~chosen & ~barred, gains, -np.inf)
