"""Sparse attention, alone and in a layer as vllm-gaudi runs it."""

from types import SimpleNamespace

import torch

from dsa_indexer import Indexer
from dsa_indexer.hpu import gaudi
from dsa_indexer.hpu.attention import DTYPES, SparseAttention
from dsa_indexer.integrations.vllm.gaudi.step import SparseStep
from dsa_indexer.scripts.check.subject import NotApplicable, Subject
from dsa_indexer.scripts.support.verify import require

TOLERANCE = {torch.bfloat16: 0.06, torch.float32: 0.002}  # for latents of unit variance


def softmax_over_the_slots(subject: Subject) -> None:
    """A decode batch and a prefill of several tiles. Rows range from full to empty, and no other slot is a number."""
    heads, latent, rope, topk = subject.sized((16, 512, 64, 2048), (4, 32, 8, 32), (4, 32, 8, 32))
    attention = _attention(subject, heads, latent, rope, topk, max_scratch_mb=subject.sized(128, 0.25, 0.25))
    generator = torch.Generator().manual_seed(0)
    for dtype in DTYPES:
        for tokens in (4, 75):
            q = (2 * torch.randn(tokens, heads, latent + rope, generator=generator)).to(dtype)
            cache = torch.randn(4 * topk, latent + rope, generator=generator).to(dtype)
            cache[::2] = torch.nan
            slots = 2 * torch.rand(tokens, 2 * topk, generator=generator).argsort(1)[:, :topk].int() + 1
            slots[torch.rand(slots.shape, generator=generator) < torch.arange(tokens)[:, None] % 4 / 3] = -1
            result = attention(*(tensor.to(subject.device) for tensor in (q, cache, slots))).cpu()
            for row, chosen in enumerate(slots):
                _require_attention(result[row], q[row], cache[chosen[chosen >= 0]], f"row {row} of {tokens} in {dtype}")


def layers_in_a_servers_graph(subject: Subject) -> None:
    """Two chunks and two decodes, each pair through one graph, in a layer with an indexer and one that shares it."""
    heads, latent, rope, topk, width = 4, 32, 8, 32, 128
    attention = _attention(subject, heads, latent, rope, topk, max_scratch_mb=1)
    config, device = subject.indexer(topk=topk).config, subject.device
    # The adapter's programs are for `hpu_backend` alone; Inductor fails to build them on a CPU.
    compiled = subject.default._backend.compiles and gaudi.drives(device) and not gaudi.is_lazy()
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
                _require_attention(result[stop - start - 1], queries[stop - 1], latents[chosen], where)

    serve((0, 100), (100, 210))
    serve((210, 211), (211, 212))


def _attention(
    subject: Subject, heads: int, latent: int, rope: int, topk: int, max_scratch_mb: float
) -> SparseAttention:
    if subject.backend != "hpu":
        raise NotApplicable("sparse attention is part of the hpu back end")
    return SparseAttention(
        num_heads=heads,
        latent_dim=latent,
        rope_dim=rope,
        topk=topk,
        max_num_batched_tokens=128,
        scale=(latent + rope) ** -0.5,
        device=subject.device,
        max_scratch_mb=max_scratch_mb,
        compile=subject.default._backend.compiles,
    )


def _require_attention(result: torch.Tensor, q: torch.Tensor, latents: torch.Tensor, where: str) -> None:
    expected = (q.double() @ latents.double().T * q.shape[1] ** -0.5).softmax(1) @ latents.double()[
        :, : result.shape[1]
    ]
    error = float((result.double() - expected).abs().max())
    require(error <= TOLERANCE[q.dtype], f"{where} is {error:.3g} away from attention over its selected tokens")


CASES = (softmax_over_the_slots, layers_in_a_servers_graph)
