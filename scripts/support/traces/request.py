"""What a trace is read into, and what the user may say about its layout."""

from dataclasses import dataclass
from typing import NamedTuple

from dsa_indexer import checks

HASH_BLOCK_TOKENS = 512  # Mooncake's
MAX_HASH_BLOCK_TOKENS = 1 << 24


class Request(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    hash_ids: tuple[int, ...] = ()
    """One for each block of the prompt. Requests share a prefix as far as these agree."""
    hash_block_size: int = HASH_BLOCK_TOKENS
    cached_tokens: int = 0
    """The prefix hit that a server reported."""

    @property
    def length(self) -> int:
        """What counts against a model's length."""
        return self.prompt_tokens + self.output_tokens

    @property
    def fed_tokens(self) -> int:
        """The tokens that pass through the model: the last one sampled never does."""
        return self.prompt_tokens + max(self.output_tokens - 1, 0)


@dataclass(frozen=True)
class TraceLayout:
    """Whatever is None is told from the file. A column may be a JSON field, or a dotted path to one."""

    prompt_column: str | None = None
    output_column: str | None = None
    hash_block_size: int | None = None

    def __post_init__(self) -> None:
        if self.hash_block_size is not None:
            checks.integer("hash_block_size", self.hash_block_size, 1, MAX_HASH_BLOCK_TOKENS)


@dataclass(frozen=True)
class Trace:
    requests: list[Request]
    no_prompt: int = 0
    """Requests that were skipped, such as those that failed before their prompt was counted."""
    summary_rows: int = 0
    """Rows of totals or averages that were skipped."""
    hash_block_size: int | None = None

    def notes(self) -> list[str]:
        """What the user should know about how the file was read."""
        notes = []
        if self.no_prompt:
            notes.append(f"skipped: {self.no_prompt:,} with no prompt")
        if self.summary_rows:
            notes.append(f"skipped: {self.summary_rows:,} row{'s' * (self.summary_rows > 1)} of totals or averages")
        if self.hash_block_size not in (None, HASH_BLOCK_TOKENS):
            notes.append(f"each hash id stands for {self.hash_block_size:,} tokens")
        return notes
