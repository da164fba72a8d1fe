"""shard="keys": every rank has all tokens and its turns of the keys. Each selects among its own; a merge follows."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import torch

from dsa_indexer.backend import Call, Warmup, WarmupStep
from dsa_indexer.budget import Budget
from dsa_indexer.cache import Cache
from dsa_indexer.config import IndexerConfig, decode_tokens, derived
from dsa_indexer.planning.device import refreshable
from dsa_indexer.planning.host import checked_step
from dsa_indexer.planning.plan import DeviceStep, Exchange, HostStep, Plan, Rows, Schedule, Step
from dsa_indexer.planning.rows import iota, list_keys, visible_keys
from dsa_indexer.sharding import merge
from dsa_indexer.sharding.base import Context, HostArguments, Sharded, query_bytes, sharded_purpose
from dsa_indexer.sharding.key_shard import KeyShard
from dsa_indexer.sharding.substeps import Piece, Substep, Substeps, Task

MERGE_SHARE = SCORES_SHARE = 1 / 4
EXCHANGE_SHARE = MERGE_SHARE + SCORES_SHARE


@dataclass(frozen=True)
class Tasks(Exchange):
    """A step whose selected scores would not fit the budget all at once."""

    tasks: tuple[Task, ...]


class Unmerged(Exchange):
    """A warmup step of the inner back end, whose merge another step warms."""


class KeySharded(Sharded):
    def __init__(self, config: IndexerConfig, budget: Budget, context: Context, interleave: int) -> None:
        size = context.ranks.size
        # To the back end a shard is a cache compressed `size` times more. The first rank's turn puts it a little ahead.
        self._lead = interleave * (size - 1)
        ratio = config.compress_ratio * size
        local = derived(
            config,
            compress_ratio=ratio,
            block_size=config.block_size * size,
            max_model_len=max(config.max_model_len + self._lead, (config.topk + 1) * ratio),
        )
        super().__init__(config, context.make_backend(local, budget.part(1 - EXCHANGE_SHARE)), budget, context.ranks)
        self.key_shard = KeyShard(size, context.ranks.rank, interleave)
        self._keys = self.key_shard.in_keys(config)
        purpose, for_scores = sharded_purpose(self.traits.name), budget.part(SCORES_SHARE)
        self._merged_at_once = budget.part(MERGE_SHARE).how_many_fit(purpose, merge.merge_bytes(config.topk, size))
        self._substeps = Substeps(self, config, for_scores, query_bytes(config) + 12 * config.topk)
        self._most_rows = for_scores.how_many_fit(purpose, 4 * config.topk)

    def schedule(self, step: Step) -> Schedule:
        if isinstance(step, HostStep):
            return self.inner.schedule(step._replace(seq_lens=np.where(step.seq_lens, step.seq_lens + self._lead, 0)))
        if isinstance(step, DeviceStep):
            return self.inner.schedule(step._replace(max_keys=self._keys.most(step.max_keys)))
        raise ValueError("plan_from_blocks cannot serve sharded keys, as a block list gives no whole lengths")

    def plan_host(self, owner: str, arguments: HostArguments, prefilling: np.ndarray | None) -> Plan:
        plan = super().plan_host(owner, arguments, prefilling)
        if plan.padded_tokens <= self._most_rows:
            return plan
        step = checked_step(self.config, arguments.query_lens, arguments.seq_lens)
        pieces = [
            Piece(request, first, rows, seen, rows <= decode_tokens(self.config))
            for request, (first, rows, seen) in enumerate(zip(*(values.tolist() for values in step), strict=True))
            if rows and seen
        ]
        return replace(plan, exchange=Tasks(self._substeps.tasks(self, plan, pieces)))

    @refreshable
    def divide_device_plan(self, plan: Plan, query_start_loc: torch.Tensor) -> Plan:
        tokens, parts = plan.padded_tokens, []
        for first in range(0, tokens, self._most_rows) if tokens > self._most_rows else ():
            rows = slice(first, min(first + self._most_rows, tokens))
            height = rows.stop - first
            starts = (query_start_loc.int().clamp(0, tokens) - first).clamp(0, height)
            assert plan.seen_tokens is not None
            part = replace(
                plan,
                min_tokens=height,
                rows=Rows(*(values[rows].clone() for values in plan.rows)),
                seen_tokens=plan.seen_tokens[rows].clone(),
                schedule=self.schedule(DeviceStep(starts, height, plan.max_query_len, plan.max_keys)),
            )
            parts.append(part)
        return replace(plan, parts=tuple(parts))

    def run(self, plan: Plan, call: Call, cache: Cache) -> None:
        """Scores are divided as a selection is, since other tiles may round differently."""
        if call.selects and plan.max_keys <= self.config.topk and call.scores_out is None:
            self.platform.end_graph(plan)
            list_keys(self._visible_in_all(plan), call.out)
            self.platform.end_graph(plan)
        elif isinstance(plan.exchange, Tasks):
            if call.selects:
                self._substeps.blank(plan, call)
            self._substeps.run_tasks(self, plan, plan.exchange.tasks, call, cache)
        elif plan.parts:
            for part, rows in self._parts(plan):
                self.run(part, call.part(rows), cache)
        elif call.selects:
            self._select_and_merge(plan, call, cache)
        else:
            self._gather_scores(plan, call, cache)

    def to_slots(self, plan: Plan, indices: torch.Tensor, block_stride: int, out: torch.Tensor) -> None:
        self.platform.end_graph(plan)
        positions = indices.clamp(min=0)
        own = (indices >= 0) & (self._keys.owner(positions) == self.ranks.rank)
        self.inner.to_slots(plan, torch.where(own, self._keys.to_local(positions), -1), block_stride, out)

    def warmup(self, token_totals: list[int]) -> Warmup:
        def as_long(exchange: Exchange | None, plan: Plan) -> Plan:
            return replace(plan, max_keys=self.config.topk + 1, exchange=exchange)

        def attach(plan: Plan, substep: Substep) -> Plan:
            substep = substep._replace(plan=as_long(substep.plan.exchange, substep.plan))
            return as_long(Tasks((self._substeps.idle_task(plan, substep),)), plan)

        own, graphs = self.inner.warmup(token_totals)
        totals = {step.tokens for step in own}
        tall = {total for total in totals if total > self._most_rows}
        steps = [step.then(functools.partial(as_long, Unmerged())) for step in own if step.tokens not in tall]
        steps += [WarmupStep(total, functools.partial(as_long, None), False) for total in sorted(totals - tall)]
        if tall:
            steps += self._substeps.warm_programs(self, steps, attach) + self._substeps.warm_moves(self, tall, attach)
        return Warmup(steps + [WarmupStep(total, lambda plan: plan, total in tall) for total in sorted(totals)], graphs)

    def _parts(self, plan: Plan) -> list[tuple[Plan, slice]]:
        size = self._most_rows
        return [(part, slice(number * size, (number + 1) * size)) for number, part in enumerate(plan.parts)]

    def _visible_in_all(self, plan: Plan, rows: slice = slice(None)) -> torch.Tensor:
        assert plan.seen_tokens is not None
        return visible_keys(self.config, KeyShard(), plan.seen_tokens[rows])

    def _select_and_merge(self, plan: Plan, call: Call, cache: Cache) -> None:
        out, scores = call.out, call.scores_out
        if scores is None:
            scores = torch.empty(out.shape, dtype=torch.float32, device=out.device)
        self.inner.select(plan, call.q, call.weights, cache, out, scores)
        if not isinstance(plan.exchange, Unmerged):
            # The rounds follow the plan, not the tensors, so that every rank's collectives have the same shapes.
            for first in range(0, plan.padded_tokens, self._merged_at_once):
                self._merge(plan, slice(first, min(first + self._merged_at_once, plan.padded_tokens)), out, scores)
                self.platform.end_graph(plan)

    def _gather_scores(self, plan: Plan, call: Call, cache: Cache) -> None:
        out, keys = call.out, self._keys
        rows_given, width = out.shape[0], keys.most(out.shape[1])
        local = torch.full((plan.padded_tokens, width), -torch.inf, dtype=out.dtype, device=self.device)
        self.inner.scores(plan, call.q, call.weights, cache, local[:rows_given])
        by_rank = self.ranks.gather(local).unflatten(0, (self.ranks.size, -1)).transpose(0, 1).flatten(1)
        position = iota(out.shape[1], out)
        out.copy_(by_rank[:rows_given].index_select(1, keys.owner(position) * width + keys.to_local(position)))

    def _merge(self, plan: Plan, rows: slice, out: torch.Tensor, scores: torch.Tensor) -> None:
        """Replaces these rows' local positions and their scores by the best of all ranks."""
        source = (iota(rows.stop - rows.start, out) + rows.start).clamp(max=out.shape[0] - 1)
        local = out.index_select(0, source).masked_fill_(plan.request_ids[rows, None] < 0, -1)
        positions = torch.where(local >= 0, self._keys.to_global(local.clamp(min=0)), -1)
        gathered = self.ranks.gather(merge.candidates(scores.index_select(0, source), positions))
        best = merge.best_of(gathered, self._visible_in_all(plan, rows) <= self.config.topk)
        for target, values in zip((out[rows], scores[rows]), best, strict=True):
            target.copy_(values[: target.shape[0]])
