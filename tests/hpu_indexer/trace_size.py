"""What one DeepSeek V3.2 layer adds to a caller's graph. In tests/, `python -m gaudi.trace_size` prints a table."""

import time
from typing import NamedTuple

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from dsa_indexer import Indexer, IndexerConfig
from tests.support.gaudi import steps
from tests.support.gaudi.stand_in import gaudi_stand_in

CONFIG = IndexerConfig(num_heads=64, head_dim=128, topk=2048, max_scratch_mb=512)
IDLE = [0] * 31
BUCKETS = {
    "8192 x 128K": ("device", [8192, *IDLE], [131072, *IDLE]),
    "8192 x 128K, one request": ("device", [8192], [131072]),
    "2048 x 32K": ("device", [2048, *IDLE], [32768, *IDLE]),
    "128 x 32K, one request": ("device", [128], [32768]),
    "decode": ("blocks", [1] * 32, [32768] * 32),
}


class Trace(NamedTuple):
    dynamo_nodes: int
    dynamo_seconds: float
    aten_nodes: int  # after AOTAutograd, as hpu_backend's compiler gets them
    total_seconds: float


def trace(bucket):
    """Traces `store`, `select` and `to_slots` on fake tensors, and runs nothing."""
    figures = []

    def measured(graph, example_inputs):
        figures.extend((len(graph.graph.nodes), time.process_time() - start))
        return make_boxed_func(graph.forward)

    def backend(graph, example_inputs):
        measured(graph, example_inputs)
        aot_autograd(fw_compiler=measured, keep_inference_input_mutations=True)(graph, example_inputs)
        return lambda *inputs: (None, None)

    with gaudi_stand_in(mode="compile"):
        indexer = Indexer(CONFIG)
        plan = steps.make_plan(indexer, *BUCKETS[bucket], steps.shuffled_table(CONFIG))
        inputs = indexer.new_cache(1), *steps.activations(CONFIG, plan.padded_tokens)
        torch._dynamo.reset()
        start = time.process_time()
        torch.compile(steps.run_layer, backend=backend, fullgraph=True, dynamic=False)(indexer, plan, *inputs)
    return Trace(*figures)


if __name__ == "__main__":
    for name in reversed(BUCKETS):
        print(f"{name}: {trace(name)}", flush=True)
