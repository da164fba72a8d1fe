"""The vllm-gaudi adapter's operator, on its runner's metadata: an indexed layer, then one that shares its indices."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from dsa_indexer.integrations.serving import trial
from dsa_indexer.integrations.serving.caches import LayerCaches
from dsa_indexer.integrations.serving.operands import Bucket
from dsa_indexer.integrations.vllm.gaudi.step import SparseStep
from tests.support.gaudi import runner_metadata, steps
from tests.support.gaudi.stand_in import gaudi_stand_in
from tests.support.layers import BUCKETS, make_layer, require_right


class Model:
    def __init__(self, compile=False):
        self.layer = make_layer(compile=compile)
        self.step, self.caches = SparseStep(self.layer), trial.new_caches(self.layer, Bucket(1, 0, 40))

    def forward(self, metadata, operands, q, latent, projections, shared):
        self.step.offer(*operands)
        layers = (self.caches, True), (shared, False)
        return [self.step.attend(q, latent, projections, caches, metadata, first) for caches, first in layers]

    def arguments(self, bucket, seed=0):
        made_up = trial.Trial(self.layer, bucket, self.caches, seed)
        inputs = made_up.inputs()
        q, latent, latents, *projections = inputs.attention
        metadata = runner_metadata.of_step(inputs.step, self.layer.indexer.config.block_size)
        return made_up, (
            metadata,
            inputs.index[:3],
            steps.strided(q),
            latent,
            projections,
            LayerCaches(latents.clone()),
        )

    def check(self, forward, bucket, seed=0):
        made_up, arguments = self.arguments(bucket, seed)
        require_right(made_up, forward(*arguments))


def test_steps_of_every_route_follow_one_another():
    with gaudi_stand_in():
        model = Model()
        for seed, bucket in enumerate([*BUCKETS] * 2):
            model.check(model.forward, bucket, seed)
    assert model.step.buckets == dict.fromkeys(BUCKETS, False)


@pytest.mark.slow
def test_a_callers_compile_stays_symbolic_across_routes():
    torch._dynamo.reset()
    buckets = Bucket(5, 20, 3), Bucket(2, 72, 9), Bucket(5, 0, 7), Bucket(4, 0, 23)
    with gaudi_stand_in(mode="compile") as card, torch.inference_mode():
        model, counter = Model(compile=True), CompileCounterWithBackend("hpu_backend")
        forward = torch.compile(model.forward, backend=counter, fullgraph=True, dynamic=True)
        for bucket in buckets:
            model.check(forward, bucket)
        warmed = card.backend_compilations
        for bucket in buckets:
            model.check(forward, bucket, seed=1)
    assert card.backend_compilations == warmed
    assert counter.frame_count == 2  # prefill and decode
    assert [sum("run_opaque" in str(node.target) for node in graph.graph.nodes) for graph in counter.graphs] == [2, 2]


def test_a_layer_out_of_turn_is_an_error():
    with gaudi_stand_in():
        model = Model()
        _, (metadata, _, *operands, shared) = model.arguments(Bucket(1, 0, 1))
        with pytest.raises(RuntimeError, match="without having run its indexer"):
            model.step.attend(*operands, model.caches, metadata, True)
        with pytest.raises(RuntimeError, match="before the model's first"):
            model.step.attend(*operands, shared, metadata, False)
        with pytest.raises(RuntimeError, match="blocks of 32 tokens, not 16"):
            model.step.attend(*operands, shared, metadata._replace(block_size=32), False)
