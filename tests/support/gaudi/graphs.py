"""HPU graphs. A capture records operators, and a replay runs them again without the Python that issued them.

What a graph keeps follows `HPUGraph::mark_user_outputs` in bridge 1.19.0. What goes wrong in one was seen on Gaudi 2,
and is written up in thediymaker/gaudi-cookbook under docs/ports and docs/kernels.
"""

from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from tests.support.gaudi.watching import HOSTS, Watcher, is_view, issuer, tensors_in, written_by

UNFILLED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class CaptureError(RuntimeError):
    pass


def storage_of(tensor):
    """A key that stays unique after the storage is freed."""
    return StorageWeakRef(tensor.untyped_storage())


def bytes_of(storage):
    """A live storage as a tensor."""
    return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_with_weak_ptr(storage.cdata))


def spoil(storage):
    """Makes every element huge or NaN, whatever its dtype."""
    with _disable_current_modes():
        bytes_of(storage).fill_(0x7F)


class Place(NamedTuple):
    """A tensor within a storage that the graph itself makes."""

    storage: StorageWeakRef
    dtype: torch.dtype
    geometry: tuple

    def find(self, made):
        base = made[self.storage]
        if base.dtype == self.dtype:
            return base.as_strided(*self.geometry)
        with _disable_current_modes():
            shape, strides, offset = self.geometry
            return base.new_empty(0, dtype=self.dtype).set_(base.untyped_storage(), offset, shape, strides)


class Graph(Watcher):
    """Captures while it is entered. `card` counts recipes, and is told which tensors the graph has freed."""

    def __init__(self, card):
        super().__init__()
        self._card = card
        self._steps = []  # (function, arguments, keywords, the storage of each result)
        self._recipe_of = {}  # for each storage made here, the recipe that first wrote it, or None
        self._last_use = {}
        self._pinned = {}

    @property
    def pinned_bytes(self):
        """Of the tensors that were made in the capture and stay allocated, apart from its results and a host's own."""
        return sum(self._pinned.values())

    def see(self, func, args, kwargs):
        result = func(*args, **kwargs)
        if func is torch.ops.aten.lift_fresh.default:
            with _disable_current_modes():
                self._record(torch.clone, (result.clone(),), {}, result, filled=True)
        elif not is_view(func) and any(True for _ in tensors_in(result, list(written_by(func, args, kwargs)))):
            self._card.refuse_freed(args)
            if func.namespace == "c10d":
                self._see_collective(func, args, kwargs)
            else:
                for target in written_by(func, args, kwargs):
                    self._see_write(func, target)
                self._record(func, args, kwargs, result, filled=func.overloadpacket.__name__ not in UNFILLED)
        return result

    def finish(self, outputs):
        """Frees what the capture made, except its results and what it pins."""
        self._outputs = [(tensor, self._place(tensor)) for tensor in tensors_in(outputs)]
        for storage in (storage_of(tensor) for tensor, _ in self._outputs):
            self._pinned.pop(storage, None)
            self._recipe_of.pop(storage, None)
            self._last_use.pop(storage, None)
        for storage in self._recipe_of:
            if not storage.expired() and storage not in self._pinned:
                spoil(storage)
                self._card.freed.add(storage)

    @torch.inference_mode()
    def replay(self):
        made, expiring = {}, {}
        for storage, step in self._last_use.items():
            expiring.setdefault(step, []).append(storage)
        for step, (func, args, kwargs, storages) in enumerate(self._steps):
            args, kwargs = _replace_places((args, kwargs), made)
            result = func(*args, **kwargs)
            if getattr(func, "namespace", None) == "c10d":
                (result[-1] if isinstance(result, tuple) else result).wait()
            made.update((storage, each) for storage, each in zip(storages, tensors_in(result), strict=False) if storage)
            del args, kwargs, result
            for storage in expiring.get(step, ()):
                del made[storage]
        with _disable_current_modes():
            for tensor, place in self._outputs:
                tensor.copy_(_replace_places(place, made))

    def _see_write(self, func, target):
        storage, whole = storage_of(target), target.untyped_storage().nbytes()
        if storage not in self._recipe_of:
            if target.numel() and target.numel() * target.element_size() != whole:
                raise CaptureError(
                    f"{func} writes through a view of a tensor from outside the capture. "
                    "Its replay fails with 'Neither storage attached to input tensor'"
                )
        elif self._recipe_of[storage] != self._card.cuts:  # so it enters this recipe as an input
            self._pinned[storage] = 0 if issuer() in HOSTS else whole
            self._recipe_of[storage] = -1

    def _see_collective(self, func, args, kwargs):
        self._card.launch()
        targets = list(written_by(func, args, kwargs))
        stale = any(self._recipe_of.get(storage_of(target), -1) is None for target in targets)
        for target in targets:
            self._see_write(func, target)
        if stale:  # as vllm-gaudi's all_gather is, whose buffer is a `torch.empty`
            for target in targets:
                self._record(torch.Tensor.copy_, (target,), {}, None, filled=True)
                _, (place,), *rest = self._steps[-1]
                self._steps[-1] = torch.Tensor.copy_, (place, target), *rest
        else:
            self._record(func, args, kwargs, None, filled=True)

    def _record(self, func, args, kwargs, result, filled):
        read = {storage_of(tensor) for tensor in tensors_in(args, list(kwargs.values()))}
        args, kwargs = tree_map_only(torch.Tensor, self._place, (args, kwargs))
        storages = [storage if storage not in read else None for storage in map(storage_of, tensors_in(result))]
        self._recipe_of.update((each, self._card.cuts if filled else None) for each in storages if each)
        self._last_use.update(
            (each, len(self._steps)) for each in (*read, *storages) if each and each in self._recipe_of
        )
        self._steps.append((func, args, kwargs, storages))

    def _place(self, tensor):
        if (storage := storage_of(tensor)) not in self._recipe_of:
            return tensor
        return Place(storage, tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset()))


def _replace_places(values, made):
    return tree_map_only(Place, lambda place: place.find(made), values, is_leaf=lambda value: type(value) is Place)
