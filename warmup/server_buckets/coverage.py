"""Exact statements about every step within the limits.

Between neighbouring bucket edges all steps land alike, so the least step of each such cell speaks for the rest.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dsa_indexer.intmath import ceil_div
from dsa_indexer.warmup.server_buckets import drafts
from dsa_indexer.warmup.server_buckets.bucket_set import Bucket, BucketSet
from dsa_indexer.warmup.server_buckets.limits import ServerLimits
from dsa_indexer.warmup.server_buckets.upstream import server
from dsa_indexer.warmup.server_buckets.upstream.server import look_up


class ColdChunks(NamedTuple):
    """Chunks of these lengths first meet a cold shape after `context` cached tokens."""

    shortest: int
    longest: int
    context: int


def cold_chunks(buckets: Sequence[Bucket], warm: Sequence[Bucket], limits: ServerLimits) -> list[ColdChunks]:
    """The single prompts that miss `buckets`, or land on one that is not in `warm`."""
    query, context = _prompt_cells(buckets, limits)
    cold = ~_among(look_up(buckets, 1, query, -(-context // limits.block_size)), warm)
    firsts = np.unique(query).tolist()
    regions: list[ColdChunks] = []
    for shortest, following in zip(firsts, [*firsts[1:], limits.max_query + 1], strict=True):
        contexts = context[cold & (query == shortest)]
        if contexts.size:
            least = int(contexts.min())
            if regions and (regions[-1].longest + 1, regions[-1].context) == (shortest, least):
                shortest = regions.pop().shortest
            regions.append(ColdChunks(shortest, min(following - 1, limits.max_model_len - least), least))
    return regions


def covered_length(cold: Iterable[ColdChunks], limits: ServerLimits) -> int:
    """No chunk that ends at or before this position is cold."""
    return min((region.shortest + region.context - 1 for region in cold), default=limits.max_model_len)


def cold_decode(buckets: Sequence[Bucket], warm: Sequence[Bucket], limits: ServerLimits) -> tuple[int, int] | None:
    """The batch and blocks of the cold decode with the fewest blocks, up to the ceiling."""
    batch, blocks = _decode_cells(buckets, limits)
    cold = ~_among(look_up(buckets, batch, 1, blocks), warm)
    steps = zip(batch[cold].tolist(), blocks[cold].tolist(), strict=True)
    return min(steps, key=lambda step: step[::-1], default=None)


def cold_draft(listed: Sequence[Bucket], warm: Sequence[Bucket], limits: ServerLimits) -> tuple[int, int] | None:
    """As `cold_decode`, among steps whose drafts are full or of a length that the file `listed` is to cover."""
    own, served = server.own_decodes(listed, limits), server.served_decodes(listed, limits)
    steps: list[tuple[int, int]] = []
    for tokens in {*drafts.covered_factors(limits), 1 + limits.speculative_tokens} - {1}:
        growth = drafts.block_growth(limits, tokens)
        reached = {batch * tokens for batch, _, _ in own}
        edges = [(batch // tokens, 1, blocks // growth) for batch, _, blocks in served if batch in reached]
        batch, blocks = _decode_cells([*own, *edges], limits)
        padded = look_up(own, batch, 1, blocks)[:, 0] * tokens
        shapes = look_up(served, padded, 1, blocks * growth)
        shapes[:, 0] = padded  # the second lookup gives the blocks alone
        cold = ~_among(shapes, warm)
        steps += zip(batch[cold].tolist(), blocks[cold].tolist(), strict=True)
    return min(steps, key=lambda step: step[::-1], default=None)


def covers_ranks(served: BucketSet, warm: BucketSet, limits: ServerLimits) -> bool:
    """Whether steps stay warm when data-parallel ranks pad them to each other's. Drafts multiply one rank's alone."""
    widths = {batch: blocks for batch, _, blocks in served.decode}
    if limits.speculative_tokens:
        return False
    reach = limits.decode_ceiling if limits.contiguous_pa else limits.sequence_blocks
    if any(blocks < min(batch * reach, limits.decode_ceiling) for batch, blocks in widths.items()):
        return False
    prompts = set(warm.prompt)
    return all(tuple(map(max, *pair)) in prompts for pair in itertools.combinations(prompts, 2))


def worst_padding(served: BucketSet, limits: ServerLimits) -> float:
    """The largest share of padding in one dimension of any single prompt or plain decode, beyond the smallest size.

    A context's padding counts against all the keys, the chunk's own included.
    """
    query, context = _prompt_cells(served.prompt, limits)
    context_blocks = -(-context // limits.block_size)
    _, padded_query, padded_context = look_up(served.prompt, 1, query, context_blocks).T
    batch, blocks = _decode_cells(served.decode, limits)
    padded_batch, _, padded_blocks = look_up(served.decode, batch, 1, blocks).T
    shares = [
        (1 - query / padded_query)[padded_query > padded_query.min()],
        (padded_context - context_blocks) / (padded_context + padded_query / limits.block_size),
        1 - batch / padded_batch,
        (1 - blocks / padded_blocks)[padded_blocks > padded_blocks[padded_batch == 1].min()],
    ]
    return float(np.concatenate(shares).max())


def _prompt_cells(buckets: Sequence[Bucket], limits: ServerLimits) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's least query and context, in tokens."""
    queries = {1, *(query + 1 for _, query, _ in buckets if query < limits.max_query)}
    contexts = {0, *(blocks * limits.block_size + 1 for _, _, blocks in buckets)}
    query, context = np.meshgrid(sorted(queries), sorted(contexts))
    possible = query + context <= limits.max_model_len
    return query[possible], context[possible]


def _decode_cells(buckets: Sequence[Bucket], limits: ServerLimits) -> tuple[np.ndarray, np.ndarray]:
    batches = {1, *(batch + 1 for batch, _, _ in buckets)}
    batch, blocks = np.meshgrid(sorted(batches), sorted({1, *(blocks + 1 for _, _, blocks in buckets)}))
    blocks = np.maximum(blocks, batch)
    if not limits.contiguous_pa:  # so many blocks may take more sequences
        batch = np.maximum(batch, np.vectorize(ceil_div)(blocks, limits.sequence_blocks))
    possible = (batch <= limits.max_decode_batch) & (blocks <= limits.decode_ceiling)
    return batch[possible], blocks[possible]


def _among(found: np.ndarray, buckets: Iterable[Bucket]) -> np.ndarray:
    members = set(buckets)
    return np.array([tuple(bucket) in members for bucket in found.tolist()], dtype=bool)
