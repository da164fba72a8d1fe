"""What the stand-in knows of a card: the graphs it has compiled and captured, and its memory."""

import itertools

import torch
from torch.utils._python_dispatch import _disable_current_modes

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
        self.kept_bytes = 0  # the inputs and outputs of HPU graphs
        self._pending = []
        self._profile = None

    @property
    def compilations(self):
        return len(self.recipes) + self.backend_compilations

    def see(self, func, args, kwargs):
        result = func(*args, **kwargs)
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

        def capture_or_replay(*inputs):
            key = tuple((x.shape, _ancestry(x)) if isinstance(x, torch.Tensor) else x for x in inputs)
            self.launch()
            if key in graphs:
                self.replays += 1
                captured_inputs, outputs = graphs[key]
                _overwrite(captured_inputs, inputs)
                _overwrite(outputs, forward(*captured_inputs))
            else:
                self.captures += 1
                graphs[key] = inputs, forward(*inputs)
                self.kept_bytes += sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(graphs[key]))
            self.launch()
            return graphs[key][1]

        module.forward = capture_or_replay
        return module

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


def _describe(value):
    if isinstance(value, torch.Tensor):
        strides = None if value.is_contiguous() else value.stride()
        return value.shape, value.dtype, strides, value.storage_offset()
    if isinstance(value, (list, tuple)):
        return tuple(map(_describe, value))
    return repr(value)  # NaN must equal itself


def _overwrite(targets, sources):
    with _disable_current_modes():
        for target, source in zip(tensors_in(targets), tensors_in(sources), strict=True):
            target.copy_(source)
