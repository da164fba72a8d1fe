"""shard="rows": every rank has all tokens and keys, scores an equal share of the work, and gathers the indices."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from dsa_indexer.backend import WarmupStep
from dsa_indexer.cache import Cache
from dsa_indexer.config import IndexerConfig, decode_tokens, with_budget_share
from dsa_indexer.intmath import ceil_div
from dsa_indexer.planning.device import refreshable
from dsa_indexer.planning.host import checked_step
from dsa_indexer.planning.plan import DeviceStep, HostStep, Plan, Rows
from dsa_indexer.planning.rows import competing_tokens, iota, take
from dsa_indexer.sharding.base import Context, HostArguments, Sharded, list_keys, query_bytes
from dsa_indexer.sharding.portions import Destination, Outputs, Piece, Portion, Portions, Rehearsal

EXCHANGE_SHARE = 3 / 8
DECODE_COST = 2  # a decoding row shares its keys with no other, so fetching them dominates
COST_GRANULE = 512  # keys; it divides the hpu back end's spans


class Rounds(NamedTuple):
    portions: tuple[Portion, ...]  # this rank's
    destinations: tuple[Destination, ...]  # of all ranks' results
    lists_keys: bool  # whether some rows are in no round


class RowSharded(Sharded):
    def __init__(self, config: IndexerConfig, context: Context, min_saved_pairs: int) -> None:
        super().__init__(config, context.make_backend(with_budget_share(config, 1 - EXCHANGE_SHARE)), context)
        self._min_saved_pairs = min_saved_pairs
        row_bytes = query_bytes(config) + 4 * config.topk * (2 + 2 * self.ranks.size)
        self._portions = Portions(self.inner, config, self.portable, EXCHANGE_SHARE, row_bytes)
        self._costs: dict[int, int] = {}  # of a row, by the keys it sees

    def plan_host(self, owner: str, arguments: HostArguments, prefilling: np.ndarray | None) -> Plan:
        plan = super().plan_host(owner, arguments, prefilling)
        if plan.max_keys <= self.config.topk or DECODE_COST * plan.min_tokens * plan.max_keys < self._min_saved_pairs:
            return plan
        rounds = self._divide(plan, checked_step(self.config, arguments.query_lens, arguments.seq_lens))
        if not rounds:
            return plan
        portions, destinations = [], []
        for shares in rounds:
            height = self._portions.height(max(map(self._portions.rows_of, shares)))
            portions.append(self._portions.make(self.inner, plan, shares[self.ranks.rank], height))
            destinations.append(self._portions.destination(plan, shares, height))
        divided_rows = sum(piece.rows for shares in rounds for pieces in shares for piece in pieces)
        return replace(plan, exchange=Rounds(tuple(portions), tuple(destinations), divided_rows < plan.padded_tokens))

    @refreshable
    def divide_device_plan(self, plan: Plan, query_start_loc: torch.Tensor) -> Plan:
        """The work is unknown here, so ranks take rows in turn: neighbours cost nearly the same."""
        config, ranks, tokens = self.config, self.ranks, plan.padded_tokens
        # A decode graph's bound on lengths says nothing of its work.
        prefills = plan.max_query_len > decode_tokens(config) and plan.max_keys > config.topk
        if not prefills or (tokens - ceil_div(tokens, ranks.size)) * plan.max_keys < max(self._min_saved_pairs, 1):
            return plan
        longest = max(ceil_div(plan.max_query_len, ranks.size), decode_tokens(config) + 1)
        parts = []
        for first in range(0, tokens, self._portions.room * ranks.size):
            height = min(self._portions.room, ceil_div(tokens - first, ranks.size))
            row = self._turns(first, height, plan.visible)
            rows = Rows(
                *(
                    torch.where(row < tokens, take(values, row.clamp(max=tokens - 1)), padding)
                    for values, padding in zip(plan.rows, (-1, 0, -1, 0), strict=True)
                )
            )
            before = query_start_loc.int().clamp(0, tokens) + (ranks.size - 1 - ranks.rank - first)
            starts = (before.clamp(min=0) // ranks.size).clamp(max=height)
            schedule = self.inner.schedule_device(DeviceStep(starts, height, longest, plan.max_keys))
            parts.append(replace(plan, min_tokens=height, max_query_len=longest, rows=rows, schedule=schedule))
        return replace(plan, parts=tuple(parts))

    def select(
        self,
        plan: Plan,
        q: torch.Tensor,
        weights: torch.Tensor,
        cache: Cache,
        out: torch.Tensor,
        scores_out: torch.Tensor | None,
    ) -> None:
        if not plan.parts and plan.exchange is None:
            self.inner.select(plan, q, weights, cache, out, scores_out)
            return
        if plan.exchange is not None:
            self.portable.end_graph(plan)
            if plan.exchange.lists_keys and scores_out is not None:  # rows within topk need scores too
                self.inner.select(plan, q, weights, cache, out, scores_out)
            elif plan.exchange.lists_keys:
                list_keys(plan.visible, out)
                self.portable.end_graph(plan)
        self._run(plan, q, weights, cache, (out,) if scores_out is None else (out, scores_out))

    def scores(self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache, out: torch.Tensor) -> None:
        """Divided as `select` is, since other tiles may round differently."""
        if not plan.parts and (plan.exchange is None or plan.exchange.lists_keys):
            self.inner.scores(plan, q, weights, cache, out)
        self._run(plan, q, weights, cache, (out,))

    def scored_pairs(self, plan: Plan) -> int:
        own = plan.parts or ([portion.plan for portion in plan.exchange.portions] if plan.exchange else [plan])
        return sum(map(self.inner.scored_pairs, own))

    def warmup_steps(self, token_totals: list[int]) -> list[WarmupStep]:
        steps = self.inner.warmup_steps(token_totals)
        return steps + self._portions.rehearsals(steps) + self._portions.moves(steps)

    def warmup_plan(self, plan: Plan, step: WarmupStep) -> Plan:
        if not isinstance(step.variant, Rehearsal):
            return self.inner.warmup_plan(plan, step)
        portion = self._portions.rehearse(self.inner, plan, step.variant)
        destination = self._portions.destination(plan, [[]] * self.ranks.size, step.variant.height)
        return replace(plan, exchange=Rounds((portion,), (destination,), True))

    def _run(self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache, outputs: Outputs) -> None:
        """Fills in the divided rows."""
        first = 0
        for part in plan.parts:
            self._run_in_turns(part, first, q, weights, cache, outputs)
            first += part.padded_tokens * self.ranks.size
        portions, destinations, _ = plan.exchange or ((), (), False)
        for portion, destination in zip(portions, destinations, strict=True):
            results = self._portions.run(self.inner, portion, q, weights, cache, outputs)
            for out in outputs:
                self._portions.deliver(plan, destination, self.ranks.gather(results.pop(0)), out)

    def _run_in_turns(
        self, part: Plan, first: int, q: torch.Tensor, weights: torch.Tensor, cache: Cache, outputs: Outputs
    ) -> None:
        height = part.padded_tokens
        source = self._turns(first, height, q).clamp(max=q.shape[0] - 1)
        results = self._portions.run(self.inner, Portion(part, source), q, weights, cache, outputs)
        for out in outputs:
            target = out[first : first + height * self.ranks.size]
            by_rank = self.ranks.gather(results.pop(0)).unflatten(0, (-1, height))
            target.copy_(by_rank.transpose(0, 1).flatten(0, 1)[: target.shape[0]])
            del by_rank  # before the next is gathered

    def _turns(self, first: int, count: int, like: torch.Tensor) -> torch.Tensor:
        return iota(count, like) * self.ranks.size + (first + self.ranks.rank)

    def _padded_costs(self, plan: Plan, visible: np.ndarray) -> np.ndarray:
        """What the back end computes for each row, going by its schedule for a step of that row alone."""
        lengths, which = np.unique(-(-visible // COST_GRANULE) * COST_GRANULE, return_inverse=True)
        for keys in set(lengths.tolist()) - self._costs.keys():
            alone = HostStep(*np.array([[0], [1], [keys * self.config.compress_ratio]]))
            self._costs[keys] = self.inner.scored_pairs(replace(plan, schedule=self.inner.schedule_host(alone)))
        return np.array([self._costs[keys] for keys in lengths.tolist()])[which]

    def _divide(self, plan: Plan, step: HostStep) -> list[list[list[Piece]]]:
        """Each round's pieces for each rank, of equal work; or none, if that saves too little."""
        config, size = self.config, self.ranks.size
        requests = np.repeat(np.arange(len(step.query_lens)), step.query_lens)
        seen = np.arange(len(requests)) + 1 + (step.seq_lens - step.query_lens - step.first_rows)[requests]
        visible = competing_tokens(config, seen) // config.compress_ratio
        rows = np.flatnonzero(visible > config.topk)
        decoding = step.query_lens <= decode_tokens(config)
        factors = np.where(decoding[requests[rows]], DECODE_COST, 1)
        pairs = visible[rows] * factors
        if not len(rows) or pairs.sum() - max(pairs.sum() // size, pairs.max()) < max(self._min_saved_pairs, 1):
            return []
        work = self._padded_costs(plan, visible[rows]) * factors if self._portions.pads else pairs
        total, midpoints = int(work.sum()), work.cumsum() - work / 2

        def pieces(some: np.ndarray) -> list[Piece]:
            owners, firsts, counts = np.unique(requests[some], return_index=True, return_counts=True)
            fields = owners, some[firsts], counts, seen[some[firsts + counts - 1]], decoding[owners]
            return list(itertools.starmap(Piece, zip(*(field.tolist() for field in fields), strict=True)))

        count = ceil_div(len(rows), size * self._portions.room)
        while True:
            cuts = midpoints.searchsorted(np.arange(1, count * size) * (total / (count * size)))
            shares = [pieces(some) for some in np.split(rows, cuts)]
            tallest = max(map(self._portions.rows_of, shares))
            if tallest <= self._portions.room:
                rounds = (shares[first : first + size] for first in range(0, len(shares), size))
                return [each for each in rounds if any(each)]
            count = max(count + 1, count * tallest // self._portions.room)
