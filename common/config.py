"""A model's indexer geometry and a server's limits."""

import copy
import math
import os
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

from dsa_indexer import checks
from dsa_indexer.families.model_config import Model, model_fields
from dsa_indexer.intmath import ceil_div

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
    selects: str = "keys"
    select_tail: bool = True
    head_groups: int | None = None
    _budget_share: ClassVar[float] = 1  # less in a derived config

    def __post_init__(self) -> None:
        for name, (low, high) in INTEGER_LIMITS.items():
            object.__setattr__(self, name, checks.integer(name, getattr(self, name), low, high))
        if self.max_num_prefill_seqs is not None:
            checks.integer("max_num_prefill_seqs", self.max_num_prefill_seqs, 1, self.max_num_seqs)
        if self.head_groups is not None:
            object.__setattr__(self, "head_groups", checks.integer("head_groups", self.head_groups, 1, self.num_heads))
            if self.num_heads % self.head_groups:
                raise ValueError(f"head_groups must divide num_heads ({self.num_heads}), got {self.head_groups}")
        if self.cache_dtype == "mxfp4":
            raise ValueError("cache_dtype must be one of 'fp8', 'bf16', got 'mxfp4': MXFP4 caches are not supported")
        checks.choice("selects", self.selects, ("keys", "pools", "regions"))
        checks.choice("select_tail", self.select_tail, (True, False))
        if not self.select_tail and self.selects != "pools":
            raise ValueError(f"select_tail=False needs selects='pools', got selects={self.selects!r}")
        checks.choice("cache_dtype", self.cache_dtype, ("fp8", "bf16"))
        checks.choice("scale_format", self.scale_format, ("ue8m0", "fp32", "none"))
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
    def from_model(cls, model: Model, **overrides: Any) -> "IndexerConfig":
        """The config for a preset, a model folder, a config.json, its parsed contents or a Hugging Face id."""
        variants = model_fields(model)
        ratios = [fields.get("compress_ratio") for fields in variants]
        if len(ratios) > 1 and overrides.get("compress_ratio") not in ratios:
            raise ValueError(
                f"the model mixes compression ratios {ratios}: pass compress_ratio as one of them, "
                f"got {overrides.get('compress_ratio')!r}"
            )
        return cls(**{**variants[0], **overrides})

    @property
    def page_keys(self) -> int:
        """Keys in one block."""
        return self.block_size // self.compress_ratio

    @property
    def page_bytes(self) -> int:
        """Bytes that one block takes in one layer's cache."""
        if self.cache_dtype == "bf16":
            return self.page_keys * 2 * self.head_dim
        return self.page_keys * (self.head_dim + 4 * has_scales(self))


def derived(config: IndexerConfig, **changes: Any) -> IndexerConfig:
    """The config of a back end within a wrapper. It may pass the limits that hold for users."""
    config = copy.copy(config)
    for name, value in changes.items():
        object.__setattr__(config, name, value)
    return config


def with_budget_share(config: IndexerConfig, share: float) -> IndexerConfig:
    return derived(config, _budget_share=config._budget_share * share)


def has_scales(config: IndexerConfig) -> bool:
    return config.cache_dtype == "fp8" and config.scale_format != "none"


def max_keys(config: IndexerConfig) -> int:
    return config.max_model_len // config.compress_ratio


def max_blocks(config: IndexerConfig) -> int:
    return ceil_div(config.max_model_len, config.block_size)


def decode_tokens(config: IndexerConfig) -> int:
    """A request with at most this many query tokens counts as decoding."""
    return 1 + config.num_speculative_tokens


def budget_bytes(config: IndexerConfig) -> int:
    assert config.max_scratch_mb is not None  # resolved in __post_init__
    return int(config.max_scratch_mb * 2**20 * config._budget_share)


def budget_error(config: IndexerConfig, backend: str, needed_bytes: int) -> ValueError:
    needed_mb = math.ceil(needed_bytes / config._budget_share / 2**20 * 100) / 100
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
