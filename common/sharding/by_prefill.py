"""shard="prefill" and "prefill+keys": each rank holds only its own tokens. New keys are gathered; indices are not."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from dsa_indexer import checks
from dsa_indexer.backend import Backend, Call, Warmup, WarmupStep
from dsa_indexer.budget import Budget
from dsa_indexer.cache import Cache
from dsa_indexer.config import MAX_STEP_TOKENS, IndexerConfig, derived
from dsa_indexer.planning.host import checked_step, plan_from_host, upload_all
from dsa_indexer.planning.plan import Exchange, HostStep, Plan, Rows, Schedule, Step
from dsa_indexer.planning.rows import take
from dsa_indexer.sharding.base import Context, HostArguments, Sharded, query_bytes
from dsa_indexer.sharding.by_keys import KeySharded
from dsa_indexer.sharding.prefill_layout import Layout, lay_out
from dsa_indexer.sharding.substeps import Substep, Substeps, Task
from dsa_indexer.sharding.whole_context import Transfer, WholeContext

SUBSTEP_SHARE = 1 / 8
WHOLE_CONTEXT_SHARE = 7 / 16  # half of the rest, like the merge that it takes turns with


class SplitRequest(NamedTuple):
    """With sharded keys, a prefill that no other rank's tokens repeat: it needs their keys."""

    transfers: tuple[Transfer, ...]
    tasks: tuple[Task, ...]


@dataclass(frozen=True)
class Work(Exchange):
    gathered: Plan | None  # stores all ranks' rows, unless each has every token already
    tasks: tuple[Task, ...]
    split_requests: tuple[SplitRequest, ...] = ()


class PrefillSharded(Sharded):
    """A plan without `Work` is a device plan, whose tokens every rank holds."""

    def __init__(self, config: IndexerConfig, budget: Budget, context: Context, interleave: int | None) -> None:
        """`interleave` is that of sharded keys, if they are."""
        pieces, rest = derived(config, max_num_seqs=2 * config.max_num_seqs), budget.part(1 - SUBSTEP_SHARE)
        inner = (
            context.make_backend(pieces, rest) if interleave is None else KeySharded(pieces, rest, context, interleave)
        )
        super().__init__(config, inner, budget, context.ranks)
        row_bytes = query_bytes(config) + 16 * config.topk + 8 * (config.candidate_topk_blocks or 0)
        self._substeps = Substeps(inner, config, budget.part(SUBSTEP_SHARE), row_bytes)
        self._whole: tuple[Backend, WholeContext] | None = None
        if interleave is not None:
            room = budget.part(WHOLE_CONTEXT_SHARE)
            unsharded = context.make_backend(derived(config, max_num_seqs=2), room)
            self._whole = (
                unsharded,
                WholeContext(config, self.platform, self.ranks, self.key_shard, room, self.traits.name),
            )

    def schedule(self, step: Step) -> Schedule:
        return Schedule() if isinstance(step, HostStep) else self.inner.schedule(step)  # each substep has its own

    def divide_device_plan(self, plan: Plan, query_start_loc: torch.Tensor) -> Plan:
        return self.inner.divide_device_plan(plan, query_start_loc) if isinstance(self.inner, Sharded) else plan

    def plan_host(self, owner: str, arguments: HostArguments, prefilling: np.ndarray | None) -> Plan:
        step = checked_step(self.config, arguments.query_lens, arguments.seq_lens)
        layout = lay_out(self.config, step, prefilling, self.ranks.size, self._whole is not None)
        most = max(map(len, layout.tokens))
        if arguments.num_tokens is None:
            rows = self.traits.padding.tokens(most)
        else:
            rows = checks.integer("num_tokens", arguments.num_tokens, most, MAX_STEP_TOKENS // self.ranks.size)
        whole = plan_from_host(self, owner, *arguments._replace(num_tokens=rows * self.ranks.size))
        self.platform.end_graph(whole)
        plan, gathered = self._own_rows(whole, step, layout, rows)
        pieces = layout.pieces[self.ranks.rank]
        if self._whole is None:
            return replace(plan, exchange=Work(gathered, self._substeps.tasks(self.inner, plan, pieces)))
        backend, context = self._whole
        split = tuple(
            SplitRequest(
                context.transfers(plan, plan.block_table, request, int(step.seq_lens[request])),
                self._substeps.tasks(
                    backend, plan, [piece for piece in pieces if piece.request == request], context.table
                ),
            )
            for request in sorted({piece.request for piece in pieces if not layout.replicated[piece.request]})
        )
        tasks = self._substeps.tasks(self.inner, plan, [piece for piece in pieces if layout.replicated[piece.request]])
        all_replicated = whole.min_tokens and layout.replicated[step.query_lens > 0].all()
        return replace(plan, exchange=Work(None if all_replicated else gathered, tasks, split))

    def store(self, plan: Plan, k: torch.Tensor, cache: Cache) -> None:
        if isinstance(plan.exchange, Work) and plan.exchange.gathered is not None and plan.padded_tokens:
            self.platform.end_graph(plan)
            gathered = self.ranks.gather(torch.nn.functional.pad(k, (0, 0, 0, plan.padded_tokens - k.shape[0])))
            self.inner.store(plan.exchange.gathered, gathered, cache)
        elif k.shape[0]:
            self.inner.store(plan, k, cache)

    def run(self, plan: Plan, call: Call, cache: Cache) -> None:
        work = plan.exchange
        if not isinstance(work, Work):
            self.inner.run(plan, call, cache)
            return
        if call.selects:
            self._substeps.blank(plan, call)
        self._substeps.run_tasks(self.inner, plan, work.tasks, call, cache)
        if self._whole is not None and work.split_requests:
            backend, context = self._whole
            whole = context.new_cache(plan, cache)
            for transfers, tasks in work.split_requests:
                for transfer in transfers:
                    context.fill(plan, transfer, cache, whole)
                self._substeps.run_tasks(backend, plan, tasks, call, whole)

    def scored_pairs(self, plan: Plan) -> int:
        if not isinstance(plan.exchange, Work):
            return self.inner.scored_pairs(plan)
        pairs = sum(self.inner.scored_pairs(substep.plan) for substep, _ in plan.exchange.tasks)
        for request in plan.exchange.split_requests:
            assert self._whole is not None
            pairs += sum(self._whole[0].scored_pairs(substep.plan) for substep, _ in request.tasks)
        return pairs

    def warmup(self, token_totals: list[int]) -> Warmup:
        def with_work(plan: Plan, **changes: Any) -> Plan:
            assert isinstance(plan.exchange, Work)
            return replace(plan, exchange=replace(plan.exchange, **changes))

        def attach(plan: Plan, substep: Substep) -> Plan:
            return with_work(plan, tasks=(self._substeps.idle_task(plan, substep),))

        def as_device_plan(step: WarmupStep) -> WarmupStep:
            def prepare(plan: Plan) -> Plan:
                idle = self.inner.schedule(checked_step(self.config, [], []))
                return step.prepare(replace(plan, exchange=None, schedule=idle))

            return step._replace(prepare=prepare)

        own, graphs = self.inner.warmup(token_totals)
        steps = [*map(as_device_plan, own), *self._substeps.warm_programs(self.inner, own, attach)]
        steps += self._substeps.warm_moves(self.inner, {step.tokens for step in own}, attach)
        if self._whole is None:
            return Warmup(steps, graphs)
        backend, context = self._whole

        def attach_whole(plan: Plan, substep: Substep) -> Plan:
            # Transfers depend on no total or dtype, so the steps of one row are enough for them.
            transfers = context.every_transfer(plan) if substep.plan.padded_tokens == 1 else ()
            return with_work(
                plan, split_requests=(SplitRequest(transfers, (self._substeps.idle_task(plan, substep),)),)
            )

        whole = backend.warmup([])
        steps += self._substeps.warm_programs(backend, whole.steps, attach_whole, context.table)
        return Warmup(steps, graphs + whole.graphs * (self.traits.name == "hpu"))  # kernels serve both back ends

    def _own_rows(self, whole: Plan, step: HostStep, layout: Layout, rows: int) -> tuple[Plan, Plan]:
        """The plan of this rank's rows, and the one that stores all ranks' in the order they are gathered."""
        held = np.full((self.ranks.size, rows), -1, dtype=np.int32)
        for own, tokens in zip(held, layout.tokens, strict=True):
            own[: len(tokens)] = tokens
        stored = held.copy()
        stored[1:][np.append(np.repeat(layout.replicated, step.query_lens), False)[held[1:]]] = -1  # once is enough
        # Wherever a rank has a spare or repeated row, the whole step's last row is padding.
        own, padding = held[self.ranks.rank], held.size - 1
        token_indices, own_rows, stored_rows = upload_all(
            [own, np.where(own < 0, padding, own), np.where(stored < 0, padding, stored).ravel()], self.device
        )
        plan = replace(
            whole,
            min_tokens=len(layout.tokens[self.ranks.rank]),
            rows=Rows(*(take(values, own_rows) for values in whole.rows)),
            seen_tokens=None if whole.seen_tokens is None else take(whole.seen_tokens, own_rows),
            token_indices=token_indices,
        )
        gathered = replace(whole, rows=whole.rows._replace(slots=take(whole.slots, stored_rows)))
        self.platform.end_graph(whole)
        return plan, gathered
