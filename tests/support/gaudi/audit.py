"""Fails on whatever a Gaudi card is not known to run, or runs only by compiling or by waiting for the host."""

import contextlib
from unittest import mock

import torch

from dsa_indexer import Indexer
from tests.support.gaudi.documented import DOCUMENTED, DTYPES
from tests.support.gaudi.eager_rules import runs_eagerly
from tests.support.gaudi.watching import Watcher, around_indexer_calls, is_view, tensors_in

HOST_READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount"}
HOST_READ_METHODS = ("cpu", "numpy", "tolist")  # on the CPU these reach no operator
TENSOR_INDEXING = {"index", "_unsafe_index", "index_put", "_index_put_impl"}
INDEXED = {"index_select", "index_copy", "gather", "scatter"}  # each takes (tensor, dim, index, ...)
SELECTORS = {"where": 0, "masked_fill": 1, **dict.fromkeys(INDEXED, 2)}  # the argument that is a mask or an index


class AuditError(AssertionError):
    pass


@contextlib.contextmanager
def gaudi_audit():
    """Audits every call to an hpu indexer or to sparse attention made within, and no other code. Yields the `Audit`.

    Enter it inside `gaudi_stand_in`: without a card the back end writes FP8 through a view that Gaudi cannot compile.
    Indexers with `validate=True` are left alone, as they read the device on purpose.
    """
    audit = Audit()

    def watch(indexer, method, arguments):
        if getattr(indexer, "_validate", False):
            return contextlib.nullcontext()
        return audit.watching(
            host_tensors=arguments if (method, type(indexer)) == ("plan", Indexer) else (), any_shape=method == "scores"
        )

    with around_indexer_calls(watch):
        yield audit


class Audit(Watcher):
    def __init__(self):
        super().__init__()
        self.shapes = set()
        self._sealed = False
        self._any_shape = False
        self._generator = torch.Generator().manual_seed(0)

    def seal(self):
        """From now on, each operator must keep to the shapes it has been seen with. Call it after `warm_up`."""
        self._sealed = True

    @contextlib.contextmanager
    def watching(self, host_tensors=(), any_shape=False):
        on_host = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(host_tensors)}

        def guarded(name):
            method = getattr(torch.Tensor, name)

            def read(tensor, *args, **kwargs):
                if tensor.untyped_storage().data_ptr() not in on_host:
                    raise AuditError(f"host read: Tensor.{name}")
                return method(tensor, *args, **kwargs)

            return read

        self._any_shape = any_shape
        with mock.patch.multiple(torch.Tensor, **{name: guarded(name) for name in HOST_READ_METHODS}), self:
            yield

    def see(self, func, args, kwargs):
        name = func.overloadpacket.__name__.removesuffix("_")
        if func is torch.ops.aten.view.dtype:
            raise AuditError("undocumented operator: a view as another dtype leaves Gaudi's compiled graphs")
        if is_view(func):
            _check_dtypes(name, tensors_in(args), set(DTYPES.values()))
            return func(*args, **kwargs)
        _check_call(name, args, kwargs)
        result = self._scrambled_topk(*args, **kwargs) if name == "topk" else func(*args, **kwargs)
        operands = list(tensors_in([value for place, value in enumerate(args) if place != SELECTORS.get(name)]))
        creates = not operands or name == "_to_copy" or name.startswith("new_") or name.endswith("_like")
        _check_dtypes(name, [*operands, *tensors_in(result if creates else ())], DOCUMENTED[name])
        self._check_shapes(name, tensors_in(args, result))
        return result

    def _check_shapes(self, name, tensors):
        if self._any_shape:
            return
        shapes = (name, *((tuple(tensor.shape), tensor.dtype) for tensor in tensors))
        if self._sealed and shapes not in self.shapes:
            raise AuditError(f"shape outside the buckets: {shapes}")
        self.shapes.add(shapes)

    def _scrambled_topk(self, scores, k, dim=-1, largest=True, sorted=True):
        order = torch.randperm(scores.shape[dim], generator=self._generator)
        values, places = scores.index_select(dim, order).topk(k, dim, largest)
        return values, order[places]


def _check_call(name, args, kwargs):
    if name in HOST_READS:
        raise AuditError(f"host read: {name}")
    if name in TENSOR_INDEXING:
        raise AuditError(f"indexing by a tensor or a mask: {name}")
    if runs_eagerly(name, args):
        raise AuditError(f"an operator that hpu_backend runs eagerly, between recipes: {name}")
    if name not in DOCUMENTED:
        raise AuditError(f"undocumented operator: {name}")
    if name == "sort" and kwargs.get("stable"):
        raise AuditError("stable sort, which Gaudi hands to the CPU")
    if name == "topk" and args[1].bit_count() != 1:
        raise AuditError(f"topk depth {args[1]} is no power of two")
    if name == "sdpa_recomp_fwd" and args[8] == "fast":
        raise AuditError("FusedSDPA's fast softmax, which is wrong where a few keys dominate")
    if name in INDEXED and args[2].numel():
        low, high, size = int(args[2].min()), int(args[2].max()), args[0].shape[args[1]]
        if low < 0 or high >= size:
            raise AuditError(f"index out of range: {name} reaches from {low} to {high} of {size}")


def _check_dtypes(name, tensors, allowed):
    for tensor in tensors:
        if tensor.dtype not in allowed:
            raise AuditError(f"undocumented dtype: {name} on {tensor.dtype}")
