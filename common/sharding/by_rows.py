"""shard="rows": every rank has all tokens and keys, scores an equal share of the work, and gathers the indices."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import torch

from dsa_indexer.backend import Call, Warmup
from dsa_indexer.budget import Budget
from dsa_indexer.cache import Cache
from dsa_indexer.config import IndexerConfig, decode_tokens
from dsa_indexer.families.candidate_blocks import candidate_blocks
from dsa_indexer.intmath import ceil_div
from dsa_indexer.planning.device import refreshable
from dsa_indexer.planning.host import checked_step
from dsa_indexer.planning.plan import DeviceStep, Exchange, HostStep, Plan, Rows
from dsa_indexer.planning.rows import competing_tokens, iota, list_keys, take
from dsa_indexer.sharding.base import Context, HostArguments, Sharded, query_bytes
from dsa_indexer.sharding.substeps import Destination, Piece, Substep, Substeps

EXCHANGE_SHARE = 3 / 8
DECODE_COST = 2  # a decoding row shares its keys with no other, so fetching them dominates
COST_GRANULE = 512  # keys; it divides the hpu back end's spans


@dataclass(frozen=True)
class Rounds(Exchange):
    substeps: tuple[Substep, ...]  # this rank's
    destinations: tuple[Destination, ...]  # of all ranks' results
    lists_keys: bool  # whether some rows are in no round


class RowSharded(Sharded):
    def __init__(self, config: IndexerConfig, budget: Budget, context: Context, min_saved_pairs: int) -> None:
        super().__init__(config, context.make_backend(config, budget.part(1 - EXCHANGE_SHARE)), budget, context.ranks)
        self._min_saved_pairs = min_saved_pairs
        blocks = config.candidate_topk_blocks or 0
        # Results are gathered one at a time, so only the widest counts for each rank.
        row_bytes = query_bytes(config) + 8 * config.topk + 4 * blocks + 8 * self.ranks.size * max(config.topk, blocks)
        self._substeps = Substeps(self.inner, config, budget.part(EXCHANGE_SHARE), row_bytes)
        self._costs: dict[int, int] = {}  # of a row, by the keys it sees

    def plan_host(self, owner: str, arguments: HostArguments, prefilling: np.ndarray | None) -> Plan:
        plan = super().plan_host(owner, arguments, prefilling)
        if plan.max_keys <= self.config.topk or DECODE_COST * plan.min_tokens * plan.max_keys < self._min_saved_pairs:
            return plan
        rounds = self._divide(plan, checked_step(self.config, arguments.query_lens, arguments.seq_lens))
        if not rounds:
            return plan
        substeps, destinations = [], []
        for shares in rounds:
            height = self._substeps.height(max(map(self._substeps.rows_of, shares)))
            substeps.append(self._substeps.make(self.inner, plan, shares[self.ranks.rank], height))
            destinations.append(self._substeps.destination(plan, shares, height))
        divided_rows = sum(piece.rows for shares in rounds for pieces in shares for piece in pieces)
        return replace(plan, exchange=Rounds(tuple(substeps), tuple(destinations), divided_rows < plan.padded_tokens))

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
        for first in range(0, tokens, self._substeps.room * ranks.size):
            height = min(self._substeps.room, ceil_div(tokens - first, ranks.size))
            row = self._turns(first, height, plan.visible)
            rows = Rows(
                *(
                    torch.where(row < tokens, take(values, row.clamp(max=tokens - 1)), padding)
                    for values, padding in zip(plan.rows, (-1, 0, -1, 0), strict=True)
                )
            )
            before = query_start_loc.int().clamp(0, tokens) + (ranks.size - 1 - ranks.rank - first)
            starts = (before.clamp(min=0) // ranks.size).clamp(max=height)
            schedule = self.inner.schedule(DeviceStep(starts, height, longest, plan.max_keys))
            parts.append(
                replace(plan, min_tokens=height, max_query_len=longest, rows=rows, schedule=schedule, seen_tokens=None)
            )
        return replace(plan, parts=tuple(parts))

    def run(self, plan: Plan, call: Call, cache: Cache) -> None:
        """Scores are divided as a selection is, since other tiles may round differently."""
        if isinstance(plan.exchange, Rounds):
            self._run_rounds(plan, plan.exchange, call, cache)
        elif not plan.parts:
            self.inner.run(plan, call, cache)
        first = 0
        for part in plan.parts:
            self._run_in_turns(part, first, call, cache)
            first += part.padded_tokens * self.ranks.size

    def scored_pairs(self, plan: Plan) -> int:
        rounds = plan.exchange
        own = plan.parts or ([substep.plan for substep in rounds.substeps] if isinstance(rounds, Rounds) else [plan])
        return sum(map(self.inner.scored_pairs, own))

    def warmup(self, token_totals: list[int]) -> Warmup:
        def attach(plan: Plan, substep: Substep) -> Plan:
            destination = self._substeps.destination(plan, [[]] * self.ranks.size, substep.plan.padded_tokens)
            return replace(plan, exchange=Rounds((substep,), (destination,), True))

        steps, graphs = self.inner.warmup(token_totals)
        moves = self._substeps.warm_moves(self.inner, {step.tokens for step in steps}, attach)
        return Warmup(steps + self._substeps.warm_programs(self.inner, steps, attach) + moves, graphs)

    def _run_rounds(self, plan: Plan, rounds: Rounds, call: Call, cache: Cache) -> None:
        self.platform.end_graph(plan)
        if rounds.lists_keys and (call.scores_out is not None or not call.selects):  # rows within topk need scores too
            self.inner.run(plan, call, cache)
        elif rounds.lists_keys:
            list_keys(plan.visible, call.out)
            if call.candidates_out is not None:
                candidate_blocks(self.config).list_all(plan.visible, call.candidates_out)
            self.platform.end_graph(plan)
        for substep, destination in zip(rounds.substeps, rounds.destinations, strict=True):
            results = self._substeps.run(self.inner, substep, call, cache)
            for out in call.outputs:
                self._substeps.deliver(plan, destination, self.ranks.gather(results.pop(0)), out)

    def _run_in_turns(self, part: Plan, first: int, call: Call, cache: Cache) -> None:
        height = part.padded_tokens
        source = self._turns(first, height, call.q).clamp(max=call.q.shape[0] - 1)
        results = self._substeps.run(self.inner, Substep(part, source), call, cache)
        for out in call.outputs:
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
            self._costs[keys] = self.inner.scored_pairs(replace(plan, schedule=self.inner.schedule(alone)))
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
        work = self._padded_costs(plan, visible[rows]) * factors if self._substeps.pads else pairs
        total, midpoints = int(work.sum()), work.cumsum() - work / 2

        def pieces(some: np.ndarray) -> list[Piece]:
            owners, firsts, counts = np.unique(requests[some], return_index=True, return_counts=True)
            fields = owners, some[firsts], counts, seen[some[firsts + counts - 1]], decoding[owners]
            return list(itertools.starmap(Piece, zip(*(field.tolist() for field in fields), strict=True)))

        count = ceil_div(len(rows), size * self._substeps.room)
        while True:
            cuts = midpoints.searchsorted(np.arange(1, count * size) * (total / (count * size)))
            shares = [pieces(some) for some in np.split(rows, cuts)]
            tallest = max(map(self._substeps.rows_of, shares))
            if tallest <= self._substeps.room:
                rounds = (shares[first : first + size] for first in range(0, len(shares), size))
                return [each for each in rounds if any(each)]
            count = max(count + 1, count * tallest // self._substeps.room)
