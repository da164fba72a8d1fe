"""Random steps against FP64: every row is exactly the top k of scores that are within tolerance."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.scripts.support.scene import PLAN_KINDS, Scene
from dsa_indexer.warmup import warm_up
from tests.support import backends

# Each new geometry is compiled on a GPU, so these few span the limits between them.
GEOMETRIES = [
    {"num_heads": 64, "head_dim": 128, "topk": 64, "block_size": 64},
    {"num_heads": 1, "head_dim": 64, "topk": 1, "block_size": 256, "compress_ratio": 128},
    {"num_heads": 24, "head_dim": 96, "topk": 100, "block_size": 48, "compress_ratio": 2, "cache_dtype": "bf16"},
    {"num_heads": 128, "head_dim": 256, "topk": 33, "block_size": 256, "num_speculative_tokens": 4},
    {"num_heads": 7, "head_dim": 72, "topk": 16, "block_size": 64, "compress_ratio": 4, "num_speculative_tokens": 1},
    {"num_heads": 100, "head_dim": 200, "topk": 8, "block_size": 512, "compress_ratio": 32, "cache_dtype": "bf16"},
]


@pytest.mark.parametrize("where", backends.FAST)
@pytest.mark.parametrize("geometry", GEOMETRIES, ids=lambda fields: f"{fields['num_heads']}x{fields['head_dim']}")
def test_random_steps(geometry, where):
    interpreted = where == backends.INTERPRETER.values[0]
    examples, most_rows = (3, 6) if interpreted else (12, 90)

    @settings(max_examples=examples)
    @given(
        requests=st.lists(st.tuples(st.integers(0, most_rows), st.integers(0, 2600)), min_size=1, max_size=4),
        kind=st.sampled_from(PLAN_KINDS),
        spare=st.integers(0, 3),
        dtype=st.sampled_from([torch.bfloat16, torch.float32, torch.float8_e4m3fn]),
        budget=st.sampled_from([512, 2]),
    )
    def run(requests, kind, spare, dtype, budget):
        indexer = Indexer(IndexerConfig(**geometry, max_model_len=4096, max_scratch_mb=budget), **where)
        query_lens = [rows % 5 if kind == "blocks" else rows for rows, _ in requests]
        Scene(indexer, [sum(pair) for pair in requests]).fill().check_step(kind, query_lens, spare, dtype)

    run()


@pytest.mark.parametrize("where", backends.ALL)
def test_every_kind_of_plan_stores_its_own_keys(where):
    config = IndexerConfig(num_heads=4, head_dim=32, topk=4, block_size=16, compress_ratio=2, max_model_len=64)
    indexer = Indexer(config, **where)
    scene = Scene(indexer, [34, 7, 16])
    k = scene.random(3, 32)
    for plan in (
        scene.plan("host", [1, 1, 1]),
        scene.plan("device", [1, 1, 1]),
        indexer.plan_from_blocks(
            scene.on_device([*scene.table[0, :3].tolist(), *scene.table[1:, 0].tolist()]),
            *map(scene.on_device, ([0, 0, 0, 1, 2], [16, 16, 2, 7, 16], [0, 0, 0])),
        ),
    ):
        cache = indexer.new_cache(scene.cache.num_blocks)
        indexer.store(plan, k, cache)
        stored = (cache.keys.float() * cache.scales[..., None])[: cache.num_blocks]
        places = [(int(scene.table[0, 2]), 0), (int(scene.table[2, 0]), 7)]  # the odd length closes no group
        assert sorted(map(tuple, stored.any(2).nonzero().tolist())) == sorted(places)
        torch.testing.assert_close(
            torch.stack([stored[place] for place in places]), k[::2].float(), rtol=1 / 16, atol=1e-3
        )


@pytest.mark.parametrize("where", backends.ALL)
def test_padding_spares_a_pad_block_that_a_table_names(where):
    indexer = Indexer(IndexerConfig(num_heads=4, head_dim=32, topk=4, block_size=16), **where)
    cache = indexer.wrap_cache(*indexer.new_cache(2).tensors, pad_block=0)
    k = torch.arange(1.0, 5, device=indexer.device)[:, None].repeat(1, 32)
    indexer.store(indexer.plan([3], [3], torch.zeros((1, 1), dtype=torch.int32), num_tokens=4), k, cache)
    assert (cache.keys[0, :4, 0].float() * cache.scales[0, :4]).tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize("where", backends.ALL)
def test_warmup_and_empty_steps_change_nothing(where):
    config = IndexerConfig(
        num_heads=4, head_dim=32, topk=4, max_model_len=256, max_num_batched_tokens=4, max_num_seqs=2
    )
    indexer = Indexer(config, **where)
    indexer.reserve()
    scene = Scene(indexer, [20]).fill()
    before = [tensor[: scene.cache.num_blocks].float().clone() for tensor in scene.cache.tensors]
    warm_up(indexer, scene.cache, buckets=[3])
    plan = indexer.plan([], [], scene.table[:0])
    indexer.store(plan, scene.random(0, 32), scene.cache)
    assert indexer.select(plan, *scene.queries(0), scene.cache).shape == (0, 4)
    assert indexer.select(plan, *scene.queries(3), scene.cache).tolist() == [[-1] * 4] * 3
    assert all(torch.equal(old, new[: len(old)].float()) for old, new in zip(before, scene.cache.tensors, strict=True))
    scene.check_step("host", [2])
