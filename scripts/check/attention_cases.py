"""Sparse attention, alone and in a layer as vllm-gaudi runs it."""

from types import SimpleNamespace

import torch

from dsa_indexer import Indexer, SparseAttention
from dsa_indexer.checks import FLOATS, FP8
from dsa_indexer.hpu import gaudi
from dsa_indexer.integrations.vllm.gaudi.step import SparseStep
from dsa_indexer.reference import attend
from dsa_indexer.scripts.check.subject import NotApplicable, Subject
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


def layers_in_a_servers_graph(subject: Subject) -> None:
    """Two chunks and two decodes, each pair through one graph, in a layer with an indexer and one that shares it."""
    if subject.backend != "hpu":
        raise NotApplicable("vllm-gaudi runs the hpu back end")
    heads, latent, rope, topk, width = 4, 32, 8, 32, 128
    attention = _attention(subject, heads, latent, rope, topk, max_scratch_mb=1)
    config, device = subject.indexer(topk=topk).config, subject.device
    # The adapter's programs are for `hpu_backend` alone; Inductor fails to build them on a CPU.
    compiled = subject.default.runtime.traits.compiles and gaudi.drives(device) and not gaudi.is_lazy()
    buffer = torch.zeros((width, topk), dtype=torch.int32, device=device)
    step = SparseStep(Indexer(config, device, "hpu", compile=compiled), attention, buffer, compiled)
    blocks, pad_block, size = torch.tensor([2, 0, 3, 1]), 4, config.block_size
    layers = [
        step.new_caches(torch.zeros(((pad_block + 1) * size, latent + rope), dtype=torch.bfloat16, device=device), own)
        for own in (True, False)
    ]

    # Every third key scores, each by enough above the last to outlast FP8 rounding.
    generator, position = torch.Generator().manual_seed(0), torch.arange(212)
    scores = torch.where(position % 3 == 0, 1.2 ** (position / 3 - 35), 0)
    keys = (scores[:, None] * torch.eye(1, config.head_dim)).bfloat16()
    latents = torch.randn(len(position), latent + rope, generator=generator).bfloat16()
    queries = torch.randn(len(position), heads, latent + rope, generator=generator).bfloat16()
    slots = blocks[position // size] * size + position % size

    def inputs(start: int, stop: int) -> dict[str, torch.Tensor]:
        rows = 1 if stop - start == 1 else width

        def padded(values: torch.Tensor, fill: int = 0) -> torch.Tensor:
            return torch.cat((values[start:stop], values.new_full((rows - stop + start, *values.shape[1:]), fill)))

        tensors = {
            "k": padded(keys),
            "q": padded(queries),
            "latent": padded(latents),
            "slot_mapping": padded(slots, -1),
        }
        if rows == 1:
            usage = (stop - size * torch.arange(len(blocks))).clamp(max=size).bfloat16()
            return {**tensors, "block_list": blocks, "block_groups": torch.zeros_like(blocks), "block_usage": usage}
        return {
            **tensors,
            "block_list": torch.where(size * torch.arange(2) < start, blocks[:2], -1).int(),
            "seq_lens_tensor": torch.tensor([stop - start], dtype=torch.int32),
            "context_lens_tensor": torch.tensor([start], dtype=torch.int32),
        }

    def serve(*spans: tuple[int, int]) -> None:
        held = {name: tensor.to(device, copy=True) for name, tensor in inputs(*spans[0]).items()}
        metadata = SimpleNamespace(is_prompt="seq_lens_tensor" in held, block_size=size, **held)
        index_q, weights = subject.unit_queries(len(held["k"]))

        def forward() -> torch.Tensor:
            step.offer(held["k"], index_q, weights)
            return torch.stack([step.attend(held["q"], held["latent"], caches, metadata) for caches in layers])

        replay = subject.captured(forward)
        for start, stop in spans:
            for name, tensor in inputs(start, stop).items():
                held[name].copy_(tensor)
            chosen = scores[:stop].topk(topk).indices
            for layer, result in enumerate(replay().cpu()):
                where = f"token {stop - 1} in layer {layer}"
                expected, _ = attend(attention.shape, queries[stop - 1], latents[chosen])
                _require_close(result[stop - start - 1], expected, torch.bfloat16, where)

    serve((0, 100), (100, 210))
    serve((210, 211), (211, 212))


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


CASES = (softmax_over_the_slots, quantised_latents, layers_in_a_servers_graph)
