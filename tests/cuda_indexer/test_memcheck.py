"""The indexer's and attention's kernels on every path, for compute-sanitizer.

With no CUDA graph here, each tensor can be its own allocation.
"""

import pytest
import torch

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.scripts.check import sharing
from dsa_indexer.scripts.check.family_cases import LONGCAT, V41, check_rules
from dsa_indexer.scripts.support.scene import PLAN_KINDS, Scene, SharedBlocks
from tests.cuda_indexer.triton.test_attention import Layer
from tests.support import backends

PATHS = {
    "tiles, groups and segments": ({"block_size": 64, "max_model_len": 140000}, [139999, 20001, 5000, 70]),
    "windows": ({"block_size": 64, "max_model_len": 140000, "max_scratch_mb": 0.2}, [30001, 4097, 1, 2049]),
    "odd sizes": (
        {"num_heads": 24, "head_dim": 96, "topk": 100, "block_size": 48, "compress_ratio": 2, "cache_dtype": "bf16"},
        [9001, 203, 47, 1],
    ),
}


@pytest.mark.parametrize("where", [backends.CUDA, backends.CUDA_WITHOUT_FP8])
@pytest.mark.parametrize("path", PATHS)
def test_path(path, where):
    fields, seq_lens = PATHS[path]
    scene = Scene(Indexer(IndexerConfig(**fields, max_num_batched_tokens=4096), **where), seq_lens).fill()
    for kind in PLAN_KINDS:
        scene.check_step(kind, [3, 1, 1, 1], spare=1)
    if path == "tiles, groups and segments":
        scene.check_step("host", [0, 130, 0, 0])  # enough rows that each program finds its own maxima


@pytest.mark.parametrize("where", [backends.CUDA])
def test_ties_and_many_short_rows(where):
    indexer = Indexer(IndexerConfig(num_heads=32, block_size=64), **where)
    scene = Scene(indexer, [20001, 3001]).fill()
    for query_lens in ([1, 1], [0, 140]):
        scene.check_step("host", query_lens)
        q, weights = scene.queries(sum(query_lens))
        tied = indexer.select(scene.plan("host", query_lens), q, 0 * weights, scene.cache)
        assert (tied.cpu() == torch.arange(indexer.config.topk)).all()


@pytest.mark.parametrize("where", [backends.CUDA])
@pytest.mark.parametrize("heads", [32, 64])
def test_shared_pages(heads, where):
    indexer = Indexer(IndexerConfig(num_heads=heads, block_size=64, num_speculative_tokens=1), **where)
    shared = SharedBlocks(range(1, 20), 40), SharedBlocks(range(1, 20, 3), 70)
    scene = Scene(indexer, [4481 + 131 * request for request in range(20)], shared=shared).fill()
    for kind in PLAN_KINDS:
        scene.check_step(kind, sharing.in_turn(scene, 1, 2), spare=1)


@pytest.mark.parametrize("where", [backends.CUDA, backends.CUDA_WITHOUT_FP8])
@pytest.mark.parametrize(
    "sizes", [(16, 512, 64, 2048, False), (8, 512, 64, 2048, True), (17, 384, 6, 150, True)], ids=str
)
def test_attention(sizes, where):
    layer = Layer(where, *sizes)
    for tokens in (2, 140):  # spread over programs, and not
        q, slots = layer.step(tokens)
        layer.check(q, slots, *layer(q, slots), [0, 1])


@pytest.mark.parametrize("where", [backends.CUDA, backends.CUDA_WITHOUT_FP8])
@pytest.mark.parametrize("family", [LONGCAT, V41], ids=["forced keys", "candidates"])
@pytest.mark.parametrize("budget", [512, 0.25])
def test_family(budget, family, where):
    config = IndexerConfig(**family, block_size=64, max_model_len=140000, max_scratch_mb=budget)
    scene = Scene(Indexer(config, **where), [70001, 16390, 2049, 70]).fill()
    for kind in PLAN_KINDS:
        check_rules(scene, kind, [3, 1, 1, 1])


@pytest.mark.parametrize("where", [backends.CUDA, backends.CUDA_WITHOUT_FP8])
def test_bad_lists(where):
    scene = Scene(Indexer(IndexerConfig(**V41, block_size=64), **where), [20001, 600, 600]).fill()
    blocks = torch.randint(-(2**31), 2**31, (3, V41["candidate_topk_blocks"]), dtype=torch.int32, device="cuda")
    blocks[1], blocks[2], blocks[2, 0] = 7, -1, 1  # repeats, and a sound list
    inputs = scene.plan("host", [1, 1, 1]), *scene.queries(3), scene.cache
    assert scene.indexer.select(*inputs, candidates=blocks)[2, :9].tolist() == [*range(8, 16), -1]
    assert scene.indexer.scores(*inputs, blocks)[2].isfinite().sum() == 8
