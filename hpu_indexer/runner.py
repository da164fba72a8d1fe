"""Runs programs as they are, under torch.compile or as HPU graphs: one graph for each program and shape."""

import functools
from typing import Any

import torch

from dsa_indexer.hpu import gaudi
from dsa_indexer.hpu.programs import Program, Tensors


class Runner:
    """Starts no graph of its own, so it also serves inside a caller's."""

    description = "eager PyTorch"

    def run(self, program: Program, *tensors: torch.Tensor, **constants: Any) -> Tensors:
        return program(*tensors, **constants)

    def flush(self) -> None:
        """Ends the graph that lazy mode is collecting."""


class LazyRunner(Runner):
    description = "lazy mode"

    def run(self, program: Program, *tensors: torch.Tensor, **constants: Any) -> Tensors:
        # Left to accumulate, a step's tiles would form a graph of their own, new to the compiler.
        self.flush()
        results = program(*tensors, **constants)
        self.flush()
        return results

    def flush(self) -> None:
        gaudi.mark_step()


class CompilingRunner(Runner):
    def __init__(self, compiler: str) -> None:
        self.description = f"torch.compile with {compiler}"
        self._compiler = compiler
        self._graphs: dict[Any, Program] = {}

    def run(self, program: Program, *tensors: torch.Tensor, **constants: Any) -> Tensors:
        key = _signature(program, tensors, constants)
        if key not in self._graphs:
            entry = _with_own_code(program, constants)
            self._graphs[key] = torch.compile(entry, backend=self._compiler, fullgraph=True, dynamic=False)
        return self._graphs[key](*tensors)


class HpuGraphRunner(LazyRunner):
    description = "lazy mode with HPU graphs"

    def __init__(self) -> None:
        self._graphs: dict[Any, Program] = {}

    def run(self, program: Program, *tensors: torch.Tensor, **constants: Any) -> Tensors:
        key = _signature(program, tensors, constants)
        self.flush()
        if key not in self._graphs:
            self._graphs[key] = gaudi.as_hpu_graph(functools.partial(program, **constants))
            # Replays may copy their inputs into those of the capture, which must not be a plan's tensors.
            tensors = tuple(tensor.clone() for tensor in tensors)
            self.flush()
        # A replay overwrites the last one's outputs, which may be its own inputs.
        results = tuple(result.clone() for result in self._graphs[key](*tensors))
        self.flush()
        return results


def choose_runner(device: torch.device, compile: bool | None) -> Runner:
    if not gaudi.drives(device):
        return CompilingRunner("inductor") if compile else Runner()
    if gaudi.is_lazy():
        return LazyRunner() if compile is False else HpuGraphRunner()
    return Runner() if compile is False else CompilingRunner(gaudi.COMPILE_BACKEND)


def _signature(program: Program, tensors: Tensors, constants: dict[str, Any]) -> tuple[Any, ...]:
    return program, *constants.items(), *((tensor.shape, tensor.dtype) for tensor in tensors)


def _with_own_code(program: Program, constants: dict[str, Any]) -> Program:
    """Dynamo limits the graphs of one code object, and searches them all on each call; so each graph gets its own."""

    def entry(*tensors: torch.Tensor) -> Tensors:
        return program(*tensors, **constants)

    entry.__code__ = entry.__code__.replace(co_name=program.__name__)
    return entry
