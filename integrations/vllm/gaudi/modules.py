"""Takes over a loaded model's indexers and attention layers, whose weights and names stay as they are."""

from typing import Any, NamedTuple

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.deepseek_v2 import Indexer as HostIndexer
from vllm_gaudi.attention.oot_mla import HPUMLAAttention, HPUMultiHeadLatentAttentionWrapper

from dsa_indexer.integrations.vllm.gaudi import limits, support
from dsa_indexer.integrations.vllm.gaudi.step import SparseStep
from dsa_indexer.latent_format import LayerShape


class IndexerModule(HostIndexer):
    dsa_step: SparseStep

    def forward(self, hidden_states: torch.Tensor, qr: torch.Tensor, positions: torch.Tensor, rotary_emb: Any) -> None:
        """Projects only. The layer selects when it attends."""
        heads, dim, rotated = self.n_head, self.head_dim, self.rope_dim
        q = self.wq_b(qr)[0].reshape(-1, heads, dim)
        k, weights = self.wk_weights_proj(hidden_states)[0].reshape(-1, dim + heads).split([dim, heads], 1)
        k = self.k_norm(k.contiguous())[:, None]
        turned = rotary_emb(positions, q[..., :rotated], k[..., :rotated])
        q, k = (
            torch.cat((start.reshape(*whole.shape[:2], rotated), whole[..., rotated:]), 2)
            for start, whole in zip(turned, (q, k), strict=True)
        )
        self.dsa_step.offer(k.view(-1, dim), q, weights.float() * (self.softmax_scale * self.n_head_scale))


class AttentionModule(HPUMLAAttention):
    dsa_step: SparseStep
    dsa_first: bool  # of a pass through the model, its pipeline stage or its drafter
    dsa_latent_scale: torch.Tensor | None = None

    def forward(self, q: torch.Tensor, kv_c_normed: torch.Tensor, k_pe: torch.Tensor, *_: Any, **__: Any) -> Any:
        latent = torch.cat((kv_c_normed.reshape(-1, self.kv_lora_rank), k_pe.reshape(-1, self.qk_rope_head_dim)), 1)
        operands = (self.W_UK_T, self.W_UV), self.kv_cache, get_forward_context().attn_metadata, self.dsa_first
        if (scale := self.dsa_latent_scale) is None:
            return self.dsa_step.attend(q, latent, *operands)
        # Keys and values are linear in the latent, so the query and the result can carry its scale.
        return self.dsa_step.attend(q * scale, latent / scale, *operands) * scale


class Layer(NamedTuple):
    wrapper: Any
    attention: Any
    indexer: Any  # None where the layer shares an earlier one's indices


def sparse_layers(model: torch.nn.Module) -> list[Layer]:
    """The model's attention layers in order, once each name that the adapter uses has been found on them."""
    wrappers = [module for module in model.modules() if isinstance(module, HPUMultiHeadLatentAttentionWrapper)]
    for wrapper in wrappers:
        support.require(wrapper, "mla_attn", "indexer", "is_sparse", "skip_topk")
    layers = [Layer(wrapper, wrapper.mla_attn, wrapper.indexer) for wrapper in wrappers]
    known = all(
        wrapper.is_sparse and type(attention) is HPUMLAAttention and type(indexer) in (HostIndexer, type(None))
        for wrapper, attention, indexer in layers
    )
    if not layers or not known:
        raise limits.unsupported("this model's sparse attention", "it serves the layers of DeepSeek V3.2 and GLM-5")
    if layers[0].indexer is None:
        raise support.mismatch("the first layer has no indexer, though the model's config gives it one")
    for _, attention, indexer in layers:
        _check_attention(attention)
        if indexer is not None:
            _check_indexer(indexer)
    if len({layer_shape(layer.attention) for layer in layers}) > 1:
        raise limits.unsupported("attention layers of several shapes", "it serves DeepSeek V3.2 and GLM-5")
    return layers


def take_over(layers: list[Layer], step: SparseStep) -> None:
    """`layers` are those of one pass."""
    for wrapper, attention, indexer in layers:
        attention.__class__, attention.dsa_step = AttentionModule, step
        attention.dsa_first = wrapper is layers[0].wrapper
        wrapper.skip_topk = indexer is None  # revisions without an indexer of their own skip every one
        if indexer is not None:
            indexer.__class__, indexer.dsa_step = IndexerModule, step


def layer_shape(attention: Any) -> LayerShape:
    sizes = attention.qk_nope_head_dim, attention.qk_rope_head_dim, attention.kv_lora_rank, attention.v_head_dim
    return LayerShape(attention.num_heads, *sizes, attention.scale, attention.W_UV.dtype)


def _check_attention(attention: Any) -> None:
    support.require_method(attention, "forward", "q", "kv_c_normed", "k_pe")
    support.require(attention, "num_heads", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    support.require(attention, "scale", "W_UK_T", "W_UV", "layer_name", "impl")
    heads, nope, _, latent, value, *_ = layer_shape(attention)
    shapes = attention.W_UK_T.shape, attention.W_UV.shape
    if shapes != ((heads, nope, latent), (heads, latent, value)):
        raise support.mismatch(f"W_UK_T and W_UV have the shapes {list(shapes[0])} and {list(shapes[1])}")


def _check_indexer(indexer: Any) -> None:
    support.require_method(indexer, "forward", "hidden_states", "qr", "positions", "rotary_emb")
    support.require(indexer, "wq_b", "wk_weights_proj", "k_norm", "k_cache")
    support.require(indexer, "n_head", "head_dim", "rope_dim", "softmax_scale", "n_head_scale")
    support.require(indexer.k_cache, "prefix")
