"""DeepGEMM's logits with SGLang's or PyTorch's top-k, driven as vLLM does: paged decodes, then gathered prefills."""

import functools
import importlib
import itertools
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch

from dsa_indexer import split_indexer_prefill_chunks
from dsa_indexer.intmath import round_up
from dsa_indexer.scripts.bench.contest import Call
from dsa_indexer.scripts.bench.shapes import HEAD_DIM, PAGE_KEYS
from dsa_indexer.scripts.bench.workloads import Workload
from dsa_indexer.scripts.support import verify

UNLIMITED = 1 << 60


def deep_gemm() -> ModuleType:
    return importlib.import_module("deep_gemm")


def sglang() -> ModuleType:
    return importlib.import_module("sglang.kernels.ops.attention.dsv4.topk")


class _PrefillChunk(NamedTuple):
    rows: slice
    keys: list[verify.Keys]  # of each layer
    starts: torch.Tensor
    ends: torch.Tensor
    several_requests: bool

    def logits(self, work: Workload, layer: int, masked: bool) -> torch.Tensor:
        q, weights = work.q[self.rows], work.weights[self.rows]
        return deep_gemm().fp8_mqa_logits(q, tuple(self.keys[layer]), weights, self.starts, self.ends, masked)


def _prefill_chunks(work: Workload) -> list[_PrefillChunk]:
    query_lens, decodes, budget = work.shape.query_lens, work.shape.decodes, work.shape.budget_mb << 20
    first_rows = [0, *itertools.accumulate(query_lens)]
    chunks: list[_PrefillChunk] = []
    cuts = split_indexer_prefill_chunks(work.key_counts[decodes:], query_lens[decodes:], UNLIMITED, budget, decodes)
    for requests, own in cuts:
        keys = chunks[-1].keys if own.start else work.gathered(requests)
        offsets = itertools.accumulate([0, *work.key_counts[requests]])
        starts = [offset for offset, count in zip(offsets, query_lens[requests], strict=False) for _ in range(count)]
        rows = slice(first_rows[requests.start] + own.start, first_rows[requests.start] + own.stop)
        on_device = work.scene.on_device(starts[own])
        chunks.append(_PrefillChunk(rows, keys, on_device, on_device + work.visible[rows], starts[-1] > 0))
    return chunks


def _decode_logits(work: Workload) -> tuple[slice, Callable[[int], torch.Tensor] | None]:
    shape = work.shape.decodes, work.shape.query_lens[0]
    rows = slice(shape[0] * shape[1])
    if not work.shape.decodes:
        return rows, None
    pages = [cache.tensors[0].view(-1, PAGE_KEYS, 1, HEAD_DIM + 4) for cache in work.caches]
    q, weights, lengths = work.q[rows].unflatten(0, shape), work.weights[rows], work.visible[rows].view(shape)
    schedule = deep_gemm().get_paged_mqa_logits_metadata(lengths, PAGE_KEYS, deep_gemm().get_num_sms())
    table, longest = work.table[: shape[0]], round_up(max(*work.key_counts[: shape[0]], work.shape.topk), PAGE_KEYS)
    return rows, lambda layer: deep_gemm().fp8_paged_mqa_logits(
        q, pages[layer], weights, lengths, table, schedule, longest
    )


def with_topk(work: Workload, out: torch.Tensor) -> list[Call]:
    chunks, (rows, decode_logits) = _prefill_chunks(work), _decode_logits(work)
    topk, lengths = work.shape.topk, work.visible[rows, None]
    position = torch.arange(max(work.key_counts) + topk + PAGE_KEYS, device=out.device)
    uneven = len({*lengths.flatten().tolist()}) > 1 or bool((lengths % PAGE_KEYS).any())

    def call(layer: int) -> torch.Tensor:
        if decode_logits:
            scores = decode_logits(layer)
            if uneven:
                scores.masked_fill_(position[: scores.shape[1]] >= lengths, -torch.inf)
            out[rows] = scores.topk(topk).indices
        for chunk in chunks:
            best = chunk.logits(work, layer, masked=True).topk(min(topk, len(chunk.keys[layer].scales))).indices
            out[chunk.rows, : best.shape[1]] = best - chunk.starts[:, None] if chunk.several_requests else best
        return out

    return [functools.partial(call, layer) for layer in range(len(work.caches))]


def with_sglang(work: Workload, out: torch.Tensor) -> list[Call]:
    chunks, (rows, decode_logits), zeros = _prefill_chunks(work), _decode_logits(work), torch.zeros_like(work.visible)
    lengths = work.visible[rows]
    routing = sglang().plan_topk_v2(lengths) if decode_logits else None

    def call(layer: int) -> torch.Tensor:
        if decode_logits:
            sglang().topk_transform_paged_v2(decode_logits(layer), lengths, None, out[rows], PAGE_KEYS, routing)
        for chunk in chunks:
            sglang().topk_transform_ragged_v2(
                chunk.logits(work, layer, masked=False),
                work.visible[chunk.rows],
                out_offsets=zeros[chunk.rows],
                out_indices=out[chunk.rows],
                row_starts=chunk.starts if chunk.several_requests else None,
            )
        return out

    return [functools.partial(call, layer) for layer in range(len(work.caches))]
