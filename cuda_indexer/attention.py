"""`SparseAttention` on the cuda back end: chooses the kernels' tiles, and launches them."""

import math
from typing import NamedTuple

import torch

from dsa_indexer.backend import AttentionBackend
from dsa_indexer.budget import Budget
from dsa_indexer.cuda import ops
from dsa_indexer.cuda.target import Target
from dsa_indexer.cuda.triton.attention import attend_kernel, fold_kernel
from dsa_indexer.cuda.triton.jit import INTERPRETED, launching
from dsa_indexer.cuda.triton.quantize import as_bytes
from dsa_indexer.intmath import ceil_div, pow2_ceil
from dsa_indexer.latent_format import AttentionShape

DTYPES = (torch.bfloat16, torch.float16)
MOST_LATENT, MOST_ROPE = 512, 64  # wider tiles would not fit the smaller GPUs' shared memory
SEGMENT = 256
SPLIT_PROGRAMS = 2  # for each multiprocessor; a step with fewer gives each segment a program


class Tile(NamedTuple):
    heads: int
    slots: int
    warps: int
    stages: int
    keys_first: bool = False
    flat: bool = True


def serves(shape: AttentionShape) -> bool:
    return shape.latent_dim <= MOST_LATENT and shape.rope_dim <= MOST_ROPE


def choose_tile(heads: int, quantised: bool, target: Target) -> Tile:
    if INTERPRETED:
        return Tile(max(pow2_ceil(heads), 16), SEGMENT // 2, 4, 1)
    return Tile(16, 32, 4, 2)


class TritonAttention:
    """Takes the queries' two parts apart, as vLLM has them."""

    def __init__(self, shape: AttentionShape, topk: int, target: Target, budget: Budget) -> None:
        self._shape, self._target, self._budget = shape, target, budget
        self._segments = ceil_div(topk, SEGMENT)
        self._vector = math.gcd(shape.latent_dim, shape.rope_dim, 8)
        latent_padded = max(pow2_ceil(shape.latent_dim), 16)
        self._part_bytes = 4 * shape.num_heads * self._segments * (latent_padded + 4)
        self._tiles = [choose_tile(shape.num_heads, quantised, target) for quantised in (False, True)]
        self._sizes = {
            "HEADS": shape.num_heads,
            "LATENT": shape.latent_dim,
            "LATENT_PADDED": latent_padded,
            "TOPK": topk,
            "SEGMENT": SEGMENT,
            "VECTOR": self._vector,
        }
        self._more_sizes = {
            "TOPK_PADDED": pow2_ceil(topk),
            "ROPE": shape.rope_dim,
            "ROPE_PADDED": max(pow2_ceil(max(shape.rope_dim, 1)), 16),
            "NATIVE": target.has_fp8,
        }

    def takes(self, tensor: torch.Tensor) -> bool:
        """Whether the kernels can address these queries, or this output, in place."""
        rows, heads, columns = tensor.stride()
        return columns == 1 and (rows | heads) % self._vector == 0 and tensor.data_ptr() % 16 == 0

    def attend(
        self,
        q: torch.Tensor,
        q_rotary: torch.Tensor,
        latents: torch.Tensor,
        slots: torch.Tensor,
        out: torch.Tensor,
        lse_out: torch.Tensor | None,
    ) -> None:
        shape, rows, vector = self._shape, q.shape[0], self._vector
        tile, scratch = self._tiles[latents.dtype not in DTYPES], self._budget.scratch.take()
        programs = rows * ceil_div(shape.num_heads, tile.heads)
        is_few = programs <= SPLIT_PROGRAMS * self._target.multiprocessors
        segments = self._segments if is_few and rows * self._part_bytes <= scratch.numel() else 1
        parts = scratch[: scratch.numel() // 4 * 4].view(torch.float32)
        lse = (0, parts, 0, 0) if lse_out is None else (1, lse_out, *lse_out.stride())
        outputs = (parts, out, out.stride(0) // vector, out.stride(1) // vector, *lse)
        with launching(q.device):
            attend_kernel[(programs, segments)](
                q,
                q.stride(0) // vector,
                q.stride(1) // vector,
                q_rotary,
                q_rotary.stride(0) // vector,
                q_rotary.stride(1) // vector,
                as_bytes(latents),
                *latents.stride(),
                min(latents.shape[0], 2**31 - 1),
                slots,
                *slots.stride(),
                shape.scale * math.log2(math.e),
                *outputs,
                **self._sizes,
                **self._more_sizes,
                TILE_HEADS=tile.heads,
                BLOCK=tile.slots,
                PACKED=latents.dtype == torch.uint8,
                KEYS_FIRST=tile.keys_first,
                FLAT=tile.flat,
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
            if segments > 1:
                fold_kernel[(rows, shape.num_heads)](*outputs, **self._sizes)


class CudaAttention(AttentionBackend):
    """FP32 queries go to `plain`, since tensor cores would round them."""

    def __init__(
        self, shape: AttentionShape, topk: int, target: Target, budget: Budget, plain: AttentionBackend
    ) -> None:
        self._shape, self._budget, self._plain = shape, budget, plain
        self._kernels = TritonAttention(shape, topk, target, budget)
        self._operator_name = ops.register(self)

    def warmup_tokens(self, q_dtype: torch.dtype, latents: torch.Tensor, token_totals: list[int]) -> list[int]:
        return [1] if q_dtype in DTYPES else self._plain.warmup_tokens(q_dtype, latents, token_totals)

    def attend(
        self,
        q: torch.Tensor,
        latents: torch.Tensor,
        slots: torch.Tensor,
        out: torch.Tensor,
        lse_out: torch.Tensor | None,
    ) -> None:
        if q.dtype not in DTYPES:
            return self._plain.attend(q, latents, slots, out, lse_out)
        if torch.compiler.is_compiling():
            return ops.attend(self._operator_name, q, latents, slots, out, lse_out)
        if latents.dtype == torch.uint8 and (latents.stride(1) != 1 or (latents.stride(0) | latents.data_ptr()) % 4):
            raise ValueError(f"uint8 latents must have contiguous rows on 4 bytes, got strides {latents.stride()}")
        kernels, latent = self._kernels, self._shape.latent_dim
        q_rotary = q[..., latent:] if self._shape.rope_dim else q
        if kernels.takes(q) and kernels.takes(q_rotary) and kernels.takes(out):
            return kernels.attend(q, q_rotary, latents, slots, out, lse_out)
        height = max(min(self._budget.bytes // 16, 1 << 22) // q[0].nbytes, 1)  # the copies lie beside the scratch
        for first in range(0, len(q), height):
            rows = slice(first, first + height)
            own_q, own_rotary, own_out = (
                x[rows].clone(memory_format=torch.contiguous_format) for x in (q, q_rotary, out)
            )
            kernels.attend(own_q, own_rotary, latents, slots[rows], own_out, None if lse_out is None else lse_out[rows])
            out[rows] = own_out
