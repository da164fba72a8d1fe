"""What a server hands to a layer: its step's metadata, and the layer's own tensors."""

from typing import NamedTuple

import torch


class Bucket(NamedTuple):
    """A step's static shape."""

    requests: int
    width: int  # each request's rows; 0 in a decode
    blocks: int  # of each request's context, or in a decode's whole list

    @property
    def tokens(self) -> int:
        return self.requests * max(self.width, 1)


class Prefill(NamedTuple):
    """Each request has a row of the bucket's width, whose end is padding."""

    slot_mapping: torch.Tensor  # [tokens], with -1 for padding
    chunk_lens: torch.Tensor  # int32 [requests]
    context_lens: torch.Tensor  # int32 [requests]
    context_blocks: torch.Tensor | None = None  # [requests * blocks]

    @property
    def bucket(self) -> Bucket:
        requests = self.chunk_lens.shape[0]
        listed = 0 if self.context_blocks is None else self.context_blocks.shape[0]
        return Bucket(requests, self.slot_mapping.shape[0] // requests, listed // requests)


class Decode(NamedTuple):
    """The arguments of `Indexer.plan_from_blocks`."""

    slot_mapping: torch.Tensor
    block_list: torch.Tensor
    block_groups: torch.Tensor
    block_usage: torch.Tensor

    @property
    def bucket(self) -> Bucket:
        return Bucket(self.slot_mapping.shape[0], 0, self.block_list.shape[0])


class AttentionOperands(NamedTuple):
    q: torch.Tensor  # [tokens, heads, nope + rope]
    latent: torch.Tensor  # [tokens, latent + rope]: the step's own
    latents: torch.Tensor  # [slots, latent + rope]: the cache, whose last block takes padding
    w_uk: torch.Tensor  # [heads, nope, latent]
    w_uv: torch.Tensor  # [heads, latent, value]


class IndexOperands(NamedTuple):
    k: torch.Tensor  # [tokens, dim]
    q: torch.Tensor  # [tokens, heads, dim]
    weights: torch.Tensor  # [tokens, heads]
    keys: torch.Tensor  # [slots, dim]: the cache
    scales: torch.Tensor  # [slots, 1]
