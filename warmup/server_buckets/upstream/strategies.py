"""The buckets of vllm-gaudi's own strategies, `exp`, `lin` and `pad`, without the package."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from dsa_indexer import checks
from dsa_indexer.intmath import ceil_div
from dsa_indexer.warmup.server_buckets.bucket_set import Bucket, BucketSet
from dsa_indexer.warmup.server_buckets.limits import ServerLimits
from dsa_indexer.warmup.server_buckets.upstream import ranges
from dsa_indexer.warmup.server_buckets.upstream.ranges import log2_ceil, settings
from dsa_indexer.warmup.server_buckets.upstream.server import as_served

LONG_CONTEXT = 8192
PAD_PERCENT = 25
QUERY_NAMES = ("PROMPT_QUERY", "PROMPT_SEQ")  # the second is a deprecated alias


class _Sizes(NamedTuple):
    prompt_batches: list[int]
    queries: list[int]
    contexts: list[int]
    decode_batches: list[int]
    decode_blocks: list[int]


def chosen_strategy(environ: Mapping[str, str]) -> str:
    if "VLLM_EXPONENTIAL_BUCKETING" in environ:
        return "exp" if ranges.switch(environ, "VLLM_EXPONENTIAL_BUCKETING", True) else "lin"
    return environ.get("VLLM_BUCKETING_STRATEGY", "exp")


def strategy_buckets(
    limits: ServerLimits, strategy: str | None = None, environ: Mapping[str, str] | None = None
) -> BucketSet:
    """The manager's lists under `strategy`, or under the one that `environ` chooses. `environ` tunes the ranges."""
    return as_served(listed_buckets(limits, strategy, environ), limits)


def listed_buckets(
    limits: ServerLimits, strategy: str | None = None, environ: Mapping[str, str] | None = None
) -> BucketSet:
    """As a file would hold them: before the manager filters and extends them."""
    environ = environ or {}
    strategy = strategy or chosen_strategy(environ)
    checks.choice("strategy", strategy, tuple(STRATEGIES))
    sizes = STRATEGIES[strategy](limits, environ)
    blocks = sizes.decode_blocks
    if limits.contiguous_pa and max(blocks, default=0) < limits.cache_blocks:
        blocks = [*blocks, limits.cache_blocks]
    ranges.check_count(len(sizes.prompt_batches) * len(sizes.queries) * len(sizes.contexts))
    ranges.check_count(len(sizes.decode_batches) * len(blocks))
    decode = list(itertools.product(sizes.decode_batches, [1], blocks))
    return BucketSet(_prompt_buckets(limits, sizes, environ), decode)


def _prompt_buckets(limits: ServerLimits, sizes: _Sizes, environ: Mapping[str, str]) -> list[Bucket]:
    """For long models the top context gives way to the most that fits beside each query."""
    bound = ranges.integer_variable(environ, "VLLM_PROMPT_CTX_BUCKET_MAX")
    top = max(sizes.contexts, default=0)
    lower = [context for context in sizes.contexts if context != top]
    buckets: list[Bucket] = []
    for query in sizes.queries:
        room = (limits.max_model_len - query) // limits.block_size
        if limits.max_model_len >= LONG_CONTEXT and room >= 0 and (bound is None or room < bound):
            top = room
        buckets += itertools.product(sizes.prompt_batches, [query], [*lower, top])
    return buckets


def _exponential(limits: ServerLimits, environ: Mapping[str, str]) -> _Sizes:
    def spaced(low: int, step: int, high: int, count: int | None = None) -> list[int]:
        return ranges.exponential(low, step, high, count or log2_ceil(high) + 1, limits.contiguous_pa)

    block, chunk, seqs = limits.block_size, limits.chunk_size, limits.max_num_seqs
    least_query = 1 if ranges.integer_variable(environ, "VLLM_PROMPT_QUERY_BUCKET_MIN") == 1 else block
    beside = chunk if limits.max_model_len >= LONG_CONTEXT else least_query
    contexts = max((limits.max_model_len - beside) // block, 1)
    return _Sizes(
        spaced(1, 2, limits.max_prefill_seqs),
        spaced(least_query, block, chunk, log2_ceil(chunk)),
        spaced(0, 1, contexts, max(log2_ceil(contexts) + 1, 2)),
        spaced(1, 2, seqs),
        spaced(1, seqs, min(limits.decode_ceiling, seqs * limits.sequence_blocks)),
    )


def _linear(limits: ServerLimits, environ: Mapping[str, str]) -> _Sizes:
    block, length, seqs = limits.block_size, limits.max_model_len, limits.max_num_seqs
    query = settings(environ, *QUERY_NAMES, min=block, step=block, max=limits.chunk_size)
    most_blocks = limits.cache_blocks if limits.contiguous_pa else max(length * seqs // block, block)
    low, step, high = settings(environ, "DECODE_BLOCK", min=1, step=block, max=most_blocks)
    if limits.contiguous_pa:
        high = min(high, limits.cache_blocks)
    return _Sizes(
        ranges.linear(*settings(environ, "PROMPT_BS", min=1, step=1, max=limits.max_prefill_seqs)),
        ranges.linear(*query),
        ranges.linear(*settings(environ, "PROMPT_CTX", min=0, step=1, max=(length - query[0]) // block)),
        ranges.linear(*settings(environ, "DECODE_BS", min=1, step=32, max=seqs)),
        ranges.linear(low if low <= high else max(high - step, 1), step, high),
    )


def _padding_aware(limits: ServerLimits, environ: Mapping[str, str]) -> _Sizes:
    def tuned(*names: str, low: int, step: int, high: int, pad_max: int | None = None) -> list[int]:
        pad_max = pad_max or ceil_div(high, 4)
        return settings(environ, *names, min=low, step=step, max=high, pad_max=pad_max, pad_percent=PAD_PERCENT)

    block, length, seqs = limits.block_size, limits.max_model_len, limits.max_num_seqs
    cache, chunk = limits.cache_blocks, limits.chunk_size
    query = tuned(*QUERY_NAMES, low=block, step=block, high=chunk)
    context = tuned(
        "PROMPT_CTX", low=0, step=2, high=ceil_div(length - query[0], block), pad_max=ceil_div(chunk, block)
    )
    most_blocks = cache if limits.contiguous_pa else max(ceil_div(length * seqs, block), block)
    low, step, high, *pad_limits = tuned("DECODE_BLOCK", low=block, step=block, high=most_blocks)
    if limits.contiguous_pa:
        high = min(high, cache)
    return _Sizes(
        ranges.padding_aware(*tuned("PROMPT_BS", low=1, step=1, high=limits.max_prefill_seqs)),
        ranges.padding_aware(*query),
        ranges.padding_aware(*context),
        ranges.padding_aware(*tuned("DECODE_BS", low=1, step=2, high=seqs)),
        ranges.padding_aware(low if low <= cache else max(cache - step, 1), step, high, *pad_limits),
    )


STRATEGIES = {"exp": _exponential, "lin": _linear, "pad": _padding_aware}
