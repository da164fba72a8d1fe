"""One model's selection: picks the precision, and plans once for all the layers of a step."""

import dataclasses
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dsa_indexer import Indexer, IndexerConfig, checks
from dsa_indexer.budget import Budget
from dsa_indexer.dispatch import BACKENDS
from dsa_indexer.integrations.transformers.float32 import Float32Step, tile_shape
from dsa_indexer.integrations.transformers.masks import Reader, Shape, Visibility
from dsa_indexer.integrations.transformers.paged import PagedStep
from dsa_indexer.intmath import pow2_ceil
from dsa_indexer.planning.rows import iota, take

FIXED_BY_WEIGHTS = ("num_heads", "head_dim", "compress_ratio")
FIXED_BY_ATTENTION = {"selects": "keys", "head_groups": None}
PAGE_KEYS = 128
MAX_NUM_SEQS = 128

Select = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class _Step(NamedTuple):
    mask_memory: "weakref.ref[torch.UntypedStorage]"  # weak, since a dense mask may take gigabytes
    signature: tuple[Any, ...]
    visibility: Visibility
    select: Select


class Selector:
    """It keeps no keys between calls, so whatever the host does to its cache (beams, cropping, offloading) holds."""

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
        self._indexers: dict[torch.device, Indexer] = {}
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
        return summary if device.type == "meta" else f"{summary}, {self._indexer(device).backend} back end"

    def select(
        self, layer: int, q: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor, mask: torch.Tensor, read: Reader
    ) -> torch.Tensor:
        """int32 [batch, tokens, topk], numbered as the host expects, from keys [batch, keys, dim]."""
        if q.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("an enabled model reads its mask on the host, so a CUDA graph cannot capture it whole")
        if not (q.numel() and keys.numel()):
            return torch.full((*q.shape[:2], self._config.topk), -1, dtype=torch.int32, device=q.device)
        with self._lock, torch.no_grad(), torch.autocast(q.device.type, enabled=False):
            _, _, visibility, select = self._step_for(layer, q, keys, mask, read)
            if visibility.stored_at is not None:
                keys = keys.gather(1, visibility.stored_at[..., None].expand_as(keys))
            return _renumber(visibility, select(q, keys, weights))

    def _step_for(self, layer: int, q: torch.Tensor, keys: torch.Tensor, mask: torch.Tensor, read: Reader) -> _Step:
        """Only a later layer may reuse a step: between two passes, a mask can be refilled in place."""
        shape, paged = Shape(q.shape[0], q.shape[1], keys.shape[1]), self._paged(q.dtype, keys.dtype)
        memory, step = mask.untyped_storage(), self._step
        signature = shape, paged, q.device, mask.storage_offset(), mask.shape, mask.stride()
        if step is None or layer <= self._layer or step.mask_memory() is not memory or step.signature != signature:
            visibility = read(self._config, mask, shape)
            self._fit(int(visibility.seen.max()))
            planned = (
                PagedStep(self._indexer(q.device), visibility, shape)
                if paged
                else Float32Step(self._config, visibility, shape, q.device)
            )
            step = self._step = _Step(weakref.ref(memory), signature, visibility, planned.select)
        self._layer = layer
        return step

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

    def _indexer(self, device: torch.device) -> Indexer:
        if device not in self._indexers:
            self._indexers[device] = Indexer(self._config, device, self._backend)
        return self._indexers[device]

    def _fit(self, longest: int) -> None:
        """The stock model has no longest sequence, so neither has this one unless it was given one."""
        limit = self._config.max_model_len
        if longest > limit:
            if "max_model_len" in self._overridden:
                raise ValueError(f"a sequence must have at most max_model_len ({limit}) tokens, got {longest}")
            self._config = dataclasses.replace(self._config, max_model_len=pow2_ceil(longest))
            self._indexers.clear()


def _renumber(visibility: Visibility, ranks: torch.Tensor) -> torch.Tensor:
    if visibility.reported_as is None and visibility.filler is None:
        return ranks
    empty = ranks < 0
    if visibility.reported_as is not None:
        batch, keys = visibility.reported_as.shape
        ranks = take(visibility.reported_as, ranks.clamp_(min=0).add_(iota(batch, ranks)[:, None, None] * keys))
    if visibility.filler is None:
        return ranks.masked_fill_(empty, -1)
    return torch.where(empty, visibility.filler, ranks, out=ranks)
