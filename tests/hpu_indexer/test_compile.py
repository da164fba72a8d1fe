"""The programs under torch.compile, and the back end inside a caller's compiled function."""

import contextlib
import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.checks import FP8
from dsa_indexer.hpu import gaudi
from dsa_indexer.scripts.bench import host_costs
from dsa_indexer.warmup import warm_up
from tests.support.gaudi import steps
from tests.support.gaudi.audit import gaudi_audit
from tests.support.gaudi.stand_in import gaudi_stand_in

# Query lengths and sequence lengths. Each leaves rows that the one before it filled.
REPLAYS = [([5, 1, 2], [1024, 700, 8]), ([0, 3, 0], [0, 999, 0]), ([1, 1, 4], [30, 1000, 4])]
BOUNDS = {"num_tokens": 8, "max_query_len": 5, "max_seq_len": 1024}
AUTOCAST = functools.partial(torch.autocast, "cpu")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def dynamo_graphs():
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    ("backend", "overrides"),
    [
        ("hpu_backend", {"max_model_len": 2048, "max_num_seqs": 2, "max_num_batched_tokens": 4}),
        ("eager", {"max_model_len": 1024, "max_num_batched_tokens": 4, "cache_dtype": "bf16", "compress_ratio": 4}),
    ],
)
def test_dynamo_compiles_nothing_after_warm_up(backend, overrides, monkeypatch):
    monkeypatch.setattr(gaudi, "COMPILE_BACKEND", backend)
    config = steps.small_config(**overrides)
    table = steps.shuffled_table(config)
    with gaudi_stand_in(mode="compile") as card, gaudi_audit():
        indexer, cold = Indexer(config), dynamo_graphs()
        caches = [steps.filled_cache(indexer, layer) for layer in range(2)]
        warm_up(indexer, caches[0])
        warmed = dynamo_graphs()
        assert warmed - cold == len(indexer._backend._runner._graphs)
        assert card.backend_compilations == (warmed - cold if backend == "hpu_backend" else 0)
        for number, (*lengths, dtypes) in enumerate(steps.varied_steps(config, 15)):
            with torch.inference_mode() if number % 2 else contextlib.nullcontext():
                plan, cache = indexer.plan(*lengths, table), caches[number // 2 % 2]
                k, q, weights = inputs = steps.activations(config, plan.padded_tokens, *dtypes)
                out = torch.zeros((plan.padded_tokens + 1, config.topk + 3), dtype=torch.int32)
                indexer.store(plan, steps.strided(k), cache)
                indices = indexer.select(plan, steps.strided(q), steps.strided(weights), cache, out)
                results = indices, indexer.to_slots(plan, indices)
            assert dynamo_graphs() == warmed, (lengths, dtypes)
            steps.check_layer(indexer, *lengths, table, cache, inputs, results)


def test_programs_stay_warm_in_a_callers_modes():
    """A layer with one of vLLM's parameters runs without __torch_function__ as a graph, and with it when eager."""
    config = steps.small_config(max_model_len=128, max_num_seqs=1, max_num_batched_tokens=1)
    lengths, table = ([1], [100]), steps.shuffled_table(config)
    with gaudi_stand_in(mode="compile") as card:
        indexer = Indexer(config)
        cache, plan, inputs = steps.filled_cache(indexer), indexer.plan(*lengths, table), steps.activations(config, 1)
        steps.run_layer(indexer, plan, cache, *inputs)
        warmed = card.backend_compilations
        for mode in (torch._C.DisableTorchFunctionSubclass, torch._C.DisableTorchFunction, AUTOCAST):
            with mode():
                results = steps.run_layer(indexer, plan, cache, *inputs)
            assert card.backend_compilations == warmed > 0
            steps.check_layer(indexer, *lengths, table, cache, inputs, results)


@pytest.mark.slow
def test_inductor_selects_exactly_the_top_of_its_scores():
    config = steps.small_config(max_model_len=256, max_num_batched_tokens=4)
    lengths, table = ([4], [250]), steps.shuffled_table(config)
    indexer, cold = Indexer(config, "cpu", compile=True), dynamo_graphs()
    cache, plan = steps.filled_cache(indexer), indexer.plan(*lengths, table)
    inputs = steps.activations(config, 4)
    results = steps.run_layer(indexer, plan, cache, *inputs)
    steps.check_exact(indexer, plan, *inputs[1:], cache, results[0])
    steps.check_layer(indexer, *lengths, table, cache, inputs, results)
    assert indexer.runtime.traits.compilations() - cold == 7  # one graph for each program


@pytest.mark.parametrize(
    ("kind", "planned", "backend", "q_dtype"),
    [
        ("device", "inside", "hpu_backend", torch.bfloat16),
        ("device", "refreshed", "hpu_backend", FP8),
        ("device", "outside", "eager", torch.float32),
        ("blocks", "inside", "hpu_backend", torch.bfloat16),
        ("blocks", "outside", "eager", FP8),
    ],
)
def test_a_callers_function_compiles_once(kind, planned, backend, q_dtype):
    config = steps.small_config(max_model_len=1024)
    table = steps.shuffled_table(config)
    with gaudi_stand_in(mode="compile"), torch.inference_mode(planned == "inside"):
        indexer, counter = Indexer(config), CompileCounterWithBackend(backend)
        cache, kept = steps.filled_cache(indexer), None
        if planned == "refreshed":
            kept = indexer.plan_from_device(*steps.device_lengths([0, 0, 0], [0, 0, 0]), table, **BOUNDS)

        def make_plan(*metadata):
            if kind == "blocks":
                return indexer.plan_from_blocks(*metadata)
            return indexer.plan_from_device(*metadata, table, **BOUNDS, out=kept)

        @torch.compile(backend=counter, fullgraph=True, dynamic=False)
        def layer(metadata, *inputs):
            return steps.run_layer(indexer, metadata if planned == "outside" else make_plan(*metadata), cache, *inputs)

        for seed, (query_lens, seq_lens) in enumerate(REPLAYS):
            metadata, tokens = steps.device_lengths(query_lens, seq_lens), BOUNDS["num_tokens"]
            if kind == "blocks":
                query_lens, metadata, tokens = [1, 1, 1], steps.block_list(config, seq_lens, table, 128), 3
            inputs = steps.activations(config, tokens, q_dtype, seed=seed)
            results = layer(make_plan(*metadata) if planned == "outside" else metadata, *inputs)
            steps.check_layer(indexer, query_lens, seq_lens, table, cache, inputs, results)
            assert kept is None or kept.visible.max() == max(seq_lens)
    assert counter.frame_count == 1


def test_a_long_prefill_loops_over_warmed_programs_within_a_callers_function():
    config = steps.small_config(max_model_len=128, max_num_seqs=2, max_num_batched_tokens=8, max_scratch_mb=0.1)
    table, bounds = steps.shuffled_table(config), (64, 64, 128)
    with gaudi_stand_in(mode="compile"):
        indexer = Indexer(config)
        cache = steps.filled_cache(indexer)
        warm_up(indexer, cache)
        warmed = dynamo_graphs()

        @torch.compile(backend="hpu_backend", fullgraph=True, dynamic=False)
        def layer(lengths, *inputs):
            return steps.run_layer(indexer, indexer.plan_from_device(*lengths, table, *bounds), cache, *inputs)

        for seed, lengths in enumerate([([59, 5], [128, 70]), ([0, 9], [0, 99])]):
            plan = indexer.plan_from_device(*steps.device_lengths(*lengths), table, *bounds)
            assert plan.schedule.launches.looped
            inputs = steps.activations(config, 64, seed=seed)
            results = layer(steps.device_lengths(*lengths), *inputs)
            steps.check_layer(indexer, *lengths, table, cache, inputs, results)
            steps.check_exact(indexer, plan, *inputs[1:], cache, results[0])
    assert dynamo_graphs() == warmed + 1


@pytest.mark.parametrize(("bucket", "most"), [("8192 x 128K", 100), ("32 decodes x 32K", 800)])
def test_a_traced_layer_is_small(bucket, most):
    with gaudi_stand_in(mode="compile"):
        assert 50 < host_costs.trace_layer(Indexer(IndexerConfig()), *host_costs.TRACED_STEPS[bucket]).nodes <= most
