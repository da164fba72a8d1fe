"""The CUDA back end's side of the back-end protocol."""

import torch

from dsa_indexer.backend import Backend, Scratch, WarmupStep
from dsa_indexer.cache import Cache
from dsa_indexer.config import IndexerConfig
from dsa_indexer.cuda import ops, target
from dsa_indexer.cuda.choice import create_pipeline
from dsa_indexer.cuda.hopper.pipeline import HopperPipeline
from dsa_indexer.cuda.pipeline import Operands
from dsa_indexer.cuda.triton import jit
from dsa_indexer.planning.plan import BlockStep, DeviceStep, HostStep, Plan, Schedule


class CudaBackend(Backend):
    name = "cuda"
    compiles = not jit.INTERPRETED

    def __init__(self, config: IndexerConfig, device: torch.device, scratch: Scratch, emulate_fp8: bool) -> None:
        super().__init__(config, device, scratch)
        gpu = target.describe(device)
        if emulate_fp8:
            gpu = gpu._replace(has_fp8=False)
        self._pipeline = create_pipeline(config, device, gpu, scratch)
        self._operator_name = ops.register(self._pipeline)
        self.detail = self._pipeline.detail
        self.needs_inference_mode = not isinstance(self._pipeline, HopperPipeline)

    def schedule_host(self, step: HostStep) -> Schedule:
        return Schedule(self._pipeline.scheduler.for_lengths(step))

    def schedule_device(self, step: DeviceStep) -> Schedule:
        return Schedule(self._pipeline.scheduler.for_bounds(step.num_tokens, step.max_keys, step.max_query_len))

    def schedule_blocks(self, step: BlockStep) -> Schedule:
        return Schedule(self._pipeline.scheduler.for_bounds(step.visible.shape[0], step.max_keys, 1))

    def warmup_steps(self, token_totals: list[int]) -> list[WarmupStep]:
        return [WarmupStep(1, Schedule((launch,)), True, strided=True) for launch in self._pipeline.warmup_launches()]

    def warmup_graphs(self, token_totals: list[int]) -> int:
        return self._pipeline.warmup_kernels() if self.compiles else 0

    def compilations(self) -> int:
        return jit.compilations()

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
        if scores_out is not None:
            raise NotImplementedError("scores_out needs the reference back end")
        self._rank(True, plan, q, weights, cache, out)

    def scores(self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache, out: torch.Tensor) -> None:
        self._rank(False, plan, q, weights, cache, out)

    def to_slots(self, plan: Plan, indices: torch.Tensor, block_stride: int, out: torch.Tensor) -> None:
        inputs = indices, plan.request_ids, plan.block_table, plan.table_blocks, block_stride
        if torch.compiler.is_compiling():
            out.copy_(ops.to_slots(self._operator_name, *inputs))
        else:
            self._pipeline.to_slots(*inputs, out)

    def _rank(
        self, select: bool, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache, out: torch.Tensor
    ) -> None:
        request_ids, visible, _, decoding = plan.rows
        step = Operands(q, weights, request_ids, visible, decoding, plan.block_table, cache.keys, cache.scales)
        if torch.compiler.is_compiling():
            launches = [number for launch in plan.schedule.launches for number in launch]
            ops.rank(self._operator_name, select, launches, list(step[:-2]), list(cache.tensors), out)
        else:
            run = self._pipeline.select if select else self._pipeline.scores
            run(plan.schedule.launches, step, out)
