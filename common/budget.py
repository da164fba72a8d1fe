"""The memory that selection, attention and sharding may take between them."""

import math
import os
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import torch

from dsa_indexer.intmath import pow2_ceil

BUDGET_VARIABLE = "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB"
DEFAULT_BUDGET_MB = 512
MAX_BUDGET_MB = 1 << 20
ALLOCATOR_SLACK = 8 << 20


class Scratch:
    """Memory that one or more indexers on a stream use in turn."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.wanted = 0  # the size of the buffer
        self.covered = 0  # the bytes of budget that the buffer stands for
        self.placeholder: torch.Tensor | None = None  # keeps room for what comes from the framework's allocator
        self._buffers: list[torch.Tensor] = []  # outgrown ones stay, since captured graphs may address them

    @property
    def held(self) -> int:
        return sum(buffer.numel() for buffer in self._buffers)

    def take(self) -> torch.Tensor:
        if not self._buffers or self._buffers[-1].numel() < self.wanted:
            self._buffers.append(torch.empty(self.wanted, dtype=torch.uint8, device=self.device))
        return self._buffers[-1]


@dataclass(frozen=True)
class Budget:
    """A `share` of the user's `megabytes`. All parts of one budget have the same scratch."""

    megabytes: float
    scratch: Scratch = field(compare=False)
    share: float = 1

    @classmethod
    def on(cls, device: torch.device, megabytes: float | None) -> "Budget":
        return cls(checked_megabytes(megabytes), Scratch(device))

    @property
    def bytes(self) -> int:
        return int(self.megabytes * 2**20 * self.share)

    @property
    def usable_bytes(self) -> int:
        """For tensors that come from an allocator, which rounds their sizes up."""
        return self.bytes - min(self.bytes // 4, ALLOCATOR_SLACK)

    def part(self, share: float) -> "Budget":
        return replace(self, share=self.share * share)

    def too_small(self, purpose: str, needed_bytes: int) -> ValueError:
        """The error names the user's budget at which this part would have `needed_bytes`."""
        needed_mb = math.ceil(needed_bytes / self.share / 2**20 * 100) / 100
        return ValueError(f"max_scratch_mb must be at least {needed_mb} for {purpose}, got {self.megabytes}")

    def how_many_fit(self, purpose: str, each: int, least: int = 1, fixed: int = 0) -> int:
        """The largest power of two of items of `each` bytes that fit beside `fixed` bytes."""
        least = pow2_ceil(least)
        count = (self.bytes - fixed) // each
        if count < least:
            raise self.too_small(purpose, fixed + least * each + 1)
        return 1 << (count.bit_length() - 1)

    def hold(self, size: int) -> None:
        """Spends this part on one lasting buffer of `size` bytes, which `scratch.take()` gives."""
        self.scratch.wanted = max(self.scratch.wanted, size)
        self.scratch.covered = max(self.scratch.covered, self.bytes)

    def reserve(self) -> None:
        """Takes the buffer, and room for the rest until `release`."""
        scratch = self.scratch
        if scratch.wanted:
            scratch.take()
        rest = self.bytes - scratch.covered
        if rest > (0 if scratch.placeholder is None else scratch.placeholder.numel()):
            scratch.placeholder = None  # freed before the larger one is taken
            scratch.placeholder = torch.zeros(rest, dtype=torch.int8, device=scratch.device)

    def release(self) -> None:
        if not torch.compiler.is_compiling():
            self.scratch.placeholder = None


def checked_megabytes(value: Any) -> float:
    """`max_scratch_mb`. Where that is None, vLLM's variable counts."""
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
