"""The dtypes that Intel documents for the operators an indexer might use, by ATen name.

This is the union of three tables in HabanaAI/gaudi-pytorch-bridge: docs/Pytorch_Operators.rst at 5a56187 (1.19.0),
docs/Pytorch_Operators_Split_Dtypes.rst at b744980 and docs/Pytorch_Custom_Operators.rst at 0982a0f. An in-place
operator shares its namesake's entry, and `_to_copy` has that of `Tensor.to`. Add an operator from those tables only.
The collectives have the dtypes that process_group_lazy_hccl.cpp passes on without a cast to FP32.
"""

import torch

DTYPES = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f8": torch.float8_e4m3fn,
    "i64": torch.int64,
    "i32": torch.int32,
    "i16": torch.int16,
    "i8": torch.int8,
    "bool": torch.bool,
}

OPERATORS_BY_DTYPES = {
    "f32 bf16 f16 f8 i64 i32 i16 i8 bool": (
        "amax amin any cat clamp clamp_max clamp_min clone constant_pad_nd empty empty_like eq fill full "
        "index_copy index_select maximum minimum ne scatter sub sum where"
    ),
    "f32 bf16 f16 i64 i32 i16 i8 bool": (
        "all arange argmax div exp2 floor_divide gather log2 neg new_zeros remainder round scalar_tensor"
    ),
    "f32 bf16 f16 f8 i64 i32 i8 bool": "_to_copy ge gt le lt masked_fill",
    "f32 bf16 f16 f8 i32 i16 i8 bool": "zeros_like",
    "f32 bf16 f16 f8 i64 i32 i16 i8": "full_like mul",
    "f32 bf16 f16 i64 i32 i8 bool": "cumsum logical_and",
    "f32 bf16 f16 i32 i16 i8 bool": "isnan logical_not",
    "f32 bf16 f8 i32 i16 i8 bool": "ones_like",
    "f32 bf16 f16 f8 i32 i8 bool": "zeros",
    "f32 bf16 f16 i64 i32 i16": "sort topk",
    "f32 bf16 f8 i32 i8 bool": "copy",
    "f32 bf16 f16 i64 i32": "add searchsorted",
    "f32 bf16 f16 i8 bool": "logical_or",
    "f32 bf16 f16 i64 i16": "rsub",
    "i64 i32 i16 i8 bool": "bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift",
    "f32 bf16 f16 i16": "abs exp",
    "f32 bf16 f16 i32": "index_add",
    "f32 bf16 i32 i16": "stack",
    "f32 bf16 f16 f8": "bmm mm",
    "f32 bf16 i32 i8": "new_full",
    "f32 bf16 f16": "_softmax relu",
    "f32 bf16": "allreduce cast_to_fp8_v2 logsumexp sdpa_recomp_fwd",
    "f32 bf16 f8 i64 i32": "alltoall_base",
    "f8": "fp8_gemm_v2",
}

DOCUMENTED = {
    operator: {DTYPES[name] for name in dtypes.split()}
    for dtypes, operators in OPERATORS_BY_DTYPES.items()
    for operator in operators.split()
}
