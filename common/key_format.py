"""How the indexer's keys are stored: their dtype, their scales, and the rounding that makes them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from dsa_indexer import checks
from dsa_indexer.checks import FP8

E4M3_MAX = 448.0
MIN_AMAX = 1e-4  # vLLM's floor on a row's largest magnitude, which keeps a zero row's scale positive
CACHE_DTYPES = ("fp8", "bf16")
SCALE_FORMATS = ("ue8m0", "ue8m0x4", "fp32", "none")


@dataclass(frozen=True)
class KeyFormat:
    is_fp8: bool  # otherwise BF16
    has_scales: bool  # one FP32 for each key
    power_of_two_scales: bool
    exponent_bytes: bool = False  # each byte of a stored scale holds its exponent field, as vLLM has it on sm_100

    @property
    def name(self) -> str:
        return "FP8" if self.is_fp8 else "BF16"

    @property
    def dtype(self) -> torch.dtype:
        return FP8 if self.is_fp8 else torch.bfloat16

    @property
    def is_unscaled_fp8(self) -> bool:
        return self.is_fp8 and not self.has_scales

    @property
    def rounds_alike_everywhere(self) -> bool:
        """Dividing by a scale that is no power of two is inexact, and devices may then round a value either way."""
        return self.power_of_two_scales or not self.has_scales

    def key_bytes(self, head_dim: int) -> int:
        return head_dim * self.dtype.itemsize + 4 * self.has_scales

    def pack_scales(self, scales: torch.Tensor) -> torch.Tensor:
        """The words that a cache holds for FP32 `scales`."""
        if not self.exponent_bytes:
            return scales
        return ((scales.view(torch.int32) >> 23 & 255) * 0x01010101).view(torch.float32)

    def unpack_scales(self, words: torch.Tensor) -> torch.Tensor:
        if not self.exponent_bytes:
            return words
        exponents = words.view(torch.int32) & 255
        return (exponents << 23).view(torch.float32).masked_fill(exponents == 255, torch.nan)

    def quantize(
        self, x: torch.Tensor, fp8_max: float, to_fp8: Callable[[torch.Tensor], torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        """FP32 `x` as a cache holds it: the values and, if there are any, a scale for each vector."""
        if not self.is_fp8:
            return (x.bfloat16(),)
        if not self.has_scales:
            return (to_fp8(x.clamp(-fp8_max, fp8_max)),)
        amax = x.abs().amax(-1, keepdim=True).clamp(min=MIN_AMAX)
        scale = amax / fp8_max
        if self.power_of_two_scales:
            # A device's log2 is approximate, so an exact comparison settles which power it is.
            scale = scale.log2().round().exp2()
            scale = torch.where(scale * fp8_max < amax, scale * 2, scale)
        return to_fp8((x / scale).clamp_(-fp8_max, fp8_max)), scale.squeeze(-1)


BF16_KEYS = KeyFormat(is_fp8=False, has_scales=False, power_of_two_scales=False)
_FP8_KEYS = {name: KeyFormat(True, name != "none", "ue8m0" in name, name == "ue8m0x4") for name in SCALE_FORMATS}


def key_format(cache_dtype: str, scale_format: str) -> KeyFormat:
    return _FP8_KEYS[scale_format] if cache_dtype == "fp8" else BF16_KEYS


def check_names(cache_dtype: str, scale_format: str) -> None:
    if cache_dtype == "mxfp4":
        raise ValueError("cache_dtype must be one of 'fp8', 'bf16', got 'mxfp4': MXFP4 caches are not supported")
    checks.choice("cache_dtype", cache_dtype, CACHE_DTYPES)
    checks.choice("scale_format", scale_format, SCALE_FORMATS)
