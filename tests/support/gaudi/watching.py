"""Shows a dispatch mode the operators that the hpu back end issues, and none of a test's own."""

import contextlib
import functools
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dsa_indexer import Indexer, SparseAttention

STEP_METHODS = ("plan", "plan_from_device", "plan_from_blocks", "store", "select", "scores", "to_slots")


class Watcher(TorchDispatchMode):
    """Subclasses define `see`, which gets each operator as a device would."""

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or Dynamo would decline to compile under the mode

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        # Inference mode skips the layer that breaks up composite operators.
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if func.namespace == "aten" and func.has_kernel_for_dispatch_key(composite):
            with self:
                return func._op_dk(composite, *args, **(kwargs or {}))
        return self.see(func, args, kwargs or {})

    def see(self, func, args, kwargs):
        raise NotImplementedError


def tensors_in(*values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(*value)


def is_view(func):
    return func.is_view or func is torch.ops.aten._unsafe_view.default


@contextlib.contextmanager
def around_indexer_calls(context):
    """Runs each step method of an hpu indexer, and sparse attention, within `context(owner, name, arguments)`."""

    def wrapped(method):
        @functools.wraps(method)
        def call(indexer, *args, **kwargs):
            if getattr(indexer, "backend", "hpu") != "hpu" or torch.compiler.is_compiling():
                return method(indexer, *args, **kwargs)
            with context(indexer, method.__name__, (*args, *kwargs.values())):
                return method(indexer, *args, **kwargs)

        return call

    with (
        mock.patch.multiple(Indexer, **{name: wrapped(getattr(Indexer, name)) for name in STEP_METHODS}),
        mock.patch.object(SparseAttention, "__call__", wrapped(SparseAttention.__call__)),
    ):
        yield
