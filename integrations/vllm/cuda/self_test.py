"""Tries the prologue against a later release's own kernels, which also shows that the caches' layouts are the same."""

from types import ModuleType

import torch

from dsa_indexer.integrations.vllm.cuda import prologue

TOKENS, HEADS, ROPE, DIM, LATENT, PAGE = 4, 2, 64, 128, 512, 64
MOST_DIFFERENT = 0.01  # of the bytes written: another order of a norm's sum may tip a rare value over


def check_prologue(device: torch.device) -> None:
    for cache_dtype, interleaved in (("auto", False), ("fp8_ds_mla", True)):
        ours, stock = (_results(kernels, cache_dtype, interleaved, device) for kernels in (prologue, prologue.stock))
        for name in ours:
            our_bytes, stock_bytes = ours[name].view(torch.uint8), stock[name].view(torch.uint8)
            if (our_bytes != stock_bytes).sum() > MOST_DIFFERENT * stock_bytes.count_nonzero():
                raise ValueError(f"the self-test found that vLLM's kernels give other {name}")


def _results(kernels: ModuleType, cache_dtype: str, interleaved: bool, device: torch.device) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, torch.bfloat16)

    def pages(width: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros((2, PAGE, width), dtype=dtype, device=device)

    positions, table = torch.arange(TOKENS, device=device), random(TOKENS, ROPE)
    latents = pages(LATENT + ROPE, torch.bfloat16) if cache_dtype == "auto" else pages(656, torch.uint8)
    keys = pages(DIM + 4, torch.uint8)
    q = kernels.fused_norm_rope(
        positions,
        *(random(TOKENS, LATENT), random(LATENT), 1e-6),
        *(random(TOKENS, LATENT), random(LATENT), 1e-6, random(TOKENS, ROPE), table),
        *(random(TOKENS, DIM), random(DIM), random(DIM), 1e-6, table),
        torch.empty((TOKENS, 16), dtype=torch.int32, device=device),
        slot_mapping=positions * 31,
        indexer_k_cache=keys,
        mla_kv_cache=latents,
        mla_kv_cache_dtype=cache_dtype,
        index_rope_interleave=interleaved,
        kv_c_out=random(TOKENS, LATENT),
        k_pe_out=random(TOKENS, ROPE),
    )
    index_q, weights, rotated = kernels.fused_q(
        positions,
        *(random(TOKENS, HEADS, ROPE), table, random(TOKENS, HEADS, DIM), table),
        *(random(TOKENS, HEADS, LATENT), torch.ones(1, device=device), random(TOKENS, HEADS), 0.1, 0.3),
        index_rope_interleave=interleaved,
        quantize_mqa=False,
    )
    values, scales = keys.flatten(1).tensor_split([PAGE * DIM], dim=1)
    return {
        "normalised queries": q,
        "rotated queries": rotated,
        "index queries": index_q,
        "index weights": weights,
        "index keys": values,
        "index scales": scales,
        "latents": latents,
    }
