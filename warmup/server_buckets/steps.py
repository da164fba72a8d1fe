"""The steps that requests become, and the mix of traffic assumed when there is no trace."""

from typing import NamedTuple

import numpy as np

from dsa_indexer.warmup.server_buckets.limits import ServerLimits

MAX_PROMPT_STEPS = 1 << 20
DECODE_STEPS, DECODE_DRAWS = 1 << 14, 1 << 20
FULL_LOAD_SHARE = 0.5
NEARBY_BATCHES = 4  # a decode's sequences come from a stretch of the trace that would fill so many batches

TYPICAL_REQUESTS, TYPICAL_OUTPUT = 8192, 256
SHORTEST_TYPICAL_PROMPT, LONGEST_SYSTEM_PROMPT = 512, 2048


class Steps(NamedTuple):
    prompt: np.ndarray
    """`[steps, 2]`: a chunk's tokens, and the tokens cached before it."""
    decode: np.ndarray
    """`[steps, 2]`: a batch's sequences, and their blocks together."""


def request_steps(prompts: np.ndarray, hits: np.ndarray, outputs: np.ndarray, limits: ServerLimits) -> Steps:
    """From each request's prompt tokens, the part of them found in the cache, and its output tokens."""
    return Steps(_chunks(prompts, hits, limits), _decodes(prompts, outputs, limits))


def typical_traffic(limits: ServerLimits) -> list[Steps]:
    """Several services, whose median prompts double from short chat up to a quarter of the model's length.

    Lengths are log-normal. Requests start afresh, follow a system prompt, or go on with a conversation, in equal parts.
    """
    rng = np.random.default_rng(0)
    longest = limits.max_model_len / 4
    shortest = min(SHORTEST_TYPICAL_PROMPT, longest / 2)
    services = []
    for median in np.geomspace(shortest, longest, round(np.log2(longest / shortest)) + 1):
        lengths = np.ceil(rng.lognormal(np.log(median), 1.0, TYPICAL_REQUESTS)).astype(np.int64)
        prompts = lengths[lengths < limits.max_model_len]
        prompts = prompts[np.cumsum(prompts // limits.chunk_size + 1) <= MAX_PROMPT_STEPS // 8]
        if not prompts.size:
            continue
        shared = np.choose(rng.integers(3, size=len(prompts)), [0, np.minimum(prompts, LONGEST_SYSTEM_PROMPT), prompts])
        hits = (rng.random(len(prompts)) * shared).astype(np.int64) // limits.block_size * limits.block_size
        outputs = np.minimum(TYPICAL_OUTPUT, limits.max_model_len - prompts + 1)
        services.append(request_steps(prompts, hits, outputs, limits))
    return services


def _chunks(prompts: np.ndarray, hits: np.ndarray, limits: ServerLimits) -> np.ndarray:
    """One prefill a step, each with the whole budget."""
    counts = -(-(prompts - hits) // limits.chunk_size)
    if counts.sum() > MAX_PROMPT_STEPS:
        raise ValueError(
            f"the requests make {counts.sum()} chunks, and at most {MAX_PROMPT_STEPS} can be fitted; use fewer requests"
        )
    request = np.repeat(np.arange(len(prompts)), counts)
    place = np.arange(len(request)) - (np.cumsum(counts) - counts)[request]
    context = hits[request] + place * limits.chunk_size
    return np.stack([np.minimum(prompts[request] - context, limits.chunk_size), context], axis=1)


def _decodes(prompts: np.ndarray, outputs: np.ndarray, limits: ServerLimits) -> np.ndarray:
    """A sample, since lengths do not tell the load: half the batches are as full as can be, the rest of any size."""
    fed = np.maximum(outputs - 1, 0)  # the first output comes from the prompt's last chunk
    if not fed.any():
        return np.zeros((0, 2), dtype=np.int64)
    rng = np.random.default_rng(0)
    seqs = min(limits.max_num_seqs, int(np.count_nonzero(fed)))
    count = min(DECODE_STEPS, DECODE_DRAWS // seqs, 8 * len(prompts) + 1024)
    ends = np.cumsum(fed)
    stretch = min(int(NEARBY_BATCHES * seqs * fed[fed > 0].mean()), ends[-1])
    token = (rng.integers(ends[-1], size=(count, 1)) + rng.integers(stretch, size=(count, seqs))) % ends[-1]
    request = ends.searchsorted(token, side="right")
    lengths = prompts[request] + fed[request] - (ends[request] - token) + 1
    blocks = np.cumsum(-(-lengths // limits.block_size), axis=1)
    fullest = (blocks <= limits.cache_blocks).sum(axis=1)
    batch = np.where(rng.random(count) < FULL_LOAD_SHARE, fullest, rng.integers(1, fullest + 1))
    return np.stack([batch, blocks[np.arange(count), batch - 1]], axis=1)
