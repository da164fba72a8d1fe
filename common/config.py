"""A model's indexer geometry and a server's limits."""

import copy
from dataclasses import dataclass
from typing import Any

from dsa_indexer import checks
from dsa_indexer.budget import checked_megabytes
from dsa_indexer.families.config_keys import MAX_LAYERS
from dsa_indexer.families.model_config import Model, model_fields
from dsa_indexer.intmath import ceil_div
from dsa_indexer.key_format import KeyFormat, check_names, key_format

MAX_STEP_TOKENS = 1 << 24
MAX_TOPK = 4096

INTEGER_LIMITS = {
    "num_heads": (1, 128),
    "head_dim": (1, 256),
    "topk": (1, MAX_TOPK),
    "block_size": (1, 1 << 16),
    "max_model_len": (1, 1 << 24),
    "max_num_batched_tokens": (1, MAX_STEP_TOKENS),
    "max_num_seqs": (1, 1 << 16),
    "compress_ratio": (1, 1 << 10),
    "num_speculative_tokens": (0, 1 << 10),
    "first_keys": (0, MAX_TOPK),
    "recent_keys": (0, MAX_TOPK),
}
CANDIDATE_LIMITS = {
    "candidate_block_size": (1, 64),
    "candidate_topk_blocks": (1, MAX_TOPK),
    "candidate_source_layer": (0, MAX_LAYERS),
}


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    """Fixed for an `Indexer`'s life. docs/api.md describes every field."""

    num_heads: int = 64
    head_dim: int = 128
    topk: int = 2048
    block_size: int = 128
    max_model_len: int = 131072
    max_num_batched_tokens: int = 8192
    max_num_seqs: int = 32
    compress_ratio: int = 1
    cache_dtype: str = "fp8"
    scale_format: str = "ue8m0"
    max_scratch_mb: float | None = None
    num_speculative_tokens: int = 0
    max_num_prefill_seqs: int | None = None
    pad: bool = True
    selects: str = "keys"
    select_tail: bool = True
    head_groups: int | None = None
    first_keys: int = 0
    recent_keys: int = 0
    candidate_block_size: int | None = None
    candidate_topk_blocks: int | None = None
    candidate_source_layer: int | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in INTEGER_LIMITS.items():
            object.__setattr__(self, name, checks.integer(name, getattr(self, name), low, high))
        if self.max_num_prefill_seqs is not None:
            checks.integer("max_num_prefill_seqs", self.max_num_prefill_seqs, 1, self.max_num_seqs)
        if self.head_groups is not None:
            object.__setattr__(self, "head_groups", checks.integer("head_groups", self.head_groups, 1, self.num_heads))
            if self.num_heads % self.head_groups:
                raise ValueError(f"head_groups must divide num_heads ({self.num_heads}), got {self.head_groups}")
        check_names(self.cache_dtype, self.scale_format)
        checks.choice("selects", self.selects, ("keys", "pools", "regions"))
        checks.choice("select_tail", self.select_tail, (True, False))
        if not self.select_tail and self.selects != "pools":
            raise ValueError(f"select_tail=False needs selects='pools', got selects={self.selects!r}")
        checks.choice("pad", self.pad, (True, False))
        if self.block_size % self.compress_ratio:
            raise ValueError(
                f"block_size must be a multiple of compress_ratio ({self.compress_ratio}), got {self.block_size}"
            )
        for what, tokens in (
            ("a decode of 1 + num_speculative_tokens", decode_tokens(self)),
            ("a token for each of max_num_prefill_seqs", self.max_num_prefill_seqs or 1),
        ):
            if self.max_num_batched_tokens < tokens:
                raise ValueError(
                    f"max_num_batched_tokens must hold {what} ({tokens}), got {self.max_num_batched_tokens}"
                )
        if self.first_keys + self.recent_keys > self.topk:
            raise ValueError(
                f"first_keys + recent_keys must be at most topk ({self.topk}), "
                f"got {self.first_keys} + {self.recent_keys}"
            )
        self._check_candidates()
        object.__setattr__(self, "max_scratch_mb", checked_megabytes(self.max_scratch_mb))

    def _check_candidates(self) -> None:
        for name, (low, high) in CANDIDATE_LIMITS.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, checks.integer(name, getattr(self, name), low, high))
        size, blocks = self.candidate_block_size, self.candidate_topk_blocks
        if size is None and blocks is None:
            return
        if size is None or blocks is None:
            raise ValueError(
                f"candidate_block_size and candidate_topk_blocks must be given together, got {size} and {blocks}"
            )
        if size & (size - 1) or self.page_keys % size:
            raise ValueError(
                "candidate_block_size must be a power of two that divides block_size / compress_ratio "
                f"({self.page_keys}), got {size}"
            )
        if size * blocks < self.topk:
            raise ValueError(
                f"candidate_block_size * candidate_topk_blocks must be at least topk ({self.topk}), "
                f"got {size} * {blocks}"
            )
        if self.first_keys or self.recent_keys:
            raise ValueError(
                f"first_keys and recent_keys must be 0 with candidate blocks, got {self.first_keys} and "
                f"{self.recent_keys}"
            )

    @classmethod
    def from_model(cls, model: Model, **overrides: Any) -> "IndexerConfig":
        """The config for a preset, a model folder, a config.json, its parsed contents or a Hugging Face id."""
        variants = model_fields(model)
        ratios = [fields.get("compress_ratio") for fields in variants]
        if len(ratios) > 1 and overrides.get("compress_ratio") not in ratios:
            raise ValueError(
                f"the model mixes compression ratios {ratios}: pass compress_ratio as one of them, "
                f"got {overrides.get('compress_ratio')!r}"
            )
        fields = variants[ratios.index(overrides["compress_ratio"]) if len(ratios) > 1 else 0]
        return cls(**{**fields, **overrides})

    @property
    def page_keys(self) -> int:
        """Keys in one block."""
        return self.block_size // self.compress_ratio

    @property
    def page_bytes(self) -> int:
        """Bytes that one block takes in one layer's cache."""
        return self.page_keys * self.key_format.key_bytes(self.head_dim)

    @property
    def key_format(self) -> KeyFormat:
        return key_format(self.cache_dtype, self.scale_format)


def derived(config: IndexerConfig, **changes: Any) -> IndexerConfig:
    """The config of a back end within a wrapper. It may pass the limits that hold for users."""
    config = copy.copy(config)
    for name, value in changes.items():
        object.__setattr__(config, name, value)
    return config


def max_keys(config: IndexerConfig) -> int:
    return config.max_model_len // config.compress_ratio


def max_blocks(config: IndexerConfig) -> int:
    return ceil_div(config.max_model_len, config.block_size)


def decode_tokens(config: IndexerConfig) -> int:
    """A request with at most this many query tokens counts as decoding."""
    return 1 + config.num_speculative_tokens
