"""Reruns on a busy GPU. Scratch is spoilt before each, or the last run's scores would hide any that come late."""

import pytest
import torch

from dsa_indexer import Indexer
from dsa_indexer.scripts.bench import shapes
from dsa_indexer.scripts.bench.workloads import Workload

RUNS = 400
HUGE = 0x7E  # in every byte of a float
STEPS = [
    shapes.decode(1, 1, 131072),
    shapes.decode(64, 1, 8192),
    shapes.decode(64, 2, 32768),
    shapes.prefill(1000, 5001),
    shapes.prefill(300, 60000),
]


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [32, 64])
@pytest.mark.parametrize("shape", STEPS, ids=lambda shape: shape.name)
@torch.inference_mode()
def test_reruns_give_the_same_bits(shape, heads):
    indexer = Indexer(shape._replace(budget_mb=64).config(heads), "cuda", "cuda")
    work = Workload(indexer, shape)
    step = work.scene.plan("host", shape.query_lens), work.q, work.weights, work.scene.cache
    scores, indices = indexer.scores(*step), indexer.select(*step)
    work.check(indices, ordered=True)
    traffic, beside = torch.zeros(64 << 20, device="cuda"), torch.cuda.Stream()
    differing = torch.zeros(2, dtype=torch.int64, device="cuda")
    for run in range(RUNS):
        indexer.runtime.budget.scratch.take().fill_(HUGE)
        if run % 2:
            with torch.cuda.stream(beside):
                traffic.add_(1)
        differing[0] += (indexer.select(*step) != indices).any()
        differing[1] += (indexer.scores(*step) != scores).any()
    torch.cuda.synchronize()
    assert differing.tolist() == [0, 0]
