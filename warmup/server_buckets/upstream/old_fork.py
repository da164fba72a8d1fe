"""The buckets of vllm-hpu-extension, which Intel's older vLLM fork uses and which reads no bucket file."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from dsa_indexer.warmup.server_buckets.bucket_set import Bucket, BucketSet
from dsa_indexer.warmup.server_buckets.coverage import ColdChunks, cold_chunks, covered_length
from dsa_indexer.warmup.server_buckets.limits import ServerLimits
from dsa_indexer.warmup.server_buckets.upstream import ranges
from dsa_indexer.warmup.server_buckets.upstream.ranges import geometric_points, log2_ceil, settings

LONG_CONTEXT = 8192


def old_fork_buckets(limits: ServerLimits, environ: Mapping[str, str], prefix_caching: bool = True) -> BucketSet:
    """The fork's buckets under the variables in `environ`. The notes say which chunks they leave cold."""
    contiguous = ranges.switch(environ, "VLLM_CONTIGUOUS_PA", limits.contiguous_pa or not prefix_caching)
    if ranges.switch(environ, "VLLM_EXPONENTIAL_BUCKETING", True):
        prompt, decode = _exponential(limits, prefix_caching, contiguous)
    else:
        prompt, decode = _linear(limits, environ, prefix_caching, contiguous)
    # Context counts against the step's budget, which is why no later chunk is ever warmed.
    within = [each for each in prompt if each[0] * (each[1] + each[2] * limits.block_size) <= limits.chunk_size]
    prompt = sorted(set(within or prompt))
    return BucketSet(prompt, sorted(set(decode)), _describe(cold_chunks(prompt, prompt, limits), limits))


def _describe(cold: Sequence[ColdChunks], limits: ServerLimits) -> list[str]:
    if not cold:
        return [f"The fork's buckets warm every chunk up to {limits.max_model_len} tokens."]
    if cold == [ColdChunks(1, min(limits.max_query, limits.max_model_len - 1), 1)]:
        return ["The fork's buckets warm only a prompt's first chunk: any after cached tokens compile on first use."]
    notes = [f"The fork's buckets warm every chunk only up to position {covered_length(cold, limits)}."]
    notes += [
        f"Chunks of {region.shortest} to {region.longest} tokens are cold even at the start of a prompt."
        for region in cold
        if region.context == 0
    ]
    if later := [region for region in cold if region.context]:
        ends = dict.fromkeys([later[0], later[-1]])
        cases = (f"{each.shortest} to {each.longest} tokens after more than {each.context - 1}" for each in ends)
        notes.append(f"Chunks that follow cached tokens compile on first use: {', through to '.join(cases)}.")
    return notes


def _linear(
    limits: ServerLimits, environ: Mapping[str, str], prefix_caching: bool, contiguous: bool
) -> tuple[list[Bucket], list[Bucket]]:
    block, cache = limits.block_size, limits.cache_blocks
    batches = ranges.linear(*settings(environ, "PROMPT_BS", min=1, step=32, max=limits.max_prefill_seqs))
    low, step, longest = settings(environ, "PROMPT_SEQ", min=block, step=block, max=limits.max_model_len)
    prompt: list[Bucket] = []
    for batch, query in itertools.product(batches, ranges.linear(low, step, longest)):
        room = max(min(longest, limits.chunk_size // max(batch, 1)) - query, 0) // block if prefix_caching else 0
        ranges.check_count(len(prompt) + room)
        prompt += [(batch, query, context) for context in range(room + 1)]

    blocks = ranges.linear(*settings(environ, "DECODE_BLOCK", min=block, step=block, max=cache))
    if contiguous and "VLLM_DECODE_BLOCK_BUCKET_MAX" not in environ:
        blocks.append(cache)
    batches = ranges.linear(*settings(environ, "DECODE_BS", min=1, step=32, max=limits.max_num_seqs))
    ranges.check_count(len(batches) * len(blocks))
    return prompt, [(batch, 1, min(size, cache)) for batch in batches for size in blocks if batch <= size]


def _exponential(limits: ServerLimits, prefix_caching: bool, contiguous: bool) -> tuple[list[Bucket], list[Bucket]]:
    def spaced(low: int, step: int, high: int) -> list[int]:
        count = log2_ceil(high) + 1
        return [high] if count == 1 else _distinct_points(low, step, high, high, count, contiguous)

    block, length = limits.block_size, limits.max_model_len
    queries = _long_queries(block, length) if length >= LONG_CONTEXT else spaced(block, block, length)
    prompt = [
        (batch, query, context)
        for batch, query in itertools.product(spaced(1, 2, limits.max_prefill_seqs), queries)
        for context in (0, *_contexts((length - query) // block if prefix_caching else 0))
    ]
    decode = itertools.product(spaced(1, 2, limits.max_num_seqs), [1], spaced(block, block, limits.cache_blocks))
    return prompt, list(decode)


def _contexts(room: int) -> list[int]:
    count = log2_ceil(room) + 1 if room > 0 else 0
    return [math.ceil(np.float_power(room, (1 / count) * index)) for index in range(1, count + 1)]


def _long_queries(block: int, length: int) -> list[int]:
    """Half the points are geometric, up to a small share of the length; the rest are evenly spaced."""
    count = log2_ceil(length) + 1
    knee, even = length / count, count - count // 2
    points = (knee + index * ((length - knee) / even) for index in range(1, even + 1))
    sizes = _distinct_points(block, block, length, knee, count // 2, exact_top=False)
    return sorted({*sizes, *(math.ceil(point / block) * block for point in points)})


def _distinct_points(low: int, step: int, high: int, end: float, count: int, exact_top: bool) -> list[int]:
    """Geometric points from `low` to `end`, rounded up to `step`. One that repeats takes the nearest free size."""
    sizes: set[int] = set()
    grid = range(low, high + 1, step)
    for index, point in enumerate(geometric_points(low, end, count)):
        size = high if exact_top and index == count - 1 else math.ceil(point / step) * step
        if size in sizes:
            near = max(int(point - low) // step, 0)
            free = [other for other in grid[max(near - count, 0) : near + count + 1] if other not in sizes]
            if not free:
                break
            size = min((abs(other - point), other) for other in free)[1]
        sizes.add(size)
    return sorted(sizes)
