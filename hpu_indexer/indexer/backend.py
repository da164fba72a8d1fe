"""The Gaudi back end's side of the back-end protocol."""

from dataclasses import replace

import numpy as np
import torch

from dsa_indexer.backend import Backend, Call, Padding, Traits, Warmup, WarmupStep
from dsa_indexer.budget import Budget
from dsa_indexer.cache import Cache, split_views, write_slots
from dsa_indexer.config import IndexerConfig, max_keys
from dsa_indexer.hpu import gaudi
from dsa_indexer.hpu.indexer import device_schedule, host_schedule, programs
from dsa_indexer.hpu.indexer.buckets import Buckets, Tile
from dsa_indexer.hpu.indexer.candidate_layers import LaterLayer, SourceLayer
from dsa_indexer.hpu.indexer.footprint import Footprint, TileShape
from dsa_indexer.hpu.indexer.host_schedule import Tiles
from dsa_indexer.hpu.indexer.layer import Layer
from dsa_indexer.hpu.indexer.numerics import Numerics
from dsa_indexer.hpu.opaque import OpaqueWriter
from dsa_indexer.hpu.runner import LazyRunner, Runner, Tensors, choose_runner
from dsa_indexer.key_format import E4M3_MAX
from dsa_indexer.planning.host import upload
from dsa_indexer.planning.plan import DeviceStep, HostStep, Plan, Schedule, Step
from dsa_indexer.planning.rows import own_copy, repeat_a_write
from dsa_indexer.platforms import Platform


class HpuBackend(Backend):
    def __init__(self, config: IndexerConfig, platform: Platform, budget: Budget, compile: bool | None) -> None:
        super().__init__(config, platform, budget)
        on_gaudi, device = platform.on_gaudi, platform.device
        fp8_max = platform.fp8_max() if config.key_format.is_fp8 else E4M3_MAX
        self._numerics = Numerics(config.key_format, fp8_max, platform)
        if not config.pad and compile:
            raise ValueError("compile=True makes a graph for each static shape, so it needs pad=True, got pad=False")
        self._runner = choose_runner(platform, compile if config.pad else False, budget.bytes)
        self._inline = Runner()
        # A device plan's loop may run while the caller captures an HPU graph, and so must capture none.
        self._loop_runner = LazyRunner(platform) if isinstance(self._runner, LazyRunner) else self._runner
        self._loop = OpaqueWriter(self._select_in_loop)
        compiled = config.pad and (on_gaudi if compile is None else compile)
        footprint = Footprint(config, budget.usable_bytes, platform.on_chip_bytes(compiled), not on_gaudi)
        self.buckets = Buckets(budget, footprint)
        # In a caller's graph each piece of products adds nodes, which pays only where the compiler gains by it.
        self._inline_footprint = replace(footprint, on_chip_bytes=platform.on_chip_bytes(True) if compiled else None)
        self.traits = Traits(
            name="hpu",
            detail=f"{self._runner.description} on {platform.chip() if on_gaudi else device.type}",
            compiles=config.pad and (on_gaudi or bool(compile)),
            makes_graphs=compiled,
            compilations=gaudi.compilations if on_gaudi else _dynamo_graphs,
            fp8_max=fp8_max,
            padding=self.buckets if config.pad else Padding(),
            wants_pad_block=True,
        )

    def schedule(self, step: Step) -> Schedule:
        if isinstance(step, HostStep):
            self._runner.flush()  # planning's operators are a graph of their own, whatever the caller does next
            return host_schedule.schedule_host(self.buckets, step, self.device)
        if isinstance(step, DeviceStep):
            return device_schedule.schedule_device(self.buckets, step)
        return device_schedule.schedule_blocks(self.buckets, step)

    def warmup(self, token_totals: list[int]) -> Warmup:
        buckets = self.buckets
        spans, tables = (buckets.spans, buckets.table_shapes) if self.config.pad else ({}, [(1, 1)])
        totals = sorted({*buckets.token_totals, *token_totals}) if self.config.pad else token_totals

        def step(tokens: int, tiles: list[Tile], table: tuple[int, int], every_dtype: bool) -> WarmupStep:
            def prepare(plan: Plan) -> Plan:
                schedule = host_schedule.with_lines(buckets, Tiles(tuple(tiles), warming=True), [], self.device)
                return replace(plan, schedule=schedule, block_table=upload(np.zeros(table, np.int32), self.device))

            return WarmupStep(tokens, prepare, every_dtype)

        # Only the copies in and out of a tile depend on the step's total and on the caller's dtypes.
        steps = [step(total, [(shape, ())], tables[0], True) for total in totals for shape in spans]
        steps += [step(total, [], table, not spans) for total in totals for table in tables[bool(spans) :]]
        sweeps = [(shape, (span,)) for shape in spans for span in spans[shape]]
        gathering = self._gathering_tiles() if self.config.pad else []
        steps += [
            step(1, [tile], table, False)
            for table in (tables if self.platform.on_gaudi else tables[:1])  # there, reading a table compiles too
            for tile in (*sweeps, *gathering)
        ]
        heights = len({shape.requests * shape.rows for shape in spans})
        by_total = (1 + len(tables)) * len(set(map(buckets.tokens, totals)))  # storing, and slots
        graphs = by_total + len(spans) + 2 * heights + len(sweeps)  # open; quantise, close
        if self.config.candidate_topk_blocks is not None:
            graphs += (3 + (self.config.candidate_topk_blocks != self.config.topk)) * heights  # each opens and closes
            graphs += len(sweeps) + sum(span <= buckets.footprint.most_shared_keys(shape) for shape, (span,) in sweeps)
            graphs += len({shape.requests * shape.rows for shape, _ in gathering})
        return Warmup(steps, graphs if self.traits.compiles else 0)

    def scored_pairs(self, plan: Plan) -> int:
        tiles = plan.schedule.launches
        if tiles.by_block and tiles.scored:
            return int(plan.schedule.tensors[1].shape[0]) * self.config.page_keys
        return sum(shape.requests * shape.rows * sum(spans) for shape, spans in tiles.scored)

    def adopt(self, cache: Cache) -> None:
        packed = cache.scales is not None and len(cache.tensors) == 1
        # Either would take operators that leave Gaudi's graphs: a view as another dtype, or tensor indexing.
        if self.platform.on_gaudi and (packed or not all(tensor.is_contiguous() for tensor in cache.tensors)):
            raise ValueError(
                "on Gaudi, keys and scales must be separate contiguous tensors, got "
                + ("vLLM's uint8 layout" if packed else f"strides {[tensor.stride() for tensor in cache.tensors]}")
            )

    def store(self, plan: Plan, k: torch.Tensor, cache: Cache) -> None:
        runner, rows = self._runner_for(plan), k.shape[0]
        runner.flush()
        values = runner.run(programs.quantize_keys, self._bucketed(plan, k, torch.float32), numerics=self._numerics)
        slots = plan.slots[:rows]
        stored = (slots >= 0) & (slots < cache.keys.shape[0] * self.config.page_keys)
        pages = self._pages(cache)
        values = tuple(new[:rows] for new in values)
        # Index -1 is undefined on Gaudi, so a token that is not stored needs somewhere harmless to write.
        if cache.pad_block == cache.num_blocks:  # beyond those that a table may name
            slots = torch.where(stored, slots, cache.pad_block * self.config.page_keys)
        else:
            slots, source = repeat_a_write(slots, stored)
            values = tuple(
                torch.cat((old[0, :1], new)).index_select(0, source) for old, new in zip(pages, values, strict=True)
            )
        for target, new in zip(cache.by_slot or pages, values, strict=True):
            shaped = new.view(rows, *target.shape[1:]) if cache.by_slot else new  # scales may be one column
            write_slots(self.platform.movable(target), slots, self.platform.movable(shaped))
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
        self._run(plan, Call(q, weights, out, scores_out), cache)

    def scores(self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache, out: torch.Tensor) -> None:
        self._run(plan, Call(q, weights, out), cache)

    def select_as_source(self, plan: Plan, call: Call, cache: Cache) -> None:
        self._run(plan, call, cache)

    def select_among(self, plan: Plan, call: Call, cache: Cache) -> None:
        self._run(plan, call, cache)

    def scores_among(self, plan: Plan, call: Call, cache: Cache) -> None:
        self._run(plan, call, cache)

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

    def _gathering_tiles(self) -> list[Tile]:
        """A tile of each shape that can be so long that a later layer's rows gather their candidates."""
        if self.config.candidate_topk_blocks is None:
            return []
        buckets, tiles = self.buckets, []
        for shape, spans in buckets.spans.items():
            keys = buckets.footprint.most_shared_keys(shape) + 1
            if keys <= 2 * max_keys(self.config) + spans[0]:  # spans round a row up to less than that
                tiles.append(buckets.tile(shape, keys))
        return tiles

    def _run(self, plan: Plan, call: Call, cache: Cache) -> None:
        tiles: Tiles = plan.schedule.launches
        pages = self._pages(cache)
        if tiles.looped and call.selects:
            shape, spans = tiles.scored[0]
            lists = () if call.candidates is None else (call.candidates,)
            tensors = *lists, *plan.schedule.tensors, plan.visible, plan.block_table, call.q, call.weights, *pages
            constants = len(lists), len(tiles.scored), shape.rows, *spans
            self._loop.into(call.out, call.scores_out, tensors, constants, call.candidates_out)
            return
        runner, inline = self._runner_for(plan), plan.kind != "host" and not tiles.looped
        self._run_layer(runner, inline, plan.schedule, plan.visible, plan.block_table, call, pages)

    def _select_in_loop(self, tensors: Tensors, outs: Tensors, lists: int, count: int, rows: int, *spans: int) -> None:
        """The first of the `tensors` is a later layer's candidates, if `lists` is 1."""
        tile_table, visible, block_table, q, weights, *pages = tensors[lists:]
        others = {out.dtype: out for out in outs[1:]}
        candidates = tensors[0] if lists else None
        call = Call(q, weights, outs[0], others.get(torch.float32), candidates, others.get(torch.int32))
        schedule = Schedule(Tiles(((TileShape(1, rows), spans),) * count), (tile_table,))
        self._run_layer(self._loop_runner, False, schedule, visible, block_table, call, tuple(pages))

    def _run_layer(
        self,
        runner: Runner,
        inline: bool,
        schedule: Schedule,
        visible: torch.Tensor,
        block_table: torch.Tensor,
        call: Call,
        pages: Tensors,
    ) -> None:
        runner.flush()
        footprint = self._inline_footprint if inline else self.buckets.footprint
        arguments = runner, self._numerics, footprint, schedule, visible, block_table, call.q, call.weights
        if call.candidates_out is not None:
            layer: Layer = SourceLayer(call.candidates_out, *arguments, *pages, inline=inline)
        elif call.candidates is not None:
            layer = LaterLayer(call.candidates, *arguments, *pages, inline=inline)
        else:
            layer = Layer(*arguments, *pages, inline=inline)
        if call.selects:
            layer.select(call.out, call.scores_out)
        else:
            layer.scores(call.out)
        runner.flush()

    def _pages(self, cache: Cache) -> Tensors:
        keys, scales = split_views(self.config, cache.tensors)  # compilers mishandle two views of one written tensor
        return (keys,) if scales is None else (keys, scales)

    def _runner_for(self, plan: Plan) -> Runner:
        """Device plans belong to the caller's graph, and start none of their own."""
        return self._runner if plan.kind == "host" and not torch.compiler.is_compiling() else self._inline

    def _number(self, runner: Runner, value: int) -> torch.Tensor:
        if self.platform.on_gaudi and runner is not self._inline:  # as a constant, each value would need its own graph
            return upload(np.array([value], dtype=np.int32), self.device)
        return torch.full((1,), value, dtype=torch.int32, device=self.device)

    def _bucketed(self, plan: Plan, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A program's own copy of a caller's rows, as many as a warmed graph takes."""
        if plan.kind != "host":
            return rows.to(dtype).contiguous()
        missing = self.traits.padding.tokens(rows.shape[0]) - rows.shape[0]
        rows = own_copy(rows, dtype)
        return torch.nn.functional.pad(rows, (0, 0) * (rows.ndim - 1) + (0, missing)) if missing else rows


def _dynamo_graphs() -> int:
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]
