"""A small whole layer, and its steps."""

import torch

from dsa_indexer import Indexer
from dsa_indexer.hpu.opaque import program_modes
from dsa_indexer.integrations.serving import trial
from dsa_indexer.integrations.serving.layer import SparseLayer
from dsa_indexer.integrations.serving.operands import Bucket
from dsa_indexer.latent_format import LayerShape
from tests.support.gaudi import steps

SHAPE = LayerShape(3, 8, 8, 16, 12, 0.25, torch.float32)
CROSSOVER = 100
BUCKETS = {
    Bucket(2, 24, 0): "dense",
    Bucket(3, 40, 3): "masked",
    Bucket(1, 72, 9): "gathered",
    Bucket(2, 0, 2): "dense",
    Bucket(4, 0, 7): "masked",
    Bucket(4, 0, 23): "gathered",
}


def make_layer(
    ranks=None, shape=SHAPE, crossover=CROSSOVER, compile=False, min_saved_pairs=0, cache_dtype=None, **fields
):
    indexer = Indexer(steps.small_config(**{"topk": 32, "max_model_len": 512, **fields}), "cpu", compile=compile)
    return SparseLayer(indexer, shape, crossover, ranks, min_saved_pairs, cache_dtype)


def run(layer, inputs, route=None):
    """A layer that selects, and one that shares its indices."""
    with program_modes(layer.indexer.device):
        planned = layer.plan(inputs.step, route)
        return planned.attend(inputs.attention, inputs.index), planned.attend(inputs.attention, None)


def require_right(made_up, outs, tolerance=1e-5):
    tokens = made_up.tokens()
    for out in outs:
        assert made_up.error(out, tokens) < tolerance
        assert not out.index_fill(0, torch.tensor(tokens), 0).any()


def serve(layer, bucket, route=None, seed=0, tolerance=1e-5):
    """Checks every row of a step. Whatever pads it is NaN."""
    made_up = trial.Trial(layer, bucket, trial.new_caches(layer, bucket), seed)
    inputs = made_up.inputs()
    padding = torch.ones(bucket.tokens, dtype=torch.bool).index_fill(0, torch.tensor(made_up.tokens()), False)
    for tensor in (*inputs.attention[:2], *inputs.index[:3]):
        tensor[padding] = torch.nan
    require_right(made_up, run(layer, inputs, route), tolerance)
