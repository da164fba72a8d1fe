"""Applies the matrix of `kv_b_proj` to queries and results, so that no latent is expanded into keys and values."""

import re
from typing import Any

import torch

# A fixed scale for the input would round the ones of an identity matrix.
NOT_LINEAR = re.compile(r"bias|(activation|input)\w*_scale")


def is_linear(projection: torch.nn.Module) -> bool:
    """Whether a matrix can stand for it. A hook may do anything, and expects to see the latents."""
    for part in projection.modules():
        if part._forward_hooks or part._forward_pre_hooks:
            return False
        for tensors in (part._parameters, part._buffers):
            if any(tensor is not None and NOT_LINEAR.fullmatch(name) for name, tensor in tensors.items()):
                return False
    return True


def matrices(module: Any, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[heads, nope, latent] for the queries, and [heads, latent, value] for the results."""
    projection, latent = module.kv_b_proj, module.kv_lora_rank
    plain = type(projection) is torch.nn.Linear and type(projection.weight) is torch.nn.Parameter
    if plain and "forward" not in vars(projection):
        weight = projection.weight
    else:  # quantised, adapted, sharded or offloaded: only calling it tells its matrix
        weight = projection(torch.eye(latent, dtype=like.dtype, device=like.device)).T.contiguous()
    widths = module.qk_nope_head_dim, module.v_head_dim
    for_keys, for_values = weight.view(-1, sum(widths), latent).split(widths, 1)
    return for_keys, for_values.mT


def by_head(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """[batch, tokens, heads, m], times [heads, m, n]."""
    return torch.bmm(x.flatten(0, 1).transpose(0, 1), weights).transpose(0, 1).view(*x.shape[:3], -1)
