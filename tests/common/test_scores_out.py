"""`select` gives each selected key's score, on every back end and for every kind of plan."""

import pytest
import torch

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.scripts.support.scene import PLAN_KINDS, Scene
from tests.support import backends


@pytest.mark.parametrize("where", backends.ALL)
@pytest.mark.parametrize("kind", PLAN_KINDS)
def test_the_scores_are_those_of_the_selected_keys(kind, where):
    limits = {"block_size": 64, "max_model_len": 512, "max_num_batched_tokens": 16, "max_num_seqs": 4}
    scene = Scene(Indexer(IndexerConfig(num_heads=32, head_dim=128, topk=24, **limits), **where), [300, 20, 26]).fill()
    scene.cache.scales[scene.table[:, 0].long(), 3] = torch.nan  # a short row lists this key, and a long one does not
    plan = scene.plan(kind, [1, 1, 1] if kind == "blocks" else [3, 2, 5])
    step = plan, *scene.queries(plan.padded_tokens), scene.cache
    scores_out = torch.full((plan.padded_tokens + 1, 30), 7.0, device=scene.indexer.device)
    indices = scene.indexer.select(*step, scores_out=scores_out)
    assert torch.equal(indices, scene.indexer.select(*step))
    expected = scene.indexer.scores(*step).gather(1, indices.clamp(min=0).long()).masked_fill(indices < 0, -torch.inf)
    torch.testing.assert_close(scores_out[:-1, :24], expected, rtol=0, atol=0, equal_nan=True)
    assert expected.isnan().any()
    assert (scores_out[-1] == 7).all()
    assert (scores_out[:, 24:] == 7).all()
