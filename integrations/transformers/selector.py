"""One model's indexers and scratch: picks the precision, and plans once for all the layers of a step."""

import dataclasses
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dsa_indexer import Indexer, IndexerConfig, SparseAttention, checks
from dsa_indexer.budget import Budget
from dsa_indexer.dispatch import BACKENDS
from dsa_indexer.integrations.transformers.float32 import Float32Step, tile_shape
from dsa_indexer.integrations.transformers.in_place import InPlaceStep
from dsa_indexer.integrations.transformers.masks import Reader, Shape, Visibility
from dsa_indexer.integrations.transformers.paged import PagedStep
from dsa_indexer.integrations.transformers.rounded_keys import Rounded, RoundedKeys
from dsa_indexer.intmath import pow2_ceil
from dsa_indexer.latent_format import AttentionShape
from dsa_indexer.planning.rows import iota, take
from dsa_indexer.platforms import without_autocast

FIXED_BY_WEIGHTS = ("num_heads", "head_dim", "compress_ratio")
FIXED_BY_ATTENTION = {
    "selects": "keys",
    "head_groups": None,
    "first_keys": 0,
    "recent_keys": 0,
    "candidate_block_size": None,
    "candidate_topk_blocks": None,
}
PAGE_KEYS = 128
MAX_NUM_SEQS = 128
PIECE_SHARE = 1 / 4  # of the budget
QUERY_COPIES, RESULT_COPIES = 4, 4  # that projecting and rotating a piece make, and renumbering

Queries = Callable[[slice], torch.Tensor]  # projects some of the step's tokens: [batch, tokens, heads, dim]


class _Step(NamedTuple):
    mask_memory: "weakref.ref[Any]"  # weak, since a dense mask may take gigabytes
    signature: tuple[Any, ...]
    visibility: Visibility
    planned: Any  # a Float32Step, InPlaceStep or PagedStep


class Selector:
    """The keys are the host's, so whatever it does to its cache (beams, cropping, offloading) holds."""

    def __init__(self, geometry: dict[str, int], backend: str, overrides: dict[str, Any]) -> None:
        checks.choice("backend", backend, ("auto", *BACKENDS))
        fields = [field.name for field in dataclasses.fields(IndexerConfig)]
        fixed = {**{name: geometry[name] for name in FIXED_BY_WEIGHTS}, **FIXED_BY_ATTENTION}
        for name, value in overrides.items():
            if name not in fields:
                raise TypeError(f"config_overrides must be fields of IndexerConfig ({', '.join(fields)}), got {name!r}")
            if name in fixed and value != fixed[name]:
                raise ValueError(f"{name} must be the model's own, {fixed[name]!r}, got {value!r}")
        checks.choice("scale_format", overrides.get("scale_format", "ue8m0"), ("ue8m0", "fp32"))
        defaults = {"block_size": PAGE_KEYS * geometry["compress_ratio"], "max_num_seqs": MAX_NUM_SEQS}
        self._config = IndexerConfig(**{**defaults, "cache_dtype": "bf16", **geometry, **overrides})
        self._arguments = geometry, backend, overrides
        self._backend, self._overridden = backend, set(overrides)
        self.topk = self._config.topk
        self.rounded_keys = RoundedKeys()
        self._piece_bytes = Budget.on(torch.device("cpu"), self._config.max_scratch_mb).part(PIECE_SHARE).bytes
        self._indexers: dict[tuple[torch.device, bool], Indexer] = {}
        self._attentions: dict[tuple[torch.device, AttentionShape], SparseAttention] = {}
        self._step: _Step | None = None
        self._layer = 0
        self._lock = threading.Lock()  # threads that share a model share its scratch

    def __reduce__(self) -> tuple[Any, ...]:
        return Selector, self._arguments

    def describe(self, device: torch.device, dtype: torch.dtype) -> str:
        summary = f"top {self._config.topk} within {self._config.max_scratch_mb} MiB"
        if not self._paged(dtype, dtype):
            tile_shape(
                self._config, Budget.on(device, self._config.max_scratch_mb), Shape(1, 1, 1)
            )  # refuses too small a budget
            return f"{summary}, FP32 keys, PyTorch tiles"
        summary += f", {self._config.key_format.name} keys"
        if device.type == "meta":
            return summary
        return f"{summary}, {self._indexer(device, in_place=not self._rounds(dtype)).backend} back end"

    def pieces(self, count: int, bytes_each: int) -> list[slice]:
        """Cuts work that is no back end's, so that its temporaries take a share of the budget."""
        size = 1 << max(self._piece_bytes // bytes_each, 1).bit_length() - 1
        return [slice(start, min(start + size, count)) for start in range(0, count, size)]

    def select(
        self,
        layer: int,
        queries: Queries,
        keys: torch.Tensor,
        weights: torch.Tensor,
        mask: Any,
        read: Reader,
        earlier: Rounded | None = None,
    ) -> torch.Tensor:
        """int32 [batch, tokens, topk], numbered as the host expects, from keys [batch, keys, dim].

        `earlier` is what `rounded_keys` had for the layer.
        """
        (batch, tokens, heads), device = weights.shape, weights.device
        if weights.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("an enabled model reads its mask on the host, so a CUDA graph cannot capture it whole")
        if not (weights.numel() and keys.numel()):
            return torch.full((batch, tokens, self.topk), -1, dtype=torch.int32, device=device)
        token_bytes = QUERY_COPIES * heads * keys.shape[2] * keys.element_size() + RESULT_COPIES * 4 * self.topk
        pieces = self.pieces(tokens, batch * token_bytes)
        with self._lock, torch.no_grad():
            q = queries(pieces[0])
            _, _, visibility, planned = self._step_for(layer, q, keys, Shape(batch, tokens, keys.shape[1]), mask, read)
            laid_out = self._lay_out(planned, keys, earlier)

            def select(piece: slice, q: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
                with without_autocast(device):
                    return _renumber(visibility, piece, planned.select(piece, q, laid_out, weights))

            if len(pieces) == 1:
                return select(pieces[0], q, weights)
            indices = torch.empty((batch, tokens, self.topk), dtype=torch.int32, device=device)
            for piece in pieces:
                q = queries(piece) if piece.start else q
                indices[:, piece] = select(piece, q, weights[:, piece])
            return indices

    def attention(self, device: torch.device, shape: AttentionShape) -> SparseAttention:
        if (device, shape) not in self._attentions:
            self._attentions[device, shape] = SparseAttention(self._indexer(device), *shape)
        return self._attentions[device, shape]

    def attend(
        self, shape: AttentionShape, q: torch.Tensor, latents: torch.Tensor, slots: torch.Tensor
    ) -> torch.Tensor:
        with self._lock:
            return self.attention(q.device, shape)(q, latents, slots)

    def _step_for(
        self, layer: int, q: torch.Tensor, keys: torch.Tensor, shape: Shape, mask: Any, read: Reader
    ) -> _Step:
        """Only a later layer may reuse a step: between two passes, a mask can be refilled in place."""
        memory, step = mask, self._step
        signature: tuple[Any, ...] = shape, q.dtype, keys.dtype, q.device
        if isinstance(mask, torch.Tensor):
            memory, signature = mask.untyped_storage(), (*signature, mask.storage_offset(), mask.shape, mask.stride())
        if step is None or layer <= self._layer or step.mask_memory() is not memory or step.signature != signature:
            visibility = read(self._config, mask, shape)
            self._fit(int(visibility.seen.max()))
            step = self._step = _Step(
                weakref.ref(memory), signature, visibility, self._plan(visibility, shape, q, keys)
            )
        self._layer = layer
        return step

    def _plan(self, visibility: Visibility, shape: Shape, q: torch.Tensor, keys: torch.Tensor) -> Any:
        if not self._paged(q.dtype, keys.dtype):
            return Float32Step(self._config, visibility, shape, q.device)
        # Whole pages are faster to read, which repays a prefill's copy.
        if shape.tokens > 1 or self._rounds(keys.dtype) or visibility.first.any():
            return PagedStep(self._indexer(q.device), visibility, shape)
        if q.is_cpu and self._backend == "auto" and q.dtype == keys.dtype:
            # The back end would score in FP32 too, but its static shapes cost more than one row repays.
            return Float32Step(self._config, visibility, shape, q.device)
        return InPlaceStep(self._indexer(q.device, in_place=True), visibility, shape)

    def _lay_out(self, planned: Any, keys: torch.Tensor, earlier: Rounded | None) -> Any:
        if not (isinstance(planned, PagedStep) and self._rounds(keys.dtype)):
            return planned.lay_out(keys)
        rounded = planned.update(keys, earlier)
        self.rounded_keys.keep(keys, rounded)
        return rounded.cache

    def _rounds(self, key_dtype: torch.dtype) -> bool:
        return key_dtype != self._config.key_format.dtype

    def _paged(self, q_dtype: torch.dtype, key_dtype: torch.dtype) -> bool:
        """The back ends hold BF16 exactly. Anything wider they would round, so that has to be asked for."""
        if "cache_dtype" in self._overridden or q_dtype == key_dtype == torch.bfloat16:
            return True
        if self._backend != "auto":
            raise ValueError(
                f"backend must be 'auto' for {q_dtype} queries and {key_dtype} keys, which are scored in FP32, "
                f"got {self._backend!r}; pass cache_dtype='bf16' or 'fp8' to round them for a back end"
            )
        return False

    def _indexer(self, device: torch.device, in_place: bool = False) -> Indexer:
        if (device, in_place) not in self._indexers:
            config, sibling = self._config, None
            if in_place:
                config, sibling = dataclasses.replace(config, block_size=config.compress_ratio), self._indexer(device)
            self._indexers[device, in_place] = Indexer(config, device, self._backend, share_scratch_with=sibling)
        return self._indexers[device, in_place]

    def _fit(self, longest: int) -> None:
        """The stock model has no longest sequence, so neither has this one unless it was given one."""
        limit = self._config.max_model_len
        if longest > limit:
            if "max_model_len" in self._overridden:
                raise ValueError(f"a sequence must have at most max_model_len ({limit}) tokens, got {longest}")
            self._config = dataclasses.replace(self._config, max_model_len=pow2_ceil(longest))
            self._indexers.clear()
            self._attentions.clear()


def _renumber(visibility: Visibility, tokens: slice, ranks: torch.Tensor) -> torch.Tensor:
    if visibility.reported_as is None and visibility.filler is None:
        return ranks
    empty = ranks < 0
    if visibility.reported_as is not None:
        batch, keys = visibility.reported_as.shape
        ranks = take(visibility.reported_as, ranks.clamp_(min=0).add_(iota(batch, ranks)[:, None, None] * keys))
    if visibility.filler is None:
        return ranks.masked_fill_(empty, -1)
    return torch.where(empty, visibility.filler[:, tokens], ranks, out=ranks)
