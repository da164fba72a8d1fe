"""What a GPU can do at best, and what an eager layer costs its host."""

import functools
import statistics
import time
from typing import NamedTuple

import torch

from dsa_indexer import Indexer
from dsa_indexer.checks import FP8
from dsa_indexer.scripts.bench import serving
from dsa_indexer.scripts.support.scene import Scene

MATRIX, READ_BYTES = 8192, 1 << 30
LAYERS, HOST_REPEATS = 60, 21


class Ceilings(NamedTuple):
    operations_per_second: float
    bytes_per_second: float

    def least_seconds(self, operations: int, read_bytes: int) -> float:
        return max(operations / self.operations_per_second, read_bytes / self.bytes_per_second)


def measure_ceilings(indexer: Indexer) -> Ceilings | None:
    """cuBLAS's FP8 product and a plain sum, at the power limit of a GPU that has FP8."""
    device = indexer.device
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9):
        return None
    a, b = (torch.randn(MATRIX, MATRIX, device=device).to(FP8) for _ in range(2))
    one, values = torch.ones((), device=device), torch.randn(READ_BYTES // 4, device=device)
    multiply = functools.partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
    product, read = serving.layer_seconds(indexer, [[multiply], [values.sum]], turns=1)
    return Ceilings(2 * MATRIX**3 / product, READ_BYTES / read)


def host_seconds(indexer: Indexer) -> float:
    """Of one layer's eager `store` and `select`, for a step of one chunk with BF16 inputs."""
    query_lens = [1] * 7 + [25]
    scene = Scene(indexer, [3000] * len(query_lens)).fill()
    plan = indexer.plan(query_lens, scene.seq_lens, scene.table, slot_mapping=[-1] * sum(query_lens))
    k, (q, weights) = scene.random(plan.padded_tokens, indexer.config.head_dim), scene.queries(plan.padded_tokens)
    out = indexer.select(plan, q, weights, scene.cache)
    times = []
    for _ in range(HOST_REPEATS):
        indexer.runtime.platform.synchronize()
        start = time.perf_counter()
        for _ in range(LAYERS):
            indexer.store(plan, k, scene.cache)
            indexer.select(plan, q, weights, scene.cache, out=out)
        times.append((time.perf_counter() - start) / LAYERS)
    scene.check(plan, query_lens, q, weights, out)
    return statistics.median(times)
