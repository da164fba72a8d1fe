"""Every step that the runner can form must land on a shape that its warmup compiled."""

import random

import numpy as np
import pytest

from dsa_indexer.warmup.server_buckets import (
    BucketSet,
    ServerLimits,
    Steps,
    coverage,
    design_buckets,
    strategy_buckets,
    write_bucket_file,
)
from dsa_indexer.warmup.server_buckets.upstream import server
from tests.warmup.server_buckets.runners import RUNNERS, every_chunk, every_decode

ONE_SHORT_REQUEST = Steps(np.array([[3, 0]]), np.array([[1, 1]]))
SMALL = {
    "plain": (ServerLimits(96, 32, 6, 4), {}),
    "ragged": (ServerLimits(101, 27, 5, 8), {}),
    "one chunk": (ServerLimits(64, 64, 3, 8), {}),
    "chunk over length": (ServerLimits(40, 100, 2, 16), {}),
    "under a block": (ServerLimits(2, 2, 1), {}),
    "small cache": (ServerLimits(64, 16, 30, 8, num_blocks=8), {}),
    "several prefills": (ServerLimits(90, 50, 8, 4, max_prefill_seqs=5), {}),
    "speculation": (ServerLimits(97, 33, 6, 8, speculative_tokens=3), {}),
    "drafts cross the last block": (ServerLimits(49, 39, 9, 16, speculative_tokens=1), {}),
    "speculation and prefills": (ServerLimits(80, 41, 4, 4, max_prefill_seqs=3, speculative_tokens=1), {}),
    "contiguous": (ServerLimits(48, 16, 6, 4, num_blocks=50, contiguous_pa=True), {}),
    "one bucket": (ServerLimits(96, 32, 6, 4), {"max_prompt_buckets": 1, "max_decode_buckets": 1}),
    "many buckets": (ServerLimits(64, 32, 4, 4), {"max_prompt_buckets": 500, "max_decode_buckets": 500}),
    "bounded padding": (ServerLimits(100, 48, 7, 4, max_prefill_seqs=2), {"max_padding": 0.25}),
    "fitted": (ServerLimits(96, 32, 6, 4), {"steps": ONE_SHORT_REQUEST}),
}


def start(runner_type, buckets, limits, tmp_path):
    write_bucket_file(tmp_path / "buckets.txt", buckets)
    runner = runner_type(tmp_path / "buckets.txt", limits)
    return runner, *runner.warm_up()


def check_small(runner_type, limits, options, tmp_path):
    buckets = design_buckets(limits, **options)
    runner, prompts, decodes = start(runner_type, buckets, limits, tmp_path)
    assert runner.prompt == buckets.prompt
    assert prompts == set(buckets.prompt)
    assert set(buckets.decode) <= set(runner.decode)
    assert [chunk for chunk in every_chunk(limits) if runner.prompt_shapes([chunk])[0] not in prompts] == []
    assert [step for step in every_decode(limits) if runner.decode_shape(*step) not in decodes] == []
    assert f"up to {limits.max_model_len} of" in buckets.notes[0]
    assert not any("not warmed" in note for note in buckets.notes)
    rng = random.Random(0)
    for _ in range(300):
        longest = rng.randint(1, limits.max_query)
        chunks = [(rng.randint(1, longest), 0) for _ in range(rng.randint(1, limits.max_num_seqs))]
        assert set(runner.prompt_shapes(chunks)) <= prompts


@pytest.mark.parametrize("runner_type", RUNNERS)
@pytest.mark.parametrize("name", SMALL)
def test_every_step_is_warm_within_small_limits(name, runner_type, tmp_path):
    check_small(runner_type, *SMALL[name], tmp_path)


PARTIAL_DRAFTS = {
    "two": (ServerLimits(96, 64, 9, 8, speculative_tokens=2), {}),
    "three": (ServerLimits(97, 128, 10, 8, speculative_tokens=3), {}),
    "five": (ServerLimits(64, 512, 13, 8, speculative_tokens=5), {}),
    "small cache": (ServerLimits(96, 128, 8, 8, num_blocks=14, speculative_tokens=3), {}),
    "contiguous": (ServerLimits(48, 64, 5, 4, num_blocks=40, speculative_tokens=3, contiguous_pa=True), {}),
    "few buckets": (ServerLimits(96, 128, 10, 8, speculative_tokens=3), {"max_decode_buckets": 9}),
    "bounded padding": (ServerLimits(96, 128, 10, 8, speculative_tokens=3), {"max_padding": 0.4}),
    "ceiling at warmup's cap": (ServerLimits(26, 93, 12, 8, num_blocks=6, speculative_tokens=2), {"max_padding": 0.26}),
    "fitted": (ServerLimits(96, 128, 10, 8, speculative_tokens=3), {"steps": ONE_SHORT_REQUEST}),
}


@pytest.mark.parametrize("runner_type", RUNNERS)
@pytest.mark.parametrize("name", PARTIAL_DRAFTS)
def test_drafts_of_every_length_are_warm(name, runner_type, tmp_path):
    limits, options = PARTIAL_DRAFTS[name]
    buckets = design_buckets(limits, **options)
    runner, _, decodes = start(runner_type, buckets, limits, tmp_path)
    steps = every_decode(limits, partial_drafts=True)
    assert [step for step in steps if runner.decode_shape(*step) not in decodes] == []
    assert max(runner.decode)[0] <= limits.chunk_size
    assert not any("may compile" in note for note in buckets.notes)
    if "max_padding" not in options:
        assert len(runner.decode) <= options.get("max_decode_buckets", len(strategy_buckets(limits, "exp").decode))


@pytest.mark.parametrize(
    ("chunk", "partial", "ending"),
    [(71, True, "may compile; covering it takes a chunk size of 72."), (72, False, "which pads its drafts.")],
)
def test_partial_drafts_that_are_left_cold_are_reported(chunk, partial, ending):
    buckets = design_buckets(ServerLimits(96, chunk, 6, 8, speculative_tokens=3, partial_drafts=partial))
    assert max(buckets.decode)[0] == 6
    assert buckets.notes[-1].endswith(ending)


def random_case(seed):
    rng = random.Random(seed)
    length, chunk, seqs, block = rng.randint(8, 120), rng.randint(8, 60), rng.randint(1, 9), rng.choice([4, 8, 16])
    drafts = rng.choice([0, 0, 1, 2])
    prefills = rng.randint(1, min(seqs, chunk // (drafts + 2)))
    cache = rng.choice([None, -(-length // block) + rng.randint(0, 20)])
    options = rng.choice(
        [{}, {"max_padding": rng.uniform(0, 0.5)}, {"max_prompt_buckets": prefills + rng.randrange(9)}]
    )
    return ServerLimits(length, chunk, seqs, block, prefills, cache, drafts), options


@pytest.mark.parametrize("runner_type", RUNNERS)
@pytest.mark.parametrize("seed", range(10))
def test_every_step_is_warm_within_random_limits(seed, runner_type, tmp_path):
    check_small(runner_type, *random_case(seed), tmp_path)


@pytest.mark.parametrize("runner_type", RUNNERS)
def test_the_end_of_a_long_model_is_warm_where_exp_is_cold(runner_type, long_limits, long_buckets, tmp_path):
    length = long_limits.max_model_len
    chunks = [(query, length - query - back) for query in range(1, 8193, 37) for back in (0, 1, 127, 128, 3000)]

    def cold(buckets):
        runner, prompts, _ = start(runner_type, buckets, long_limits, tmp_path)
        return [chunk for chunk in chunks if runner.prompt_shapes([chunk])[0] not in prompts]

    assert cold(long_buckets) == []
    assert cold(strategy_buckets(long_limits, "exp")) != []


@pytest.mark.parametrize("runner_type", RUNNERS)
@pytest.mark.parametrize("seed", range(8))
def test_the_model_of_the_server_agrees_on_arbitrary_files(seed, runner_type, tmp_path):
    rng = random.Random(seed)
    limits = ServerLimits(rng.randint(50, 70), 24, 4, 4, speculative_tokens=seed % 3)
    prompt = {(1, rng.choice([4, 8, 9, 16, 24, 32]), rng.randint(0, 19)) for _ in range(30)}
    decode = {(rng.randint(1, 4), 1, rng.randint(1, 75)) for _ in range(25)}
    buckets = BucketSet(sorted(prompt), sorted(decode))
    runner, prompts, decodes = start(runner_type, buckets, limits, tmp_path)
    served = server.as_served(buckets, limits)
    warm = server.warmed(served, limits)
    assert (served.prompt, served.decode) == (runner.prompt, runner.decode)
    assert (warm.prompt, warm.decode) == (sorted(prompts), sorted(decodes))

    ends = [sum(chunk) for chunk in every_chunk(limits) if runner.prompt_shapes([chunk])[0] not in prompts]
    cold = coverage.cold_chunks(served.prompt, warm.prompt, limits)
    assert coverage.covered_length(cold, limits) == min(ends, default=limits.max_model_len + 1) - 1


def test_a_bucket_at_the_cap_hides_the_one_beyond_it():
    limits = ServerLimits(1024, 512, 1)
    alone = BucketSet([(1, 512, 0), (1, 512, 8)], [(1, 1, 8)])
    hidden = BucketSet([(1, 512, 4), (1, 512, 8)], [(1, 1, 8)])
    assert server.warmed(alone, limits).prompt == alone.prompt
    assert server.warmed(hidden, limits).prompt == [(1, 512, 4)]
    assert coverage.cold_chunks(hidden.prompt, [(1, 512, 4)], limits) == [(1, 511, 513)]


@pytest.mark.parametrize("runner_type", RUNNERS)
@pytest.mark.parametrize("seed", range(40))
def test_cold_decodes_of_a_tiny_cache_are_reported(seed, runner_type, tmp_path):
    rng = random.Random(seed)
    length, seqs, cache, drafts = rng.randint(9, 40), rng.randint(2, 12), rng.randint(6, 20), rng.randint(1, 3)
    limits = ServerLimits(length, 256, seqs, 8, 1, cache, drafts, contiguous_pa=seed % 4 > 0)
    buckets = design_buckets(limits)
    runner, _, decodes = start(runner_type, buckets, limits, tmp_path)
    is_cold = any(runner.decode_shape(*step) not in decodes for step in every_decode(limits, partial_drafts=True))
    assert any("not warmed" in note for note in buckets.notes) == is_cold


def test_the_least_cold_decode_is_found():
    limits = ServerLimits(1024, 512, 4)
    buckets = [(2, 1, 16), (4, 1, 20)]
    assert coverage.cold_decode(buckets, buckets, limits) == (3, 21)
    assert coverage.cold_decode([*buckets, (4, 1, 32)], [*buckets, (4, 1, 32)], limits) is None


@pytest.mark.parametrize("runner_type", RUNNERS)
@pytest.mark.parametrize(
    ("limits", "count"),
    [
        (ServerLimits(100, 40, 6, 8, data_parallel=True), None),
        (ServerLimits(96, 128, 9, 8, num_blocks=14, data_parallel=True), 7),
        (ServerLimits(64, 20, 4, 4, num_blocks=30, contiguous_pa=True, data_parallel=True), None),
    ],
)
def test_data_parallel_ranks_pad_each_other_to_warm_shapes(runner_type, limits, count, tmp_path):
    buckets = design_buckets(limits, count, count)
    write_bucket_file(tmp_path / "buckets", buckets)
    runner = runner_type(tmp_path / "buckets", limits)
    prompts, decodes = runner.warm_up()
    alone = {runner.prompt_shapes([chunk])[0] for chunk in every_chunk(limits)}
    assert {tuple(map(max, first, second)) for first in alone for second in alone} <= prompts
    assert 1 < len(prompts) <= (count or len(prompts))
    # The ranks agree on the batch, and then each looks up its own blocks at that batch.
    for batch, blocks, _, highest_id in every_decode(limits):
        own = runner.find_decode(batch, blocks)[0]
        for agreed in {size for size, _, _ in decodes if size >= own}:
            padded = runner.find_decode(agreed, blocks if highest_id is None else highest_id + 1)[2]
            assert (agreed, 1, padded) in decodes
    assert any("are covered too" in note for note in buckets.notes)
