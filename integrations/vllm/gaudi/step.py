"""One layer's share of a step: it caches, selects and attends, as one node of the server's graph.

The server compiles its layers for symbolic shapes, which tracing our static ones would undo. And `hpu_backend` copies
a whole cache if an operator outside its recipes reads what a recipe wrote, so the writes happen in the node too.
"""

from typing import Any, NamedTuple

import torch

from dsa_indexer import Indexer, SparseAttention
from dsa_indexer.hpu.opaque import Opaque
from dsa_indexer.hpu.runner import Tensors, choose_runner
from dsa_indexer.integrations.vllm.gaudi import selection, support

SHARED, PREFILL, DECODE = range(3)  # where a layer's slots come from


class LayerCaches(NamedTuple):
    """Each has a row for each slot, and ends in the server's pad block. A layer that shares indices has no keys."""

    latents: torch.Tensor
    keys: torch.Tensor | None
    scales: torch.Tensor | None


class SparseStep:
    """All layers share one, and so its programs: each compiles once for a bucket, however many layers there are."""

    def __init__(self, indexer: Indexer, attention: SparseAttention, slots: torch.Tensor, compile: bool | None) -> None:
        self.indexer = indexer
        self._attention = attention
        self._buffers = [slots]  # outgrown ones stay, since captured graphs may address them
        self._offered: Tensors | None = None
        self._runner = choose_runner(indexer.runtime.platform, compile, graph_budget=None)
        self._opaque = Opaque(self._run_layer)

    def new_caches(self, latents: torch.Tensor, indexed: bool) -> LayerCaches:
        if not indexed:
            return LayerCaches(latents, None, None)
        keys = torch.zeros(
            (latents.shape[0], self.indexer.config.head_dim),
            dtype=self.indexer.config.key_format.dtype,
            device=latents.device,
        )
        return LayerCaches(latents, keys, torch.zeros(latents.shape[0], dtype=torch.float32, device=latents.device))

    def offer(self, k: torch.Tensor, q: torch.Tensor, weights: torch.Tensor) -> None:
        """Takes the indexer's operands, for the call of `attend` that follows."""
        self._offered = k, q, weights

    def attend(self, q: torch.Tensor, latent: torch.Tensor, caches: LayerCaches, metadata: Any) -> torch.Tensor:
        """[tokens, heads, latent], from absorbed queries and the step's own latents."""
        offered, self._offered = self._offered, None
        block_size = self.indexer.config.block_size
        if metadata.block_size != block_size:
            raise support.mismatch(f"a step has blocks of {metadata.block_size} tokens, not {block_size}")
        source, tensors = SHARED, [q, latent, caches.latents, metadata.slot_mapping]
        if caches.keys is not None:
            if offered is None:
                raise support.mismatch("a layer attended without having run its indexer")
            source = PREFILL if metadata.is_prompt else DECODE
            fields = selection.PREFILL_FIELDS if metadata.is_prompt else selection.DECODE_FIELDS
            tensors += [caches.keys, caches.scales, *offered, *(getattr(metadata, field) for field in fields)]
        shape = q.shape[0], q.shape[1], self._attention.shape.latent_dim
        return self._opaque(shape, q.dtype, [tensor for tensor in tensors if tensor is not None], (source,))

    def _run_layer(self, outs: Tensors, tensors: Tensors, source: int) -> None:
        q, latent, latents, slot_mapping, *for_indexer = tensors
        slot_mapping, run, page = slot_mapping.reshape(-1), self._runner.run, self.indexer.config.block_size
        slots = self._slot_rows(q.shape[0])
        if source == SHARED:
            run(write, slot_mapping, latents, latent, indexer=self.indexer)
        else:
            keys, scales, k, index_q, weights, *metadata = for_indexer
            run(write, slot_mapping, latents, latent, keys, scales, k, indexer=self.indexer)
            select = selection.select_prefill if source == PREFILL else selection.select_decode
            pages = keys.unflatten(0, (-1, page)), scales.unflatten(0, (-1, page))
            slots.copy_(run(select, index_q, weights, *pages, slot_mapping, *metadata, indexer=self.indexer)[0])
        self._attention(q, latents, slots, *outs)

    def _slot_rows(self, tokens: int) -> torch.Tensor:
        """The server's index buffer, unless a bucket is padded beyond it."""
        for buffer in self._buffers:
            if tokens <= buffer.shape[0]:
                return buffer[:tokens]
        self._buffers.append(buffer.new_zeros((2 * tokens, buffer.shape[1])))
        return self._buffers[-1][:tokens]


def write(
    slot_mapping: torch.Tensor, latents: torch.Tensor, latent: torch.Tensor, *index: torch.Tensor, indexer: Indexer
) -> Tensors:
    """Writes to whole tensors, since `hpu_backend` copies a cache that is written through a view."""
    last = latents.shape[0] - 1  # in the pad block. An index out of range is undefined on Gaudi.
    latents.index_copy_(0, slot_mapping.masked_fill((slot_mapping < 0) | (slot_mapping > last), last).long(), latent)
    if index:
        keys, scales, k = index
        cache = indexer.wrap_cache(keys, scales, pad_block=last // indexer.config.block_size)
        indexer.store(indexer.plan_from_slots(slot_mapping), k, cache)
    return ()
