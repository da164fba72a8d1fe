"""What vllm-gaudi does with a list of buckets: which it keeps, which a step lands on, and which it warms."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from dsa_indexer.intmath import ceil_div, round_up
from dsa_indexer.warmup.server_buckets.bucket_set import Bucket, BucketSet
from dsa_indexer.warmup.server_buckets.limits import ServerLimits

MISS = -1
FALLBACK_BATCH_STEP, FALLBACK_STEP = 2, 32


def look_up(buckets: Iterable[Bucket], batch: ArrayLike, query: ArrayLike, blocks: ArrayLike) -> np.ndarray:
    """For each step, the first bucket in sorted order that covers it, as `[steps, 3]`; `MISS` where none does."""
    steps = np.stack(np.broadcast_arrays(batch, query, blocks), axis=-1).reshape(-1, 3)
    found = np.full(steps.shape, MISS, dtype=np.int64)
    waiting = np.arange(len(steps))
    for row, members in itertools.groupby(sorted(buckets), key=lambda bucket: bucket[:2]):
        sizes = np.array([bucket[2] for bucket in members])
        fits = (steps[waiting] <= (*row, sizes[-1])).all(axis=1)
        landed, waiting = waiting[fits], waiting[~fits]
        found[landed, :2] = row
        found[landed, 2] = sizes[np.searchsorted(sizes, steps[landed, 2])]
    return found


def fallback_size(size: int, base_step: int) -> int:
    """What a step that misses every bucket is padded to, before any cap."""
    return size if size <= 1 else round_up(size, math.ceil(size ** (1 / 3)) * base_step)


def as_served(buckets: BucketSet, limits: ServerLimits) -> BucketSet:
    """The manager's own lists once it has read `buckets`: filtered, clamped, and extended for speculation."""
    prompt = {
        (batch, query, blocks)
        for batch, query, blocks in buckets.prompt
        if batch * query <= limits.chunk_size and query <= limits.max_model_len and blocks <= limits.max_context_blocks
    }
    return BucketSet(sorted(prompt), served_decodes(buckets.decode, limits), buckets.notes)


def served_decodes(listed: Iterable[Bucket], limits: ServerLimits) -> list[Bucket]:
    decode = set(own_decodes(listed, limits))
    tokens = 1 + limits.speculative_tokens
    for batch, _, blocks in list(decode):
        decode.add(_decode_bucket(limits, batch * tokens, blocks * tokens))
        if batch * tokens <= blocks:
            decode.add(_decode_bucket(limits, batch * tokens, blocks))
    return sorted(decode)


def own_decodes(listed: Iterable[Bucket], limits: ServerLimits) -> list[Bucket]:
    """Those that the manager keeps of a file, before it extends them. A batch with drafts is padded to one of these."""
    kept = (each for each in listed if limits.contiguous_pa or each[0] <= each[2])
    return sorted({_decode_bucket(limits, batch, blocks) for batch, _, blocks in kept})


def blocks_run(limits: ServerLimits, blocks: np.ndarray) -> np.ndarray:
    """The runner cuts a decode bucket to a contiguous cache."""
    return np.minimum(blocks, limits.cache_blocks) if limits.contiguous_pa else blocks


def dummy_context_cap(limits: ServerLimits, query: int) -> int:
    """The most context blocks that warmup gives a dummy prompt of `query` tokens."""
    return max(limits.max_model_len - query, 0) // limits.block_size


def dummy_blocks_cap(limits: ServerLimits, batch: int) -> int:
    """The most blocks that warmup gives a dummy decode, whose sequences leave room for their drafts."""
    if limits.contiguous_pa:
        return limits.cache_blocks
    return batch * ceil_div(limits.max_model_len - limits.speculative_tokens, limits.block_size)


def warmed(served: BucketSet, limits: ServerLimits) -> BucketSet:
    """The buckets that warmup reaches.

    It does not run a bucket: it makes dummy requests of that size, cut to fit the model, which are then looked up like
    any others. So a bucket beyond the cap is reached exactly when it is the first at or beyond the cap in its row.
    """
    prompts = [
        (batch, query - limits.speculative_tokens, min(blocks, dummy_context_cap(limits, query)))
        for batch, query, blocks in served.prompt
    ]
    # Prompts that have context are never batched.
    prompts = [(1 if blocks else batch, query, blocks) for batch, query, blocks in prompts]
    decodes = [(batch, 1, min(blocks, dummy_blocks_cap(limits, batch))) for batch, _, blocks in served.decode]
    if limits.contiguous_pa:  # the batch is looked up first, by the two blocks that each dummy sequence has
        batches = np.array([batch for batch, _, _ in decodes], dtype=np.int64)
        most = max((blocks for _, _, blocks in served.decode), default=0)
        padded = look_up(served.decode, batches, 1, np.minimum(2 * batches, most))[:, 0].tolist()
        decodes = [(batch, 1, dummy[2]) for batch, dummy in zip(padded, decodes, strict=True) if batch != MISS]
    return BucketSet(_reached(served.prompt, prompts), _reached(served.decode, decodes))


def _reached(buckets: Sequence[Bucket], dummies: Sequence[Bucket]) -> list[Bucket]:
    found = look_up(buckets, *np.array(dummies, dtype=np.int64).reshape(-1, 3).T)
    return sorted({(batch, query, blocks) for batch, query, blocks in found.tolist() if batch != MISS})


def _decode_bucket(limits: ServerLimits, batch: int, blocks: int) -> Bucket:
    return batch, 1, blocks if limits.contiguous_pa else min(blocks, batch * limits.sequence_blocks)
