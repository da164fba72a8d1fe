"""`SparseAttention` on the cuda back end: chooses the kernels' tiles, and launches them."""

import math

import torch

from dsa_indexer.backend import AttentionBackend
from dsa_indexer.budget import Budget
from dsa_indexer.cuda import ops
from dsa_indexer.cuda.target import Target
from dsa_indexer.cuda.triton.attention import PART_EXTRA, attend_kernel, fold_kernel
from dsa_indexer.cuda.triton.jit import launching
from dsa_indexer.intmath import ceil_div, pow2_ceil
from dsa_indexer.latent_format import AttentionShape

DTYPES = (torch.bfloat16, torch.float16)
MOST_LATENT, MOST_ROPE = 512, 64  # wider tiles would not fit the smaller GPUs' shared memory
BLOCK, TILE_HEADS = 64, 16  # a program attends to this many slots at once, for this many heads
PROGRAMS = 2  # that a multiprocessor holds


def serves(shape: AttentionShape) -> bool:
    return shape.latent_dim <= MOST_LATENT and shape.rope_dim <= MOST_ROPE


class TritonAttention:
    """Takes the queries' two parts apart, as vLLM has them. Each row of slots is contiguous."""

    def __init__(self, shape: AttentionShape, topk: int, target: Target, budget: Budget) -> None:
        self._shape, self._target, self._budget = shape, target, budget
        self._blocks = ceil_div(topk, BLOCK)
        self._vector = math.gcd(shape.latent_dim, shape.rope_dim, 8)
        latent_padded = max(pow2_ceil(shape.latent_dim), 16)
        self._part_bytes = 2 * shape.num_heads * self._blocks * (latent_padded + PART_EXTRA)
        self._sizes = {
            "HEADS": shape.num_heads,
            "LATENT": shape.latent_dim,
            "LATENT_PADDED": latent_padded,
            "BLOCKS": self._blocks,
            "VECTOR": self._vector,
        }
        self._more_sizes = {
            "TILE_HEADS": TILE_HEADS,
            "BLOCK": BLOCK,
            "TOPK": topk,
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
        scratch, programs = self._budget.scratch.take(), rows * ceil_div(shape.num_heads, TILE_HEADS)
        pipelined = latents.dtype in DTYPES  # FP8 rows would need shared memory twice, before and after widening
        spread = min(PROGRAMS * self._target.multiprocessors // programs, self._blocks)
        if spread < 2 or rows * self._part_bytes > scratch.numel():
            spread = 1
        parts, no_lse = (scratch[:16].view(dtype) for dtype in (q.dtype, torch.float32))  # for their address and type
        lse = (0, no_lse, 0, 0) if lse_out is None else (1, lse_out, *lse_out.stride())
        outputs = (parts, out, out.stride(0) // vector, out.stride(1) // vector, *lse)
        with launching(q.device):
            attend_kernel[(programs, spread)](
                q,
                q.stride(0) // vector,
                q.stride(1) // vector,
                q_rotary,
                q_rotary.stride(0) // vector,
                q_rotary.stride(1) // vector,
                latents,
                min(latents.shape[0], 2**31 - 1),
                slots,
                slots.stride(0),
                shape.scale * math.log2(math.e),
                *outputs,
                **self._sizes,
                **self._more_sizes,
                ROW_BYTES=latents.shape[1] * latents.element_size(),
                ROW_STRIDE=latents.stride(0),
                COLUMN_STRIDE=latents.stride(1),
                PACKED=latents.dtype == torch.uint8,
                PIPELINED=pipelined,
                num_stages=1 + pipelined,
            )
            if spread > 1:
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
        if kernels.takes(q) and kernels.takes(q_rotary) and kernels.takes(out) and slots.stride(1) == 1:
            return kernels.attend(q, q_rotary, latents, slots, out, lse_out)
        height = max(min(self._budget.bytes // 16, 1 << 22) // q[0].nbytes, 1)  # the copies lie beside the scratch
        for first in range(0, len(q), height):
            rows = slice(first, first + height)
            own_q, own_rotary, own_out = (
                x[rows].clone(memory_format=torch.contiguous_format) for x in (q, q_rotary, out)
            )
            kernels.attend(
                own_q,
                own_rotary,
                latents,
                slots[rows].contiguous(),
                own_out,
                None if lse_out is None else lse_out[rows],
            )
            out[rows] = own_out
