"""A layer's estimated time on each route, and the lengths at which one overtakes another."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.hpu.attention.fused import expand_latents
from dsa_indexer.integrations.serving import caches
from dsa_indexer.integrations.serving.estimate import rates
from dsa_indexer.integrations.serving.estimate.card import META, TracedPlatform, TracedRanks, TracedRunner
from dsa_indexer.integrations.serving.estimate.tally import Tally
from dsa_indexer.integrations.serving.layer import SparseLayer
from dsa_indexer.integrations.serving.operands import AttentionOperands, Bucket, Decode, IndexOperands, Prefill
from dsa_indexer.integrations.serving.route import DENSE, GATHERED, MASKED
from dsa_indexer.intmath import ceil_div
from dsa_indexer.latent_format import LayerShape

LONGEST_TRACED = 1 << 17  # tracing takes longer with the length, and the routes have parted by then


class Cost(NamedTuple):
    device_seconds: dict[str, float]  # by kind of kernel
    host_seconds: float
    launches: int
    gathered_bytes: int

    @property
    def seconds(self) -> float:
        """The host launches while the device works."""
        return max(sum(self.device_seconds.values()), self.host_seconds)


class Server(NamedTuple):
    """What an estimate depends on."""

    chip: str
    config: IndexerConfig
    shape: LayerShape  # one rank's
    ranks: int
    selecting_share: float = 1  # of the layers; the others share indices
    lazy: bool = False
    pessimistic: bool = False

    def longest_chunk(self, keys: int) -> Bucket:
        """The fullest step of one request that ends at this length."""
        width = min(self.config.max_num_batched_tokens, keys)
        return Bucket(1, width, ceil_div(keys - width, self.config.block_size))


def sparse_cost(server: Server, bucket: Bucket, route: str, selects: bool = True) -> Cost | None:
    """Of a layer that selects, or of one that shares indices. It is None if the route cannot serve the bucket."""
    return _costs(server, bucket, route)[not selects]


def mean_seconds(server: Server, bucket: Bucket, route: str) -> float:
    """Over a model's layers."""
    own, shared = _costs(server, bucket, route)
    if own is None or shared is None:
        return torch.inf
    return server.selecting_share * own.seconds + (1 - server.selecting_share) * shared.seconds


@functools.lru_cache(maxsize=256)
def dense_cost(server: Server, bucket: Bucket) -> Cost:
    """Of vllm-gaudi's own layer: one call with the fast softmax, or paged attention over every block."""
    tally = Tally(server.chip, server.pessimistic)
    layer = _layer(server, tally, rates.FAST_ATTENTION_SHARE)
    step, attention, _ = _inputs(layer, bucket)
    if isinstance(step, Decode):
        route = layer.plan(step, DENSE)
        return _measure(server, tally, lambda: route.attend(attention, None), captured=True)
    keys, platform = bucket.blocks * server.config.block_size + bucket.width, layer.indexer.runtime.platform
    rows = attention.latents.new_empty((bucket.requests, keys, server.shape.absorbed.width))

    def attend() -> torch.Tensor:
        operands = attention.q.unflatten(0, bucket[:2]), *expand_latents(rows, attention.w_uk, attention.w_uv)
        q, k, v = (tensor.transpose(1, 2) for tensor in operands)
        return platform.fused_attention(q, k, v, None, server.shape.scale, causal=not bucket.blocks)

    return _measure(server, tally, lambda: TracedRunner(tally).run(attend))


def crossover(server: Server) -> int:
    """The length up to which a full chunk is quicker masked than gathered."""

    def lead(keys: int) -> float:
        masked, gathered = (mean_seconds(server, server.longest_chunk(keys), route) for route in (MASKED, GATHERED))
        return gathered - masked

    return first_loss(_doubling(server.config, 2), lead) or longest_traced(server.config)


def break_even(server: Server, masked_up_to: int) -> int | None:
    """The length from which a full chunk is quicker than dense attention, if any that is traced is."""

    def lag(keys: int) -> float:
        bucket = server.longest_chunk(keys)
        routes = (MASKED, GATHERED) if keys <= masked_up_to else (GATHERED,)
        return min(mean_seconds(server, bucket, route) for route in routes) - dense_cost(server, bucket).seconds

    return first_loss(_doubling(server.config, 8), lag)


def first_loss(lengths: Iterable[int], lead: Callable[[int], float]) -> int | None:
    """Where `lead` falls to zero, by interpolation between ascending `lengths`."""
    before = None
    for keys in lengths:
        now = lead(keys)
        if not now > 0:
            if before is None:
                return keys // 2
            return int(before[0] + (keys - before[0]) * before[1] / (before[1] - now))
        before = keys, now
    return None


def longest_traced(config: IndexerConfig) -> int:
    return min(config.max_model_len, LONGEST_TRACED)


def _doubling(config: IndexerConfig, factor: int) -> list[int]:
    longest = longest_traced(config)
    first = factor * max(config.topk, config.block_size)
    return [first << power for power in range(longest.bit_length()) if first << power < longest] + [longest]


@functools.lru_cache(maxsize=256)
def _costs(server: Server, bucket: Bucket, name: str) -> tuple[Cost | None, Cost | None]:
    tally = Tally(server.chip, server.pessimistic)
    layer = _layer(server, tally, rates.FUSED_ATTENTION_SHARE)
    if name not in layer.routes(bucket):
        return None, None
    step, attention, index = _inputs(layer, bucket)
    route = layer.plan(step, name)
    own, shared = (
        _measure(server, tally, functools.partial(route.attend, attention, each), captured=not bucket.width)
        for each in (index, None)
    )
    return own, shared


def _measure(server: Server, tally: Tally, call: Callable[[], object], captured: bool = False) -> Cost:
    tally.seconds.clear()
    tally.counts.clear()
    with torch.inference_mode():
        call()
    counts = tally.counts
    recorded = counts["operators"] * rates.LAZY_OPERATOR_SECONDS if server.lazy and not captured else 0
    host = counts["launches"] * rates.LAUNCH_SECONDS + recorded
    return Cost(dict(tally.seconds), host, counts["launches"], counts["gathered bytes"])


def _layer(server: Server, tally: Tally, attention_share: float) -> SparseLayer:
    platform = TracedPlatform(META, server.lazy, server.chip, attention_share, tally=tally)
    indexer = Indexer(server.config, platform, "hpu")
    return SparseLayer(indexer, server.shape, 0, TracedRanks(server.ranks, tally), runner=TracedRunner(tally))


def _inputs(layer: SparseLayer, bucket: Bucket) -> tuple[Prefill | Decode, AttentionOperands, IndexOperands]:
    config, shape, tokens = layer.indexer.config, layer.shape, bucket.tokens
    floats = functools.partial(torch.empty, dtype=shape.dtype, device=META)
    ints = functools.partial(torch.empty, dtype=torch.int32, device=META)
    step: Prefill | Decode
    if bucket.width:
        blocks = ints(bucket.requests * bucket.blocks) if bucket.blocks else None
        step = Prefill(ints(tokens), ints(bucket.requests), ints(bucket.requests), blocks)
    else:
        step = Decode(ints(tokens), ints(bucket.blocks), ints(bucket.blocks), ints(bucket.blocks))
    latents, keys, scales = caches.with_keys(layer.indexer, floats(2 * config.block_size, shape.absorbed.width))
    assert keys is not None
    assert scales is not None
    attention = AttentionOperands(
        floats(tokens, shape.num_heads, shape.nope_dim + shape.rope_dim),
        floats(tokens, shape.absorbed.width),
        latents,
        floats(shape.num_heads, shape.nope_dim, shape.latent_dim),
        floats(shape.num_heads, shape.latent_dim, shape.value_dim),
    )
    index_q, weights = floats(tokens, config.num_heads, config.head_dim), floats(tokens, config.num_heads).float()
    return step, attention, IndexOperands(floats(tokens, config.head_dim), index_q, weights, keys, scales)
