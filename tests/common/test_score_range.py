"""Scores are accurate at the ends of the range that the contract states."""

import pytest
import torch

from dsa_indexer import Indexer, IndexerConfig
from tests.support import backends


@pytest.mark.parametrize("where", backends.ALL)
@pytest.mark.parametrize("exponents", [(30, 30, 30), (-30, -10, -10), (30, 30, -10), (-30, 30, 30)])
def test_the_score_of_large_and_small_operands(exponents, where):
    weight, query, key = (2.0**exponent for exponent in exponents)
    indexer = Indexer(IndexerConfig(num_heads=32, topk=1, max_model_len=128, max_num_batched_tokens=4), **where)
    device, cache = indexer.device, indexer.new_cache(1)
    plan = indexer.plan([2], [2], torch.zeros((1, 1), dtype=torch.int32))
    indexer.store(plan, torch.full((2, 128), key, device=device), cache)
    q, weights = torch.full((2, 32, 128), query, device=device), torch.full((2, 32), weight, device=device)
    score = float(indexer.scores(plan, q, weights, cache)[1, 0])
    assert score == pytest.approx(32 * 128 * weight * query * key, rel=2**-7, abs=0)
