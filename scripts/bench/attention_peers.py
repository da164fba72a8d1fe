"""FlashMLA and SGLang's Triton kernel, as contenders in sparse attention."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dsa_indexer.latent_format import AttentionShape
from dsa_indexer.scripts.bench.contest import Call

FLASH_MLA_HEADS, FLASH_MLA_PAGE = 64, 64
SGLANG_MOST_HEADS = 32


class Inputs(NamedTuple):
    shape: AttentionShape
    q: torch.Tensor
    latents: torch.Tensor  # BF16, or packed rows
    slots: list[torch.Tensor]  # of each layer


def _flash_mla(module: Any, inputs: Inputs) -> list[Call]:
    """It takes whole multiples of 64 heads. Padding the queries is not timed."""
    shape, q, latents, layers = inputs
    q = torch.nn.functional.pad(q, (0, 0, 0, -shape.num_heads % FLASH_MLA_HEADS))
    schedule = module.get_mla_metadata()[0]  # the first call fills it in, for every layer

    def over_bf16(slots: torch.Tensor) -> torch.Tensor:
        return module.flash_mla_sparse_fwd(q, latents[:, None], slots[:, None], shape.scale)[0][:, : shape.num_heads]

    def over_packed_rows(slots: torch.Tensor) -> torch.Tensor:
        pages = latents.view(-1, FLASH_MLA_PAGE, 1, shape.packed_bytes)
        sparse = {"softmax_scale": shape.scale, "is_fp8_kvcache": True, "indices": slots[:, None]}
        out, _ = module.flash_mla_with_kvcache(q[:, None], pages, None, None, shape.latent_dim, schedule, **sparse)
        return out[:, 0, : shape.num_heads]

    attend = over_packed_rows if latents.dtype == torch.uint8 else over_bf16
    return [functools.partial(attend, slots) for slots in layers]


def _sglang(module: Any, inputs: Inputs) -> list[Call]:
    shape, q, latents, layers = inputs
    if latents.dtype != torch.bfloat16 or shape.num_heads > SGLANG_MOST_HEADS:
        return []
    attend = functools.partial(module.sparse_mla_prefill, q, latents)
    return [
        functools.partial(attend, slots, shape.scale, topk_length=(slots >= 0).sum(1, dtype=torch.int32))
        for slots in layers
    ]


class Peer(NamedTuple):
    module: str
    prepare: Callable[[Any, Inputs], list[Call]]


PEERS = {
    "FlashMLA": Peer("sgl_kernel.flash_mla", _flash_mla),
    "SGLang Triton": Peer("sglang.kernels.ops.attention.dsa.triton_sparse_mla_prefill", _sglang),
}


def importable(device: torch.device, notes: list[str]) -> dict[str, Any]:
    """The modules of the peers that import. `notes` is told of the others."""
    if device.type != "cuda":
        notes.append(f"{' and '.join(PEERS)} need a GPU")
        return {}
    modules = {}
    for name, peer in PEERS.items():
        try:
            modules[name] = importlib.import_module(peer.module)
        except Exception as error:  # a peer built for another torch fails in its own ways
            notes.append(f"{name} does not import: {error}")
    return modules
