"""Counts, padding and errors of the design. `pytest -s` prints the figures on the real traces."""

import itertools

import numpy as np
import pytest

from dsa_indexer.scripts.buckets.report import Traffic, measure
from dsa_indexer.scripts.buckets.trace_steps import steps_of, trace_steps
from dsa_indexer.scripts.support.traces import Request
from dsa_indexer.warmup.server_buckets import (
    BucketSet,
    ServerLimits,
    Steps,
    design_buckets,
    strategy_buckets,
    token_totals,
    write_bucket_file,
)
from dsa_indexer.warmup.server_buckets.padding import decode_padding, draft_paddings, prompt_padding
from dsa_indexer.warmup.server_buckets.product_search import ProductSearch
from dsa_indexer.warmup.server_buckets.search import Grid, Search
from dsa_indexer.warmup.server_buckets.upstream import server
from dsa_indexer.warmup.server_buckets.upstream.strategies import listed_buckets
from tests.support.paths import TRACES
from tests.warmup.server_buckets.runners import PlainRunner, every_chunk, every_decode


def figures(buckets, limits, steps):
    return measure(buckets, limits, Traffic([steps.prompt], [steps.decode]))


def assert_beats(ours, exp):
    assert ours.prompt_buckets <= exp.prompt_buckets
    assert ours.decode_buckets <= exp.decode_buckets
    for name in ("padded_tokens", "padded_pairs", "padded_batch", "padded_blocks"):
        assert getattr(ours, name) < getattr(exp, name), name


@pytest.mark.skipif(not TRACES.is_dir(), reason="needs the Mooncake and Azure traces")
@pytest.mark.parametrize(
    ("name", "exp_padding", "most_pairs"),
    [("mooncake_conversation.jsonl", (0.059, 0.416), 0.114), ("azure_conversation.csv", (0.202, 0.357), 0.129)],
)
def test_real_traces(name, exp_padding, most_pairs, long_limits, long_buckets):
    steps = trace_steps(TRACES / name, long_limits)
    exp = figures(strategy_buckets(long_limits, "exp"), long_limits, steps)
    unfitted = figures(long_buckets, long_limits, steps)
    fitted = figures(design_buckets(long_limits, steps=steps), long_limits, steps)
    pad = figures(strategy_buckets(long_limits, "pad"), long_limits, steps)
    for label, row in {"exp": exp, "pad": pad, "no trace": unfitted, "fitted": fitted}.items():
        print(f"\n{name}, {label}:", {field: round(value, 3) for field, value in vars(row).items()}, end="")
    assert (exp.padded_tokens, exp.padded_pairs) == pytest.approx(exp_padding, abs=5e-4)
    assert_beats(unfitted, exp)
    assert_beats(fitted, exp)
    assert unfitted.padded_pairs <= most_pairs
    assert fitted.padded_pairs <= 0.055


@pytest.mark.parametrize(("shortest", "longest"), [(20, 600), (500, 3000), (3000, 20000), (10000, 60000)])
def test_other_traffic_is_padded_less_than_by_exp(shortest, longest, long_limits, long_buckets):
    lengths = np.random.default_rng(1).integers(shortest, longest, 2000)
    steps = steps_of([Request(int(length), 100) for length in lengths], long_limits)
    exp = strategy_buckets(long_limits, "exp")
    assert_beats(figures(long_buckets, long_limits, steps), figures(exp, long_limits, steps))


def agent_steps(turns, limits):
    """Conversations that open with 20,000 to 100,000 tokens. Each turn finds them cached, and adds 100 to 600."""
    rng, requests = np.random.default_rng(1), []
    for opening in rng.integers(20_000, 100_000, 200):
        lengths = np.cumsum([opening, *rng.integers(100, 601, turns)]).tolist()
        requests += [Request(length, 1, cached_tokens=cached) for cached, length in itertools.pairwise([0, *lengths])]
    return steps_of(requests, limits).prompt


def test_agents_are_padded_little_without_a_trace(long_limits, long_buckets):
    exp, pairs = strategy_buckets(long_limits, "exp"), {}
    for turns in (5, 20, 50):
        steps = agent_steps(turns, long_limits)
        ours, theirs = (prompt_padding(each.prompt, steps, long_limits) for each in (long_buckets, exp))
        print(f"\n{turns} turns: ours {ours}, exp {theirs}", end="")
        pairs[turns] = ours.attention
        assert ours.attention < theirs.attention
    assert len(long_buckets.prompt) == 144
    assert max(pairs[5], pairs[20]) <= 0.15


def test_a_fit_finds_the_shapes_of_uniform_requests():
    limits = ServerLimits(32768, 2048, 16)
    steps = steps_of([Request(2048 * 3 + 640, 50)] * 40, limits)
    buckets = design_buckets(limits, 20, 40, steps)
    assert prompt_padding(buckets.prompt, steps.prompt, limits) == (0, 0)
    assert (16, 1, 16 * 54) in buckets.decode
    assert buckets == design_buckets(limits, 20, 40, steps)


def test_steps_follow_prefix_hits_and_chunks():
    requests = [
        Request(1300, 2, (1, 2, 3)),
        Request(1500, 1, (1, 2, 4)),
        Request(1024, 1, (1, 2)),
        Request(600, 0, (2, 1)),
    ]
    steps = steps_of(requests, ServerLimits(4096, 1000, 4))
    assert steps.prompt.tolist() == [[1000, 0], [300, 1000], [476, 1024], [128, 896], [600, 0]]
    assert np.unique(steps.decode, axis=0).tolist() == [[1, 11]]


def test_padding_is_padded_over_real():
    limits = ServerLimits(4096, 1024, 4)
    assert prompt_padding([(1, 256, 2)], np.array([[128, 128]]), limits) == (1, 3)
    assert decode_padding([(4, 1, 30)], np.array([[2, 10], [3, 30]])) == pytest.approx((0.6, 0.5))


def test_the_search_finds_the_optimum_of_a_small_grid():
    rng = np.random.default_rng(0)
    row, column = np.indices((3, 4)) + 1.0
    everywhere = np.ones((3, 4), dtype=bool)
    search = Search(
        Grid(np.stack([row, row * column]), everywhere, everywhere, ~everywhere, ~everywhere), rng.random((2, 3, 4))
    )
    masks = [np.isin(np.arange(12), cells).reshape(3, 4) for cells in itertools.combinations(range(12), 4)]
    start = np.arange(12).reshape(3, 4) == 11
    assert search.cost(search.best([start], 4)) == pytest.approx(min(map(search.cost, masks)))


def test_the_product_search_finds_the_best_columns_for_one_row():
    rng = np.random.default_rng(0)
    price, demand, everywhere = np.arange(1.0, 9).reshape(1, 1, 8), rng.random((1, 1, 8)), np.ones((1, 8), dtype=bool)
    grid = Grid(price, everywhere, everywhere, ~everywhere, ~everywhere)
    masks = [np.isin(np.arange(8), [*cells, 7])[None] for cells in itertools.combinations(range(7), 2)]
    best = min(masks, key=Search(grid, demand).cost)
    assert ProductSearch(grid, demand).best([everywhere], 3).tolist() == best.tolist()


def test_caps_count_the_buckets_that_speculation_adds():
    limits = ServerLimits(4096, 512, 8, max_prefill_seqs=3, speculative_tokens=2)
    served = server.as_served(design_buckets(limits, 17, 23), limits)
    assert len(served.prompt) == 17
    assert 15 <= len(served.decode) <= 23


@pytest.mark.parametrize(
    "limits",
    [
        ServerLimits(131072, 8192, 32, speculative_tokens=1),
        ServerLimits(131072, 8192, 32, num_blocks=8192, speculative_tokens=3),
        ServerLimits(16384, 4096, 16, speculative_tokens=5, partial_drafts=False),
    ],
)
@pytest.mark.slow
def test_speculation_is_padded_less_than_by_exp(limits):
    lengths = np.exp(np.random.default_rng(1).uniform(np.log(100), np.log(limits.max_model_len / 2), 2000))
    steps = steps_of([Request(int(length), 100) for length in lengths], limits)
    exp = figures(listed_buckets(limits, "exp"), limits, steps)
    for fitted_to in (None, steps):
        assert_beats(figures(design_buckets(limits, steps=fitted_to), limits, steps), exp)


def test_no_decode_is_padded_past_a_contiguous_cache():
    limits = ServerLimits(1024, 512, 4, num_blocks=20, speculative_tokens=1, contiguous_pa=True)
    assert draft_paddings([(4, 1, 60)], np.array([[2, 10]]), limits) == ((1, 1), (1, 1))


def test_the_padding_of_drafts_is_the_runners(tmp_path):
    limits = ServerLimits(96, 128, 10, 8, speculative_tokens=3)
    buckets = design_buckets(limits)
    write_bucket_file(tmp_path / "buckets", buckets)
    runner = PlainRunner(tmp_path / "buckets", limits)
    steps = np.unique([step[:2] for step in every_decode(limits)], axis=0)
    for tokens, padding in zip((1, 4), draft_paddings(buckets.decode, steps, limits), strict=True):
        shapes = np.array([runner.decode_shape(*step, tokens) for step in steps])
        assert padding == pytest.approx(shapes[:, ::2].sum(axis=0) / (tokens * steps.sum(axis=0)) - 1)


def test_long_prompts_that_fill_the_cache_pad_fewer_blocks_than_under_exp():
    limits = ServerLimits(32768, 2048, 128, num_blocks=4000)
    lengths = np.random.default_rng(0).integers(16384, 32000, 1000)
    steps = steps_of([Request(int(length), 200) for length in lengths], limits).decode
    ours, exp = (
        decode_padding(each.decode, steps) for each in (design_buckets(limits, 1), strategy_buckets(limits, "exp"))
    )
    assert ours.attention < exp.attention


def test_the_decode_ceiling_follows_the_cache():
    for num_blocks, ceiling in [(None, 256), (40, 120), (100, 256)]:
        buckets = design_buckets(ServerLimits(4096, 256, 8, num_blocks=num_blocks), 4, 4)
        assert max(blocks for _, _, blocks in buckets.decode) == ceiling
        assert f"Decode ceiling: {ceiling} blocks" in buckets.notes[1]


def test_the_padding_bound_holds_for_every_step():
    limits, bound = ServerLimits(1500, 600, 20), 0.25
    buckets = design_buckets(limits, max_padding=bound)
    assert not any("bound" in note for note in buckets.notes)
    query, context = np.array(list(every_chunk(limits))).T
    _, padded, blocks = server.look_up(buckets.prompt, 1, query, -(-context // 128)).T
    assert (1 - query / padded)[query > 128].max() <= bound
    assert ((blocks + context // -128) * 128 / (padded + blocks * 128)).max() <= bound
    batch, blocks = np.array([step[:2] for step in every_decode(limits)]).T
    padded_batch, _, padded_blocks = server.look_up(buckets.decode, batch, 1, blocks).T
    assert (1 - batch / padded_batch).max() <= bound
    assert (1 - blocks / padded_blocks)[blocks > 12].max() <= bound


def test_a_bound_finer_than_the_sizes_is_reported():
    notes = design_buckets(ServerLimits(1024, 512, 2), max_padding=0.1).notes
    assert notes[-1] == "The padding bound of 0.1 cannot hold for every step: the worst pads 0.194."  # 129 of 160


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_padding": 0.25, "max_prompt_buckets": 50}, ValueError, r"0.25 takes \d+ prompt buckets.*capped at 50"),
        ({"max_padding": 0.25, "max_decode_buckets": 9}, ValueError, r"0.25 takes \d+ decode buckets.*capped at 9"),
        ({"max_padding": 0}, ValueError, "more than the limit of 2048 prompt buckets"),
        ({"max_padding": 0.6}, ValueError, "max_padding must be a number from 0 to 0.5"),
        ({"max_padding": float("nan")}, ValueError, "max_padding must be"),
        ({"max_prompt_buckets": 3}, ValueError, "covering every step takes 4 prompt buckets"),
        ({"max_decode_buckets": 5000}, ValueError, "max_decode_buckets must be between 1 and 2048"),
        ({"steps": [(1, 2)]}, TypeError, "steps must be a Steps"),
        ({"steps": Steps(np.array([[9000, 0]]), [])}, ValueError, r"steps.prompt.*between 1 and 8192, got 9000"),
    ],
)
def test_bad_designs_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        design_buckets(ServerLimits(131072, 8192, 32, max_prefill_seqs=4), **options)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"chunk_size": 1}, "chunk_size must be between 2"),
        ({"max_num_seqs": 0}, "max_num_seqs must be between 1"),
        ({"num_blocks": 31}, "num_blocks must be at least 32"),
        ({"max_prefill_seqs": 9}, "max_prefill_seqs must be at most 8"),
        ({"block_size": 4, "speculative_tokens": 4}, "speculative_tokens must be below"),
        ({"max_model_len": 1 << 24, "block_size": 16}, "max_model_len must be at most 131072 blocks"),
    ],
)
def test_bad_limits_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        ServerLimits(**{"max_model_len": 4096, "chunk_size": 512, "max_num_seqs": 8, **fields})


def test_token_totals():
    buckets = BucketSet([(1, 256, 0), (2, 128, 0), (1, 384, 4)], [(4, 1, 9), (1, 1, 2)])
    assert token_totals(buckets) == [1, 4, 256, 384]
    assert token_totals([*buckets.prompt, *buckets.decode], speculative_tokens=2) == [1, 3, 4, 12, 256, 384]
    with pytest.raises(TypeError, match=r"buckets\[1\] must be \(batch, query, blocks\), got 128"):
        token_totals([(1, 1, 1), 128])
