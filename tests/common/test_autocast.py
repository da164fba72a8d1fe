"""A caller's autocast and matmul settings change no stored key, score or index."""

import pytest
import torch

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.scripts.support.scene import Scene
from tests.support import backends
from tests.support.gaudi import steps

CONFIG = steps.small_config(max_model_len=256, max_num_seqs=1, max_num_batched_tokens=4)


def layer_of(indexer, pad_block):
    cache = steps.filled_cache(indexer)
    if not pad_block:  # storing then takes another path
        cache = indexer.wrap_cache(*cache.tensors)
    inputs = [tensor.to(indexer.device) for tensor in steps.activations(CONFIG, 4)]
    lengths = [
        tensor.to(indexer.device) for tensor in (*steps.device_lengths([4], [250]), steps.shuffled_table(CONFIG))
    ]

    def layer():
        plan = indexer.plan_from_device(*lengths, 4, 4, 256)
        return *steps.run_layer(indexer, plan, cache, *inputs), indexer.scores(plan, *inputs[1:], cache)

    return layer


@pytest.mark.parametrize("where", backends.ALL)
@pytest.mark.parametrize("pad_block", [True, False])
def test_results_keep_their_bits(where, pad_block):
    indexer = Indexer(CONFIG, **where)
    expected, layer = layer_of(indexer, pad_block)(), layer_of(indexer, pad_block)
    with torch.autocast(indexer.device.type):
        assert all(map(torch.equal, layer(), expected))


def test_results_keep_their_bits_in_a_callers_graph():
    indexer = Indexer(CONFIG, "cpu")
    expected, layer = layer_of(indexer, False)(), layer_of(indexer, False)
    with torch.autocast("cpu"):
        assert all(map(torch.equal, torch.compile(layer, backend="aot_eager", fullgraph=True)(), expected))


@pytest.mark.gpu
def test_a_callers_fp16_accumulation_changes_nothing(monkeypatch):
    scene = Scene(Indexer(IndexerConfig(topk=16, max_model_len=1024), "cuda", "hpu"), [300]).fill()
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    scene.check_step("host", [5])
