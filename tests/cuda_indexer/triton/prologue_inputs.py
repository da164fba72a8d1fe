"""Seeded arguments for the prologue kernels, laid out as vLLM's V3.2 layer has them: as slices of wider tensors."""

import torch

from dsa_indexer.cuda.triton.prologue import IndexKeys, IndexQueries, Latents, Norm, Rotation

ROPE, LATENT, DIM, Q_RANK, PAGE, POSITIONS = 64, 512, 128, 1536, 64, 300


def random(*shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape).to(device, dtype)


def rotation(interleaved, dtype, device):
    angles = torch.rand(POSITIONS, ROPE // 2) * 7
    return Rotation(torch.cat((angles.cos(), angles.sin()), 1).to(device, dtype), interleaved)


def queries(tokens, heads, index_heads, interleaved, dtype=torch.bfloat16, device="cpu"):
    """The arguments of `prepare_queries`, but for the last."""
    torch.manual_seed(0)
    index = None
    if index_heads:
        q = torch.randn(tokens, index_heads, DIM) * 10 ** torch.randint(-6, 3, (tokens, index_heads, 1)).float()
        q[0, 0] = 0
        weights = random(tokens, DIM + index_heads, dtype=dtype, device=device)[:, DIM:]
        scales = DIM**-0.5, index_heads**-0.5
        index = IndexQueries(q.to(device, dtype), rotation(interleaved, dtype, device), weights, scales)
    q_rotary = random(tokens, heads, 128 + ROPE, dtype=dtype, device=device)[..., 128:]
    return torch.randint(POSITIONS, (tokens,)).to(device), q_rotary, rotation(True, dtype, device).table, index


def keys(tokens, cache, interleaved, exponent_bytes=False, dtype=torch.bfloat16, device="cpu"):
    """The arguments of `prepare_keys`, but for the last. With `interleaved` None, the layer has no indexer."""
    torch.manual_seed(0)

    def values(*shape, dtype=dtype):
        return random(*shape, dtype=dtype, device=device)

    def pages(width, dtype):
        memory = torch.full((tokens // PAGE + 2, (PAGE + 4) * width), 3, dtype=dtype, device=device)
        return memory[:, : PAGE * width].unflatten(1, (PAGE, width))

    def slots():
        chosen = torch.randperm((tokens // PAGE + 2) * PAGE)[:tokens]
        chosen[1::3] = -1
        return chosen.to(device)

    q, latent, rotary = values(tokens, Q_RANK + LATENT + ROPE).split((Q_RANK, LATENT, ROPE), 1)
    stored = None, None
    if cache:
        stored = slots(), pages(656, torch.uint8) if cache == "fp8_ds_mla" else pages(LATENT + ROPE, dtype)
    outs = torch.empty_like(latent), torch.empty_like(rotary)
    latents = Latents(Norm(latent, values(LATENT), 1e-5), rotary, rotation(True, dtype, device), *outs, *stored)
    index = None
    if interleaved is not None:
        norm = Norm(values(tokens, DIM + 64)[:, :DIM], values(DIM, dtype=torch.float32), 1e-6)
        targets = (None, slots(), pages(DIM + 4, torch.uint8)) if cache else (torch.empty_like(norm.x), None, None)
        bias = values(DIM, dtype=torch.float32)
        index = IndexKeys(norm, bias, rotation(interleaved, dtype, device), *targets, exponent_bytes)
    return torch.randint(POSITIONS, (tokens,)).to(device), Norm(q, values(Q_RANK), 1e-6), latents, index
