"""Runs programs as they are, under torch.compile or as HPU graphs: one graph for each program and shape."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from dsa_indexer.hpu import gaudi
from dsa_indexer.planning.plan import Plan
from dsa_indexer.platforms import Platform

Tensors = tuple[torch.Tensor, ...]
Program = Callable[..., Any]  # takes and gives tensors, tuples of them, plans or None

GRAPH_INPUT_SHARE = 32  # an HPU graph's inputs may be one part in this many of the budget

_gpu_options: dict[Program, dict[str, Any]] = {}


def sums_heads_unrolled(program: Program) -> Program:
    """On a GPU, Inductor then sums up to 64 heads in two thirds of the time. In a decode it would repeat the sums."""
    _gpu_options[program] = {"unroll_reductions_threshold": 65}
    return program


class Runner:
    """Starts no graph of its own, so it also serves inside a caller's."""

    description = "eager PyTorch"

    def run(self, program: Program, *tensors: Any, **constants: Any) -> Any:
        return program(*tensors, **constants)

    def flush(self) -> None:
        """Ends the graph that lazy mode is collecting."""

    def lend(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor that outlives the call, in a form that is safe as a program's input."""
        return tensor


class LazyRunner(Runner):
    description = "lazy mode"

    def __init__(self, platform: Platform) -> None:
        self._platform = platform

    def run(self, program: Program, *tensors: Any, **constants: Any) -> Any:
        # Left to accumulate, a step's tiles would form a graph of their own, new to the compiler.
        self.flush()
        results = program(*tensors, **constants)
        self.flush()
        return results

    def flush(self) -> None:
        self._platform.flush()


class CompilingRunner(Runner):
    def __init__(self, compiler: str, on_gpu: bool = False) -> None:
        self.description = f"torch.compile with {compiler}"
        self._compile = functools.partial(torch.compile, backend=compiler, fullgraph=True, dynamic=False)
        self._options = _gpu_options if on_gpu else {}
        self._graphs: dict[Any, Program] = {}

    def run(self, program: Program, *tensors: Any, **constants: Any) -> Any:
        key = _signature(program, tensors, constants)
        if key not in self._graphs:
            self._graphs[key] = self._compile(_with_own_code(program, constants), options=self._options.get(program))
        # Dynamo keys graphs by this switch, and turns it off around a caller's graph that has tensor subclasses.
        with torch._C._EnableTorchFunction():
            return self._graphs[key](*tensors)


class HpuGraphRunner(LazyRunner):
    """The bridge captures again when an input is another kind of view, so each must be made the same way every time."""

    description = "lazy mode with HPU graphs"

    def __init__(self, platform: Platform, max_input_bytes: int) -> None:
        super().__init__(platform)
        self._max_input_bytes = max_input_bytes
        self._graphs: dict[Any, Program] = {}

    def run(self, program: Program, *tensors: Any, **constants: Any) -> Any:
        if not self._captures(*tensors):
            return super().run(program, *tensors, **constants)
        key = _signature(program, tensors, constants)
        self.flush()
        if key not in self._graphs:
            self._graphs[key] = gaudi.as_hpu_graph(functools.partial(program, **constants))
        # A replay overwrites the last one's outputs, which may be its own inputs.
        results = tuple(result.clone() for result in self._graphs[key](*tensors))
        self.flush()
        return results

    def lend(self, tensor: torch.Tensor) -> torch.Tensor:
        # A replay may copy its inputs into those of the capture.
        return tensor.clone() if self._captures(tensor) else tensor

    def _captures(self, *inputs: torch.Tensor) -> bool:
        """A graph keeps its last inputs for good. Large ones also mean long work, where a replay saves least."""
        return sum(tensor.numel() * tensor.element_size() for tensor in inputs) <= self._max_input_bytes


def choose_runner(platform: Platform, compile: bool | None, graph_budget: int | None) -> Runner:
    """Without a `graph_budget` it captures no HPU graph, and so can run within a caller's capture."""
    if not platform.on_gaudi:
        return CompilingRunner("inductor", platform.device.type == "cuda") if compile else Runner()
    if platform.lazy:
        if compile is False or graph_budget is None:
            return LazyRunner(platform)
        return HpuGraphRunner(platform, graph_budget // GRAPH_INPUT_SHARE)
    return Runner() if compile is False else CompilingRunner(gaudi.COMPILE_BACKEND)


def _signature(program: Program, tensors: tuple[Any, ...], constants: dict[str, Any]) -> tuple[Any, ...]:
    return program, *constants.items(), _shapes(tensors)


def _shapes(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    if isinstance(value, Plan):
        return _shapes((value.visible, value.block_table, value.schedule.tensors))
    return value and tuple(map(_shapes, value))


def _with_own_code(program: Program, constants: dict[str, Any]) -> Program:
    """Dynamo limits the graphs of one code object, and searches them all on each call; so each graph gets its own."""

    def entry(*tensors: Any) -> Any:
        return program(*tensors, **constants)

    entry.__code__ = entry.__code__.replace(co_name=program.__name__)
    return entry
