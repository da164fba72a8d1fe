"""Times a single call on whatever device an indexer runs."""

import statistics
import time
from collections.abc import Callable

import torch

from dsa_indexer import Indexer

MOST_REPEATS, LEAST_REPEATS, ENOUGH_SECONDS = 25, 3, 0.25
FLUSH_BYTES = 256 << 20  # several times any GPU's L2


def method(indexer: Indexer) -> str:
    if indexer.device.type == "cuda":
        return "median CUDA-graph replay, the L2 flushed before each"
    return "median wall time of a synchronised call"


def median_seconds(indexer: Indexer, call: Callable[[], object]) -> float:
    call()
    once = _graph_timer(indexer.device, call) if indexer.device.type == "cuda" else _wall_timer(indexer, call)
    times: list[float] = []
    while len(times) < LEAST_REPEATS or (len(times) < MOST_REPEATS and sum(times) < ENOUGH_SECONDS):
        times.append(once())
    if indexer.device.type == "cuda":
        time.sleep(min(sum(times), ENOUGH_SECONDS))  # or the power limit would slow whatever is timed next
    return statistics.median(times)


def _wall_timer(indexer: Indexer, call: Callable[[], object]) -> Callable[[], float]:
    def once() -> float:
        indexer.runtime.platform.synchronize()
        start = time.perf_counter()
        call()
        indexer.runtime.platform.synchronize()
        return time.perf_counter() - start

    return once


def _graph_timer(device: torch.device, call: Callable[[], object]) -> Callable[[], float]:
    graph = capture(device, call)
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=device)

    def once() -> float:
        with torch.cuda.device(device):
            start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            flush.zero_()
            start.record()
            graph.replay()
            stop.record()
            stop.synchronize()
        return start.elapsed_time(stop) / 1e3

    return once


def capture(device: torch.device, call: Callable[[], object]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        call()
    return graph
