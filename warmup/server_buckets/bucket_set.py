"""A server's buckets, and the token totals that they hand the indexer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from dsa_indexer import checks

Bucket = tuple[int, int, int]
"""Batch, query tokens and blocks. A prompt's blocks are one sequence's context; a decode's are the whole batch's."""


@dataclass
class BucketSet:
    prompt: list[Bucket]
    decode: list[Bucket]
    notes: list[str] = field(default_factory=list, compare=False)
    """Lines for the user: what is covered, and what was assumed."""

    @classmethod
    def from_tuples(cls, buckets: Iterable[Sequence[int]]) -> "BucketSet":
        """Sorted and without duplicates. As in a bucket file, a query of 1 marks a decode."""
        ordered = sorted({_checked(f"buckets[{index}]", bucket) for index, bucket in enumerate(buckets)})
        return cls([each for each in ordered if each[1] > 1], [each for each in ordered if each[1] == 1])


def token_totals(buckets: BucketSet | Iterable[Sequence[int]], speculative_tokens: int = 0) -> list[int]:
    """The padded tokens of each bucket's forward pass, ascending: what the server passes as `num_tokens`.

    vllm-gaudi multiplies each decode batch of a file by `1 + speculative_tokens`, so those totals are added.
    """
    checks.integer("speculative_tokens", speculative_tokens, 0)
    given = BucketSet.from_tuples([*buckets.prompt, *buckets.decode] if isinstance(buckets, BucketSet) else buckets)
    totals = {batch * query for batch, query, _ in given.prompt + given.decode}
    return sorted(totals | {batch * (1 + speculative_tokens) for batch, _, _ in given.decode})


def _checked(name: str, bucket: Sequence[int]) -> Bucket:
    try:
        batch, query, blocks = bucket
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be (batch, query, blocks), got {bucket!r}") from None
    return (
        checks.integer(f"the batch of {name}", batch, 1),
        checks.integer(f"the query of {name}", query, 1),
        checks.integer(f"the blocks of {name}", blocks, 0),
    )
