"""What is timed. A contender prepares a workload, and returns the call that fills `out`.

Preparation is not timed: for us it is planning, and for the others gathering keys out of their pages too.
"""

import importlib
from collections.abc import Callable, Iterator
from types import ModuleType

import torch

from dsa_indexer.scripts.bench.workloads import BUDGET_MB, HEAD_DIM, PAGE, TOPK, Workload

Call = Callable[[], object]
Contender = Callable[[Workload, torch.Tensor], Call]

OURS = "dsa-indexer"
DEEP_GEMM, SGLANG_TOPK = "deep_gemm", "sglang.kernels.ops.attention.dsv4.topk"


def available(device: torch.device) -> tuple[dict[str, Contender], list[str]]:
    """The contenders that can run here, and why the others cannot."""
    contenders: dict[str, Contender] = {OURS: _ours}
    absent = []
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9:
        try:
            _peer(DEEP_GEMM)
            contenders["DeepGEMM + torch.topk"] = _deep_gemm_with_topk
            _peer(SGLANG_TOPK)
            contenders["DeepGEMM + SGLang"] = _deep_gemm_with_sglang
        except Exception as error:  # a peer built for another torch fails in its own ways
            absent.append(f"a peer does not import: {error}")
    else:
        absent.append("DeepGEMM and SGLang need a Hopper GPU or later")
    if len(contenders) == 1:
        contenders["matmul + torch.topk"] = _matmul_with_topk
    return contenders, absent


def _peer(name: str) -> ModuleType:
    return importlib.import_module(name)


def _ours(work: Workload, out: torch.Tensor) -> Call:
    plan = work.scene.plan("host", work.query_lens)
    return lambda: work.indexer.select(plan, work.q, work.weights, work.scene.cache, out=out)


def _row_slices(first: int, stop: int, bytes_per_row: int) -> list[slice]:
    step = max((BUDGET_MB << 20) // bytes_per_row, 1)
    return [slice(row, min(row + step, stop)) for row in range(first, stop, step)]


def _matmul_with_topk(work: Workload, out: torch.Tensor) -> Call:
    """Plain PyTorch, cut along queries so that the per-head products fit the budget."""
    dtype = torch.float32 if out.device.type == "cpu" else torch.bfloat16
    keys, scales = work.gathered()
    keys, q = keys.to(dtype), work.q.to(dtype)
    tokens, context = work.shape.tokens, work.shape.context
    position = torch.arange(context, device=out.device)

    def call() -> None:
        for request in range(work.shape.requests):
            for rows in _row_slices(request * tokens, (request + 1) * tokens, 6 * q.shape[1] * context):
                products = (q[rows] @ keys[request].T).float().relu_()
                scores = products.mul_(work.weights[rows, :, None]).sum(1) * scales[request]
                out[rows] = scores.masked_fill_(position >= work.visible[rows, None], -torch.inf).topk(TOPK).indices

    return call


def _deep_gemm_logits(work: Workload, masked: bool) -> Callable[[], Iterator[tuple[slice, torch.Tensor]]]:
    """Yields rows and their logits, within the budget. `masked` asks for -inf past each row's end."""
    deep_gemm, shape = _peer(DEEP_GEMM), work.shape
    if shape.phase == "prefill":
        keys = tuple(tensor[0] for tensor in work.gathered())
        starts = torch.zeros_like(work.visible)
        return lambda: (
            (
                rows,
                deep_gemm.fp8_mqa_logits(
                    work.q[rows], keys, work.weights[rows], starts[rows], work.visible[rows], masked
                ),
            )
            for rows in _row_slices(0, work.rows, 4 * shape.context)
        )
    parts = [tensor.view(torch.uint8).flatten(1) for tensor in work.scene.cache.tensors]
    pages = torch.cat(parts, 1).view(-1, PAGE, 1, HEAD_DIM + 4)
    q, lengths = work.q.unflatten(0, shape[1:3]), work.visible.view(shape[1:3])
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE, deep_gemm.get_num_sms())
    position = torch.arange(shape.context, device=q.device)

    def logits() -> Iterator[tuple[slice, torch.Tensor]]:
        scores = deep_gemm.fp8_paged_mqa_logits(q, pages, work.weights, lengths, work.table, schedule, shape.context)
        if masked and shape.tokens > 1:
            scores.masked_fill_(position >= work.visible[:, None], -torch.inf)
        yield slice(None), scores

    return logits


def _deep_gemm_with_topk(work: Workload, out: torch.Tensor) -> Call:
    logits = _deep_gemm_logits(work, masked=True)
    return lambda: [out[rows].copy_(scores.topk(TOPK).indices) for rows, scores in logits()]


def _deep_gemm_with_sglang(work: Workload, out: torch.Tensor) -> Call:
    sglang, logits = _peer(SGLANG_TOPK), _deep_gemm_logits(work, masked=False)
    if work.shape.phase == "prefill":
        offsets = torch.zeros_like(work.visible)
        return lambda: [
            sglang.topk_transform_ragged_v2(
                scores, work.visible[rows], out_offsets=offsets[rows], out_indices=out[rows]
            )
            for rows, scores in logits()
        ]
    routing = sglang.plan_topk_v2(work.visible)
    return lambda: [
        sglang.topk_transform_paged_v2(scores, work.visible, None, out, PAGE, routing) for _, scores in logits()
    ]
