"""`select` keeps within `max_scratch_mb`, by the allocator's own count."""

import collections
import contextlib
import dataclasses
import random
import re

import pytest
import torch

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.budget import Budget
from dsa_indexer.checks import FLOATS, FP8
from dsa_indexer.config import max_blocks
from dsa_indexer.scripts.support.memory import peak_scratch
from tests.support.gaudi import steps
from tests.support.gaudi.stand_in import gaudi_stand_in

TOO_SMALL_MB = 1e-4


def quoted_minimum(config):
    with pytest.raises(ValueError, match="max_scratch_mb must be at least") as error:
        Indexer(dataclasses.replace(config, max_scratch_mb=TOO_SMALL_MB), "cpu")
    return float(re.search(r"at least ([\d.]+)", str(error.value))[1])


def without_repeats(plan):
    """Memory follows shapes alone, so two of each tile and of each span show the peak in a fraction of the time."""

    def at_most_twice(items):
        return tuple(item for item, count in collections.Counter(items).items() for _ in range(min(count, 2)))

    tiles = plan.schedule.launches
    scored = at_most_twice((shape, at_most_twice(spans)) for shape, spans in tiles.scored)
    return dataclasses.replace(plan, schedule=plan.schedule._replace(launches=tiles._replace(scored=scored)))


def share_of_budget(config, kind, query_lens, seq_lens, q_dtype, strided=False):
    indexer = Indexer(config, "cpu")
    table = torch.zeros((len(seq_lens), max_blocks(config)), dtype=torch.int32)  # one block serves for all
    cache, plan = indexer.new_cache(1), without_repeats(steps.make_plan(indexer, kind, query_lens, seq_lens, table))
    _, q, weights = steps.activations(config, plan.padded_tokens, q_dtype)
    out = torch.empty((plan.padded_tokens, config.topk), dtype=torch.int32)
    if strided:
        q, weights, out = map(steps.strided, (q, weights, out))
    usable = Budget.on(
        torch.device("cpu"), config.max_scratch_mb
    ).usable_bytes  # the CPU's allocator rounds nothing up, so it gets no slack
    return peak_scratch(indexer, lambda: indexer.select(plan, q, weights, cache, out)) / usable


def random_case(seed):
    """A config and a step whose size follows the budget: enough to fill a few tiles."""
    rng = random.Random(seed)
    ratio, page_keys = rng.choice((1, 1, 4)), rng.choice((1, 2, 16, 48, 64))
    config = IndexerConfig(
        num_heads=rng.choice((1, 3, 16, 64, 128)),
        head_dim=rng.choice((1, 8, 40, 128, 256)),
        topk=rng.choice((1, 5, 64, 300, 2048, 2049)),
        block_size=ratio * page_keys,
        compress_ratio=ratio,
        cache_dtype=rng.choice(("fp8", "bf16")),
        num_speculative_tokens=rng.choice((0, 0, 2)),
        max_num_seqs=64,
        max_num_batched_tokens=1024,
        max_model_len=1 << 16,
    )
    budget = quoted_minimum(config) * rng.choice((1, 1, 1.5, 3, 10, 40, 200))
    config = dataclasses.replace(config, max_scratch_mb=min(budget, 32))
    kind = rng.choice(steps.KINDS)
    requests = rng.choice((1, 2, 5, 17, 64))
    rows = 1 if kind == "blocks" else min(rng.choice((1, 3, 16, 70, 300)), 1024 // requests)
    key_bytes = 16 + config.head_dim + rows * (10 + config.num_heads)
    keys = max(int(rng.choice((0.3, 1, 4)) * config.max_scratch_mb * 2**20 / requests / key_bytes), config.topk + 1)
    if keys * key_bytes * requests > 8 * config.max_scratch_mb * 2**20:
        requests, rows = min(requests, 2), min(rows, 3)
    longest = min(max(keys * ratio, rows), config.max_model_len)
    seq_lens = [longest, *(rng.randint(max(rows, longest // rng.choice((1, 8))), longest) for _ in range(requests - 1))]
    return config, kind, [rows] * requests, seq_lens, rng.choice((*FLOATS, FP8)), rng.random() < 0.3


@pytest.mark.parametrize("seed", range(80))
def test_peak_scratch_stays_within_the_budget(seed):
    with gaudi_stand_in() if seed % 2 else contextlib.nullcontext():
        assert share_of_budget(*random_case(seed)) <= 1


@pytest.mark.parametrize("kind", steps.KINDS)
@pytest.mark.parametrize("context", [1 << 17, 1 << 20])
def test_long_rows_use_much_of_the_budget_and_no_more(context, kind):
    config = steps.small_config(num_heads=8, topk=512, block_size=128, max_model_len=context)
    assert 0.25 < share_of_budget(config, kind, [4, 1], [context, context // 3], torch.bfloat16) <= 1


def test_the_default_budget_holds_the_tallest_and_widest_tile():
    config = IndexerConfig(num_heads=4, head_dim=16, max_scratch_mb=512)
    assert 0.5 < share_of_budget(config, "device", [256], [config.max_model_len], torch.bfloat16) <= 1


@pytest.mark.parametrize("kind", steps.KINDS)
@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"num_heads": 64, "head_dim": 128, "topk": 2048, "block_size": 128},
        {"num_heads": 1, "head_dim": 256, "block_size": 1024, "cache_dtype": "bf16"},
    ],
)
def test_the_quoted_minimum_works(overrides, kind):
    config = steps.small_config(**overrides)
    config = dataclasses.replace(config, max_scratch_mb=quoted_minimum(config))
    lengths, table = ([1, 1] if kind == "blocks" else [2, 1], [2200, 70]), steps.shuffled_table(config)
    assert share_of_budget(config, kind, *lengths, torch.float32) <= 1
    indexer = Indexer(config, "cpu")
    cache, plan = steps.filled_cache(indexer), steps.make_plan(indexer, kind, *lengths, table)
    inputs = steps.activations(config, plan.padded_tokens)
    steps.check_layer(indexer, *lengths, table, cache, inputs, steps.run_layer(indexer, plan, cache, *inputs))
