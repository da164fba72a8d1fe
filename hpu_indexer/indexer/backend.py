"""The Gaudi back end's side of the back-end protocol."""

import numpy as np
import torch

from dsa_indexer.backend import Backend, Scratch, WarmupStep
from dsa_indexer.cache import Cache, split_views, write_slots
from dsa_indexer.checks import FP8
from dsa_indexer.config import IndexerConfig, budget_bytes, max_blocks, max_keys
from dsa_indexer.hpu import gaudi
from dsa_indexer.hpu.indexer import device_schedule, host_schedule, programs
from dsa_indexer.hpu.indexer.buckets import Buckets, Tile
from dsa_indexer.hpu.indexer.footprint import TileShape
from dsa_indexer.hpu.indexer.host_schedule import Tiles
from dsa_indexer.hpu.indexer.layer import Layer
from dsa_indexer.hpu.indexer.numerics import Numerics, has_widening_matmul
from dsa_indexer.hpu.indexer.programs import Tensors
from dsa_indexer.hpu.opaque import Opaque
from dsa_indexer.hpu.runner import LazyRunner, Runner, choose_runner
from dsa_indexer.planning.host import upload
from dsa_indexer.planning.plan import BlockStep, DeviceStep, HostStep, Plan, Schedule
from dsa_indexer.planning.rows import own_copy, repeat_a_write

EAGER_CPU_PRODUCT_BYTES = 8 << 20  # products that stay in a CPU's cache are several times faster


class HpuBackend(Backend):
    name = "hpu"
    wants_pad_block = True

    def __init__(self, config: IndexerConfig, device: torch.device, scratch: Scratch, compile: bool | None) -> None:
        super().__init__(config, device, scratch)
        self._on_gaudi = gaudi.drives(device)
        fp8 = config.cache_dtype == "fp8"
        if self._on_gaudi and fp8:
            self.fp8_max = gaudi.fp8_max()
        widening = not self._on_gaudi and has_widening_matmul(device)
        self._numerics = Numerics(fp8, self.fp8_max, config.scale_format == "ue8m0", self._on_gaudi, widening)
        if not config.pad and compile:
            raise ValueError("compile=True makes a graph for each static shape, so it needs pad=True, got pad=False")
        self._runner = choose_runner(device, compile if config.pad else False, budget_bytes(config))
        self._inline = Runner()
        # A device plan's loop may run while the caller captures an HPU graph, and so must capture none.
        self._loop_runner = LazyRunner() if isinstance(self._runner, LazyRunner) else self._runner
        self._loop = Opaque(self._select_in_loop)
        self.compiles = config.pad and (self._on_gaudi or bool(compile))
        eager_cpu = device.type == "cpu" and not (self._on_gaudi or compile)
        self.buckets = Buckets(config, EAGER_CPU_PRODUCT_BYTES if eager_cpu else None)
        self._traced_footprint = device_schedule.traced_footprint(self.buckets)
        self.detail = f"{self._runner.description} on {gaudi.chip() if self._on_gaudi else device.type}"

    def padded_tokens(self, tokens: int) -> int:
        return self.buckets.padded_tokens(tokens) if self.config.pad else tokens

    def table_shape(self, requests: int, blocks: int) -> tuple[int, int]:
        return self.config.max_num_seqs, max_blocks(self.config)

    def schedule_host(self, step: HostStep) -> Schedule:
        self._runner.flush()  # planning's operators are a graph of their own, whatever the caller does next
        return host_schedule.schedule_host(self.buckets, step, self.device)

    def schedule_device(self, step: DeviceStep) -> Schedule:
        return device_schedule.schedule_device(self.buckets, step)

    def schedule_blocks(self, step: BlockStep) -> Schedule:
        return device_schedule.schedule_blocks(self.buckets, step)

    def warmup_steps(self, token_totals: list[int]) -> list[WarmupStep]:
        def step(tokens: int, tiles: list[Tile], every_dtype: bool) -> WarmupStep:
            schedule = host_schedule.with_sheet(self.buckets, Tiles(tuple(tiles)), [], self.device)
            return WarmupStep(tokens, schedule, every_dtype)

        spans, totals = self._warmed(token_totals)
        with torch.inference_mode():
            # Only the copies in and out of a tile depend on the step's total and on the caller's dtypes.
            steps = [step(total, [(shape, ())], True) for total in totals for shape in spans]
            steps += [step(total, [], True) for total in totals if not spans]
            return steps + [step(1, [(shape, (span,))], False) for shape in spans for span in spans[shape]]

    def warmup_graphs(self, token_totals: list[int]) -> int:
        spans, totals = self._warmed(token_totals)
        by_total = 2 * len({self.buckets.padded_tokens(total) for total in totals})  # storing, and slots
        by_shape = len(spans) + 2 * len({shape.requests * shape.rows for shape in spans})  # open; quantise, close
        return by_total + by_shape + sum(map(len, spans.values())) if self.compiles else 0

    def _warmed(self, token_totals: list[int]) -> tuple[dict[TileShape, list[int]], list[int]]:
        if not self.config.pad:
            return {}, token_totals
        spans = self.buckets.spans if max_keys(self.config) > self.config.topk else {}
        return spans, sorted({*self.buckets.token_totals, *token_totals})

    def compilations(self) -> int:
        if self._on_gaudi:
            return gaudi.compilations()
        from torch._dynamo.utils import counters

        return counters["stats"]["unique_graphs"]

    def scored_pairs(self, plan: Plan) -> int:
        tiles = plan.schedule.launches
        if tiles.by_block and tiles.scored:
            return int(plan.schedule.tensors[1].shape[0]) * self.config.page_keys
        return sum(shape.requests * shape.rows * sum(spans) for shape, spans in tiles.scored)

    def chip(self) -> str:
        return gaudi.chip() if self._on_gaudi else super().chip()

    def synchronize(self) -> None:
        if self._on_gaudi:
            gaudi.synchronize()
        super().synchronize()

    def reserve(self) -> None:
        size = budget_bytes(self.config)
        if self.scratch.placeholder is None or self.scratch.placeholder.numel() < size:
            self.scratch.placeholder = None  # freed before the larger one is taken
            self.scratch.placeholder = torch.zeros(size, dtype=torch.int8, device=self.device)
            self._runner.flush()

    def adopt(self, cache: Cache) -> None:
        packed = cache.scales is not None and len(cache.tensors) == 1
        # Either would take operators that leave Gaudi's graphs: a view as another dtype, or tensor indexing.
        if self._on_gaudi and (packed or not all(tensor.is_contiguous() for tensor in cache.tensors)):
            raise ValueError(
                "on Gaudi, keys and scales must be separate contiguous tensors, got "
                + ("vLLM's uint8 layout" if packed else f"strides {[tensor.stride() for tensor in cache.tensors]}")
            )
        if not torch.compiler.is_compiling():
            self.scratch.placeholder = None  # the caches have been sized

    def store(self, plan: Plan, k: torch.Tensor, cache: Cache) -> None:
        runner, rows = self._runner_for(plan), k.shape[0]
        runner.flush()
        values = runner.run(programs.quantize_keys, self._bucketed(plan, k, torch.float32), numerics=self._numerics)
        slots = plan.slots[:rows]
        stored = (slots >= 0) & (slots < cache.keys.shape[0] * self.config.page_keys)
        targets = self._pages(cache)
        values = tuple(new[:rows] for new in values)
        # Index -1 is undefined on Gaudi, so a token that is not stored needs somewhere harmless to write.
        if cache.pad_block == cache.num_blocks:  # beyond those that a table may name
            slots = torch.where(stored, slots, cache.pad_block * self.config.page_keys)
        else:
            slots, source = repeat_a_write(slots, stored)
            values = tuple(
                torch.cat((old[0, :1], new)).index_select(0, source) for old, new in zip(targets, values, strict=True)
            )
        for target, new in zip(targets, values, strict=True):
            if new.dtype == FP8 and not self._on_gaudi:  # PyTorch's own index_copy_ has no FP8 kernel
                target, new = target.view(torch.int8), new.view(torch.int8)
            write_slots(target, slots, new)
        runner.flush()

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
        tiles: Tiles = plan.schedule.launches
        if tiles.looped:
            shape, spans = tiles.scored[0]
            tensors = *plan.schedule.tensors, plan.visible, plan.block_table, q, weights, *self._pages(cache)
            self._loop.into(out, tensors, (len(tiles.scored), shape.rows, *spans))
        else:
            self._layer(plan, q, weights, cache).select(out)
            self._runner_for(plan).flush()

    def scores(self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache, out: torch.Tensor) -> None:
        self._layer(plan, q, weights, cache).scores(out)
        self._runner_for(plan).flush()

    def to_slots(self, plan: Plan, indices: torch.Tensor, block_stride: int, out: torch.Tensor) -> None:
        runner, rows = self._runner_for(plan), indices.shape[0]
        runner.flush()
        (slots,) = runner.run(
            programs.physical_slots,
            self._bucketed(plan, indices, torch.int32),
            self._bucketed(plan, plan.request_ids[:rows], torch.int32),
            runner.lend(plan.block_table),
            runner.lend(plan.table_blocks),
            self._number(runner, block_stride),
            page_keys=self.config.page_keys,
        )
        out.copy_(slots[:rows])
        runner.flush()

    def _layer(self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache) -> Layer:
        runner = self._runner_for(plan)
        runner.flush()
        bucketed = plan.kind == "host" or plan.schedule.launches.looped
        footprint = self.buckets.footprint if bucketed else self._traced_footprint
        tensors = plan.visible, plan.block_table, q, weights, *self._pages(cache)
        return Layer(runner, self._numerics, footprint, plan.schedule, *tensors)

    def _select_in_loop(self, out: torch.Tensor, tensors: Tensors, count: int, rows: int, *spans: int) -> None:
        sheet, *others = tensors
        self._loop_runner.flush()
        schedule = Schedule(Tiles(((TileShape(1, rows), spans),) * count), (sheet,))
        Layer(self._loop_runner, self._numerics, self.buckets.footprint, schedule, *others).select(out)
        self._loop_runner.flush()

    def _pages(self, cache: Cache) -> Tensors:
        keys, scales = split_views(self.config, cache.tensors)  # compilers mishandle two views of one written tensor
        return (keys,) if scales is None else (keys, scales)

    def _runner_for(self, plan: Plan) -> Runner:
        """Device plans belong to the caller's graph, and start none of their own."""
        return self._runner if plan.kind == "host" and not torch.compiler.is_compiling() else self._inline

    def _number(self, runner: Runner, value: int) -> torch.Tensor:
        if self._on_gaudi and runner is not self._inline:  # as a constant, each value would need its own graph
            return upload(np.array([value], dtype=np.int32), self.device)
        return torch.full((1,), value, dtype=torch.int32, device=self.device)

    def _bucketed(self, plan: Plan, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A program's own copy of a caller's rows, as many as a warmed graph takes."""
        missing = self.padded_tokens(rows.shape[0]) - rows.shape[0] if plan.kind == "host" else 0
        rows = own_copy(rows, dtype)
        return torch.nn.functional.pad(rows, (0, 0) * (rows.ndim - 1) + (0, missing)) if missing else rows
