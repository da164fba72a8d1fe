"""What the stand-in knows of a card: the graphs it has compiled and captured, and its memory."""

import contextlib
import functools
import itertools
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.support.gaudi.compile_only import CompileOnly
from tests.support.gaudi.graphs import CaptureError, Graph, storage_of
from tests.support.gaudi.watching import Watcher, is_view, tensors_in

RESIDENT_BYTES = 3 << 30  # as if a model were loaded


class Card(Watcher):
    """Lazy mode compiles each distinct run of operators between two `mark_step`s; eager mode, each operator.

    Shapes, strides, dtypes and constants all tell graphs apart.
    """

    def __init__(self, lazy):
        super().__init__()
        self.lazy = lazy
        self.recipes = set()
        self.backend_compilations = 0
        self.mark_steps = 0
        self.captures = 0
        self.replays = 0
        self.cuts = 0  # between recipes
        self.pinned_bytes = 0  # made in captures, then updated in place or filled by a collective
        self.kept_bytes = 0  # those, and the graphs' inputs and outputs
        self.freed = set()  # storages that a capture made, and that something other than its graph still refers to
        self.capturing = False
        self._replaying = False
        self._pending = []
        self._profile = None

    @property
    def compilations(self):
        return len(self.recipes) + self.backend_compilations

    def see(self, func, args, kwargs):
        result = func(*args, **kwargs)
        if self._replaying:
            return result
        self.refuse_freed(args)
        if is_view(func):
            # The bridge knows a view by its ancestry, which PyTorch does not keep in inference mode.
            for view in tensors_in(result):
                view.ancestry = (*_ancestry(args[0]), (view.shape, view.stride(), view.storage_offset()))
        elif func.namespace != "prim" and func is not torch.ops.aten.empty.memory_format:
            self._pending.append((func, _describe(args), _describe(list(kwargs.items()))))
            if not self.lazy:
                self.launch()
        return result

    def launch(self):
        self.cuts += 1
        if self._pending:
            self.recipes.add(tuple(self._pending))
            self._pending.clear()

    def mark_step(self, device_str="", sync=False):
        if torch.compiler.is_compiling():  # the bridge's does nothing there; a count would make each call retrace
            return
        self.mark_steps += 1
        self.launch()

    def stats(self):
        return [("TotalNumber", self.compilations), ("TotalTime", 0), ("AvgTime", 0)]

    def wrap_in_hpu_graph(self, module, asynchronous=False, disable_tensor_cache=False, dry_run=False, max_graphs=None):
        """As in the bridge, a graph is found by its inputs' shapes and ancestry and by scalars, but not by dtypes.

        The bridge rebinds some inputs and copies the others into those of the capture. Here all are copied.
        """
        graphs, forward = {}, module.forward

        @functools.wraps(forward)
        def capture_or_replay(*args, bypass_hpu_graphs=False, warmup_mode=False, **kwargs):
            if bypass_hpu_graphs:
                return forward(*args, **kwargs)
            if self.capturing:
                raise CaptureError("an HPU graph can be neither captured nor replayed within a capture")
            key = _key((args, kwargs))
            self.launch()
            if key not in graphs:
                graphs[key] = (args, kwargs), *self._capture(forward, args, kwargs)
            elif not warmup_mode:
                _overwrite(graphs[key][0], (args, kwargs))
                self._replay(graphs[key][1])
            return graphs[key][2]

        module.forward = capture_or_replay
        return module

    def _capture(self, forward, args, kwargs):
        self.captures += 1
        with mock.patch.object(self, "capturing", True), Graph(self) as graph:
            outputs = forward(*args, **kwargs)
        self.launch()
        graph.finish(outputs)
        self.pinned_bytes += graph.pinned_bytes
        self.kept_bytes += graph.pinned_bytes + sum(tensor.nbytes for tensor in tensors_in(args, kwargs, outputs))
        return graph, outputs

    def _replay(self, graph):
        self.replays += 1
        with mock.patch.object(self, "_replaying", True):
            graph.replay()

    def refuse_freed(self, args):
        if self.freed and any(storage_of(tensor) in self.freed for tensor in tensors_in(args)):
            raise CaptureError("a tensor that was made during a capture is used after it, but the graph has freed it")

    @contextlib.contextmanager
    def compile_only(self):
        with CompileOnly() as mode:
            yield
        mode.undo()

    def env_setting(self, name, value):
        return self.compile_only() if name == "PT_COMPILE_ONLY_MODE" and value else contextlib.nullcontext()

    def reset_peak_memory_stats(self, device=None):
        self._profile = torch.autograd.profiler.profile(profile_memory=True).__enter__()

    def memory_allocated(self, device=None):
        return RESIDENT_BYTES

    def max_memory_allocated(self, device=None):
        self._profile.__exit__(None, None, None)
        events = sorted(self._profile.kineto_results.events(), key=lambda event: event.start_ns())
        changes = (event.nbytes() for event in events if event.name() == "[memory]")
        return max(itertools.accumulate(changes, initial=RESIDENT_BYTES))


def _ancestry(tensor):
    return getattr(tensor, "ancestry", ())


def _key(value):
    if isinstance(value, torch.Tensor):
        return value.shape, _ancestry(value)
    if isinstance(value, dict):
        return _key(tuple(value.items()))
    return tuple(map(_key, value)) if isinstance(value, (list, tuple)) else value


def _describe(value):
    if isinstance(value, torch.Tensor):
        strides = None if value.is_contiguous() else value.stride()
        return value.shape, value.dtype, strides, value.storage_offset()
    if isinstance(value, (list, tuple)):
        return tuple(map(_describe, value))
    if isinstance(value, torch.ScriptObject):  # a collective's group, boxed anew for each call
        return None
    return repr(value)  # NaN must equal itself


def _overwrite(targets, sources):
    with _disable_current_modes():
        for target, source in zip(tensors_in(targets), tensors_in(sources), strict=True):
            if target is not source:
                target.copy_(source)
