"""The CUDA back end's side of the back-end protocol."""

from dataclasses import replace
from typing import Any

import torch

from dsa_indexer.backend import Backend, Call, Traits, Warmup, WarmupStep, with_schedule
from dsa_indexer.budget import Budget
from dsa_indexer.cache import Cache
from dsa_indexer.config import IndexerConfig
from dsa_indexer.cuda import ops, target
from dsa_indexer.cuda.choice import create_pipeline
from dsa_indexer.cuda.families.forced_keys import ForcedKeys
from dsa_indexer.cuda.families.later_layers import LaterLayers
from dsa_indexer.cuda.families.source_layer import SourceLayer
from dsa_indexer.cuda.hopper.pipeline import HopperPipeline
from dsa_indexer.cuda.pipeline import Operands
from dsa_indexer.cuda.scheduling import Launch
from dsa_indexer.cuda.triton import jit, planning
from dsa_indexer.planning.plan import DeviceStep, HostStep, Plan, Schedule, Step
from dsa_indexer.platforms import Platform


class CudaBackend(Backend):
    def __init__(self, config: IndexerConfig, platform: Platform, budget: Budget, emulate_fp8: bool) -> None:
        super().__init__(config, platform, budget)
        gpu = target.describe(self.device, emulate_fp8)
        self._pipeline = create_pipeline(config, self.device, gpu, budget)
        self._operator_name = ops.register(self._pipeline)
        forces_keys = bool(config.first_keys or config.recent_keys)
        self._selection = ForcedKeys(self._pipeline) if forces_keys else self._pipeline
        self._selection_name = ops.register(self._selection)
        self._family_kernels = ForcedKeys.KERNELS if forces_keys else 0
        if config.candidate_topk_blocks is not None:
            self._source, self._later = SourceLayer(self._pipeline), LaterLayers(self._pipeline, gpu)
            self._source_name, self._later_name = ops.register(self._source), ops.register(self._later)
            self._family_kernels = SourceLayer.KERNELS + LaterLayers.KERNELS
        self.traits = Traits(
            "cuda",
            self._pipeline.detail,
            compiles=not jit.INTERPRETED,
            compilations=jit.compilations,
            # The interpreter copies its arguments back with PyTorch.
            needs_inference_mode=jit.INTERPRETED and not isinstance(self._pipeline, HopperPipeline),
            expand_lengths=planning.expand_lengths,
        )

    def schedule(self, step: Step) -> Schedule:
        scheduler = self._pipeline.scheduler
        if isinstance(step, HostStep):
            return Schedule(scheduler.for_lengths(step))
        if isinstance(step, DeviceStep):
            return Schedule(scheduler.for_bounds(step.num_tokens, step.max_keys, step.max_query_len))
        return Schedule(scheduler.for_bounds(step.visible.shape[0], step.max_keys, 1))

    def find_shared_pages(self, plan: Plan) -> Plan:
        launches, rows = plan.schedule.launches, (plan.request_ids, plan.visible, plan.block_table)
        jobs = [plan.visible.new_empty(words) for words in self._pipeline.job_words(launches)]
        if not jobs:
            return plan
        if torch.compiler.is_compiling():
            ops.list_jobs(self._operator_name, _numbers(launches), list(rows), jobs)
        else:
            self._pipeline.list_jobs(launches, rows, jobs)
        return replace(plan, schedule=Schedule(launches, tuple(jobs)))

    def warmup(self, token_totals: list[int]) -> Warmup:
        launches = self._pipeline.warmup_launches()
        steps = [WarmupStep(1, with_schedule(Schedule((launch,))), True, strided=True) for launch in launches]
        kernels = self._pipeline.warmup_kernels() + self._family_kernels + 1  # and the one for device plans
        return Warmup(steps, kernels if self.traits.compiles else 0)

    def store(self, plan: Plan, k: torch.Tensor, cache: Cache) -> None:
        if torch.compiler.is_compiling():
            ops.store(self._operator_name, k, plan.slots, list(cache.tensors))
        else:
            self._pipeline.store(k, plan.rows.slots, cache.keys, cache.scales)

    def select(
        self,
        plan: Plan,
        q: torch.Tensor,
        weights: torch.Tensor,
        cache: Cache,
        out: torch.Tensor,
        scores_out: torch.Tensor | None,
    ) -> None:
        if torch.compiler.is_compiling():
            ops.select(self._selection_name, *_flattened(plan, q, weights, cache), out, scores_out)
        else:
            self._selection.select(plan.schedule.launches, _operands(plan, q, weights, cache), out, scores_out)

    def scores(self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache, out: torch.Tensor) -> None:
        if torch.compiler.is_compiling():
            ops.scores(self._operator_name, *_flattened(plan, q, weights, cache), out)
        else:
            self._pipeline.scores(plan.schedule.launches, _operands(plan, q, weights, cache), out)

    def select_as_source(self, plan: Plan, call: Call, cache: Cache) -> None:
        assert call.candidates_out is not None
        inputs, results = (plan, call.q, call.weights, cache), (call.out, call.scores_out, call.candidates_out)
        if torch.compiler.is_compiling():
            ops.select_as_source(self._source_name, *_flattened(*inputs), *results)
        else:
            self._source.select(plan.schedule.launches, _operands(*inputs), *results)

    def select_among(self, plan: Plan, call: Call, cache: Cache) -> None:
        assert call.candidates is not None
        inputs = plan, call.q, call.weights, cache
        if torch.compiler.is_compiling():
            ops.select_among(self._later_name, *_flattened(*inputs), call.out, call.scores_out, call.candidates)
        else:
            self._later.select(plan.schedule.launches, _operands(*inputs), call.out, call.scores_out, call.candidates)

    def scores_among(self, plan: Plan, call: Call, cache: Cache) -> None:
        assert call.candidates is not None
        inputs = plan, call.q, call.weights, cache
        if torch.compiler.is_compiling():
            ops.scores_among(self._later_name, *_flattened(*inputs), call.out, call.candidates)
        else:
            self._later.scores(plan.schedule.launches, _operands(*inputs), call.out, call.candidates)

    def to_slots(self, plan: Plan, indices: torch.Tensor, block_stride: int, out: torch.Tensor) -> None:
        inputs = indices, plan.request_ids, plan.block_table, plan.table_blocks, block_stride
        if torch.compiler.is_compiling():
            out.copy_(ops.to_slots(self._operator_name, *inputs))
        else:
            self._pipeline.to_slots(*inputs, out)


def _operands(plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache) -> Operands:
    request_ids, visible, _, decoding = plan.rows
    return Operands(
        q, weights, request_ids, visible, decoding, plan.block_table, cache.keys, cache.scales, plan.schedule.tensors
    )


def _flattened(
    plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache
) -> tuple[list[int], list[Any], list[torch.Tensor]]:
    """As the custom operators take them."""
    *inputs, _, _, jobs = _operands(plan, q, weights, cache)
    return _numbers(plan.schedule.launches), [*inputs, *jobs], list(cache.tensors)


def _numbers(launches: tuple[Launch, ...]) -> list[int]:
    return [number for launch in launches for number in launch]
