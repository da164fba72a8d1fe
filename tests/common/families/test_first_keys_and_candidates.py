"""Always-selected keys and candidate blocks, beyond the conformance cases: random geometries, and bad input."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.scripts.check.family_cases import check_rules
from dsa_indexer.scripts.support.scene import PLAN_KINDS, Scene
from tests.support import backends

SMALL = {"num_heads": 2, "head_dim": 8, "max_model_len": 8192, "max_num_batched_tokens": 2048, "max_num_seqs": 3}
BLOCKS = {"topk": 4, "block_size": 16, "candidate_block_size": 2, "candidate_topk_blocks": 3}
KINDS_OF_KEY = [
    {},
    {},
    {"cache_dtype": "bf16", "compress_ratio": 2, "num_speculative_tokens": 2},
    {"selects": "pools", "compress_ratio": 2, "pad": False},
    {"selects": "regions", "compress_ratio": 2, "scale_format": "none", "head_groups": 2},
]


@st.composite
def rules(draw):
    topk = draw(st.sampled_from([1, 5, 16, 70]))
    if draw(st.booleans()):
        first = draw(st.integers(0, topk))
        return {"topk": topk, "first_keys": first, "recent_keys": draw(st.integers(0, topk - first))}
    size = draw(st.sampled_from([1, 2, 8]))
    blocks = -(-topk // size) + draw(st.sampled_from([0, 3, 40, 300]))
    return {"topk": topk, "candidate_block_size": size, "candidate_topk_blocks": blocks}


@settings(max_examples=100)
@given(
    rule=rules(),
    keys=st.sampled_from(KINDS_OF_KEY),
    block_size=st.sampled_from([16, 48]),
    budget=st.sampled_from([0.4, 8]),
    kind=st.sampled_from(PLAN_KINDS),
    requests=st.lists(
        st.tuples(st.sampled_from([1, 3, 18, 0]), st.sampled_from([5000, 700, 60, 0]), st.integers(0, 20)),
        min_size=1,
        max_size=3,
    ),
    odd_share=st.sampled_from([0, 0.05, 0.99]),
)
def test_static_programs_keep_the_rules(rule, keys, block_size, budget, kind, requests, odd_share):
    config = IndexerConfig(**SMALL, **rule, **keys, block_size=block_size, max_scratch_mb=budget)
    scene = Scene(Indexer(config, "cpu"), [max(sum(request), 1) for request in requests])
    scene.cache.keys.copy_(scene.random(*scene.cache.keys.shape).round())  # many scores tie
    if scene.cache.scales is not None:
        generator = torch.Generator().manual_seed(0)
        shape, odd = scene.cache.scales.shape, torch.tensor([torch.nan, torch.nan, torch.inf, -torch.inf])
        picked = odd[torch.randint(4, shape, generator=generator)]
        scene.cache.scales.copy_(torch.where(torch.rand(shape, generator=generator) < odd_share, picked, 1))
    check_rules(scene, kind, [min(rows, 3) if kind == "blocks" else rows for rows, _, _ in requests])


@pytest.mark.parametrize("kind", PLAN_KINDS)
def test_candidates_are_read_from_strided_packed_pages(kind):
    indexer = Indexer(IndexerConfig(**SMALL, **BLOCKS), "cpu")
    pool = torch.zeros((40, 256), dtype=torch.uint8)
    cache = indexer.wrap_cache(pool[:, 32 : 32 + 192].unflatten(1, (16, 12)))
    check_rules(Scene(indexer, [300, 9], cache=cache).fill(), kind, [2, 1])


@pytest.mark.parametrize("where", [backends.REFERENCE, backends.HPU_ON_CPU, backends.INTERPRETER])
@pytest.mark.parametrize("kind", PLAN_KINDS)
def test_lists_may_be_the_corner_of_a_strided_buffer(kind, where):
    scene = Scene(Indexer(IndexerConfig(**SMALL, **BLOCKS), **where), [300, 90]).fill()
    plan, queries = scene.plan(kind, [1, 1]), scene.queries(3)  # a row more than the plan has
    plain, buffer = torch.zeros((3, 3), dtype=torch.int32), torch.full((5, 4), 99, dtype=torch.int32).T
    results = []
    for blocks in (plain, buffer):
        scene.indexer.select(plan, *queries, scene.cache, candidates_out=blocks)
        results.append(scene.indexer.select(plan, *queries, scene.cache, candidates=blocks))
    assert torch.equal(*results)
    assert plain[:, -1].tolist() == [149, 44, -1]
    assert torch.equal(buffer, torch.nn.functional.pad(plain, (0, 2, 0, 1), value=99))


def ints(*rows):
    return torch.tensor(rows, dtype=torch.int32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"candidates": ints([0, 1, 10], [0, 0, 0])}, r"candidates\[0\]\[2\] must be between -1 and 9, got 10"),
        ({"candidates": ints([-2, 1, 2], [0, 0, 0])}, "must be between -1 and 9, got -2"),
        ({"candidates": ints([4, 4, 9], [0, 0, 0])}, r"candidates\[0\] must ascend.* got 4 after 4 in column 1"),
        ({"candidates": ints([4, -1, 9], [0, 0, 0])}, "got 9 after -1 in column 2"),
        ({"candidates": ints([0, 1, 2])}, r"candidates must be at least \[2, 3\], got \[1, 3\]"),
        ({"candidates": [[0, 1, 2]] * 2}, "candidates must be a torch.Tensor"),
        ({"candidates_out": torch.zeros(2, 3)}, "candidates_out must have dtype torch.int32"),
        ({"candidates_out": ints(0, 0, 0)}, r"candidates_out must have shape \[tokens, candidate_topk_blocks\]"),
        ({"candidates_out": ints([0, 0, 0]).expand(2, 3)}, "candidates_out must not overlap itself"),
        (dict.fromkeys(("candidates", "candidates_out"), ints([0, 1, 2], [0, 1, 2])), "got both"),
    ],
)
def test_bad_lists_are_refused_before_anything_is_written(arguments, message):
    scene = Scene(Indexer(IndexerConfig(**SMALL, **BLOCKS), "cpu", validate=True), [19, 4])
    inputs, out = (scene.plan("host", [1, 1]), *scene.queries(2), scene.cache), torch.full((2, 4), 7).int()
    with pytest.raises((TypeError, ValueError), match=message):
        scene.indexer.select(*inputs, out, **arguments)
    assert (out == 7).all()
    scene.indexer.select(*inputs, out, candidates=ints([3, 9, -1], [50, -7, 2]))  # the second row is within topk
    assert out.tolist() == [[6, 7, 18, -1], [0, 1, 2, 3]]


@pytest.mark.parametrize("name", ["candidates", "candidates_out"])
def test_lists_need_a_config_with_candidate_blocks(name):
    scene = Scene(Indexer(IndexerConfig(**SMALL), "cpu"), [9])
    with pytest.raises(ValueError, match=f"{name} needs a config with candidate_topk_blocks"):
        scene.indexer.select(scene.plan("host", [1]), *scene.queries(1), scene.cache, **{name: ints([0])})
