"""The CUDA adapter on metadata recorded from vLLM's builder. It needs no vLLM; on a GPU, graphs are really captured."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dsa_indexer import Indexer
from dsa_indexer.integrations.vllm.adapter import Adapter
from dsa_indexer.integrations.vllm.step import Step
from tests.integrations.vllm.recorded import REQUESTS, SCENARIOS, Layer, common_fields, load
from tests.support import backends

pytestmark = pytest.mark.parametrize("where", [backends.INTERPRETER, backends.CUDA])

RECORDS = load()
GRAPHS = [name for name, scenario in SCENARIOS.items() if scenario.graph_tokens]
REWRITTEN = ("query_start_loc", "seq_lens", "block_table_tensor", "slot_mapping")


def forward(adapter, step, layers, inputs):
    plans = {}
    for layer, (q, k, weights) in zip(layers, inputs, strict=True):
        adapter.store(step, plans, k, layer.pages)
        adapter.select(step, plans, q, weights, layer.pages, layer.buffer)
    assert len(plans) == (2 if step.share else 1)


def step_of(common, scenario, record):
    step = Step.of(common, speculating=scenario.drafts > 0)
    return step.shared_out(record["share"][0], np.array(record["share"][1])) if "share" in record else step


def capture(adapter, run):
    """On a CPU, a replay is a call that believes it is captured."""
    adapter._capturing = lambda: True
    if adapter.indexer.device.type == "cpu":
        return run
    run()  # compiles what the graph launches, in less time than a whole warmup
    del adapter._capturing
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


@pytest.mark.parametrize("name", GRAPHS)
@torch.inference_mode()
def test_a_full_graph_replays_other_steps(where, name):
    scenario = SCENARIOS[name]
    adapter, tokens = Adapter(Indexer(scenario.config, **where)), scenario.graph_tokens
    device, each = adapter.indexer.device, tokens // REQUESTS
    # vLLM captures on requests that have no context and store nothing.
    dummy = {"query_start_loc": list(range(0, tokens + 1, each)), "slot_mapping": [-1] * tokens}
    buffers = common_fields({**dummy, "seq_lens": [each] * REQUESTS, "seq_lens_upper_bound": [each] * REQUESTS}, device)
    buffers["block_table_tensor"].zero_()
    step = Step.of(SimpleNamespace(**buffers), speculating=scenario.drafts > 0)
    layers = [Layer(adapter.indexer, seed) for seed in range(2)]
    inputs = [layer.inputs(tokens) for layer in layers]
    replay = capture(adapter, lambda: forward(adapter, step, layers, inputs))
    for record in RECORDS[name]:
        fields = common_fields(record)
        for field in REWRITTEN:
            buffers[field].copy_(fields[field])
        replay()
        for layer, tensors in zip(layers, inputs, strict=True):
            layer.check(record, *tensors)


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name not in GRAPHS])
@torch.inference_mode()
def test_a_step_between_piecewise_graphs_never_waits_for_the_device(where, name):
    scenario = SCENARIOS[name]
    adapter = Adapter(Indexer(scenario.config, **where))
    device, layer = adapter.indexer.device, Layer(adapter.indexer, 0)
    for record in RECORDS[name]:
        common = SimpleNamespace(**common_fields(record, device))
        inputs = layer.inputs(common.num_actual_tokens + 3)  # padded to the graphs around it
        forward(adapter, step_of(common, scenario, record), [layer], [inputs])
        if device.type == "cuda":  # again, now that it is warm
            torch.cuda.set_sync_debug_mode("error")
            try:
                forward(adapter, step_of(common, scenario, record), [layer], [inputs])
            finally:
                torch.cuda.set_sync_debug_mode("default")
        layer.check(record, *inputs)


def test_a_cache_that_vllm_drops_is_freed(where):
    adapter = Adapter(Indexer(SCENARIOS["mixed"].config, **where))
    layer = Layer(adapter.indexer, 0)
    step = Step.of(SimpleNamespace(**common_fields(RECORDS["mixed"][1], adapter.indexer.device)), speculating=False)
    adapter.store(step, {}, layer.inputs(step.num_tokens)[1], layer.pages)
    storage = weakref.ref(layer.memory.untyped_storage())
    assert storage() is not None
    del layer
    gc.collect()
    assert storage() is None
