"""Turns a server's buckets, in any of their forms, into the token totals to warm."""

import os
from collections.abc import Iterable
from typing import Any

from dsa_indexer import IndexerConfig, checks
from dsa_indexer.config import MAX_STEP_TOKENS
from dsa_indexer.warmup import server_buckets
from dsa_indexer.warmup.server_buckets import BucketSet, ServerLimits

ServerBuckets = Iterable[Any] | BucketSet | str | os.PathLike[str] | None
INSTALLED = "installed"


def totals_to_warm(config: IndexerConfig, buckets: ServerBuckets) -> list[int]:
    if buckets is None:
        return []
    if isinstance(buckets, str) and buckets == INSTALLED:
        buckets = server_buckets.installed_manager_buckets(_limits(config))
    elif isinstance(buckets, (str, os.PathLike)):
        buckets = server_buckets.read_bucket_file(buckets)
    if not isinstance(buckets, BucketSet):
        if not isinstance(buckets, Iterable):
            raise TypeError(f"buckets must be token totals, tuples, a path or {INSTALLED!r}, got {buckets!r}")
        buckets = list(buckets)
        if not any(isinstance(bucket, (tuple, list)) for bucket in buckets):
            return sorted(
                {checks.integer(f"buckets[{at}]", total, 1, MAX_STEP_TOKENS) for at, total in enumerate(buckets)}
            )
    totals = server_buckets.token_totals(buckets, config.num_speculative_tokens)
    return [checks.integer("a bucket's tokens", total, 1, MAX_STEP_TOKENS) for total in totals]


def _limits(config: IndexerConfig) -> ServerLimits:
    return ServerLimits(
        max_model_len=config.max_model_len,
        chunk_size=config.max_num_batched_tokens,
        max_num_seqs=config.max_num_seqs,
        block_size=config.block_size,
        max_prefill_seqs=config.max_num_prefill_seqs or 1,
        speculative_tokens=config.num_speculative_tokens,
    )
