"""A model's indexer geometry and a server's limits."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from dsa_indexer import checks
from dsa_indexer.intmath import ceil_div
from dsa_indexer.models import model_fields

BUDGET_VARIABLE = "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB"
DEFAULT_BUDGET_MB = 512
MAX_BUDGET_MB = 1 << 20
MAX_STEP_TOKENS = 1 << 24

INTEGER_LIMITS = {
    "num_heads": (1, 128),
    "head_dim": (1, 256),
    "topk": (1, 4096),
    "block_size": (1, 1 << 16),
    "max_model_len": (1, 1 << 24),
    "max_num_batched_tokens": (1, MAX_STEP_TOKENS),
    "max_num_seqs": (1, 1 << 16),
    "compress_ratio": (1, 1 << 10),
    "num_speculative_tokens": (0, 1 << 10),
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

    def __post_init__(self) -> None:
        for name, (low, high) in INTEGER_LIMITS.items():
            object.__setattr__(self, name, checks.integer(name, getattr(self, name), low, high))
        if self.max_num_prefill_seqs is not None:
            checks.integer("max_num_prefill_seqs", self.max_num_prefill_seqs, 1, self.max_num_seqs)
        checks.choice("cache_dtype", self.cache_dtype, ("fp8", "bf16"))
        checks.choice("scale_format", self.scale_format, ("ue8m0", "fp32"))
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
        object.__setattr__(self, "max_scratch_mb", _budget_mb(self.max_scratch_mb))

    @classmethod
    def from_model(cls, model: str | os.PathLike[str] | Mapping[str, Any], **overrides: Any) -> "IndexerConfig":
        """The config for a preset, a model folder, a config.json, its parsed contents or a Hugging Face id."""
        variants = model_fields(model)
        if len(variants) > 1 and "compress_ratio" not in overrides:
            ratios = [fields["compress_ratio"] for fields in variants]
            raise ValueError(f"the model mixes compression ratios {ratios}: pass compress_ratio, for one config each")
        return cls(**{**variants[0], **overrides})

    @property
    def page_keys(self) -> int:
        """Keys in one block."""
        return self.block_size // self.compress_ratio

    @property
    def page_bytes(self) -> int:
        """Bytes that one block takes in one layer's cache."""
        return self.page_keys * (self.head_dim + 4 if self.cache_dtype == "fp8" else 2 * self.head_dim)


def max_keys(config: IndexerConfig) -> int:
    return config.max_model_len // config.compress_ratio


def max_blocks(config: IndexerConfig) -> int:
    return ceil_div(config.max_model_len, config.block_size)


def decode_tokens(config: IndexerConfig) -> int:
    """A request with at most this many query tokens counts as decoding."""
    return 1 + config.num_speculative_tokens


def budget_bytes(config: IndexerConfig) -> int:
    assert config.max_scratch_mb is not None  # resolved in __post_init__
    return int(config.max_scratch_mb * 2**20)


def budget_error(config: IndexerConfig, backend: str, needed_bytes: int) -> ValueError:
    needed_mb = math.ceil(needed_bytes / 2**20 * 100) / 100
    return ValueError(
        f"max_scratch_mb must be at least {needed_mb} for this geometry on the {backend} back end, "
        f"got {config.max_scratch_mb}"
    )


def _budget_mb(value: Any) -> float:
    name = "max_scratch_mb"
    if value is None:
        name, text = BUDGET_VARIABLE, os.environ.get(BUDGET_VARIABLE, "").strip()
        try:
            value = float(text) if text else DEFAULT_BUDGET_MB
        except ValueError:
            raise ValueError(f"{name} must be a number of MiB, got {text!r}") from None
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number of MiB, got {value!r}")
    size = float(value)
    if not 0 < size <= MAX_BUDGET_MB:
        raise ValueError(f"{name} must be above 0 and at most {MAX_BUDGET_MB}, got {size:g}")
    return int(size) if size.is_integer() else size
