"""Every kernel and path, for compute-sanitizer. With no CUDA graph here, each tensor can be its own allocation."""

import pytest

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.scripts.support.scene import PLAN_KINDS, Scene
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
