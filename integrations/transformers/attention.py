"""The `forward` of V3.2's and GLM's attention modules, through `SparseAttention`. The projections stay the host's."""

from typing import Any

import torch
from torch.autograd import forward_ad

from dsa_indexer.checks import FLOATS
from dsa_indexer.dispatch import DEFAULT_BACKENDS
from dsa_indexer.integrations.transformers import absorption, host
from dsa_indexer.integrations.transformers.deferred import DeferredMask
from dsa_indexer.integrations.transformers.forwards import Call, Forward
from dsa_indexer.integrations.transformers.latents import Context
from dsa_indexer.integrations.transformers.rotation import Embeddings, rotate
from dsa_indexer.integrations.transformers.selector import Selector
from dsa_indexer.latent_format import AttentionShape
from dsa_indexer.planning.rows import iota

SLOT_BYTES = 16  # for each selected key: its slot, and the steps to it


def describe(module: Any, selector: Selector) -> str:
    device, dtype = host.placement(module, "q_b_proj")
    if device.type == "meta":
        return "sparse attention"
    if not _is_served(module, device, dtype):
        return "dense attention"
    shape = AttentionShape(module.num_heads, module.kv_lora_rank, module.qk_rope_head_dim, module.scaling)
    return f"sparse attention, {selector.attention(device, shape).backend} back end"


def _forward(
    module: Any,
    call: Call,
    hidden_states: torch.Tensor,
    position_embeddings: Embeddings,
    attention_mask: Any,
    cache: Any = None,
    position_ids: torch.Tensor | None = None,
    prev_topk_indices: torch.Tensor | None = None,
    past_key_values: Any = None,
    **kwargs: Any,
) -> tuple[torch.Tensor | None, ...]:
    cache, mask = past_key_values if cache is None else cache, attention_mask
    shares_indices, deferred = hasattr(module, "skip_topk"), isinstance(mask, DeferredMask)
    if _stays_dense(module, hidden_states, mask, cache, kwargs):
        if deferred:
            if prev_topk_indices is not None and mask.was_opened:
                prev_topk_indices = _without_gaps(prev_topk_indices)
            mask = mask.build(module, hidden_states, cache, position_ids)
        shared = (prev_topk_indices,) if shares_indices else ()
        return call.stock(hidden_states, position_embeddings, mask, cache, position_ids, *shared, **kwargs)
    if module.indexer is None and prev_topk_indices is None:
        raise ValueError("a layer without an indexer needs an earlier layer's prev_topk_indices, got None")

    if deferred:
        mask.open(module, hidden_states, cache, position_ids)
    matrices = call.rotations.matrices(call.layer, position_embeddings)
    context = call.rooms.update(module, cache, _latents(module, hidden_states, matrices), deferred and not mask.past)
    q_resid = module.q_a_layernorm(module.q_a_proj(hidden_states))
    indices: Any = prev_topk_indices
    if module.indexer is not None:
        indices = module.indexer(hidden_states, q_resid, position_embeddings, mask, cache=cache)
    output = module.o_proj(_attend(module, call.selector, module.q_b_proj(q_resid), matrices, context, indices))
    return (output, None, indices) if shares_indices else (output, None)


def _is_served(module: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Any other implementation is one that the user chose, and gets our indices."""
    stock = module.config._attn_implementation in ("eager", "sdpa")
    return stock and dtype in FLOATS and device.type in DEFAULT_BACKENDS and absorption.is_linear(module.kv_b_proj)


def _stays_dense(module: Any, hidden_states: torch.Tensor, mask: Any, cache: Any, kwargs: dict[str, Any]) -> bool:
    # Once a layer has been dense, so is the rest of the pass: the indices that it hands on may name hidden keys.
    if mask.was_built if isinstance(mask, DeferredMask) else getattr(mask, "ndim", 4) > 2:
        return True
    if not _is_served(module, hidden_states.device, hidden_states.dtype) or not hidden_states.numel():
        return True
    if kwargs.get("output_attentions", module.config.output_attentions) or (
        module.training and module.attention_dropout
    ):
        return True
    if forward_ad._current_level >= 0:  # forward-mode gradients, which `no_grad` does not turn off
        return True
    if not torch.is_grad_enabled():
        return False
    layer = host.cache_layer(cache, module.layer_idx)
    inputs = hidden_states, getattr(layer, "keys", None), getattr(layer, "values", None), *module.parameters()
    return any(each is not None and each.requires_grad for each in inputs)


def _without_gaps(indices: torch.Tensor) -> torch.Tensor:
    """The stock layer scatters them, so it takes no -1. A repeat changes nothing."""
    return torch.where(indices < 0, indices[..., :1].clamp(min=0), indices)


def _latents(module: Any, hidden_states: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """[batch, 1, tokens, latent + rope]."""
    latent, rotary = module.kv_a_proj_with_mqa(hidden_states).split((module.kv_lora_rank, module.qk_rope_head_dim), 2)
    rotary = rotate(rotary[:, :, None], matrices, interleaved=True)
    return torch.cat((module.kv_a_layernorm(latent), rotary.view(*latent.shape[:2], -1)), 2)[:, None]


def _attend(
    module: Any, selector: Selector, q: torch.Tensor, matrices: torch.Tensor, context: Context, indices: torch.Tensor
) -> torch.Tensor:
    """[batch, tokens, heads * value], from the projected queries."""
    batch, tokens = q.shape[:2]
    q = q.view(batch, tokens, -1, module.qk_head_dim)
    parts, dtype = context.parts, context.parts[0].dtype
    if len(parts) > 1 and not context.expanded and tokens * selector.topk >= parts[0].shape[2]:
        parts = (torch.cat(parts, 3),)  # once, and not for each piece
    weights = None if context.expanded else absorption.matrices(module, q)
    # Absorbed queries and their results are several times the size of the model's own, so they come in pieces.
    width = sum(part.shape[3] for part in parts)
    pieces = selector.pieces(tokens, batch * (3 * q.shape[2] * width * dtype.itemsize + SLOT_BYTES * selector.topk))

    def attend(q: torch.Tensor, matrices: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        nope, rotary = q.split((module.qk_nope_head_dim, module.qk_rope_head_dim), 3)
        rotary = rotate(rotary, matrices, interleaved=True)
        if indices.shape[2] < selector.topk:
            indices = torch.nn.functional.pad(indices, (0, selector.topk - indices.shape[2]), value=-1)
        if weights is None:
            # Each head is a row of its own, whose query is zero against the value.
            whole = torch.cat((nope.new_zeros(*q.shape[:3], module.v_head_dim), nope, rotary), 3).to(dtype)
            shape = AttentionShape(1, module.v_head_dim, module.qk_head_dim, module.scaling)
            return _over_parts(selector, shape, whole, parts, indices).flatten(2)
        whole = torch.cat((absorption.by_head(nope, weights[0]), rotary), 3).to(dtype)
        shape = AttentionShape(q.shape[2], module.kv_lora_rank, module.qk_rope_head_dim, module.scaling)
        return absorption.by_head(_over_parts(selector, shape, whole, parts, indices), weights[1]).flatten(2)

    if len(pieces) == 1:
        return attend(q, matrices, indices)
    out = q.new_empty((batch, tokens, q.shape[2] * module.v_head_dim))
    for piece in pieces:
        out[:, piece] = attend(q[:, piece], matrices[:, piece], indices[:, piece])
    return out


def _over_parts(
    selector: Selector, shape: AttentionShape, q: torch.Tensor, parts: tuple[torch.Tensor, ...], indices: torch.Tensor
) -> torch.Tensor:
    """[batch, tokens, heads, latent]. The parts have one *group* of rows for all heads, or a group for each."""
    (batch, groups, places, _), (tokens, topk) = parts[0].shape, indices.shape[1:]
    if len(parts) == 1:
        return _over_rows(selector, shape, q, parts[0], indices)
    columns = None
    if tokens * topk < places:  # a decode, which must not copy the rest
        columns, places = indices.clamp(min=0).view(batch, 1, -1), tokens * topk
        indices = torch.where(indices < 0, -1, iota(places, indices).view(tokens, topk))
    results = []
    for some in selector.pieces(
        groups, batch * (2 * places * shape.width * q.element_size() + SLOT_BYTES * tokens * topk)
    ):
        rows = torch.cat([part[:, some] if columns is None else _gather(part, some, columns) for part in parts], 3)
        results.append(_over_rows(selector, shape, q[:, :, some] if groups > 1 else q, rows, indices))
        del rows
    return results[0] if len(results) == 1 else torch.cat(results, 2)


def _gather(part: torch.Tensor, groups: slice, columns: torch.Tensor) -> torch.Tensor:
    rows = _group_starts(part)[:, groups, None] + columns
    return part.flatten(0, 2).index_select(0, rows.view(-1)).view(*rows.shape, -1)


def _over_rows(
    selector: Selector, shape: AttentionShape, q: torch.Tensor, rows: torch.Tensor, indices: torch.Tensor
) -> torch.Tensor:
    if rows.shape[:2] != (1, 1):
        indices = indices[:, :, None]
        indices = torch.where(indices < 0, -1, indices + _group_starts(rows).int()[:, None, :, None])
    queries, slots = q.reshape(-1, shape.num_heads, shape.width), indices.reshape(-1, indices.shape[-1])
    return selector.attend(shape, queries, rows.flatten(0, 2), slots).view(*q.shape[:3], -1)


def _group_starts(part: torch.Tensor) -> torch.Tensor:
    batch, groups, places, _ = part.shape
    return torch.arange(0, batch * groups * places, places, device=part.device).view(batch, groups)


def _forwards(*shared: str) -> dict[str, Forward]:
    names = ("past_key_values", "cache")
    leading = "hidden_states position_embeddings attention_mask"
    return {" ".join((leading, name, "position_ids", *shared, "kwargs")): _forward for name in names}


FORWARDS = {"DeepseekV32Attention": _forwards(), "GlmMoeDsaAttention": _forwards("prev_topk_indices")}
"""For each class, by the parameters of its stock `forward`."""
