"""Times each route of a whole layer beside dense attention, for one tensor-parallel rank."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.hpu import gaudi
from dsa_indexer.hpu.opaque import program_modes
from dsa_indexer.integrations.serving import trial
from dsa_indexer.integrations.serving.estimate.layer import first_loss
from dsa_indexer.integrations.serving.layer import SparseLayer
from dsa_indexer.integrations.serving.operands import Bucket
from dsa_indexer.integrations.serving.route import DENSE, GATHERED, MASKED
from dsa_indexer.integrations.serving.self_test import TOLERANCE, sampled
from dsa_indexer.scripts.support import timing
from dsa_indexer.scripts.support.layers import Model
from dsa_indexer.scripts.support.verify import require
from dsa_indexer.sharding.lone_rank import LoneRank
from dsa_indexer.sharding.ranks import LayerRanks

BUDGET_MB = 512
TOKENS, REQUESTS, TOPK = 8192, 32, 2048
PREFILL_KEYS = tuple(keys << 10 for keys in (2, 4, 8, 16, 32, 128))
DECODE_KEYS = tuple(keys << 10 for keys in (1, 8, 32))  # of each request
MOST_MASKED_KEYS = 32 << 10  # beyond any crossover
CPU_SHRINK = 16  # divides tokens, requests, lengths and top-k
BASELINE = "dense attention"

Result = dict[str, Any]


def shapes(shrink: int = 1) -> dict[str, Bucket]:
    tokens, requests, size = TOKENS // shrink, REQUESTS // shrink, IndexerConfig().block_size // shrink
    named = {}
    for keys in (keys // shrink for keys in PREFILL_KEYS):
        width = min(tokens, keys)
        named[f"prefill {width} x {_length(keys)}"] = Bucket(1, width, (keys - width) // size)
    for keys in (keys // shrink for keys in DECODE_KEYS):
        named[f"decode {requests} x {_length(keys)}"] = Bucket(requests, 0, requests * keys // size)
    return named


def config_for(model: Model, shrink: int = 1) -> IndexerConfig:
    return model.config(
        topk=TOPK // shrink,
        block_size=IndexerConfig().block_size // shrink,
        max_model_len=PREFILL_KEYS[-1] // shrink,
        max_num_batched_tokens=TOKENS // shrink,
        max_scratch_mb=BUDGET_MB,
    )


def time_routes(indexer: Indexer, model: Model, ranks: LayerRanks, buckets: dict[str, Bucket]) -> Iterator[Result]:
    """A route's time is the mean over the model's layers, of which some may share indices."""
    layer = SparseLayer(indexer, model.shape(ranks.size), 0, ranks)
    for name, bucket in buckets.items():
        keys = bucket.blocks * indexer.config.block_size + bucket.width
        made_up = trial.Trial(layer, bucket, trial.new_caches(layer, bucket), seed=0)
        timed = functools.partial(_time_route, layer, made_up, made_up.inputs())
        seconds = {BASELINE: _time_fused_attention(layer, bucket.width, keys) if bucket.width else timed(DENSE, 0)}
        for route in layer.routes(bucket):
            if route != MASKED or keys * TOPK <= MOST_MASKED_KEYS * indexer.config.topk or not bucket.width:
                seconds[route] = timed(route, model.selecting_share)
        milliseconds = {route: round(1e3 * each, 3) for route, each in seconds.items()}
        yield {"shape": name, "keys": keys if bucket.width else None, "milliseconds": milliseconds}


def crossover(results: list[Result]) -> int | None:
    """From the prefills that were timed on both routes, if gathering won any."""
    both = {each["keys"]: each["milliseconds"] for each in results if each["keys"] and MASKED in each["milliseconds"]}
    lengths = [keys for keys in both if DENSE not in both[keys]]
    return first_loss(lengths, lambda keys: both[keys][GATHERED] - both[keys][MASKED])


def _time_route(layer: SparseLayer, made_up: trial.Trial, inputs: trial.Inputs, name: str, selecting: float) -> float:
    indexer, ranks = layer.indexer, layer.collectives.ranks if layer.collectives else None
    seconds = 0.0
    with program_modes(indexer.device):
        route = layer.plan(inputs.step, name)
        # A lone rank's result is right only in the rows that it selected itself.
        tokens = [t for t in made_up.tokens() if not (isinstance(ranks, LoneRank) and route.selecting_rank(t))]
        for index, share in ((inputs.index, selecting), (None, 1 - selecting)):
            if not share:
                continue
            call = functools.partial(route.attend, inputs.attention, index)
            error = made_up.error(call(), sampled(tokens, 4), dense=name == DENSE)
            require(error <= TOLERANCE, f"the {name} route is {error:.1%} away from a plain computation")
            seconds += share * timing.median_seconds(indexer, _as_served(layer, inputs.step.bucket, call))
    return seconds


def _as_served(layer: SparseLayer, bucket: Bucket, call: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    return gaudi.as_hpu_graph(call) if layer.indexer.runtime.platform.lazy and not bucket.width else call


def _time_fused_attention(layer: SparseLayer, rows: int, keys: int) -> float:
    """The kernel alone, unmasked, on keys and values that are already expanded."""
    shape, indexer = layer.shape, layer.indexer
    sizes = (rows, shape.nope_dim + shape.rope_dim), (keys, shape.nope_dim + shape.rope_dim), (keys, shape.value_dim)
    q, k, v = (torch.randn((1, shape.num_heads, *size), dtype=shape.dtype, device=indexer.device) for size in sizes)

    def call() -> torch.Tensor:
        out = indexer.runtime.platform.fused_attention(q, k, v, None, shape.scale, causal=False)
        indexer.runtime.platform.flush()
        return out

    last_q, own_k, own_v, result = (x.float().cpu() for x in (q[0, 0, -1], k[0, 0], v[0, 0], call()[0, 0, -1]))
    expected = (shape.scale * own_k @ last_q).softmax(0) @ own_v
    require((result - expected).norm() <= TOLERANCE * expected.norm(), "dense attention gave a wrong row")
    return timing.median_seconds(indexer, call)


def _length(keys: int) -> str:
    return str(keys) if keys % 1024 else f"{keys // 1024}K"
