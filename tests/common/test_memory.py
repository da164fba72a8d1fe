"""Peak scratch against the budget at long contexts, by the allocator's own count."""

import pytest
import torch

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.scripts.support import verify
from dsa_indexer.scripts.support.memory import peak_scratch
from dsa_indexer.scripts.support.scene import Scene
from tests.support import backends


@pytest.mark.parametrize("where", [backends.HPU_ON_CPU, backends.HPU_ON_GPU, backends.CUDA])
@pytest.mark.parametrize("context", [1 << 17, pytest.param(1 << 20, marks=pytest.mark.slow)])
def test_peak_scratch(context, where):
    on_gpu = where["device"] == "cuda"
    geometry = {} if on_gpu else {"num_heads": 4, "head_dim": 16}
    rows = 512 if on_gpu else 32
    scene = None
    for budget in (512, 64) if on_gpu else (64, 8):
        indexer = Indexer(IndexerConfig(**geometry, max_model_len=context, max_scratch_mb=budget), **where)
        scene = scene or Scene(indexer, [context, 5000]).fill()
        scene.indexer = indexer
        for kind, query_lens in (("host", [rows, 1]), ("device", [rows, 1]), ("blocks", [1, 1])):
            plan = scene.plan(kind, query_lens)
            q, weights = scene.queries(plan.padded_tokens)
            out = torch.empty((len(q), 2048), dtype=torch.int32, device=indexer.device)

            def select(inputs=(plan, q, weights, scene.cache, out), indexer=indexer):
                indexer.select(*inputs)

            if on_gpu:
                select()  # cuBLAS takes a workspace, once for the process
            peak = peak_scratch(indexer, select) / 2**20
            print(f"{where['backend']} on {where['device']}, {context} keys, {kind} plan: {peak:.1f} of {budget} MiB")
            assert 0 < peak <= budget
            last = query_lens[0] - 1
            verify.check_random_row(indexer, q[last], weights[last], scene.keys[0], out[last])


@pytest.mark.parametrize("where", [backends.INTERPRETER, backends.CUDA])
def test_indexers_share_one_scratch(where):
    first = Indexer(IndexerConfig(num_heads=4, topk=8, max_scratch_mb=4), **where)
    second = Indexer(
        IndexerConfig(num_heads=4, topk=8, max_scratch_mb=2, compress_ratio=4), **where, share_scratch_with=first
    )
    second.reserve()
    for indexer in (first, second):
        Scene(indexer, [200]).fill().check_step("host", [2])
        assert peak_scratch(indexer, indexer.reserve) == 4 << 20


def test_hpu_indexers_share_one_reservation():
    first = Indexer(IndexerConfig(max_scratch_mb=8), "cpu")
    second = Indexer(IndexerConfig(max_scratch_mb=16, compress_ratio=4), "cpu", share_scratch_with=first)
    assert peak_scratch(first, lambda: (first.reserve(), second.reserve(), first.reserve())) == 16 << 20
