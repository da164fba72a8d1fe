"""One layer's share of a step: it caches, selects and attends, as one node of the server's graph.

The server compiles its layers for symbolic shapes, which tracing our static ones would undo. And `hpu_backend` copies
a whole cache if an operator outside its recipes reads what a recipe wrote, so the writes happen in the node too.
"""

from typing import Any

import torch

from dsa_indexer.hpu.opaque import Opaque
from dsa_indexer.hpu.runner import Tensors
from dsa_indexer.integrations.serving.caches import LayerCaches
from dsa_indexer.integrations.serving.layer import SparseLayer
from dsa_indexer.integrations.serving.operands import AttentionOperands, Bucket, Decode, IndexOperands, Prefill
from dsa_indexer.integrations.serving.route import Route
from dsa_indexer.integrations.vllm.gaudi import support

PREFILL_FIELDS = ("slot_mapping", "seq_lens_tensor", "context_lens_tensor", "block_list")
DECODE_FIELDS = ("slot_mapping", "block_list", "block_groups", "block_usage")
SAME_STEP, PREFILL, DECODE = range(3)  # what a layer finds; the first of a step plans for all


class SparseStep:
    def __init__(self, layer: SparseLayer) -> None:
        self.layer = layer
        self.buckets: dict[Bucket, bool] = {}  # those served so far, and whether an HPU graph captured each
        self._route: Route | None = None
        self._offered: Tensors | None = None
        self._opaque = Opaque(self._run_layer)

    def offer(self, k: torch.Tensor, q: torch.Tensor, weights: torch.Tensor) -> None:
        """Takes the indexer's operands, for the call of `attend` that follows."""
        self._offered = k, q, weights

    def attend(
        self,
        q: torch.Tensor,
        latent: torch.Tensor,
        projections: Tensors,
        caches: LayerCaches,
        metadata: Any,
        first: bool,
    ) -> torch.Tensor:
        """[tokens, heads * value]. `projections` are the keys' and the values'. `first` is the step's first layer."""
        offered, self._offered = self._offered, None
        block_size, shape = self.layer.indexer.config.block_size, self.layer.shape
        if metadata.block_size != block_size:
            raise support.mismatch(f"a step has blocks of {metadata.block_size} tokens, not {block_size}")
        tensors, kind = [q, latent, caches.latents, *projections], SAME_STEP
        if caches.keys is not None and caches.scales is not None:
            if offered is None:
                raise support.mismatch("a layer attended without having run its indexer")
            tensors += [*offered, caches.keys, caches.scales]
        if first:
            kind, fields = (PREFILL, PREFILL_FIELDS) if metadata.is_prompt else (DECODE, DECODE_FIELDS)
            tensors += [tensor for field in fields if (tensor := getattr(metadata, field)) is not None]
        size = q.shape[0], shape.num_heads * shape.value_dim
        return self._opaque(size, q.dtype, tensors, (kind, int(caches.keys is not None)))

    def _run_layer(self, tensors: Tensors, kind: int, indexed: int) -> torch.Tensor:
        # Compiled programs are keyed by strides, and by whether a tensor is a parameter.
        given = iter(tensor.detach().contiguous() for tensor in tensors)
        attention = AttentionOperands(*(next(given) for _ in AttentionOperands._fields))
        index = IndexOperands(*(next(given) for _ in IndexOperands._fields)) if indexed else None
        if kind != SAME_STEP:
            slot_mapping = next(given).flatten()
            step = Prefill(slot_mapping, *given) if kind == PREFILL else Decode(slot_mapping, *given)
            self._route = None  # the last step's selection is freed first
            self._route = self.layer.plan(step)
            self.buckets[step.bucket] = self.layer.indexer.runtime.platform.is_capturing()
        if self._route is None:
            raise support.mismatch("a layer attended before the model's first")
        return self._route.attend(attention, index)
