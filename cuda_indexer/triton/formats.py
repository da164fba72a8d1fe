"""Number formats in integer arithmetic, for GPUs without FP8. FP8 values travel as uint8 throughout."""

import triton
import triton.language as tl

from dsa_indexer.cuda.triton.jit import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def encode_fp8(x: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """FP32 to e4m3, to nearest even and saturating."""
    if NATIVE:
        code = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        magnitude = tl.minimum(tl.abs(x), 448.0)
        bits = magnitude.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # Next to 2^14, FP32 steps by 2^-9, as e4m3's subnormals do: the addition rounds.
        subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
        unsigned = tl.where(x != x, 0x7F, tl.where(magnitude < 2**-6, subnormal, normal))
        code = (unsigned | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    return code


@triton.jit
def decode_fp8(code: tl.tensor) -> tl.tensor:
    """e4m3 to FP16, exactly. Its bits, shifted into FP16's fields, are the value over 256."""
    wide = code.to(tl.uint16)
    magnitude = wide & 0x7F
    bits = tl.where(magnitude == 0x7F, 0x7E00, (magnitude << 7) | ((wide & 0x80) << 8))
    return bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0


@triton.jit
def encode_bf16(x: tl.tensor) -> tl.tensor:
    """FP32 to BF16, to nearest even; Triton's interpreter would truncate."""
    bits = x.to(tl.int32, bitcast=True)
    rounded = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    return rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def widen_fp8(code: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """e4m3 to FP32."""
    values = code.to(tl.float8e4nv, bitcast=True) if NATIVE else decode_fp8(code)
    return values.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """FP32 to another floating type, to nearest even."""
    return encode_bf16(x) if _INTERPRETED and dtype == tl.bfloat16 else x.to(dtype)


@triton.jit
def pack_scale(scale: tl.tensor, EXPONENT_BYTES: tl.constexpr) -> tl.tensor:
    """As `KeyFormat.pack_scales`."""
    if EXPONENT_BYTES:
        scale = ((scale.to(tl.int32, bitcast=True) >> 23 & 255) * 0x01010101).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def unpack_scale(word: tl.tensor, EXPONENT_BYTES: tl.constexpr) -> tl.tensor:
    if EXPONENT_BYTES:
        exponent = word.to(tl.int32, bitcast=True) & 255
        word = tl.where(exponent == 255, float("nan"), (exponent << 23).to(tl.float32, bitcast=True))
    return word
