"""Turns a trace into the steps that buckets are fitted to."""

import os
from collections.abc import Sequence

import numpy as np

from dsa_indexer.scripts.support.traces import Request, read_trace
from dsa_indexer.warmup.server_buckets import ServerLimits, Steps
from dsa_indexer.warmup.server_buckets.steps import request_steps


def trace_steps(path: str | os.PathLike[str], limits: ServerLimits) -> Steps:
    """The `steps` for `design_buckets`. Requests whose prompt the model cannot hold are left out."""
    return steps_of(accepted(read_trace(path).requests, limits), limits)


def accepted(requests: Sequence[Request], limits: ServerLimits) -> list[Request]:
    """The requests that leave room for an output token."""
    kept = [request for request in requests if request.prompt_tokens < limits.max_model_len]
    if not kept:
        raise ValueError(
            f"no prompt in the trace is shorter than the model length of {limits.max_model_len} tokens; "
            f"the shortest has {min(request.prompt_tokens for request in requests)}"
        )
    return kept


def steps_of(requests: Sequence[Request], limits: ServerLimits) -> Steps:
    prompts = np.array([request.prompt_tokens for request in requests])
    outputs = np.array([min(each.output_tokens, limits.max_model_len - each.prompt_tokens) for each in requests])
    # Only whole blocks are shared, and the prompt's last token is always computed.
    hits = np.minimum(_seen_tokens(requests), prompts - 1) // limits.block_size * limits.block_size
    return request_steps(prompts, hits, outputs, limits)


def _seen_tokens(requests: Sequence[Request]) -> list[int]:
    """How much of each prompt an earlier one began with, or its server found cached. Nothing is ever evicted."""
    prefixes: dict[tuple[int, int], int] = {}
    seen = []
    for request in requests:
        known, prefix, blocks = len(prefixes), -1, 0
        for hash_id in request.hash_ids:  # chained, since an id may recur after another prefix
            prefix = prefixes.setdefault((prefix, hash_id), len(prefixes))
            blocks += prefix < known
        seen.append(max(blocks * request.hash_block_size, request.cached_tokens))
    return seen
