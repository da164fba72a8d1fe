"""shard="prefill" and "prefill+keys": each rank holds only its own tokens. New keys are gathered; indices are not."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from dsa_indexer import checks
from dsa_indexer.backend import Backend, WarmupStep
from dsa_indexer.cache import Cache
from dsa_indexer.config import MAX_STEP_TOKENS, IndexerConfig, derived, with_budget_share
from dsa_indexer.planning.host import checked_step, plan_from_host, upload_all
from dsa_indexer.planning.plan import HostStep, Plan, Rows, Schedule
from dsa_indexer.planning.rows import take
from dsa_indexer.sharding.base import Context, HostArguments, Sharded, query_bytes
from dsa_indexer.sharding.by_keys import KeySharded
from dsa_indexer.sharding.portions import Destination, Outputs, Piece, Portion, Portions, Rehearsal
from dsa_indexer.sharding.prefill_layout import Layout, lay_out
from dsa_indexer.sharding.whole_context import Transfer, WholeContext

PORTION_SHARE = 1 / 8
WHOLE_CONTEXT_SHARE = 7 / 16  # half of the rest, like the merge that it takes turns with

Task = tuple[Portion, Destination]


class SplitRequest(NamedTuple):
    """With sharded keys, a prefill that no other rank's tokens repeat: it needs their keys."""

    transfers: tuple[Transfer, ...]
    tasks: tuple[Task, ...]


class Work(NamedTuple):
    gathered: Plan | None  # stores all ranks' rows, unless each has every token already
    tasks: tuple[Task, ...]
    split_requests: tuple[SplitRequest, ...] = ()


class WholeRehearsal(NamedTuple):
    """A warmup step's variant, for the back end that reads whole contexts."""

    rehearsal: Rehearsal


class PrefillSharded(Sharded):
    """A plan without `Work` is a device plan, whose tokens every rank holds."""

    def __init__(self, config: IndexerConfig, context: Context, interleave: int | None) -> None:
        """`interleave` is that of sharded keys, if they are."""
        pieces = derived(with_budget_share(config, 1 - PORTION_SHARE), max_num_seqs=2 * config.max_num_seqs)
        inner = context.make_backend(pieces) if interleave is None else KeySharded(pieces, context, interleave)
        super().__init__(config, inner, context)
        self._portions = Portions(inner, config, self.portable, PORTION_SHARE, query_bytes(config) + 12 * config.topk)
        self._whole: tuple[Backend, WholeContext] | None = None
        if interleave is not None:
            unsharded = derived(with_budget_share(config, 1 - PORTION_SHARE - WHOLE_CONTEXT_SHARE), max_num_seqs=2)
            self._whole = context.make_backend(unsharded), WholeContext(self, WHOLE_CONTEXT_SHARE)

    def schedule_host(self, step: HostStep) -> Schedule:
        return Schedule()  # each portion has its own

    def plan_host(self, owner: str, arguments: HostArguments, prefilling: np.ndarray | None) -> Plan:
        step = checked_step(self.config, arguments.query_lens, arguments.seq_lens)
        layout = lay_out(self.config, step, prefilling, self.ranks.size, self._whole is not None)
        most = max(map(len, layout.tokens))
        if arguments.num_tokens is None:
            rows = self.padded_tokens(most)
        else:
            rows = checks.integer("num_tokens", arguments.num_tokens, most, MAX_STEP_TOKENS // self.ranks.size)
        whole = plan_from_host(self, owner, *arguments._replace(num_tokens=rows * self.ranks.size))
        self.portable.end_graph(whole)
        plan, gathered = self._own_rows(whole, step, layout, rows)
        pieces = layout.pieces[self.ranks.rank]
        if self._whole is None:
            return replace(plan, exchange=Work(gathered, self._tasks(self.inner, plan, pieces)))
        backend, context = self._whole
        split = tuple(
            SplitRequest(
                context.transfers(plan, plan.block_table, request, int(step.seq_lens[request])),
                self._tasks(backend, plan, [piece for piece in pieces if piece.request == request], context.table),
            )
            for request in sorted({piece.request for piece in pieces if not layout.replicated[piece.request]})
        )
        tasks = self._tasks(self.inner, plan, [piece for piece in pieces if layout.replicated[piece.request]])
        all_replicated = whole.min_tokens and layout.replicated[step.query_lens > 0].all()
        return replace(plan, exchange=Work(None if all_replicated else gathered, tasks, split))

    def store(self, plan: Plan, k: torch.Tensor, cache: Cache) -> None:
        if isinstance(plan.exchange, Work) and plan.exchange.gathered is not None and plan.padded_tokens:
            self.portable.end_graph(plan)
            gathered = self.ranks.gather(torch.nn.functional.pad(k, (0, 0, 0, plan.padded_tokens - k.shape[0])))
            self.inner.store(plan.exchange.gathered, gathered, cache)
        elif k.shape[0]:
            self.inner.store(plan, k, cache)

    def select(
        self,
        plan: Plan,
        q: torch.Tensor,
        weights: torch.Tensor,
        cache: Cache,
        out: torch.Tensor,
        scores_out: torch.Tensor | None,
    ) -> None:
        if not isinstance(plan.exchange, Work):
            self.inner.select(plan, q, weights, cache, out, scores_out)
            return
        self.portable.end_graph(plan)
        out.fill_(-1)
        if scores_out is not None:
            scores_out.fill_(-torch.inf)
        self.portable.end_graph(plan)
        self._run(plan, q, weights, cache, (out,) if scores_out is None else (out, scores_out))

    def scores(self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache, out: torch.Tensor) -> None:
        if isinstance(plan.exchange, Work):
            self._run(plan, q, weights, cache, (out,))
        else:
            self.inner.scores(plan, q, weights, cache, out)

    def scored_pairs(self, plan: Plan) -> int:
        if not isinstance(plan.exchange, Work):
            return self.inner.scored_pairs(plan)
        pairs = sum(self.inner.scored_pairs(portion.plan) for portion, _ in plan.exchange.tasks)
        for request in plan.exchange.split_requests:
            assert self._whole is not None
            pairs += sum(self._whole[0].scored_pairs(portion.plan) for portion, _ in request.tasks)
        return pairs

    def warmup_steps(self, token_totals: list[int]) -> list[WarmupStep]:
        steps = self.inner.warmup_steps(token_totals)
        whole = self._portions.rehearsals(self._whole[0].warmup_steps([])) if self._whole else []
        whole = [step._replace(variant=WholeRehearsal(step.variant)) for step in whole]
        return steps + self._portions.rehearsals(steps) + self._portions.moves(steps) + whole

    def warmup_graphs(self, token_totals: list[int]) -> int:
        # Triton's kernels are the same for both back ends.
        more = self._whole[0].warmup_graphs([]) if self._whole and self.name == "hpu" else 0
        return self.inner.warmup_graphs(token_totals) + more

    def warmup_plan(self, plan: Plan, step: WarmupStep) -> Plan:
        if not isinstance(step.variant, (Rehearsal, WholeRehearsal)):
            return self.inner.warmup_plan(replace(plan, exchange=None), step)

        def task(backend: Backend, rehearsal: Rehearsal, table: torch.Tensor | None) -> Task:
            portion = self._portions.rehearse(backend, plan, rehearsal, table)
            return portion, self._portions.destination(plan, [[]], rehearsal.height)

        if isinstance(step.variant, Rehearsal):
            return replace(plan, exchange=plan.exchange._replace(tasks=(task(self.inner, step.variant, None),)))
        assert self._whole is not None
        backend, context = self._whole
        # Transfers depend on no total or dtype, so the steps of one row are enough for them.
        transfers = context.every_transfer(plan) if step.tokens == 1 else ()
        request = SplitRequest(transfers, (task(backend, step.variant.rehearsal, context.table),))
        return replace(plan, exchange=plan.exchange._replace(split_requests=(request,)))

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
        self.portable.end_graph(whole)
        return plan, gathered

    def _tasks(
        self, backend: Backend, plan: Plan, pieces: list[Piece], table: torch.Tensor | None = None
    ) -> tuple[Task, ...]:
        tasks = []
        for some in self._portions.cut(pieces):
            height = self._portions.height(self._portions.rows_of(some))
            portion = self._portions.make(backend, plan, some, height, table)
            tasks.append((portion, self._portions.destination(plan, [some], height)))
        return tuple(tasks)

    def _run(self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache, outputs: Outputs) -> None:
        def run(backend: Backend, tasks: tuple[Task, ...], keys: Cache) -> None:
            for portion, destination in tasks:
                results = self._portions.run(backend, portion, q, weights, keys, outputs)
                for out in outputs:
                    self._portions.deliver(plan, destination, results.pop(0), out)

        run(self.inner, plan.exchange.tasks, cache)
        if self._whole is not None and plan.exchange.split_requests:
            backend, context = self._whole
            whole = context.new_cache(plan, cache)
            for transfers, tasks in plan.exchange.split_requests:
                for transfer in transfers:
                    context.fill(plan, transfer, cache, whole)
                run(backend, tasks, whole)
