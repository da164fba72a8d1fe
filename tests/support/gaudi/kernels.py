"""CPU kernels for the operators that Gaudi has and PyTorch lacks. The schemas are those of bridge 1.19.0."""

import contextlib
import functools
import warnings

import numpy as np
import torch

from tests.support.gaudi import fused_sdpa

FP8 = torch.float8_e4m3fn
GAUDI2_MAX = 240.0
VALUES = torch.arange(256, dtype=torch.uint8).view(FP8).float().numpy()
GAUDI2_VALUES = np.where(abs(VALUES) > GAUDI2_MAX, np.float32("nan"), VALUES)
SCHEMAS = (
    "cast_to_fp8_v2(Tensor input, Tensor? scale=None, bool stochastic_rounding=False, bool is_amax=False, "
    "ScalarType dtype=None, int[]? scale_shape=None) -> (Tensor, Tensor)",
    "cast_from_fp8(Tensor input, Tensor? scale, ScalarType out_dtype, int[]? scale_shape=None) -> Tensor",
    "fp8_gemm_v2(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype, "
    "Tensor? A_scale_inv=None, Tensor? B_scale_inv=None, Tensor? bias=None, bool accumulate=False, "
    "int[]? B_scale_shape=None) -> Tensor",
    "sdpa_recomp_fwd(Tensor q, Tensor k, Tensor v, Tensor? attention_mask, float p, float scale, bool is_causal, "
    "bool requires_backward, str softmax_mode, Tensor? valid_seq_len, str seq_padding_type) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
)


@contextlib.contextmanager
def gaudi_kernels(chip):
    _declare()
    stops_at_240 = chip.startswith("GAUDI2")
    with torch.library._scoped_library("hpu", "IMPL") as hpu, torch.library._scoped_library("aten", "IMPL") as aten:
        hpu.impl("cast_to_fp8_v2", functools.partial(_cast, stops_at_240), "CPU")
        hpu.impl("cast_from_fp8", lambda values, scale, dtype: (values.float() * scale).to(dtype), "CPU")
        hpu.impl("fp8_gemm_v2", functools.partial(_gemm, stops_at_240), "CPU")
        hpu.impl("sdpa_recomp_fwd", fused_sdpa.kernel, "CPU")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch warns of any overridden kernel
            aten.impl("index_copy_", _index_copy_, "CPU")
            aten.impl("index_copy", lambda target, *rest: _index_copy_(target.clone(), *rest), "CPU")
        yield


@functools.cache
def _declare():
    """Once a process, since `torch.ops` and Dynamo remember an operator."""
    library = torch.library.Library("hpu", "DEF")
    for schema in SCHEMAS:
        library.define(schema)
    torch.library.register_fake("hpu::cast_to_fp8_v2", _fake_cast, lib=library)
    torch.library.register_fake("hpu::fp8_gemm_v2", _fake_gemm, lib=library)
    torch.library.register_fake("hpu::sdpa_recomp_fwd", fused_sdpa.fake_kernel, lib=library)
    return library


def _cast(stops_at_240, values, scale=None, stochastic_rounding=False, is_amax=False, dtype=None, scale_shape=None):
    if values.dtype not in (torch.float32, torch.bfloat16):
        raise TypeError(f"cast_to_fp8_v2 takes FP32 or BF16, got {values.dtype}")
    if dtype != FP8 or stochastic_rounding or scale_shape is not None:
        raise NotImplementedError("the stand-in rounds to the nearest e4m3 value only")
    amax = values.abs().max().float() if is_amax else values.new_empty(0, dtype=torch.float32)
    scaled = values if scale is None else values * scale
    result = scaled.to(FP8, memory_format=torch.contiguous_format)
    if stops_at_240:
        result.view(torch.int8).masked_fill_(scaled > GAUDI2_MAX, 0x7F).masked_fill_(scaled < -GAUDI2_MAX, 0x7F)
    return result, amax


def _fake_cast(values, scale=None, stochastic_rounding=False, is_amax=False, dtype=None, scale_shape=None):
    return values.new_empty(values.shape, dtype=dtype), values.new_empty(() if is_amax else 0, dtype=torch.float32)


def _gemm(stops_at_240, a, trans_a, b, trans_b, d, out_dtype, a_scale=None, b_scale=None, *optional):
    if a.dtype != FP8 or b.dtype != FP8 or out_dtype not in (torch.float32, torch.bfloat16):
        raise TypeError(f"fp8_gemm_v2 takes FP8 and gives FP32 or BF16, got {a.dtype}, {b.dtype} and {out_dtype}")
    if d is not None or optional:
        raise NotImplementedError("the stand-in has no bias, and does not accumulate")
    # In NumPy, whose temporaries the memory tests do not count: a card makes no FP32 copies.
    values = GAUDI2_VALUES if stops_at_240 else VALUES
    a, b = (values[torch._C.TensorBase.numpy(operand.view(torch.uint8))] for operand in (a, b))
    with np.errstate(invalid="ignore"):
        products = (a.swapaxes(-1, -2) if trans_a else a) @ (b.swapaxes(-1, -2) if trans_b else b)
    products = torch.from_numpy(products)
    return (products if a_scale is None else products * a_scale * b_scale).to(out_dtype)


def _fake_gemm(a, trans_a, b, trans_b, d, out_dtype, *optional):
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, a.shape[-1 if trans_a else -2], b.shape[-2 if trans_b else -1]), dtype=out_dtype)


def _index_copy_(target, dim, index, source):
    into, values = target, source
    if target.dtype == source.dtype == FP8:
        into, values = target.view(torch.int8), source.view(torch.int8)
    torch.index_copy(into, dim, index, values, out=into)
    return target
