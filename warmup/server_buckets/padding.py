"""How much work buckets add to given steps. Each figure is padded over real, less one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dsa_indexer.warmup.server_buckets import drafts
from dsa_indexer.warmup.server_buckets.bucket_set import Bucket
from dsa_indexer.warmup.server_buckets.limits import ServerLimits
from dsa_indexer.warmup.server_buckets.upstream import server


class Padding(NamedTuple):
    tokens: float
    attention: float
    """Prompts: pairs, counted as query x (context + query). Decodes: blocks."""


def prompt_padding(buckets: Sequence[Bucket], steps: np.ndarray, limits: ServerLimits) -> Padding:
    query, context = steps.T
    batch, padded, blocks = _shapes(buckets, np.ones_like(query), query, -(-context // limits.block_size))
    return Padding(
        _excess(batch * padded, query),
        _excess(batch * padded * (padded + blocks * limits.block_size), query * (query + context)),
    )


def decode_padding(buckets: Sequence[Bucket], steps: np.ndarray) -> Padding:
    batch, blocks = steps.T
    padded_batch, _, padded_blocks = _shapes(buckets, batch, np.ones_like(batch), blocks)
    return Padding(_excess(padded_batch, batch), _excess(padded_blocks, blocks))


def draft_paddings(listed: Sequence[Bucket], steps: np.ndarray, limits: ServerLimits) -> tuple[Padding, Padding]:
    """Of the steps without drafts and with full ones, given a file's buckets. A drafted batch is padded to those."""
    own, served = server.own_decodes(listed, limits), server.served_decodes(listed, limits)
    batch, blocks, query = steps[:, 0], steps[:, 1], np.ones(len(steps), dtype=np.int64)

    def with_tokens(tokens: int) -> Padding:
        padded_batch = _shapes(own if tokens > 1 else served, batch, query, blocks)[0]
        grown = blocks * drafts.block_growth(limits, tokens)
        padded_blocks = _shapes(served, padded_batch * tokens, query, grown)[2]
        return Padding(_excess(padded_batch, batch), _excess(server.blocks_run(limits, padded_blocks), grown))

    return with_tokens(1), with_tokens(1 + limits.speculative_tokens)


def _shapes(buckets: Sequence[Bucket], batch: np.ndarray, query: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """A step that misses every bucket is rounded as the server's fallback rounds it, within the largest step."""
    found = server.look_up(buckets, batch, query, blocks)
    missed = found[:, 0] == server.MISS
    if missed.any():
        bases = (server.FALLBACK_BATCH_STEP, server.FALLBACK_STEP, server.FALLBACK_STEP)
        for axis, (sizes, base) in enumerate(zip((batch, query, blocks), bases, strict=True)):
            found[missed, axis] = np.minimum(np.vectorize(server.fallback_size)(sizes[missed], base), sizes.max())
    return found.T


def _excess(padded: np.ndarray, real: np.ndarray) -> float:
    return float(padded.sum(dtype=float) / real.sum(dtype=float) - 1) if real.size else 0.0
