"""vLLM's planning functions, for servers that keep their own kernels."""

import numpy as np
import torch

from dsa_indexer import checks
from dsa_indexer.checks import INT32_MAX, HostIntegers

LOGIT_BYTES = 4


def split_prefill_chunks(seq_lens: HostIntegers, workspace: int, reqs_start: int = 0) -> list[tuple[int, int]]:
    """Groups `seq_lens[reqs_start:]` into (first, stop) runs of requests with at most `workspace` keys in all."""
    lengths = checks.host_integers("seq_lens", seq_lens, 0, INT32_MAX).tolist()
    workspace = checks.integer("workspace", workspace, 0, None)
    first = checks.integer("reqs_start", reqs_start, 0, len(lengths))
    chunks, keys = [], 0
    for request, length in enumerate(lengths[first:], first):
        if length > workspace:
            raise ValueError(f"seq_lens[{request}] must be at most workspace ({workspace}), got {length}")
        if keys + length > workspace:
            chunks.append((first, request))
            first, keys = request, 0
        keys += length
    if first < len(lengths):
        chunks.append((first, len(lengths)))
    return chunks


def split_indexer_prefill_chunks(
    seq_lens: HostIntegers, query_lens: HostIntegers, workspace: int, max_logits_bytes: int, request_offset: int = 0
) -> list[tuple[slice, slice]]:
    """(request slice, query slice) pairs whose keys fit `workspace` and whose FP32 logits fit `max_logits_bytes`.

    A request that breaks a limit alone is taken alone and cut along its queries, down to one row.
    Query slices count from their group's first token.
    """
    key_counts = checks.host_integers("seq_lens", seq_lens, 0, INT32_MAX).tolist()
    row_counts = checks.host_integers("query_lens", query_lens, 0, INT32_MAX).tolist()
    checks.same_length("seq_lens", len(key_counts), "query_lens", len(row_counts))
    workspace = checks.integer("workspace", workspace, 0, None)
    max_logits = checks.integer("max_logits_bytes", max_logits_bytes, 0, None) // LOGIT_BYTES
    request_offset = checks.integer("request_offset", request_offset, 0)

    def fits(rows: int, keys: int) -> bool:
        return keys <= workspace and rows * keys <= max_logits

    chunks: list[tuple[slice, slice]] = []
    first = 0
    while first < len(key_counts):
        stop, rows, keys = first + 1, row_counts[first], key_counts[first]
        while stop < len(key_counts) and fits(rows + row_counts[stop], keys + key_counts[stop]):
            stop, rows, keys = stop + 1, rows + row_counts[stop], keys + key_counts[stop]
        height = max(1, max_logits // keys if keys else rows)
        requests = slice(request_offset + first, request_offset + stop)
        chunks.extend((requests, slice(row, min(row + height, rows))) for row in range(0, rows, height))
        first = stop
    return chunks


def kv_spans_from_batches(
    query_start_loc: HostIntegers, seq_lens: HostIntegers, device: str | torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's first key and end key, as int32, among its batch's keys gathered back to back."""
    starts, lengths = (
        checks.host_integers(name, values.cpu() if isinstance(values, torch.Tensor) else values, 0, INT32_MAX)
        for name, values in (("query_start_loc", query_start_loc), ("seq_lens", seq_lens))
    )
    checks.same_length("query_start_loc", len(starts), "seq_lens, plus one", len(lengths) + 1)
    checks.within("query_start_loc", starts[:1], 0, 0)
    query_lens = np.diff(starts)
    checks.within("diff(query_start_loc)", query_lens, 0, INT32_MAX)
    checks.within("(seq_lens - diff(query_start_loc))", lengths - query_lens, 0, INT32_MAX)
    checks.integer("sum(seq_lens)", lengths.sum(), 0)
    stops = np.cumsum(lengths)
    first_keys = np.repeat(stops - lengths, query_lens)
    end_keys = np.repeat(stops - starts[1:], query_lens) + np.arange(1, starts[-1] + 1)
    return torch.from_numpy(first_keys).int().to(device), torch.from_numpy(end_keys).int().to(device)
