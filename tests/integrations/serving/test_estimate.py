"""The counts of a real-size layer, and the estimate that is made of them."""

import pytest
import torch

from dsa_indexer.integrations.serving.estimate import layer as estimate
from dsa_indexer.integrations.serving.estimate import rates
from dsa_indexer.integrations.serving.estimate.card import TracedRunner
from dsa_indexer.integrations.serving.estimate.tally import Tally
from dsa_indexer.scripts.bench import estimates
from dsa_indexer.scripts.support.layers import MODELS

SERVER = estimates.server(MODELS["deepseek-v3.2"], "GAUDI2", 8)
GIGABYTE_OF_FLOATS = torch.empty(250_000, 1000, device="meta")


@pytest.mark.parametrize(("keys", "most"), [(32768, 1.0), (131072, 0.5)])
def test_a_long_prefill_gathers_an_eighth_in_few_launches_and_is_estimated_below_dense(keys, most):
    bucket = SERVER.longest_chunk(keys)
    cost, shared = (estimate.sparse_cost(SERVER, bucket, "gathered", selects) for selects in (True, False))
    assert 1024 * 2048 * 576 * 2 <= cost.gathered_bytes <= 2.5e9
    assert shared.launches < cost.launches <= 64
    assert shared.seconds < cost.seconds <= most * estimate.dense_cost(SERVER, bucket).seconds


@pytest.mark.parametrize(("pessimistic", "gigabytes"), [(False, 1), (True, 5)])
def test_elementwise_operators_fuse_into_their_reduction(pessimistic, gigabytes):
    tally = Tally("GAUDI2", pessimistic)
    TracedRunner(tally).run(lambda x: (x.relu() * 2).sum(1), GIGABYTE_OF_FLOATS)
    assert sum(tally.seconds.values()) == pytest.approx(gigabytes * 1e9 / rates.RATES["GAUDI2"].hbm_bytes, rel=0.01)


def test_an_operator_without_a_cost_is_an_error():
    with pytest.raises(NotImplementedError, match="no cost for the operator sort"):
        TracedRunner(Tally("GAUDI2")).run(torch.sort, GIGABYTE_OF_FLOATS)


def test_the_method_stays_as_near_to_the_cookbook_as_the_manual_says():
    ratios = [check["estimated"] / check["measured"] for check in estimates.cookbook_checks()]
    assert ratios == pytest.approx([1, 1, 0.4, 0.95], abs=0.03)


@pytest.mark.parametrize(
    ("leads", "expected"), [((3, 1, -3), 250), ((3, 2, 1), None), ((-1, 5, 5), 50), ((3, -torch.inf, 0), 100)]
)
def test_a_lead_ends_between_two_lengths(leads, expected):
    assert estimate.first_loss((100, 200, 400), dict(zip((100, 200, 400), leads, strict=True)).get) == expected


@pytest.mark.slow
def test_the_crossover_is_where_the_routes_cost_the_same():
    keys = estimate.crossover(SERVER)
    masked, gathered = (
        estimate.mean_seconds(SERVER, SERVER.longest_chunk(keys), name) for name in ("masked", "gathered")
    )
    assert masked == pytest.approx(gathered, rel=0.1)
    assert keys < estimate.break_even(SERVER, keys) < 32768
