"""What is timed. A contender prepares a workload, and returns each layer's call, which fills `out`.

Preparation is not timed: for us it is planning, and for the others gathering keys out of their pages too.
"""

import functools
import itertools
from collections.abc import Callable

import torch

from dsa_indexer import Indexer
from dsa_indexer.scripts.bench import peers
from dsa_indexer.scripts.bench.contest import OURS, Call
from dsa_indexer.scripts.bench.workloads import Workload

Contender = Callable[[Workload, torch.Tensor], list[Call]]

PLAIN = "einsum + torch.topk"


def available(indexer: Indexer) -> tuple[dict[str, Contender], list[str]]:
    """We and the fastest other contender that can run here, and why none is faster."""
    best: dict[str, Contender] = {PLAIN: _einsum_with_topk}
    absent = []
    if indexer.backend == "hpu":  # plain PyTorch is held against plain PyTorch
        pass
    elif indexer.device.type == "cuda" and torch.cuda.get_device_capability(indexer.device)[0] >= 9:
        try:
            peers.deep_gemm()
            best = {"DeepGEMM + torch.topk": peers.with_topk}
            peers.sglang()
            best = {"DeepGEMM + SGLang": peers.with_sglang}
        except Exception as error:  # a peer built for another torch fails in its own ways
            absent.append(f"a peer does not import: {error}")
    else:
        absent.append("DeepGEMM and SGLang need a Hopper GPU or later")
    return {OURS: _ours, **best}, absent


def _ours(work: Workload, out: torch.Tensor) -> list[Call]:
    plan = work.scene.plan("host", work.shape.query_lens)
    return [functools.partial(work.indexer.select, plan, work.q, work.weights, cache, out=out) for cache in work.caches]


def _einsum_with_topk(work: Workload, out: torch.Tensor) -> list[Call]:
    """Cut along queries so that the per-head products fit the budget."""
    dtype = torch.float32 if out.device.type == "cpu" else torch.bfloat16
    q, position = work.q.to(dtype), torch.arange(max(work.key_counts), device=out.device)
    pieces = []
    for request, (first, stop) in enumerate(itertools.pairwise([0, *itertools.accumulate(work.shape.query_lens)])):
        layers = [(keys.to(dtype), scales) for keys, scales in work.gathered(slice(request, request + 1))]
        step = max((work.shape.budget_mb << 20) // (6 * q.shape[1] * max(work.key_counts[request], 1)), 1)
        pieces += [(slice(row, min(row + step, stop)), layers) for row in range(first, stop, step)]

    def call(layer: int) -> torch.Tensor:
        for rows, layers in pieces:
            keys, scales = layers[layer]
            products = torch.einsum("rhd,kd->rhk", q[rows], keys).float().relu_()
            scores = products.mul_(work.weights[rows, :, None]).sum(1) * scales
            scores.masked_fill_(position[: len(keys)] >= work.visible[rows, None], -torch.inf)
            out[rows, : len(keys)] = scores.topk(min(work.shape.topk, len(keys))).indices
        return out

    return [functools.partial(call, layer) for layer in range(len(work.caches))]
