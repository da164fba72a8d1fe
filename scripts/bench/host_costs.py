"""What a step costs the host: planning it, and tracing a layer into a caller's graph."""

import functools
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from dsa_indexer import Cache, Indexer, IndexerConfig, Plan
from dsa_indexer.scripts.support.verify import require

PLANNED_STEPS = {
    "256 decodes": [1] * 256,
    "256 short prefills": [32] * 256,
    "254 decodes and 2 prefills": [1] * 254 + [5000, 2900],
}
PLANNING_RUNS = 200
TRACED_STEPS = {"8192 x 128K": (1, 8192, 131072), "2048 x 32K": (1, 2048, 32768), "32 decodes x 32K": (32, 1, 32768)}
"""Requests, and each one's tokens and length."""


class Trace(NamedTuple):
    nodes: int  # after AOTAutograd, as Gaudi's compiler gets them
    seconds: float


def planning(make_indexer: Callable[[IndexerConfig], Indexer]) -> Iterator[dict[str, Any]]:
    """The median time of `plan`, for requests of 5,000 to 32,768 tokens."""
    indexer = make_indexer(IndexerConfig(max_num_seqs=256))
    seq_lens = np.random.default_rng(0).integers(5000, 32768, 256).tolist()
    table_device = indexer.device if indexer.device.type == "cuda" else "cpu"  # where each device's servers hold it
    table = torch.arange(256 * 1024, dtype=torch.int32, device=table_device).view(256, 1024)
    for name, query_lens in PLANNED_STEPS.items():
        plan = functools.partial(indexer.plan, query_lens, seq_lens, table)
        visible = np.concatenate([np.arange(n - rows, n) + 1 for rows, n in zip(query_lens, seq_lens, strict=True)])
        require(np.array_equal(plan().visible[: len(visible)].cpu().numpy(), visible), f"the plan of {name} is wrong")
        seconds = float(np.median(timeit.repeat(plan, number=1, repeat=PLANNING_RUNS)))
        yield {"step": name, "microseconds": round(1e6 * seconds)}


def tracing(make_indexer: Callable[[IndexerConfig], Indexer]) -> Iterator[dict[str, Any]]:
    indexer = make_indexer(IndexerConfig())
    for name, step in TRACED_STEPS.items():
        nodes, seconds = trace_layer(indexer, *step)
        yield {"step": name, "nodes": nodes, "seconds": round(seconds, 1)}


def trace_layer(indexer: Indexer, requests: int, rows: int, length: int) -> Trace:
    """Traces `store`, `select` and `to_slots` on fake tensors, and runs nothing. Decodes come as a block list."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    config, tokens = indexer.config, requests * rows
    ints = functools.partial(torch.zeros, dtype=torch.int32, device=indexer.device)
    blocks = length // config.block_size
    if rows == 1:
        plan = indexer.plan_from_blocks(*(ints(size) for size in (*[requests * blocks] * 3, requests)))
    else:
        plan = indexer.plan_from_device(
            ints(requests + 1), ints(requests), ints(requests, blocks), tokens, rows, length
        )
    nodes = []

    def count(graph: torch.fx.GraphModule, example_inputs: Any) -> Any:
        nodes.append(len(graph.graph.nodes))
        return make_boxed_func(graph.forward)

    def backend(graph: torch.fx.GraphModule, example_inputs: Any) -> Any:
        aot_autograd(fw_compiler=count, keep_inference_input_mutations=True)(graph, example_inputs)
        return lambda *inputs: (None,)

    def layer(plan: Plan, cache: Cache, q: torch.Tensor) -> torch.Tensor:
        indexer.store(plan, q[:, 0], cache)
        return indexer.to_slots(plan, indexer.select(plan, q, q[..., 0], cache))

    q = torch.empty((tokens, config.num_heads, config.head_dim), dtype=torch.bfloat16, device=indexer.device)
    torch._dynamo.reset()
    start = time.process_time()
    torch.compile(layer, backend=backend, fullgraph=True, dynamic=False)(plan, indexer.new_cache(1), q)
    return Trace(sum(nodes), time.process_time() - start)


SUITES = {"planning": planning, "tracing": tracing}
