"""Every route gives sparse attention's result, on any number of ranks and within the budget."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dsa_indexer.checks import FP8
from dsa_indexer.hpu.attention import masks
from dsa_indexer.hpu.opaque import program_modes
from dsa_indexer.integrations.serving import trial
from dsa_indexer.integrations.serving.operands import Bucket
from dsa_indexer.scripts.support.memory import peak_scratch
from dsa_indexer.sharding.lone_rank import LoneRank
from tests.support.gaudi import runner_metadata, steps
from tests.support.gaudi.audit import gaudi_audit
from tests.support.gaudi.stand_in import gaudi_stand_in
from tests.support.layers import BUCKETS, SHAPE, make_layer, run, serve
from tests.support.multi_card import on_threads


@st.composite
def random_layers(draw):
    rng = draw(st.randoms(use_true_random=True))
    requests, width = rng.choice((1, 1, 2, 5)), rng.choice((0, 0, 1, 7, 16, 50, 130))
    blocks = rng.choice((0, 1, 4, 19)) if width else requests * rng.choice((1, 2, 9)) + rng.choice((0, 3))
    fields = {
        "shape": SHAPE._replace(num_heads=rng.choice((1, 3)), value_dim=rng.choice((12, 20))),
        "cache_dtype": rng.choice((None, FP8)),
        "topk": rng.choice((1, 12, 32)),
        "max_scratch_mb": rng.choice((0.2, 0.5, 8)),
        "max_model_len": rng.choice((150, 512)),
    }
    if fields["topk"] > 1 and rng.random() < 0.3:
        fields |= {"first_keys": 2, "recent_keys": 5}
    return Bucket(requests, width, blocks), fields


@settings(max_examples=25)
@given(random_layers(), st.sampled_from(("GAUDI2", "GAUDI3", None)))
def test_every_route_that_can_serve_a_bucket_is_right(case, chip):
    bucket, fields = case
    with contextlib.ExitStack() as stack:
        if chip:
            stack.enter_context(gaudi_stand_in(chip))
            stack.enter_context(gaudi_audit())
        layer = make_layer(**fields)
        for route in layer.routes(bucket):
            serve(layer, bucket, route)


@settings(max_examples=15)
@given(random_layers(), st.sampled_from((2, 3, 4)))
def test_ranks_with_heads_of_their_own_are_right(case, size):
    bucket, fields = case

    def on_rank(ranks):
        layer = make_layer(ranks, **fields)
        for route in layer.routes(bucket):
            serve(layer, bucket, route)

    on_threads(size, on_rank)


@pytest.mark.parametrize("bucket", BUCKETS)
def test_the_bucket_chooses_the_route_and_bf16_stays_near(bucket):
    layer = make_layer(shape=SHAPE._replace(dtype=torch.bfloat16))
    assert layer.choose(bucket) == BUCKETS[bucket]
    serve(layer, bucket, tolerance=0.04)


@pytest.mark.parametrize("bucket", [Bucket(1, 384, 2), Bucket(1, 64, 16), Bucket(16, 16, 0), Bucket(32, 0, 600)])
def test_buckets_may_exceed_the_servers_limits(bucket):
    layer = make_layer(max_model_len=256)
    for route in layer.routes(bucket):
        serve(layer, bucket, route)


@pytest.mark.parametrize("prefill", [True, False])
def test_routes_agree_on_uneven_requests_that_share_a_prefix(prefill):
    """One request is idle, one is within top-k, and one has only NaN scores."""
    layer = make_layer()
    config, bucket = layer.indexer.config, Bucket(5, 24, 6) if prefill else Bucket(5, 0, 24)
    table = steps.shuffled_table(config)
    table[1, :4] = table[0, :4]
    chunks, contexts = [24, 3, 9, 5] if prefill else [1] * 4, [90, 70, 2, 50]
    metadata = runner_metadata.build(config, (5, bucket.width or 1, bucket.blocks), chunks, contexts, table)
    everything = Bucket(1, 0, table.numel())
    made_up = trial.Trial(layer, bucket, trial.new_caches(layer, everything), seed=0).inputs()
    generator = torch.Generator().manual_seed(0)
    made_up.attention.latents.normal_(generator=generator)
    made_up.index.keys.copy_(torch.randn(made_up.index.keys.shape, generator=generator))
    made_up.index.scales.fill_(1)
    made_up.index.weights[3 * (bucket.width or 1)] = torch.nan
    inputs = trial.Inputs(runner_metadata.as_step(metadata), made_up.attention, made_up.index)
    masked, gathered = (run(layer, inputs, route)[0] for route in ("masked", "gathered"))
    torch.testing.assert_close(masked, gathered)
    assert masked.any(1).sum() == sum(chunks) - 1


@pytest.mark.parametrize(("min_saved_pairs", "divided"), [(0, True), (10**12, False)])
def test_ranks_exchange_heads_and_rows_but_never_indices(min_saved_pairs, divided):
    for bucket, route in BUCKETS.items():
        ranks = LoneRank(1, 4)
        ranks.gather = None
        layer = make_layer(ranks, min_saved_pairs=min_saved_pairs)
        run(layer, trial.Trial(layer, bucket, trial.new_caches(layer, bucket), 0).inputs())
        expected = {"masked": 1, "gathered": 4}.get(route, 0) if bucket.width and divided else 0
        assert ranks.collectives == expected


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize(
    ("bucket", "route"),
    [
        (Bucket(1, 512, 96), "masked"),
        (Bucket(4, 128, 24), "masked"),
        (Bucket(1, 512, 480), "gathered"),
        (Bucket(32, 0, 200), "masked"),
        (Bucket(32, 0, 2048), "gathered"),
    ],
)
def test_a_layer_keeps_to_the_budget_and_what_it_says_it_holds(bucket, route, ranks):
    shape = SHAPE._replace(num_heads=8 // ranks, latent_dim=128, nope_dim=32)
    limits = {"max_model_len": 8192, "max_num_batched_tokens": bucket.tokens, "max_scratch_mb": 6}
    layer = make_layer(LoneRank(0, ranks), shape, crossover=2048, topk=256, num_heads=8, **limits)
    inputs = trial.Trial(layer, bucket, trial.new_caches(layer, bucket), 0).inputs()
    with program_modes(layer.indexer.device):
        planned = layer.plan(inputs.step, route)
        peak = peak_scratch(layer.indexer, lambda: planned.attend(inputs.attention, inputs.index))
    assert 1 << 20 < peak <= (6 << 20) + layer.held_bytes


def test_a_budget_that_fits_no_row_names_one_that_does():
    shape = SHAPE._replace(num_heads=128, latent_dim=512)
    with pytest.raises(ValueError, match=r"max_scratch_mb must be at least (.*) for attention") as error:
        make_layer(shape=shape, max_scratch_mb=0.5)
    serve(make_layer(shape=shape, max_scratch_mb=float(str(error.value).split()[5])), Bucket(1, 3, 9))


@pytest.mark.parametrize("keys", [1, 23, 24, 25, 1000])
def test_a_mask_survives_its_words(keys):
    chosen = (
        torch.rand(5, keys, generator=torch.Generator().manual_seed(0)) < torch.tensor([0, 0.1, 0.5, 0.9, 2])[:, None]
    )
    words = masks.pack(torch.where(chosen, torch.arange(keys), -1).int(), keys=keys)
    for first in (keys, -(-keys // 3)):
        assert torch.equal(masks.unpack(words, first), chosen[:, :first])
