"""Adds a step's tokens to transformers' KV cache, and finds in it what `SparseAttention` reads.

The cache holds each latent and its rotary part as `keys` and `values`. In 5.17 it holds them *expanded* instead, into
a key and a value for each head.
"""

from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from dsa_indexer.integrations.transformers import host

SPARE_TOKENS = 256


class Context(NamedTuple):
    """The tokens that a layer may attend to."""

    parts: tuple[torch.Tensor, ...]
    """Each is [batch, 1 or heads, places, *]. Side by side they make rows of a value and then the rest of a key."""
    expanded: bool = False


class _Room(NamedTuple):
    """Memory that starts with a cache layer's keys and values, and has places for more."""

    keys: torch.Tensor
    values: torch.Tensor
    latents: torch.Tensor | None  # None if some tokens came to us expanded


class _Lease(NamedTuple):
    room: _Room
    values: torch.Tensor
    versions: tuple[int, int]


class Rooms:
    """Spares a dynamic cache its copy of every token in every step, by making its tensors views of larger ones.

    A room is found by the very view that it last gave out. So it serves no cache that anything else has changed, it is
    freed with that view, and no place that any view shows is ever written again.
    """

    def __init__(self) -> None:
        self._leases = WeakIdKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Rooms, ()

    def update(self, module: Any, cache: Any, new: torch.Tensor, is_first_step: bool) -> Context:
        """`new` is [batch, 1, tokens, latent + rope]. Where `is_first_step`, it is known that there are no others."""
        if cache is None:
            return Context((new,))
        expanded, layer = host.release() < (5, 18), host.cache_layer(cache, module.layer_idx)
        widths = module.kv_lora_rank, module.qk_rope_head_dim
        states = module.expand_kv(*new.split(widths, 3)) if expanded else None
        if host.concatenates(cache, layer):
            keys, values, latents = self._append(layer, new, widths, states)
        else:
            keys, values = cache.update(*(states or new.split(widths, 3)), module.layer_idx)
            latents = new if is_first_step else None
        if latents is not None:
            return Context((latents,))
        return Context((values, keys) if expanded else (keys, values), expanded)

    def _append(
        self, layer: Any, new: torch.Tensor, widths: tuple[int, int], states: tuple[torch.Tensor, ...] | None
    ) -> _Room:
        if not layer.is_initialized:
            layer.lazy_initialization(*(states or new.split(widths, 3)))
        past, tokens = layer.get_seq_length(), new.shape[2]
        room = self._take(layer)
        if room is None or room.keys.shape[2] < past + tokens or len(room.keys) != len(new):
            room = _moved(layer, room, new, widths, states)
        if room.latents is not None:
            room.latents.narrow(2, past, tokens).copy_(new)
        if states is not None:
            room.keys.narrow(2, past, tokens).copy_(states[0])
            room.values.narrow(2, past, tokens).copy_(states[1])
        layer.keys, layer.values = room.keys.narrow(2, 0, past + tokens), room.values.narrow(2, 0, past + tokens)
        self._leases[layer.keys] = _Lease(room, layer.values, _versions(room))
        return room

    def _take(self, layer: Any) -> _Room | None:
        lease = self._leases.pop(layer.keys, None)
        untouched = lease is not None and lease.values is layer.values and lease.versions == _versions(lease.room)
        return lease.room if untouched else None


def _versions(room: _Room) -> tuple[int, int]:
    return room.keys._version, room.values._version


def _moved(
    layer: Any, old: _Room | None, new: torch.Tensor, widths: tuple[int, int], states: tuple[torch.Tensor, ...] | None
) -> _Room:
    """A room with the layer's tokens, and places for `new`."""
    past = layer.get_seq_length()
    if past and len(layer.keys) != len(new):
        raise ValueError(f"the batch must have the cache's {len(layer.keys)} entries, got {len(new)}")

    def roomy(like: torch.Tensor) -> torch.Tensor:
        return like.new_empty((*like.shape[:2], past + new.shape[2] + SPARE_TOKENS, like.shape[3]))

    with torch.inference_mode(False):  # whose tensors have no version, and cannot be written outside it
        if states is None:
            latents = roomy(new)
            room = _Room(latents[..., : widths[0]], latents[..., widths[0] :], latents)
        else:
            known = not past or (old is not None and old.latents is not None)
            room = _Room(roomy(states[0]), roomy(states[1]), roomy(new) if known else None)
    if past:
        room.keys[:, :, :past], room.values[:, :, :past] = layer.keys, layer.values
        if states is not None and room.latents is not None and old is not None and old.latents is not None:
            room.latents[:, :, :past] = old.latents[:, :, :past]
    return room
