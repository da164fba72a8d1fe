"""A made-up step that fills a bucket, and a plain computation of its rows on the host.

The indexer's operands are small whole numbers. Every device scores those exactly, and many of them tie, so the right
selection is known and the tie rule matters. Tensors repeat short random pools of unlike lengths, which is quick at any
size.
"""

import random
from dataclasses import dataclass
from typing import NamedTuple

import torch

from dsa_indexer import reference
from dsa_indexer.integrations.serving import caches
from dsa_indexer.integrations.serving.caches import LayerCaches
from dsa_indexer.integrations.serving.layer import SparseLayer
from dsa_indexer.integrations.serving.operands import AttentionOperands, Bucket, Decode, IndexOperands, Prefill
from dsa_indexer.intmath import ceil_div

LATENTS, KEYS, QUERIES = 4099, 4093, 251  # the pools' lengths, which are primes
FILLED_AT_ONCE = 1 << 15
LOGIT_SPREAD = 2.0


class Request(NamedTuple):
    context: int
    chunk: int
    blocks: list[int]
    offset: int  # of its first token in the pools


@dataclass(frozen=True)
class Inputs:
    step: Prefill | Decode
    attention: AttentionOperands
    index: IndexOperands

    def changing(self) -> list[torch.Tensor]:
        """A graph's inputs: all but the caches."""
        q, latent, _, w_uk, w_uv = self.attention
        return [q, latent, w_uk, w_uv, *self.index[:3], *(tensor for tensor in self.step if tensor is not None)]

    def with_changing(self, tensors: tuple[torch.Tensor, ...]) -> "Inputs":
        q, latent, w_uk, w_uv, k, index_q, weights, *step = tensors
        attention = self.attention._replace(q=q, latent=latent, w_uk=w_uk, w_uv=w_uv)
        return Inputs(type(self.step)(*step), attention, self.index._replace(k=k, q=index_q, weights=weights))


def new_caches(layer: SparseLayer, bucket: Bucket) -> LayerCaches:
    """Just large enough for a trial."""
    size = layer.indexer.config.block_size
    blocks = bucket.requests * (bucket.blocks + ceil_div(bucket.width, size)) if bucket.width else bucket.blocks
    shape = (blocks + 1) * size, layer.shape.absorbed.width
    return caches.with_keys(layer.indexer, torch.zeros(shape, dtype=layer.cache_dtype, device=layer.indexer.device))


class Trial:
    """Ranks make the same step from one seed, each with heads of its own. Requests shrink to fit the caches."""

    def __init__(self, layer: SparseLayer, bucket: Bucket, layer_caches: LayerCaches, seed: int) -> None:
        config, shape = layer.indexer.config, layer.shape
        self._layer, self._bucket, self._caches, self._rng = layer, bucket, layer_caches, random.Random(seed)
        self._pad_block = layer_caches.latents.shape[0] // config.block_size - 1
        self._requests = self._draw_requests()
        generator = torch.Generator().manual_seed(seed)

        def normal(*size: int, spread: float = 1) -> torch.Tensor:
            return (spread * torch.randn(size, generator=generator, dtype=torch.float32)).to(shape.dtype)

        def whole(*size: int, most: int) -> torch.Tensor:
            return torch.randint(-most, most + 1, size, generator=generator).to(shape.dtype)

        self._latents = normal(LATENTS, shape.absorbed.width).to(layer.cache_dtype).to(shape.dtype)
        self._keys = whole(KEYS, config.head_dim, most=1)
        self._index_q = whole(QUERIES, config.num_heads, config.head_dim, most=1)
        self._weights = whole(QUERIES, config.num_heads, most=3).float()
        generator.manual_seed(seed + 1 + (layer.collectives.ranks.rank if layer.collectives else 0))
        query_dim = shape.nope_dim + shape.rope_dim
        self._q = normal(QUERIES, shape.num_heads, query_dim, spread=LOGIT_SPREAD / shape.scale / query_dim**0.5)
        self._w_uk = normal(shape.num_heads, shape.nope_dim, shape.latent_dim, spread=shape.latent_dim**-0.5)
        self._w_uv = normal(shape.num_heads, shape.latent_dim, shape.value_dim, spread=shape.latent_dim**-0.5)

    def inputs(self) -> Inputs:
        """Writes the requests' contexts into the caches, and gives the step's tensors on the device."""
        contexts = [self._places(request, 0, request.context) for request in self._requests]
        for places in torch.cat(contexts, 1).split(FILLED_AT_ONCE, 1) if any(map(torch.numel, contexts)) else ():
            operands = self._operands(places[0], queries=0)
            caches.write(places[1].to(self._layer.indexer.device), *operands, indexer=self._layer.indexer)
        width, size = max(self._bucket.width, 1), self._layer.indexer.config.block_size
        places = torch.zeros((2, self._bucket.requests, width), dtype=torch.int64)
        places[1] = -1 if self._bucket.width else self._pad_block * size
        for number, request in enumerate(self._requests):
            places[:, number, : request.chunk] = self._places(request, request.context, request.context + request.chunk)
        slots = places[1].flatten()
        step = self._prefill(slots) if self._bucket.width else self._decode(slots)
        moved = (None if tensor is None else tensor.to(self._layer.indexer.device) for tensor in step)
        return Inputs(type(step)._make(moved), *self._operands(places[0].flatten(), self._bucket.tokens))

    def tokens(self) -> list[int]:
        """The step's rows that are not padding."""
        width = max(self._bucket.width, 1)
        return [number * width + row for number, request in enumerate(self._requests) for row in range(request.chunk)]

    def error(self, out: torch.Tensor, tokens: list[int], dense: bool = False, uniform: bool = False) -> float:
        """The largest relative error among these rows of `out`. `uniform` is for a run whose queries were zeros."""
        rows = out.index_select(0, torch.tensor(tokens).to(out.device)).float().cpu()
        expected = torch.stack([self._plain_row(token, dense, uniform) for token in tokens])
        return float(((rows - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num(torch.inf).max())

    def holds_its_latents(self) -> bool:
        """Whether the cache has what the step should have written."""
        request = self._requests[0]
        pooled, slots = self._places(request, request.context, request.context + request.chunk)
        stored = self._caches.latents.index_select(0, slots.to(self._caches.latents.device))
        return torch.equal(stored.float().cpu(), self._latents[pooled % LATENTS].float())

    def _plain_row(self, token: int, dense: bool, uniform: bool) -> torch.Tensor:
        number, row = divmod(token, max(self._bucket.width, 1))
        request, shape, query = self._requests[number], self._layer.shape, token % QUERIES
        pooled = request.offset + torch.arange(request.context + row + 1)
        if not dense:
            scores = self._weights[query] @ (self._index_q[query].float() @ self._keys.float().T).relu()
            pooled = pooled[reference.selected_keys(self._layer.indexer.config, scores[pooled % KEYS])]
        nope, rope = (self._q[query].float() * (not uniform)).split((shape.nope_dim, shape.rope_dim), 1)
        q = torch.cat((torch.einsum("hn,hnl->hl", nope, self._w_uk.float()), rope), 1)
        attended, _ = reference.attend(shape.absorbed, q, self._latents[pooled % LATENTS])
        return torch.einsum("hl,hlv->hv", attended.float(), self._w_uv.float()).flatten()

    def _draw_requests(self) -> list[Request]:
        """Nearly as long as the bucket allows, and ending within blocks."""
        config, (count, width, listed), rng = self._layer.indexer.config, self._bucket, self._rng
        size, requests = config.block_size, []
        needed = count * (listed + ceil_div(width, size)) if width else listed
        free = rng.sample(range(self._pad_block), min(self._pad_block, needed))
        for number in range(min(count, len(free))):
            share = len(free) // (min(count, len(free) + number) - number)
            room = min(share * size, config.max_model_len)
            chunk = min(width - rng.randint(0, min(width // 8, 8)), room) if width else 1
            context = min(listed * size if width else room, room - chunk)
            context -= rng.randint(0, min(context, size - 1) // 2)
            blocks = [free.pop() for _ in range(ceil_div(context + chunk, size))]
            requests.append(Request(context, chunk, blocks, rng.randrange(LATENTS * KEYS)))
        return requests

    def _places(self, request: Request, first: int, stop: int) -> torch.Tensor:
        """[2, tokens]: where these positions are in the pools, and their slots."""
        positions, size = torch.arange(first, stop), self._layer.indexer.config.block_size
        slots = torch.tensor(request.blocks)[positions // size] * size + positions % size
        return torch.stack((request.offset + positions, slots))

    def _operands(self, pooled: torch.Tensor, queries: int) -> tuple[AttentionOperands, IndexOperands]:
        device, (latents, keys, scales) = self._layer.indexer.device, self._caches
        assert keys is not None
        assert scales is not None

        def spread(pool: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
            return pool.to(device).index_select(0, (places % len(pool)).to(device))

        q, index_q, weights = (
            spread(pool, torch.arange(max(queries, 1))) for pool in (self._q, self._index_q, self._weights)
        )
        projections = (weight.to(device, copy=True) for weight in (self._w_uk, self._w_uv))
        attention = AttentionOperands(q, spread(self._latents, pooled), latents, *projections)
        return attention, IndexOperands(spread(self._keys, pooled), index_q, weights, keys, scales)

    def _prefill(self, slots: torch.Tensor) -> Prefill:
        count, _, listed = self._bucket
        lengths = torch.zeros((2, count), dtype=torch.int32)
        blocks = torch.full((count, listed), -1, dtype=torch.int32)
        for number, request in enumerate(self._requests):
            lengths[:, number] = torch.tensor((request.chunk, request.context))
            known = request.blocks[: ceil_div(request.context, self._layer.indexer.config.block_size)]
            blocks[number, : len(known)] = torch.tensor(known, dtype=torch.int32)
        return Prefill(slots, lengths[0].clone(), lengths[1].clone(), blocks.flatten() if listed else None)

    def _decode(self, slots: torch.Tensor) -> Decode:
        size = self._layer.indexer.config.block_size
        entries = [
            (block, number, min(request.context + 1 - column * size, size))
            for number, request in enumerate(self._requests)
            for column, block in enumerate(request.blocks)
        ]
        entries += [(self._pad_block, -1, 1)] * (self._bucket.blocks - len(entries))
        blocks, owners, usage = (torch.tensor(values) for values in zip(*entries, strict=True))
        return Decode(slots, blocks, owners, usage.to(self._layer.shape.dtype))
