"""Times layers as a server runs them: one after another, for long enough that a GPU is at its power limit."""

import math
import statistics
from collections.abc import Callable, Sequence

import torch

from dsa_indexer import Indexer
from dsa_indexer.scripts.support import timing

TURNS, TURN_SECONDS = 3, 0.15

Layers = Sequence[Callable[[], object]]
"""Each layer should read memory of its own, so that it finds nothing in the L2 that a server would not."""


def method(indexer: Indexer) -> str:
    if indexer.device.type == "cuda":
        return "layer after layer in a CUDA graph, at the power limit, contenders taking turns"
    return timing.method(indexer)


def layer_seconds(indexer: Indexer, contenders: Sequence[Layers], turns: int = TURNS) -> list[float]:
    """Each contender's time for one layer. Other devices than GPUs time their first layer alone."""
    if indexer.device.type != "cuda":
        return [timing.median_seconds(indexer, layers[0]) for layers in contenders]
    with torch.cuda.device(indexer.device):
        between = torch.zeros(1, device=indexer.device)
        graphs = [_capture(indexer.device, layers, between) for layers in contenders]
        counts = [_replays_in_a_turn(graph) for graph in graphs]
        times: list[list[float]] = [[] for _ in graphs]
        for _ in range(turns):
            for own, graph, count in zip(times, graphs, counts, strict=True):
                _replay_seconds(graph, count)  # the clock settles at what this contender's power allows
                own.append(_replay_seconds(graph, count))
    return [statistics.median(own) / len(layers) for own, layers in zip(times, contenders, strict=True)]


def _capture(device: torch.device, layers: Layers, between: torch.Tensor) -> torch.cuda.CUDAGraph:
    def model() -> None:
        for layer in layers:
            layer()
            between.add_(1)  # in place of the model's other kernels, which keep layers from overlapping

    model()  # nothing may compile or load during a capture
    return timing.capture(device, model)


def _replays_in_a_turn(graph: torch.cuda.CUDAGraph) -> int:
    _replay_seconds(graph, 1)  # the first replay also uploads the graph
    return math.ceil(TURN_SECONDS / _replay_seconds(graph, 1))


def _replay_seconds(graph: torch.cuda.CUDAGraph, count: int) -> float:
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(count):
        graph.replay()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3 / count
