"""What is timed. A contender prepares a workload, and returns the call that fills `out`.

Preparation is not timed: for us it is planning, and for the others gathering keys out of their pages too.
"""

import functools
import itertools
from collections.abc import Callable

import torch

from dsa_indexer import Indexer
from dsa_indexer.scripts.bench import peers
from dsa_indexer.scripts.bench.workloads import Workload

Call = Callable[[], object]
Contender = Callable[[Workload, torch.Tensor], Call | None]
"""It returns None for a workload that it has no part in."""

OURS, PLAIN = "dsa-indexer", "einsum + torch.topk"


def available(indexer: Indexer) -> tuple[dict[str, Contender], list[str]]:
    """The contenders that can run here, and why the others cannot."""
    contenders: dict[str, Contender] = {OURS: _ours}
    absent = []
    if indexer.backend == "hpu":  # plain PyTorch is held against plain PyTorch
        return {**contenders, PLAIN: _einsum_with_topk}, []
    if indexer.device.type == "cuda" and torch.cuda.get_device_capability(indexer.device)[0] >= 9:
        try:
            peers.deep_gemm()
            contenders["DeepGEMM + torch.topk"] = peers.with_topk
            peers.sglang()
            contenders["DeepGEMM + SGLang"] = peers.with_sglang
            contenders["the same, no budget"] = functools.partial(peers.with_sglang, budgeted=False)
        except Exception as error:  # a peer built for another torch fails in its own ways
            absent.append(f"a peer does not import: {error}")
    else:
        absent.append("DeepGEMM and SGLang need a Hopper GPU or later")
    if len(contenders) == 1:
        contenders[PLAIN] = _einsum_with_topk
    return contenders, absent


def _ours(work: Workload, out: torch.Tensor) -> Call:
    plan = work.scene.plan("host", work.shape.query_lens)
    return lambda: work.indexer.select(plan, work.q, work.weights, work.scene.cache, out=out)


def _einsum_with_topk(work: Workload, out: torch.Tensor) -> Call:
    """Cut along queries so that the per-head products fit the budget."""
    dtype = torch.float32 if out.device.type == "cpu" else torch.bfloat16
    q, position = work.q.to(dtype), torch.arange(max(work.key_counts), device=out.device)
    pieces = []
    for request, (first, stop) in enumerate(itertools.pairwise([0, *itertools.accumulate(work.shape.query_lens)])):
        keys, scales = work.gathered(slice(request, request + 1))
        keys, step = keys.to(dtype), max((work.shape.budget_mb << 20) // (6 * q.shape[1] * max(len(keys), 1)), 1)
        pieces += [(slice(row, min(row + step, stop)), keys, scales) for row in range(first, stop, step)]

    def call() -> None:
        for rows, keys, scales in pieces:
            products = torch.einsum("rhd,kd->rhk", q[rows], keys).float().relu_()
            scores = products.mul_(work.weights[rows, :, None]).sum(1) * scales
            scores.masked_fill_(position[: len(keys)] >= work.visible[rows, None], -torch.inf)
            out[rows, : len(keys)] = scores.topk(min(work.shape.topk, len(keys))).indices

    return call
