"""Each indexer module's `forward`, with our selection. The projections and the cache stay the host's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dsa_indexer.integrations.transformers import host, masks
from dsa_indexer.integrations.transformers.deferred import DeferredMask, from_deferred
from dsa_indexer.integrations.transformers.latents import Rooms
from dsa_indexer.integrations.transformers.rotation import Embeddings, Rotations, rotate
from dsa_indexer.integrations.transformers.selector import Queries, Selector

Forward = Callable[..., Any]


class Call(NamedTuple):
    """What a swapped `forward` gets beside its module and the host's arguments."""

    selector: Selector
    rooms: Rooms
    rotations: Rotations
    layer: int  # rises in the order in which the modules start
    stock: Forward


class Kind(NamedTuple):
    """One of transformers' indexer classes."""

    geometry: Callable[[Any], dict[str, int]]
    forwards: dict[str, Forward]  # by the parameters of the stock `forward`
    query_projection: str
    interleaved: bool = False  # whether RoPE pairs neighbours


def describe(module: Any, selector: Selector) -> str:
    return selector.describe(*host.placement(module, KINDS[type(module).__name__].query_projection))


@torch.no_grad()
def _tokens_under_mask(
    module: Any,
    call: Call,
    hidden_states: torch.Tensor,
    q_resid: torch.Tensor,
    position_embeddings: Embeddings,
    attention_mask: torch.Tensor | DeferredMask,
    position_ids: torch.Tensor | None = None,
    past_key_values: Any = None,
    cache: Any = None,
) -> torch.Tensor:
    """V3.2 and GLM, up to 5.25."""
    queries, keys, weights = _project(module, call, hidden_states, q_resid, position_embeddings)
    cache = past_key_values if cache is None else cache
    earlier = call.selector.rounded_keys.take(host.cache_layer(cache, module.layer_idx))
    if cache is not None:
        keys = cache.update_indexer(keys, module.layer_idx)
    read: masks.Reader = from_deferred if isinstance(attention_mask, DeferredMask) else masks.from_dense
    indices = call.selector.select(call.layer, queries, keys, weights, attention_mask, read, earlier)
    return indices if indices.shape[2] <= keys.shape[1] else indices[..., : keys.shape[1]]


@torch.no_grad()
def _tokens_under_counts(
    module: Any,
    call: Call,
    hidden_states: torch.Tensor,
    q_resid: torch.Tensor,
    position_embeddings: Embeddings,
    attention_mask: torch.Tensor,
    cache: Any = None,
    past_key_values: Any = None,
    **kwargs: Any,
) -> torch.Tensor:
    """V3.2 and GLM, from 5.26."""
    queries, keys, weights = _project(module, call, hidden_states, q_resid, position_embeddings)
    keys = host.modeling(module).prepare_indexer_keys(keys, attention_mask)
    cache = past_key_values if cache is None else cache
    earlier = call.selector.rounded_keys.take(host.cache_layer(cache, module.layer_idx))
    if cache is not None:
        keys = cache.update_compressed_states(keys, module.layer_idx, attention_mask, weights.shape[1])
    return call.selector.select(call.layer, queries, keys, weights, attention_mask, masks.from_token_counts, earlier)


def _groups_by_position(
    module: Any,
    call: Call,
    hidden_states: torch.Tensor,
    q_residual: torch.Tensor,
    position_ids: torch.Tensor,
    cache: Any = None,
    layer_idx: int = 0,
    past_key_values: Any = None,
) -> torch.Tensor:
    """V4, up to 5.25."""
    cache = past_key_values if cache is None else cache
    earlier = call.selector.rounded_keys.take(host.cache_layer(cache, layer_idx))
    queries, keys, weights = _stock_operands(module, hidden_states, q_residual, position_ids, cache, layer_idx)
    indices = call.selector.select(call.layer, queries, keys, weights, position_ids, masks.from_positions, earlier)
    return indices[..., : keys.shape[1]].long()


def _groups_under_counts(
    module: Any,
    call: Call,
    hidden_states: torch.Tensor,
    q_residual: torch.Tensor,
    position_ids: torch.Tensor,
    attention_mask: torch.Tensor,
    cache: Any = None,
    past_key_values: Any = None,
    **kwargs: Any,
) -> torch.Tensor:
    """V4, from 5.26."""
    cache, counts = past_key_values if cache is None else cache, attention_mask
    earlier = call.selector.rounded_keys.take(host.cache_layer(cache, module.layer_idx))
    queries, keys, weights = _stock_operands(module, hidden_states, q_residual, position_ids, counts, cache, **kwargs)
    indices = call.selector.select(call.layer, queries, keys, weights, counts, masks.from_group_counts, earlier)
    return indices[..., : keys.shape[1]].long()


def _project(
    module: Any, call: Call, hidden_states: torch.Tensor, q_resid: torch.Tensor, embeddings: Embeddings
) -> tuple[Queries, torch.Tensor, torch.Tensor]:
    """The queries, the new keys [batch, tokens, dim] and FP32 weights [batch, tokens, heads]."""
    interleaved, matrices = KINDS[type(module).__name__].interleaved, call.rotations.matrices(call.layer, embeddings)
    widths = module.qk_rope_head_dim, module.head_dim - module.qk_rope_head_dim

    def rotated(x: torch.Tensor, heads: int, matrices: torch.Tensor) -> torch.Tensor:
        front, rest = x.view(*x.shape[:2], heads, module.head_dim).split(widths, 3)
        return torch.cat((rotate(front, matrices, interleaved), rest), 3)

    def queries(tokens: slice) -> torch.Tensor:
        if tokens.stop - tokens.start == q_resid.shape[1]:
            return rotated(module.wq_b(q_resid), module.n_heads, matrices)
        return rotated(module.wq_b(q_resid[:, tokens].contiguous()), module.n_heads, matrices[:, tokens])

    keys = rotated(module.k_norm(module.wk(hidden_states)), 1, matrices).squeeze(2)
    weights = module.weights_proj(hidden_states.to(module.weights_proj.weight.dtype)).float()
    return queries, keys, weights * (module.n_heads**-0.5 * module.softmax_scale)


class _ReachedScorer(Exception):
    """Carries the scorer's arguments out of the stock `forward`."""


def _stop(scorer: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
    raise _ReachedScorer(*arguments)


def _stock_operands(module: Any, *args: Any, **kwargs: Any) -> tuple[Queries, torch.Tensor, torch.Tensor]:
    """Runs V4's own `forward` as far as its scorer, by when it has pooled the keys and updated the cache."""
    scorer = module.scorer
    try:
        with scorer.register_forward_pre_hook(_stop):
            type(module).forward(module, *args, **kwargs)
    except _ReachedScorer as reached:
        q, keys, hidden_states = reached.args
    else:
        raise RuntimeError(f"{type(module).__name__}.forward never called its scorer, so it cannot be swapped")
    weights = scorer.weights_proj(hidden_states).float() * (scorer.weights_scaling * scorer.softmax_scale)
    return lambda tokens: q[:, tokens], keys, weights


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
    "hidden_states q_resid position_embeddings attention_mask position_ids past_key_values": _tokens_under_mask,
    "hidden_states q_resid position_embeddings attention_mask position_ids cache": _tokens_under_mask,
    "hidden_states q_resid position_embeddings attention_mask cache kwargs": _tokens_under_counts,
}
_GROUP_FORWARDS: dict[str, Forward] = {
    "hidden_states q_residual position_ids past_key_values layer_idx": _groups_by_position,
    "hidden_states q_residual position_ids cache layer_idx": _groups_by_position,
    "hidden_states q_residual position_ids attention_mask cache kwargs": _groups_under_counts,
}
KINDS = {
    "DeepseekV32Indexer": Kind(_token_geometry, _TOKEN_FORWARDS, "wq_b"),
    "GlmMoeDsaIndexer": Kind(_token_geometry, _TOKEN_FORWARDS, "wq_b", interleaved=True),
    "DeepseekV4Indexer": Kind(_group_geometry, _GROUP_FORWARDS, "q_b_proj"),
}
