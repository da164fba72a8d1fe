"""A whole layer as vllm-gaudi runs it. Under torchrun, these cases divide it among the cards."""

from types import SimpleNamespace

import torch

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.hpu import gaudi
from dsa_indexer.integrations.serving import self_test, trial
from dsa_indexer.integrations.serving.caches import LayerCaches
from dsa_indexer.integrations.serving.layer import SparseLayer
from dsa_indexer.integrations.serving.operands import Bucket
from dsa_indexer.integrations.serving.route import DENSE, GATHERED, MASKED
from dsa_indexer.integrations.vllm.gaudi.step import DECODE_FIELDS, PREFILL_FIELDS, SparseStep
from dsa_indexer.latent_format import LayerShape
from dsa_indexer.scripts.check.subject import NotApplicable, Subject
from dsa_indexer.scripts.support.layers import MODELS
from dsa_indexer.scripts.support.verify import Mismatch, require
from dsa_indexer.sharding.ranks import on_any_rank

SMALL = IndexerConfig(num_heads=4, head_dim=32, topk=32, block_size=16, max_model_len=512, max_scratch_mb=4)
SMALL_SHAPE = LayerShape(2, 16, 8, 32, 16, 0.2, torch.bfloat16)
SMALL_CROSSOVER = 128
SMALL_BUCKETS = {
    Bucket(2, 24, 0): DENSE,
    Bucket(2, 48, 4): MASKED,
    Bucket(1, 80, 20): GATHERED,
    Bucket(2, 0, 2): DENSE,
    Bucket(4, 0, 8): MASKED,
    Bucket(4, 0, 60): GATHERED,
}
REAL_CROSSOVER = 8192
REAL_BUCKETS = Bucket(1, 2048, 0), Bucket(1, 8192, 0), Bucket(1, 8192, 960), Bucket(32, 0, 512), Bucket(32, 0, 8192)


def every_route(subject: Subject) -> None:
    """The start-up self-test, on a small layer."""
    layer = _layer(subject, SMALL, SMALL_SHAPE, SMALL_CROSSOVER)
    for bucket, route in SMALL_BUCKETS.items():
        require(layer.choose(bucket) == route, f"{bucket} takes the {layer.choose(bucket)} route, not the {route} one")
        _prove(layer, bucket)


def in_a_servers_graph(subject: Subject) -> None:
    """Two steps of a bucket through one graph, in a layer with an indexer and one that shares it."""
    layer = _layer(subject, SMALL, SMALL_SHAPE, SMALL_CROSSOVER)
    for bucket in (
        bucket for bucket, route in SMALL_BUCKETS.items() if route == (MASKED if bucket.width else GATHERED)
    ):
        _serve_twice(subject, layer, bucket)


def real_size(subject: Subject) -> None:
    """A rank of DeepSeek V3.2, up to 8,192 tokens at 128K. Alone, it is one of eight."""
    model = MODELS["deepseek-v3.2"]
    if subject.device.type == "cpu":
        raise NotApplicable("it would take a CPU many minutes")
    shape = model.shape(subject.ranks.size if subject.ranks else 8)
    layer = _layer(subject, model.config(max_scratch_mb=512), shape, REAL_CROSSOVER)
    for bucket in REAL_BUCKETS:
        _prove(layer, bucket)


def _layer(subject: Subject, config: IndexerConfig, shape: LayerShape, crossover: int) -> SparseLayer:
    if subject.backend != "hpu":
        raise NotApplicable("vllm-gaudi runs the hpu back end")
    # Inductor would take minutes over these programs on a CPU.
    compiled = subject.default.runtime.traits.makes_graphs and (
        gaudi.drives(subject.device) or subject.device.type != "cpu"
    )
    indexer = Indexer(config, subject.device, "hpu", compile=compiled and not subject.default.runtime.platform.lazy)
    return SparseLayer(indexer, shape, crossover, subject.ranks, min_saved_pairs=0)


def _prove(layer: SparseLayer, bucket: Bucket) -> None:
    captured = layer.indexer.runtime.platform.lazy and not (bucket.width and layer.choose(bucket) == GATHERED)
    if fault := self_test.find_fault(layer, bucket, trial.new_caches(layer, bucket), captured):
        raise Mismatch(fault)


def _serve_twice(subject: Subject, layer: SparseLayer, bucket: Bucket) -> None:
    step, caches = SparseStep(layer), trial.new_caches(layer, bucket)
    held = trial.Trial(layer, bucket, caches, seed=1).inputs()
    fields = dict(zip(PREFILL_FIELDS if bucket.width else DECODE_FIELDS, held.step, strict=True))
    metadata = SimpleNamespace(is_prompt=bucket.width > 0, block_size=layer.indexer.config.block_size, **fields)
    shared = LayerCaches(caches.latents.clone())

    def forward() -> torch.Tensor:
        step.offer(*held.index[:3])
        operands = held.attention.q, held.attention.latent, (held.attention.w_uk, held.attention.w_uv)
        return torch.stack([step.attend(*operands, each, metadata, each is caches) for each in (caches, shared)])

    replay = subject.captured(forward)
    made_up = trial.Trial(layer, bucket, caches, seed=2)
    for target, source in zip(held.changing(), made_up.inputs().changing(), strict=True):
        target.copy_(source)
    shared.latents.copy_(caches.latents)
    worst = max(made_up.error(out, made_up.tokens()) for out in replay())
    fault = f"{bucket} is {worst:.0%} away from a plain computation" if worst > self_test.TOLERANCE else None
    if fault := on_any_rank(subject.ranks, subject.device, fault):
        raise Mismatch(fault)


CASES = (every_route, in_a_servers_graph, real_size)
