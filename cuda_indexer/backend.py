"""The CUDA back end's side of the back-end protocol."""

import torch

from dsa_indexer.backend import Backend, Scratch, WarmupStep
from dsa_indexer.cache import Cache
from dsa_indexer.checks import FLOATS
from dsa_indexer.config import IndexerConfig, max_keys
from dsa_indexer.cuda import jit, ops, target
from dsa_indexer.cuda.pipeline import Pipeline
from dsa_indexer.cuda.scheduling import WINDOW_ALIGNMENT, Launch
from dsa_indexer.cuda.scoring import Operands
from dsa_indexer.plan import BlockStep, DeviceStep, HostStep, Plan, Schedule


class CudaBackend(Backend):
    name = "cuda"
    compiles = not jit.INTERPRETED

    def __init__(self, config: IndexerConfig, device: torch.device, scratch: Scratch, emulate_fp8: bool) -> None:
        super().__init__(config, device, scratch)
        gpu = target.describe(device)
        if emulate_fp8:
            gpu = gpu._replace(has_fp8=False)
        self._pipeline = Pipeline(config, device, gpu, scratch)
        self._operator_name = ops.register(self._pipeline)
        fp8 = "FP8 tensor cores" if gpu.has_fp8 else "FP8 decoded in the kernel"
        self.detail = f"Triton kernels on {gpu.name}, {fp8 if config.cache_dtype == 'fp8' else 'BF16 keys'}"

    def schedule_host(self, step: HostStep) -> Schedule:
        return Schedule(self._pipeline.scheduler.for_lengths(step))

    def schedule_device(self, step: DeviceStep) -> Schedule:
        return Schedule(self._pipeline.scheduler.for_bounds(step.num_tokens, step.max_keys, step.max_query_len))

    def schedule_blocks(self, step: BlockStep) -> Schedule:
        return Schedule(self._pipeline.scheduler.for_bounds(step.visible.shape[0], step.max_keys, 1))

    def warmup_steps(self, token_totals: list[int]) -> list[WarmupStep]:
        """No kernel depends on a step's sizes, so one row warms each: every tile of selection, and the merge."""
        longest = max_keys(self.config)
        widest = self._pipeline.scheduler.widest_window(max(longest, 1))
        shapes = [(window, window) for window in sorted(self._pipeline.selector.distinct_windows(widest))]
        if longest > self.config.topk:
            shapes.append((max(self.config.topk, WINDOW_ALIGNMENT) + 1, WINDOW_ALIGNMENT))
        return [WarmupStep(1, Schedule((Launch(0, 1, *shape, 0, 1, 0, 1),)), True, strided=True) for shape in shapes]

    def warmup_graphs(self, token_totals: list[int]) -> int:
        launches = [step.schedule.launches[0] for step in self.warmup_steps(token_totals)]
        kernels = {name for each in launches for name in self._pipeline.selector.kernels(each.keys, each.window)}
        count = len(FLOATS) + 1 + len(kernels)  # storing each dtype, slots, and selection
        if max_keys(self.config) > self.config.topk:
            scorers = {self._pipeline.decode_scorer.tokens, self._pipeline.prefill_scorer.tokens}
            count += (len(FLOATS) + 1) * len(FLOATS) + len(scorers)  # each dtype of q with each of the weights
        return count if self.compiles else 0

    def compilations(self) -> int:
        return jit.compilations()

    def store(self, plan: Plan, k: torch.Tensor, cache: Cache) -> None:
        if torch.compiler.is_compiling():
            ops.store(self._operator_name, k, plan.slots, list(cache.tensors))
        else:
            self._pipeline.store(k, plan.slots, cache.keys, cache.scales)

    def select(self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache, out: torch.Tensor) -> None:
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
        inputs = q, weights, plan.request_ids, plan.visible, plan.rows.decoding, plan.block_table
        if torch.compiler.is_compiling():
            launches = [number for launch in plan.schedule.launches for number in launch]
            ops.rank(self._operator_name, select, launches, list(inputs), list(cache.tensors), out)
        else:
            run = self._pipeline.select if select else self._pipeline.scores
            run(plan.schedule.launches, Operands(*inputs, cache.keys, cache.scales), out)
