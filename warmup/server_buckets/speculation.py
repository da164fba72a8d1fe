"""Fits decode buckets under speculation, where the server adds up to two multiples of each bucket in the file.

The multiples count towards the cap, and steps land on them. So sizes come from ladders on which they mostly coincide,
and a bucket is valued by all that it brings. Steps without drafts and with full drafts weigh the same.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from dsa_indexer.warmup.server_buckets import drafts, fitting, padding
from dsa_indexer.warmup.server_buckets.bucket_set import Bucket
from dsa_indexer.warmup.server_buckets.fitting import Skeleton
from dsa_indexer.warmup.server_buckets.phases import BATCH_IMPORTANCE, Decodes
from dsa_indexer.warmup.server_buckets.upstream import server

RUNGS_AN_OCTAVE = (1.5, 2, 3, 4, 8)
RUNG_SLACK = 0.15  # in gaps: how far the multiple of a rounded rung may drift before it is rounded anew
TRACE_RUNGS = 24  # more where a trace's steps gather, for each rung an octave
ROW_PRICES = np.geomspace(0.125, 32, 17)  # the batch padding that a row must save, times the count of buckets
SHORTFALL_WEIGHT = 10  # of padding beyond the rival's, against padding as such
FINALISTS, MAX_MOVES = 4, 400
JUDGED_STEPS = 2048  # of each service
LEAST_GAIN = 1e-9


def fit(
    decodes: Decodes,
    count: int,
    typical: Sequence[np.ndarray],
    trace: np.ndarray | None,
    rival: Sequence[Bucket],
    skeleton: Skeleton | None,
) -> list[Bucket]:
    """Buckets as `fitting.fit` gives them, of which the server makes at most `count`. `rival` is as in a file."""
    limits = decodes.limits
    steps, weights = _weighed_steps(decodes, typical, trace)
    judged = [each[:JUDGED_STEPS] for each in typical] if trace is None else [trace]
    to_beat = np.mean([padding.draft_paddings(rival, each, limits) for each in judged], axis=0)

    def cost(filling: "_Filling") -> float:
        listed = drafts.with_products(filling.buckets(), limits)
        own = np.mean([padding.draft_paddings(listed, each, limits) for each in judged], axis=0)
        return float((own * (BATCH_IMPORTANCE, 1) + SHORTFALL_WEIGHT * np.maximum(own - to_beat, 0)).sum())

    if skeleton:
        starts = [skeleton]
    else:
        choices = {_rows(decodes, steps[:, 0], weights[0], price / count) for price in ROW_PRICES}
        for rows in ([], [row for row, _, _ in rival if row < decodes.last_row]):
            choices.add(tuple(drafts.closed_rows([*rows, decodes.last_row], limits)))
        starts = [{row: [decodes.last_column] for row in rows} for rows in sorted(choices)]
    ladders = [_ladder(decodes, rungs, trace) for rungs in RUNGS_AN_OCTAVE]
    attempts = [
        _Filling(decodes, fixed, ladder, steps, weights[1], bool(skeleton), count)
        for fixed in (fitting.listed(decodes, start) for start in starts)
        if len(drafts.served(fixed, limits)) <= count
        for ladder in ladders
    ]
    finalists = sorted(attempts, key=cost)[:FINALISTS]
    for each in finalists:
        each.improve()
    return min(finalists, key=cost).buckets()


def _weighed_steps(
    decodes: Decodes, typical: Sequence[np.ndarray], trace: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    services, shares = fitting.weigh_services(typical, trace, lambda _: 1)
    # Half by each step's own share of padding, for light loads, and half by the service's total, which is reported.
    blends = [(decodes.weights(each) + 1 / each.sum(axis=0)[:, None]) / 2 for each in services]
    weights = [share * blend for share, blend in zip(shares, blends, strict=True)]
    return np.concatenate(services), np.concatenate(weights, axis=1)


def _rows(decodes: Decodes, batches: np.ndarray, weights: np.ndarray, price: float) -> tuple[int, ...]:
    """The file's batch sizes, by local search: each row that the server would have must save `price` in padding."""
    limits, last = decodes.limits, decodes.last_row
    through = np.bincount(batches, weights, last + 1).cumsum()
    tokens = 1 + limits.speculative_tokens

    def cost(chosen: frozenset[int]) -> float:
        own = drafts.closed_rows(chosen | {last}, limits)
        served = sorted({*own, *(row * tokens for row in own)})
        padded = sum(np.diff(through[np.minimum(rows, last)], prepend=0) @ rows for rows in (own, served))
        return float(padded / 2 + price * len(served))

    sizes = fitting.thinned(last, fitting.MAX_ROWS)[:-1]
    chosen: frozenset[int] = frozenset()
    while True:
        toggled = [chosen ^ {size} for size in sizes]
        shifted = [chosen ^ set(pair) for pair in itertools.pairwise(sizes) if len(chosen.intersection(pair)) == 1]
        best = min([chosen, *toggled, *shifted], key=cost)
        if cost(best) > cost(chosen) - LEAST_GAIN:
            return tuple(drafts.closed_rows(chosen | {last}, limits))
        chosen = best


def _ladder(decodes: Decodes, rungs_an_octave: float, trace: np.ndarray | None) -> np.ndarray:
    """Counts of blocks that hold, with each one, its multiple for a full draft."""
    tokens = 1 + decodes.limits.speculative_tokens
    period = max(round(rungs_an_octave * math.log2(tokens)), 1)
    rungs: list[int] = []
    for place in range(math.ceil(math.log(decodes.last_column, tokens) * period) + 1):
        ideal = tokens ** (place / period)
        multiple = rungs[place - period] * tokens if place >= period else 0
        rungs.append(multiple if abs(multiple / ideal - 1) < RUNG_SLACK / rungs_an_octave else round(ideal))
    if trace is not None:
        rungs += fitting.quantiles(trace[:, 1], np.ones(len(trace)), round(TRACE_RUNGS * rungs_an_octave))
    return np.unique(rungs)


class _Filling:
    """Adds buckets to rows that already cover every step, so that the rows on which steps land are settled."""

    def __init__(
        self,
        decodes: Decodes,
        fixed: list[Bucket],
        ladder: np.ndarray,
        steps: np.ndarray,
        weights: np.ndarray,
        is_bounded: bool,
        count: int,
    ) -> None:
        limits, tokens = decodes.limits, 1 + decodes.limits.speculative_tokens
        served = np.array(drafts.served(fixed, limits))
        own_rows = np.unique([row for row, _, _ in fixed])
        rows = np.union1d(own_rows, own_rows * tokens)
        in_rows = np.isin(served[:, 0], rows)  # the others serve partial drafts, and gain no buckets
        served, self._count = served[in_rows], count - np.count_nonzero(~in_rows)
        columns = np.unique([*ladder, *ladder * tokens, *served[:, 2]])

        def cells(batch: np.ndarray, blocks: np.ndarray) -> np.ndarray:
            return rows.searchsorted(batch) * len(columns) + columns.searchsorted(blocks)

        self._fixed, self._columns = fixed, server.blocks_run(limits, columns)
        self._holders = np.bincount(cells(served[:, 0], served[:, 2]), minlength=len(rows) * len(columns))
        """For each cell, how many reasons the server has to warm it."""

        least = {row: blocks if is_bounded else row for row, _, blocks in sorted(fixed, reverse=True)}
        self._candidates = np.array(
            [
                (row, blocks)
                for row in sorted(least)
                for blocks in ladder.tolist()
                if least[row] <= blocks < min(decodes.columns_of(row, row)[1], decodes.cap(row))
            ],
            dtype=np.int64,
        ).reshape(-1, 2)
        batch, blocks = self._candidates.T
        wider = cells(batch * tokens, blocks * tokens)
        self._brings = np.stack(
            [cells(batch, blocks), wider, np.where(batch * tokens <= blocks, cells(batch * tokens, blocks), wider)]
        )
        self._is_distinct = np.stack([batch > 0, batch > 0, batch * tokens <= blocks])

        batch, blocks = steps.T
        growth = drafts.block_growth(limits, tokens)
        drafted = cells(own_rows[own_rows.searchsorted(batch)] * tokens, blocks * growth)
        landed = np.append(cells(batch, blocks), drafted)
        demand = np.bincount(landed, np.append(weights, weights / growth), len(self._holders))
        self._demand = demand.reshape(len(rows), -1)
        self._through = self._demand.cumsum(axis=1)
        self._chosen = self._fill()

    def buckets(self) -> list[Bucket]:
        return sorted({*self._fixed, *((row, 1, blocks) for row, blocks in self._candidates[self._chosen].tolist())})

    def improve(self) -> None:
        """Takes out each bucket in turn, and spends what that frees wherever it gains most."""
        for candidate in (self._chosen * 2)[:MAX_MOVES]:
            if candidate in self._chosen:
                holders, before = self._holders.copy(), self._cost()
                self._holders[self._brings[:, candidate]] -= 1
                added = self._fill()
                if self._cost() < before - LEAST_GAIN:
                    self._chosen = [each for each in self._chosen if each != candidate] + added
                else:
                    self._holders = holders

    def _fill(self) -> list[int]:
        added = []
        while self._candidates.size:
            is_new = self._is_distinct & (self._holders[self._brings] == 0)
            gains, sizes = (self._gains()[self._brings] * is_new).sum(axis=0), is_new.sum(axis=0)
            worth = np.where(sizes <= self._count - np.count_nonzero(self._holders), gains / np.maximum(sizes, 1), 0)
            if worth.max() < LEAST_GAIN:
                break
            added.append(int(worth.argmax()))
            self._holders[self._brings[:, added[-1]]] += 1
        return added

    def _landing(self) -> np.ndarray:
        held = np.where(self._holders.reshape(self._demand.shape), self._columns, self._columns[-1])
        return np.minimum.accumulate(held[:, ::-1], axis=1)[:, ::-1]

    def _cost(self) -> float:
        return float((self._demand * self._landing()).sum())

    def _gains(self) -> np.ndarray:
        """What one more bucket would save, for each cell."""
        is_held = self._holders.reshape(self._demand.shape) > 0
        taken = self._through - np.maximum.accumulate(self._through * is_held, axis=1)
        return (taken * (self._landing() - self._columns)).ravel()
