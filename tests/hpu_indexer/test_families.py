"""Always-selected keys and candidate blocks on the stand-in: warm, traceable, within the budget, and at what cost."""

import contextlib
import dataclasses
import random

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.config import max_blocks
from dsa_indexer.hpu import gaudi
from dsa_indexer.hpu.runner import Runner
from dsa_indexer.scripts.support.memory import peak_scratch
from dsa_indexer.warmup import warm_up
from tests.hpu_indexer.test_budget import quoted_minimum, random_case, without_repeats
from tests.support.gaudi import steps
from tests.support.gaudi.audit import gaudi_audit
from tests.support.gaudi.stand_in import gaudi_stand_in
from tests.support.gaudi.work import Work, without_data

DRAFTS = {"num_speculative_tokens": 1, "max_num_seqs": 2}
FORCED = {"first_keys": 2, "recent_keys": 5}
BLOCKS = {"candidate_block_size": 4, "candidate_topk_blocks": 300}


def run_layers(indexer, plan, cache, q, weights, blocks):
    """A layer of each kind that the config has."""
    if indexer.config.candidate_topk_blocks is None:
        return [indexer.select(plan, q, weights, cache)]
    source = indexer.select(plan, q, weights, cache, candidates_out=blocks)
    return [source, blocks, indexer.select(plan, q, -weights, cache, candidates=blocks)]


def new_lists(config, rows):
    return torch.zeros((rows, config.candidate_topk_blocks or 1), dtype=torch.int32)


@pytest.mark.parametrize(
    ("mode", "fields"),
    [
        ("lazy", FORCED),
        pytest.param("lazy", BLOCKS, marks=pytest.mark.slow),
        pytest.param("lazy", {**BLOCKS, **DRAFTS, "max_scratch_mb": 0.25}, marks=pytest.mark.slow),
        pytest.param("compile", {**BLOCKS, "max_num_seqs": 1, "max_num_batched_tokens": 4}, marks=pytest.mark.slow),
    ],
)
def test_nothing_compiles_after_warm_up(mode, fields):
    config = steps.small_config(**{"max_num_batched_tokens": 4, **fields})
    table = steps.shuffled_table(config)
    with gaudi_stand_in("GAUDI3", mode) as card, gaudi_audit() as audit:
        indexer = Indexer(config)
        cache = steps.filled_cache(indexer)
        warm_up(indexer, cache, progress=False)
        audit.seal()
        warmed = gaudi.compilations(), card.captures
        for *lengths, dtypes in steps.varied_steps(config, 24):
            plan = indexer.plan(*lengths, table)
            inputs = steps.activations(config, plan.padded_tokens, *dtypes)[1:]
            run_layers(indexer, plan, cache, *inputs, new_lists(config, plan.padded_tokens))
            gaudi.synchronize()
            assert (gaudi.compilations(), card.captures) == warmed, (lengths, dtypes)


def test_warm_up_counts_the_programs_of_candidates(monkeypatch):
    programs, run = set(), Runner.run

    def record(runner, program, *tensors, **constants):
        programs.add((program, *constants.items(), *((tensor.shape, tensor.dtype) for tensor in tensors)))
        return run(runner, program, *tensors, **constants)

    monkeypatch.setattr(Runner, "run", record)
    with gaudi_stand_in(mode="compile"):
        indexer = Indexer(steps.small_config(max_num_batched_tokens=2, **BLOCKS), compile=False)
        warm_up(indexer, indexer.new_cache(1), progress=False)
        assert indexer.runtime.warmup([]).graphs == len(programs)


@pytest.mark.parametrize(
    ("kind", "fields", "tokens"),
    [("device", BLOCKS, 3), ("blocks", BLOCKS, 2), ("blocks", FORCED, 2), ("looped", BLOCKS, 40)],
)
def test_a_callers_function_compiles_once(kind, fields, tokens):
    config = steps.small_config(max_num_batched_tokens=4, max_scratch_mb=1 if kind == "looped" else 8, **fields)
    table = steps.shuffled_table(config)
    torch._dynamo.reset()
    with gaudi_stand_in(mode="compile"):
        indexer, counter = Indexer(config, compile=False), CompileCounterWithBackend("aot_eager")
        cache = steps.filled_cache(indexer)

        def make_plan(metadata):
            if kind == "blocks":
                return indexer.plan_from_blocks(*metadata)
            return indexer.plan_from_device(*metadata, table, tokens, tokens - 1, 4096)

        def layers(metadata, q, weights):
            return run_layers(indexer, make_plan(metadata), cache, q, weights, new_lists(config, tokens))

        compiled = torch.compile(layers, backend=counter, fullgraph=True, dynamic=False)
        for seq_lens in ([4000, 70], [90, 2000]):
            metadata = steps.device_lengths([tokens - 1, 1], seq_lens)
            if kind == "blocks":
                metadata = steps.block_list(config, seq_lens, table, 300)
            inputs = steps.activations(config, tokens)[1:]
            assert make_plan(metadata).schedule.launches.looped == (kind == "looped")
            assert all(map(torch.equal, compiled(metadata, *inputs), layers(metadata, *inputs)))
    assert counter.frame_count == 1


@pytest.mark.parametrize("seed", [*range(24), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(24, 80))])
def test_peak_scratch_stays_within_the_budget(seed):
    config, kind, query_lens, seq_lens, q_dtype, _ = random_case(seed)
    rng = random.Random(seed)
    size = rng.choice([size for size in (1, 2, 8, 16) if config.page_keys % size == 0])
    blocks = min(-(-config.topk // size) * rng.choice((1, 4, 32)), 4096)
    fields = {"candidate_block_size": size, "candidate_topk_blocks": blocks} if seed % 3 else {"recent_keys": 1}
    config = dataclasses.replace(config, **fields)
    config = dataclasses.replace(config, max_scratch_mb=max(config.max_scratch_mb, quoted_minimum(config)))
    with gaudi_stand_in() if seed % 2 else contextlib.nullcontext():
        indexer = Indexer(config, "cpu")
        table = torch.zeros((len(seq_lens), max_blocks(config)), dtype=torch.int32)
        cache, plan = indexer.new_cache(1), without_repeats(steps.make_plan(indexer, kind, query_lens, seq_lens, table))
        _, q, weights = steps.activations(config, plan.padded_tokens, q_dtype)
        out, lists = torch.empty((len(q), config.topk), dtype=torch.int32), new_lists(config, len(q))

        def layers():
            for role in ({"candidates_out": lists}, {"candidates": lists}) if seed % 3 else ({},):
                indexer.select(plan, q, weights, cache, out, **role)

        assert peak_scratch(indexer, layers) <= indexer.runtime.budget.usable_bytes


@pytest.mark.parametrize(
    ("kind", "query_lens"),
    [("host", [1] * 32), ("host", [256]), ("device", [1] * 32), ("device", [256]), ("blocks", [1] * 32)],
)
def test_a_later_layers_work_follows_its_candidates(kind, query_lens):
    config = IndexerConfig.from_model("deepseek-v4.1", compress_ratio=1, max_scratch_mb=512)
    rows, table = sum(query_lens), torch.zeros((32, max_blocks(config)), dtype=torch.int32)
    for context in (1 << 17, 1 << 19):
        with gaudi_stand_in():
            indexer = Indexer(config, compile=False)
            plan = steps.make_plan(indexer, kind, query_lens, [context] * len(query_lens), table)
            with without_data(indexer, rows) as (cache, _, q, weights):
                lists = new_lists(config, rows)
                with Work() as work:
                    indexer.select(plan, q, weights, cache, candidates=lists)
        assert work.products == rows * config.num_heads * 2048 * 8
        assert 0 < work.topk_elements <= 0.75 * rows * 2048 * 8
        assert work.eager_operators == []
