"""Sparse attention over given slots."""

import torch

from dsa_indexer import SparseAttention
from dsa_indexer.checks import FLOATS, FP8
from dsa_indexer.hpu import gaudi
from dsa_indexer.reference import attend
from dsa_indexer.scripts.check.subject import Subject
from dsa_indexer.scripts.support.verify import require

TOLERANCE = {torch.bfloat16: 0.06, torch.float16: 0.01, torch.float32: 0.002}  # for latents of unit variance


def softmax_over_the_slots(subject: Subject) -> None:
    """A decode batch and a prefill of several tiles. Rows range from full to empty, and no other slot is a number."""
    heads, latent, rope, topk = subject.sized((16, 512, 64, 2048), (4, 32, 8, 32), (4, 32, 8, 32))
    attention = _attention(subject, heads, latent, rope, topk, max_scratch_mb=subject.sized(128, 0.5, 0.5))
    generator = torch.Generator().manual_seed(0)
    for dtype in FLOATS:
        if dtype == torch.float16 and gaudi.drives(subject.device):  # Gaudi documents no copy of it
            continue
        for tokens in (4, 75):
            q = (2 * torch.randn(tokens, heads, latent + rope, generator=generator)).to(dtype)
            latents = torch.randn(4 * topk, latent + rope, generator=generator).to(dtype)
            latents[::2] = torch.nan
            slots = 2 * torch.rand(tokens, 2 * topk, generator=generator).argsort(1)[:, :topk].int() + 1
            slots[torch.rand(slots.shape, generator=generator) < torch.arange(tokens)[:, None] % 4 / 3] = -1
            _require_rows(attention, q, latents, latents, slots)


def quantised_latents(subject: Subject) -> None:
    """FP8 latents, and vLLM's packed rows, attend as the values that they stand for."""
    heads, latent, rope, topk, tokens = 4, 128, 8, 32, 5
    attention = _attention(subject, heads, latent, rope, topk, max_scratch_mb=1)
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(tokens, heads, latent + rope, generator=generator).bfloat16()
    slots = torch.rand(tokens, 2 * topk, generator=generator).argsort(1)[:, :topk].int()
    values = torch.randn(2 * topk, latent + rope, generator=generator).to(FP8)
    _require_rows(attention, q, values, values.float(), slots)
    if not gaudi.drives(subject.device):
        scales, rotary = 0.5 + torch.rand(len(values), 1, generator=generator), values[:, latent:].bfloat16()
        packed = torch.cat([part.view(torch.uint8) for part in (values[:, :latent], scales, rotary)], 1)
        _require_rows(attention, q, packed, torch.cat((values[:, :latent].float() * scales, rotary), 1), slots)


def _attention(
    subject: Subject, heads: int, latent: int, rope: int, topk: int, max_scratch_mb: float
) -> SparseAttention:
    indexer = subject.indexer(topk=topk, max_scratch_mb=max_scratch_mb)
    return SparseAttention(indexer, heads, latent, rope, (latent + rope) ** -0.5)


def _require_rows(
    attention: SparseAttention, q: torch.Tensor, latents: torch.Tensor, values: torch.Tensor, slots: torch.Tensor
) -> None:
    """`values` are those that `latents` stand for."""
    lse_out = torch.empty(q.shape[:2], dtype=torch.float32, device=attention.device)
    device = attention.device
    out = attention(q.to(device), latents.to(device), slots.to(device), lse_out=lse_out).cpu()
    for row, (chosen, lse) in enumerate(zip(slots, lse_out.cpu(), strict=True)):
        where = f"row {row} of {len(q)}, over {latents.dtype} latents,"
        expected, expected_lse = attend(attention.shape, q[row], values[chosen[chosen >= 0]])
        _require_close(out[row], expected, q.dtype, where)
        _require_close(lse, expected_lse, q.dtype, f"the log-sum-exp of {where}")


def _require_close(result: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype, where: str) -> None:
    error = float((result.double() - expected).masked_fill(result == expected, 0).abs().max())
    require(error <= TOLERANCE[dtype], f"{where} is {error:.3g} away from attention over its selected tokens")


CASES = (softmax_over_the_slots, quantised_latents)
