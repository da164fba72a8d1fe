"""Drives one layer of an indexer through a scheduler's steps, timing, counting and checking as it goes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from tqdm import tqdm

from dsa_indexer import Indexer, Plan
from dsa_indexer.scripts.replay.activations import Activations
from dsa_indexer.scripts.replay.checker import Checker
from dsa_indexer.scripts.replay.scheduler import Scheduler, Step
from dsa_indexer.scripts.replay.workload import causal_pairs
from dsa_indexer.scripts.support.memory import peak_scratch
from dsa_indexer.scripts.support.traces import Request
from dsa_indexer.warmup import warm_up

Result = TypeVar("Result")


@dataclass
class Totals:
    """docs/replay.md describes each, as a field of the JSON report."""

    steps: int = 0
    prefill_tokens: int = 0
    decode_tokens: int = 0
    rejected_draft_tokens: int = 0
    prefix_hit_tokens: int = 0
    padded_tokens: int = 0
    longest_context: int = 0
    cache_pages: int = 0
    evicted_pages: int = 0
    causal_pairs: int = 0
    scored_pairs: int = 0
    plan_seconds: float = 0.0
    store_select_seconds: float = 0.0
    warmup_seconds: float | None = None
    compilations_after_warmup: int = 0
    peak_scratch_bytes: int = 0
    checked_rows: int = 0
    checked_scored_rows: int = 0

    @property
    def tokens(self) -> int:
        return self.prefill_tokens + self.decode_tokens

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / (self.plan_seconds + self.store_select_seconds)


class Replay:
    def __init__(self, indexer: Indexer, requests: Sequence[Request], pages: int, seed: int) -> None:
        self._indexer = indexer
        self._backend = indexer._backend
        self._requests = requests
        self._scheduler = Scheduler(indexer.config, requests, pages, seed)
        self._cache = indexer.new_cache(pages)
        self._activations = Activations(indexer, requests, seed)
        self._checker = Checker(indexer, self._cache, self._activations, requests, seed)
        self._totals = Totals(cache_pages=pages)
        self._heaviest: dict[str, tuple[tuple[int, int], Step]] = {}

    def run(self) -> Totals:
        """Raises `Mismatch` at the first sampled row that is wrong."""
        totals = self._totals
        # Where nothing compiles, warming would only spend minutes of a CPU on the widest shapes.
        if self._indexer.device.type != "cpu" or self._indexer.runtime.traits.compiles:
            _, totals.warmup_seconds = self._timed(lambda: warm_up(self._indexer, self._cache))
        all_tokens = sum(request.fed_tokens for request in self._requests)
        with tqdm(total=all_tokens, desc="Replaying", unit="token", unit_scale=True, leave=False, disable=None) as bar:
            for step in self._scheduler.steps():
                self._serve(step)
                bar.update(sum(chunk.prefix_hit + chunk.kept - chunk.start for chunk in step.chunks))
            bar.set_description("Measuring scratch")
            heaviest = {id(step): step for _, step in self._heaviest.values()}
            totals.peak_scratch_bytes = max(map(self._scratch_of, heaviest.values()))
        totals.evicted_pages = self._scheduler.evictions
        totals.checked_rows, totals.checked_scored_rows = self._checker.rows, self._checker.scored_rows
        return totals

    def _serve(self, step: Step) -> None:
        indexer, totals = self._indexer, self._totals
        # Counted step by step, since on Gaudi the checks' own reads compile too.
        compiled = self._indexer.runtime.traits.compilations()
        plan, plan_seconds = self._timed(lambda: self._plan(step))
        inputs = self._activations.for_step(step, plan.padded_tokens)

        def layer() -> torch.Tensor:
            indexer.store(plan, inputs.k, self._cache)
            return indexer.select(plan, inputs.q, inputs.weights, self._cache)

        indices, layer_seconds = self._timed(layer)
        slots = indexer.to_slots(plan, indices)
        self._indexer.runtime.platform.synchronize()
        totals.compilations_after_warmup += self._indexer.runtime.traits.compilations() - compiled
        totals.plan_seconds += plan_seconds
        totals.store_select_seconds += layer_seconds
        self._checker.check(totals.steps, step, inputs, indices, slots)
        self._count(step, plan)

    def _plan(self, step: Step) -> Plan:
        return self._indexer.plan(step.query_lens, step.seq_lens, torch.from_numpy(step.block_table))

    def _timed(self, action: Callable[[], Result]) -> tuple[Result, float]:
        self._indexer.runtime.platform.synchronize()
        start = time.perf_counter()
        result = action()
        self._indexer.runtime.platform.synchronize()
        return result, time.perf_counter() - start

    def _count(self, step: Step, plan: Plan) -> None:
        totals = self._totals
        pairs = decode_pairs = 0
        for chunk in step.chunks:
            chunk_pairs = causal_pairs(self._indexer.config, chunk.start, chunk.stop)
            pairs += chunk_pairs
            if chunk.decoding:
                decode_pairs += chunk_pairs
                totals.decode_tokens += chunk.tokens
                totals.rejected_draft_tokens += chunk.stop - chunk.kept
            else:
                totals.prefill_tokens += chunk.tokens
                totals.prefix_hit_tokens += chunk.prefix_hit
        totals.steps += 1
        totals.longest_context = max(totals.longest_context, *step.seq_lens)
        totals.padded_tokens += plan.padded_tokens
        totals.causal_pairs += pairs
        totals.scored_pairs += self._indexer.runtime.scored_pairs(plan)
        # Prefill and decode use scratch differently, so the heaviest of each is kept for measuring.
        for kind, load in (("all", (pairs, plan.padded_tokens)), ("decode", (decode_pairs, -pairs))):
            if kind not in self._heaviest or load > self._heaviest[kind][0]:
                self._heaviest[kind] = load, step

    def _scratch_of(self, step: Step) -> int:
        """Runs a past step's `select` again. Its pages may hold other keys by now, which changes no allocation."""
        indexer, plan = self._indexer, self._plan(step)
        _, q, weights = self._activations.for_step(step, plan.padded_tokens)
        groups = (indexer.config.head_groups,) if indexer.config.head_groups else ()
        out = torch.zeros((plan.padded_tokens, *groups, indexer.config.topk), dtype=torch.int32).to(indexer.device)
        self._indexer.runtime.platform.synchronize()
        return peak_scratch(indexer, lambda: indexer.select(plan, q, weights, self._cache, out))
