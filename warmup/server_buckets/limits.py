"""The settings of a server that decide which steps it can form."""

from dataclasses import dataclass

from dsa_indexer import checks
from dsa_indexer.intmath import ceil_div

INTEGER_LIMITS = {
    "max_model_len": (2, 1 << 24),
    "chunk_size": (2, 1 << 24),  # a bucket file takes a query of 1 for a decode
    "max_num_seqs": (1, 4096),
    "block_size": (1, 1 << 16),
    "max_prefill_seqs": (1, 256),
    "speculative_tokens": (0, 64),
}
MAX_SEQUENCE_BLOCKS, MAX_SEQUENCE_CHUNKS = 1 << 17, 1 << 16
SHARED_BLOCK_FACTOR = 3  # vllm-gaudi's allowance for blocks that several sequences of a batch refer to


@dataclass(frozen=True)
class ServerLimits:
    """`chunk_size` is vLLM's `max_num_batched_tokens`, and `num_blocks` the size of its KV cache, if known.

    Under `contiguous_pa` (`VLLM_CONTIGUOUS_PA`) a decode's blocks are its highest block id plus one, not their count.
    `partial_drafts` says whether a decode's longest draft may be shorter than `speculative_tokens`, yet not empty.
    Under `data_parallel`, the ranks pad each dimension of a step to the largest that any of them has.
    """

    max_model_len: int
    chunk_size: int
    max_num_seqs: int
    block_size: int = 128
    max_prefill_seqs: int = 1
    num_blocks: int | None = None
    speculative_tokens: int = 0
    contiguous_pa: bool = False
    partial_drafts: bool = True
    data_parallel: bool = False

    def __post_init__(self) -> None:
        for name, (low, high) in INTEGER_LIMITS.items():
            object.__setattr__(self, name, checks.integer(name, getattr(self, name), low, high))
        for name in ("contiguous_pa", "partial_drafts", "data_parallel"):
            checks.choice(name, getattr(self, name), (False, True))
        if self.num_blocks is not None:
            object.__setattr__(self, "num_blocks", checks.integer("num_blocks", self.num_blocks, 1))
            if self.num_blocks < self.sequence_blocks:
                raise ValueError(
                    f"num_blocks must be at least {self.sequence_blocks}, to hold one sequence of max_model_len "
                    f"({self.max_model_len}), got {self.num_blocks}"
                )
        if self.sequence_blocks > MAX_SEQUENCE_BLOCKS or self.max_model_len > MAX_SEQUENCE_CHUNKS * self.chunk_size:
            raise ValueError(
                f"max_model_len must be at most {MAX_SEQUENCE_BLOCKS} blocks of {self.block_size} and "
                f"{MAX_SEQUENCE_CHUNKS} chunks of {self.chunk_size}, got {self.max_model_len}"
            )
        shortest_query = self.speculative_tokens + 2
        most_prefills = max(min(self.max_num_seqs, self.chunk_size // shortest_query), 1)
        if self.max_prefill_seqs > most_prefills:
            raise ValueError(
                f"max_prefill_seqs must be at most {most_prefills}, given max_num_seqs ({self.max_num_seqs}) and "
                f"chunk_size ({self.chunk_size}), got {self.max_prefill_seqs}"
            )
        if self.speculative_tokens >= min(self.block_size, self.max_query):
            raise ValueError(
                f"speculative_tokens must be below block_size, chunk_size and max_model_len "
                f"({min(self.block_size, self.max_query)}), got {self.speculative_tokens}"
            )

    @property
    def max_query(self) -> int:
        return min(self.chunk_size, self.max_model_len)

    @property
    def sequence_blocks(self) -> int:
        return ceil_div(self.max_model_len, self.block_size)

    @property
    def max_context_blocks(self) -> int:
        """The blocks before a chunk, which is at least one token long."""
        return ceil_div(self.max_model_len - 1, self.block_size)

    @property
    def cache_blocks(self) -> int:
        """`num_blocks`, or else enough for every sequence at full length."""
        return self.num_blocks or self.max_num_seqs * self.sequence_blocks

    @property
    def decode_ceiling(self) -> int:
        """The most blocks that a decode step is taken to have."""
        if self.contiguous_pa:
            return self.cache_blocks
        return min(self.max_num_seqs * self.sequence_blocks, SHARED_BLOCK_FACTOR * self.cache_blocks)

    @property
    def max_decode_batch(self) -> int:
        return min(self.max_num_seqs, self.decode_ceiling)
