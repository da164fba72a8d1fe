"""Always-selected keys and candidate blocks on several ranks: one card's results, or a refusal by name."""

import pytest
import torch

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.hpu import gaudi
from dsa_indexer.scripts.support.memory import peak_scratch
from dsa_indexer.scripts.support.scene import Scene
from dsa_indexer.sharding.lone_rank import LoneRank
from dsa_indexer.warmup import warm_up
from tests.support.gaudi.stand_in import gaudi_stand_in
from tests.support.multi_card import activations, on_threads, sharded, small_config

CPU = {"device": "cpu"}
FORCED = {"first_keys": 1, "recent_keys": 3}
BLOCKS = {"candidate_block_size": 2, "candidate_topk_blocks": 4}
QUERY_LENS, SEQ_LENS = [41, 2, 9], [64, 50, 9]


def layers(indexer, kind):
    """The rows of the step that this rank holds, and each result of each kind of layer for them."""
    config, tokens = indexer.config, sum(QUERY_LENS)
    scene = Scene(indexer, SEQ_LENS)
    scene.cache.keys.copy_(scene.random(*scene.cache.keys.shape).round())
    scene.cache.scales.fill_(1)
    plan = scene.plan(kind, QUERY_LENS)
    held = torch.arange(tokens) if plan.token_indices is None else plan.token_indices[: plan.min_tokens].long()
    _, q, weights = (tensor[held] for tensor in activations(config, tokens, 0, exact=True))
    blocks, results = torch.full((len(held), 4), 99, dtype=torch.int32), []
    for role in [{"candidates_out": blocks}, {"candidates": blocks}] if config.candidate_topk_blocks else [{}]:
        inputs, kept = (plan, q, weights, scene.cache), torch.zeros((len(held), config.topk))
        results += [indexer.select(*inputs, **role), blocks.clone(), indexer.scores(*inputs, role.get("candidates"))]
        results += [indexer.select(*inputs, scores_out=kept, **role), kept]
        weights = -weights
    return held, results


@pytest.mark.parametrize("fields", [FORCED, BLOCKS], ids=["first keys", "candidates"])
@pytest.mark.parametrize("kind", ["host", "device"])
@pytest.mark.parametrize("shard", ["rows", "prefill"])
def test_ranks_equal_one_card(shard, kind, fields):
    config = small_config(max_scratch_mb=0.125, **fields)  # several rounds
    _, expected = layers(Indexer(config, **CPU, backend="reference"), kind)
    for held, results in on_threads(3, lambda group: layers(sharded(config, CPU, group, shard), kind)):
        assert len(held) > 0
        torch.testing.assert_close(results, [whole[held] for whole in expected], rtol=0, atol=0)


@pytest.mark.parametrize("fields", [{"first_keys": 1}, {"recent_keys": 1}, BLOCKS])
@pytest.mark.parametrize("shard", ["keys", "prefill+keys"])
def test_sharded_keys_are_refused_by_name(shard, fields):
    with pytest.raises(ValueError, match=f"{list(fields)[-1]}=.* shard must be 'rows' or 'prefill', got '{shard[:4]}"):
        sharded(small_config(**fields), CPU, LoneRank(0, 2), shard)


@pytest.mark.parametrize("shard", ["rows", "prefill"])
def test_lists_that_ranks_exchange_count_against_the_budget(shard):
    limits = {"max_model_len": 16384, "max_num_batched_tokens": 128, "max_scratch_mb": 4}
    config = IndexerConfig(
        num_heads=2, head_dim=32, topk=16, candidate_block_size=2, candidate_topk_blocks=512, **limits
    )
    indexer = sharded(config, CPU, LoneRank(0, 8), shard)
    cache, plan = indexer.new_cache(1), indexer.plan([127, 1], [16384] * 2, torch.zeros((2, 128), dtype=torch.int32))
    q = torch.randn(plan.padded_tokens, 2, 32)
    out, blocks = (torch.empty((len(q), width), dtype=torch.int32) for width in (16, 512))

    def both():
        for name in ("candidates_out", "candidates"):
            indexer.select(plan, q, q[..., 0], cache, out, **{name: blocks})

    assert 0 < peak_scratch(indexer, both) <= 4 << 20


@pytest.mark.slow
@pytest.mark.parametrize("shard", ["rows", "prefill"])
def test_no_layer_compiles_after_warm_up(shard):
    config = small_config(max_num_batched_tokens=4, max_num_seqs=1, **BLOCKS)
    with gaudi_stand_in():
        indexer = sharded(config, {}, LoneRank(0, 2), shard)
        scene = Scene(indexer, [64])
        warm_up(indexer, scene.cache, progress=False)
        for rows, length in ((4, 64), (4, 9), (1, 40), (3, 3)):
            plan = indexer.plan([rows], [length], scene.table)
            gaudi.synchronize()
            warmed = gaudi.compilations()  # the stand-in does not watch warmup plan its substeps
            queries, blocks = scene.queries(plan.padded_tokens), torch.zeros((plan.padded_tokens, 4), dtype=torch.int32)
            for name in ("candidates_out", "candidates"):
                indexer.select(plan, *queries, scene.cache, **{name: blocks})
            gaudi.synchronize()
            assert gaudi.compilations() == warmed, (rows, length)
