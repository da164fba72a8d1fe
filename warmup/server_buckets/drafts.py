"""Decodes whose longest draft is neither empty nor full.

The runner pads such a step to a batch size in the file, then multiplies batch and blocks by its tokens a sequence. The
server adds those products only for full drafts, so the file must hold the others.
"""

from collections.abc import Iterable

from dsa_indexer.warmup.server_buckets.bucket_set import Bucket
from dsa_indexer.warmup.server_buckets.limits import ServerLimits
from dsa_indexer.warmup.server_buckets.upstream import server


def largest_batch(limits: ServerLimits) -> int:
    """In warmup, once partial drafts are covered: the server multiplies their buckets too."""
    return limits.max_decode_batch * limits.speculative_tokens * (1 + limits.speculative_tokens)


def covered_factors(limits: ServerLimits) -> range:
    """The tokens a sequence to cover. None if warmup would overrun the runner's buffers, which hold one chunk."""
    covered = limits.partial_drafts and largest_batch(limits) <= limits.chunk_size
    return range(2, limits.speculative_tokens + 1 if covered else 2)


def closed_rows(rows: Iterable[int], limits: ServerLimits) -> list[int]:
    """With every product that a step can itself be padded to, and so multiplied again."""
    closed, factors = set(rows), covered_factors(limits)
    for row in range(1, limits.max_decode_batch):
        if row in closed:
            closed.update(row * factor for factor in factors if row * factor < limits.max_decode_batch)
    return sorted(closed)


def with_products(buckets: list[Bucket], limits: ServerLimits) -> list[Bucket]:
    """Adds a bucket to each product that the server would lack, or have too narrow. The rows must be closed."""
    needed: dict[int, int] = {}
    for batch, blocks in _widths(buckets).items():
        for factor in covered_factors(limits):
            needed[batch * factor] = max(needed.get(batch * factor, 0), blocks * factor)
    widths = _widths(server.served_decodes(buckets, limits))
    added = {batch: blocks for batch, blocks in needed.items() if blocks > widths.get(batch, 0)}
    # Warmup reaches only one bucket of a row at or beyond its cap.
    kept = [each for each in buckets if each[0] not in added or each[2] < server.dummy_blocks_cap(limits, each[0])]
    return sorted(kept + [(batch, 1, blocks) for batch, blocks in added.items()])


def served(buckets: list[Bucket], limits: ServerLimits) -> list[Bucket]:
    """What the server warms for a file of these decodes and their products."""
    return server.served_decodes(with_products(buckets, limits), limits)


def block_growth(limits: ServerLimits, tokens: int) -> int:
    """What `tokens` a sequence multiply a step's blocks by. A contiguous cache goes by the highest id, which stays."""
    return 1 if limits.contiguous_pa else tokens


def _widths(buckets: Iterable[Bucket]) -> dict[int, int]:
    return {batch: blocks for batch, _, blocks in sorted(buckets)}
