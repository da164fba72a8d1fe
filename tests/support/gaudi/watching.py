"""Shows a dispatch mode the operators that the hpu back end issues, and none of a test's own."""

import contextlib
import functools
import inspect
import threading
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dsa_indexer import Indexer, SparseAttention
from dsa_indexer.integrations.serving import decode, prefill
from dsa_indexer.integrations.serving.layer import SparseLayer

HOSTS = ("vllm", "vllm_gaudi")
STEP_METHODS = ("plan", "plan_from_device", "plan_from_blocks", "store", "select", "scores", "to_slots")
ROUTES = (prefill.DensePrefill, prefill.MaskedPrefill, prefill.GatheredPrefill, decode.DecodeRoute)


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
        elif isinstance(value, dict):
            yield from tensors_in(*value.values())


def written_by(func, args, kwargs):
    if func.namespace == "c10d":  # their schemas do not say so
        yield from tensors_in(args[0])
    elif func._schema.is_mutable:
        for place, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                yield from tensors_in(args[place] if place < len(args) else kwargs.get(argument.name))


def issuer():
    """Which of this package and its hosts is nearest on the stack."""
    frame = inspect.currentframe()
    while frame := frame.f_back:
        if (package := frame.f_globals.get("__name__", "").partition(".")[0]) in ("dsa_indexer", *HOSTS):
            return package
    return None


def is_view(func):
    return func.is_view or func is torch.ops.aten._unsafe_view.default


@contextlib.contextmanager
def around_indexer_calls(context):
    """Runs each step method of an hpu indexer, attention or layer within `context(owner, name, arguments)`."""
    thread = threading.local()

    def wrapped(method):
        @functools.wraps(method)
        def call(owner, *args, **kwargs):
            if torch.compiler.is_compiling() or getattr(owner, "backend", "hpu") != "hpu" or vars(thread):
                return method(owner, *args, **kwargs)
            with mock.patch.dict(vars(thread), inside=True), context(owner, method.__name__, (*args, *kwargs.values())):
                return method(owner, *args, **kwargs)

        return call

    methods = [(Indexer, name) for name in STEP_METHODS] + [(route, "attend") for route in ROUTES]
    with contextlib.ExitStack() as patches:
        for owner, name in (*methods, (SparseAttention, "__call__"), (SparseLayer, "plan")):
            patches.enter_context(mock.patch.object(owner, name, wrapped(getattr(owner, name))))
        yield
