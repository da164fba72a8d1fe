"""Each indexer module's `forward`, with our selection. Projections, RoPE and the cache stay the host's."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dsa_indexer.integrations.transformers import masks
from dsa_indexer.integrations.transformers.selector import Selector

Forward = Callable[..., torch.Tensor]
Rotation = tuple[torch.Tensor, torch.Tensor]


class Call(NamedTuple):
    selector: Selector
    layer: int  # counts the model's indexers, in the order in which they run


class Kind(NamedTuple):
    """One of transformers' indexer classes."""

    geometry: Callable[[Any], dict[str, int]]
    forwards: dict[str, Forward]  # by the parameters of the stock `forward`
    query_projection: str
    rope: str = ""


def kind_of(module: torch.nn.Module) -> Kind | None:
    """A class of the same name from elsewhere, such as a checkpoint's own code, may compute anything."""
    return KINDS.get(type(module).__name__) if type(module).__module__.startswith("transformers.models.") else None


def placement(module: Any) -> tuple[torch.device, torch.dtype]:
    """Where a module's queries will be, and their dtype, as far as its weights tell."""
    weight = getattr(getattr(module, KINDS[type(module).__name__].query_projection), "weight", None)
    if isinstance(weight, torch.Tensor) and weight.element_size() > 1 and weight.is_floating_point():
        return weight.device, weight.dtype
    # A quantised projection has no such weight. The norms stay in the dtype of the activations.
    norm = next(each for name, each in module.named_parameters() if "norm" in name)
    return norm.device, norm.dtype


@torch.no_grad()
def _tokens_under_dense_mask(
    module: Any,
    call: Call,
    hidden_states: torch.Tensor,
    q_resid: torch.Tensor,
    position_embeddings: Rotation,
    attention_mask: torch.Tensor,
    position_ids: torch.Tensor | None = None,
    past_key_values: Any = None,
    cache: Any = None,
) -> torch.Tensor:
    """V3.2 and GLM, up to 5.25."""
    q, keys, weights = _project(module, hidden_states, q_resid, position_embeddings)
    cache = past_key_values if cache is None else cache
    if cache is not None:
        keys = cache.update_indexer(keys, module.layer_idx)
    indices = call.selector.select(call.layer, q, keys, weights, attention_mask, masks.from_dense)
    return indices[..., : keys.shape[1]]


@torch.no_grad()
def _tokens_under_counts(
    module: Any,
    call: Call,
    hidden_states: torch.Tensor,
    q_resid: torch.Tensor,
    position_embeddings: Rotation,
    attention_mask: torch.Tensor,
    cache: Any = None,
    past_key_values: Any = None,
    **kwargs: Any,
) -> torch.Tensor:
    """V3.2 and GLM, from 5.26."""
    q, keys, weights = _project(module, hidden_states, q_resid, position_embeddings)
    keys = _host(module).prepare_indexer_keys(keys, attention_mask)
    cache = past_key_values if cache is None else cache
    if cache is not None:
        keys = cache.update_compressed_states(keys, module.layer_idx, attention_mask, q.shape[1])
    return call.selector.select(call.layer, q, keys, weights, attention_mask, masks.from_token_counts)


def _groups_by_position(
    module: Any,
    call: Call,
    hidden_states: torch.Tensor,
    q_residual: torch.Tensor,
    position_ids: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    """V4, up to 5.25."""
    q, keys, weights = _stock_operands(module, hidden_states, q_residual, position_ids, *args, **kwargs)
    indices = call.selector.select(call.layer, q, keys, weights, position_ids, masks.from_positions)
    return indices[..., : keys.shape[1]].long()


def _groups_under_counts(
    module: Any,
    call: Call,
    hidden_states: torch.Tensor,
    q_residual: torch.Tensor,
    position_ids: torch.Tensor,
    attention_mask: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    """V4, from 5.26."""
    q, keys, weights = _stock_operands(module, hidden_states, q_residual, position_ids, attention_mask, *args, **kwargs)
    indices = call.selector.select(call.layer, q, keys, weights, attention_mask, masks.from_group_counts)
    return indices[..., : keys.shape[1]].long()


def _host(module: Any) -> Any:
    return sys.modules[type(module).__module__]


def _project(
    module: Any, hidden_states: torch.Tensor, q_resid: torch.Tensor, rotation: Rotation
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """q [batch, tokens, heads, dim], the new keys [batch, tokens, dim] and FP32 weights [batch, tokens, heads]."""
    rope, width = getattr(_host(module), KINDS[type(module).__name__].rope), module.qk_rope_head_dim
    q = module.wq_b(q_resid).unflatten(-1, (module.n_heads, module.head_dim))
    k = module.k_norm(module.wk(hidden_states))[:, :, None]
    fronts = rope(q[..., :width], k[..., :width], *rotation, unsqueeze_dim=2)
    q, k = (torch.cat((front, whole[..., width:]), -1) for front, whole in zip(fronts, (q, k), strict=True))
    weights = module.weights_proj(hidden_states.to(module.weights_proj.weight.dtype)).float()
    return q, k[:, :, 0], weights * (module.n_heads**-0.5 * module.softmax_scale)


class _ReachedScorer(Exception):
    """Carries the scorer's arguments out of the stock `forward`."""


def _stop(scorer: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
    raise _ReachedScorer(*arguments)


def _stock_operands(module: Any, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Runs V4's own `forward` as far as its scorer, by when it has pooled the keys and updated the cache."""
    scorer = module.scorer
    try:
        with scorer.register_forward_pre_hook(_stop):
            type(module).forward(module, *args, **kwargs)
    except _ReachedScorer as reached:
        q, keys, hidden_states = reached.args
    else:
        raise RuntimeError(f"{type(module).__name__}.forward never called its scorer, so it cannot be swapped")
    return q, keys, scorer.weights_proj(hidden_states).float() * (scorer.weights_scaling * scorer.softmax_scale)


def _token_geometry(module: Any) -> dict[str, int]:
    return {"num_heads": module.n_heads, "head_dim": module.head_dim, "topk": module.index_topk, "compress_ratio": 1}


def _group_geometry(module: Any) -> dict[str, int]:
    return {
        "num_heads": module.num_heads,
        "head_dim": module.head_dim,
        "topk": module.index_topk,
        "compress_ratio": module.compress_rate,
    }


_TOKEN_FORWARDS: dict[str, Forward] = {
    "hidden_states q_resid position_embeddings attention_mask position_ids past_key_values": _tokens_under_dense_mask,
    "hidden_states q_resid position_embeddings attention_mask position_ids cache": _tokens_under_dense_mask,
    "hidden_states q_resid position_embeddings attention_mask cache kwargs": _tokens_under_counts,
}
_GROUP_FORWARDS: dict[str, Forward] = {
    "hidden_states q_residual position_ids past_key_values layer_idx": _groups_by_position,
    "hidden_states q_residual position_ids cache layer_idx": _groups_by_position,
    "hidden_states q_residual position_ids attention_mask cache kwargs": _groups_under_counts,
}
KINDS = {
    "DeepseekV32Indexer": Kind(_token_geometry, _TOKEN_FORWARDS, "wq_b", "apply_rotary_pos_emb"),
    "GlmMoeDsaIndexer": Kind(_token_geometry, _TOKEN_FORWARDS, "wq_b", "apply_rotary_pos_emb_interleave"),
    "DeepseekV4Indexer": Kind(_group_geometry, _GROUP_FORWARDS, "q_b_proj"),
}
