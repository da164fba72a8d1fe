"""The parameters of DeepSeek V3.2 and GLM-5, from the config, and the bytes of them that one card holds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dsa_indexer import sparse_layers
from dsa_indexer.families.model_config import read_config

BF16_BYTES = 2


class Split(NamedTuple):
    """How a server divides and stores the weights."""

    tensor_parallel: int = 1
    data_parallel: int = 1
    linear_bytes: int = BF16_BYTES
    """For each parameter of the matrices that FP8 quantizes."""


class ModelSizes(NamedTuple):
    """All but the last field are keys of the config."""

    num_hidden_layers: int
    first_k_dense_replace: int
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    moe_intermediate_size: int
    n_routed_experts: int
    n_shared_experts: int
    num_attention_heads: int
    q_lora_rank: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    index_n_heads: int
    index_head_dim: int
    sharing_layers: frozenset[int]
    """Those without an indexer. The MTP layer, whose number follows the last, always has one."""

    @property
    def latent_row(self) -> int:
        return self.kv_lora_rank + self.qk_rope_head_dim

    def parameters(self, layers: range) -> int:
        """Norms, biases and scales, which come to under 0.1%, are left out."""
        return self._bytes(layers, Split(linear_bytes=1), plain_bytes=1)

    def card_bytes(self, layers: range, split: Split) -> int:
        """The server also keeps the latents' up-projection in BF16, to absorb it into queries and results."""
        absorbed = len(layers) * self._up_projection * BF16_BYTES // split.tensor_parallel
        return self._bytes(layers, split, BF16_BYTES) + absorbed

    @property
    def _up_projection(self) -> int:
        return self.kv_lora_rank * self.num_attention_heads * (self.qk_nope_head_dim + self.v_head_dim)

    def _bytes(self, layers: range, split: Split, plain_bytes: int) -> int:
        tables = (0 in layers) + (self.num_hidden_layers - 1 in layers)  # the MTP layer borrows both
        vocabulary = tables * self.vocab_size * self.hidden_size // split.tensor_parallel
        linear = sum(self._linear(layer, split) for layer in layers)
        return linear * split.linear_bytes + (vocabulary + sum(map(self._plain, layers))) * plain_bytes

    def _linear(self, layer: int, split: Split) -> int:
        hidden, heads, ranks = self.hidden_size, self.num_attention_heads, split.tensor_parallel
        whole = hidden * (self.q_lora_rank + self.latent_row)
        if layer not in self.sharing_layers:
            whole += self.q_lora_rank * self.index_n_heads * self.index_head_dim
        queries = self.q_lora_rank * heads * (self.qk_nope_head_dim + self.qk_rope_head_dim)
        attention = whole + (queries + self._up_projection + heads * self.v_head_dim * hidden) // ranks
        if layer < self.first_k_dense_replace:
            return attention + 3 * hidden * self.intermediate_size // ranks
        expert = 3 * hidden * self.moe_intermediate_size
        # Beside data parallelism, the ranks divide the shared experts' tokens and not their weights.
        shared = expert * self.n_shared_experts // (ranks if split.data_parallel == 1 else 1)
        return attention + shared + expert * self.n_routed_experts // (ranks * split.data_parallel)

    def _plain(self, layer: int) -> int:
        """What stays in BF16, and whole on every card."""
        router = self.n_routed_experts * (layer >= self.first_k_dense_replace)
        indexer = (self.index_head_dim + self.index_n_heads) * (layer not in self.sharing_layers)
        mtp_input = 2 * self.hidden_size * (layer >= self.num_hidden_layers)
        return self.hidden_size * (router + indexer + mtp_input)


def read_sizes(config: Mapping[str, Any]) -> ModelSizes | None:
    """None if the config leaves a size unsaid, or does not put all dense layers first."""
    keys = read_config(config)
    sizes = [keys.get(name) for name in ModelSizes._fields[:-1]]
    if not all(type(size) is int and size >= 0 for size in sizes) or keys.get("moe_layer_freq", 1) != 1:
        return None
    sharing = frozenset(number for number, layer in sparse_layers(config).items() if layer.indices_from != number)
    return ModelSizes._make([*sizes, sharing])
