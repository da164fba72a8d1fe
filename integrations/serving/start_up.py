"""What a server does as it starts: it settles the crossover, and has the device prove the layer."""

from collections.abc import Mapping

import torch

from dsa_indexer import Indexer
from dsa_indexer.hpu import gaudi
from dsa_indexer.integrations.serving import self_test, settings
from dsa_indexer.integrations.serving.caches import LayerCaches
from dsa_indexer.integrations.serving.estimate import layer as estimate
from dsa_indexer.integrations.serving.layer import SparseLayer
from dsa_indexer.integrations.serving.operands import Bucket
from dsa_indexer.intmath import ceil_div
from dsa_indexer.latent_format import LayerShape
from dsa_indexer.sharding.ranks import LayerRanks, in_agreement


def make_layer(
    indexer: Indexer, shape: LayerShape, ranks: LayerRanks | None, selecting_share: float, cache_dtype: torch.dtype
) -> tuple[SparseLayer, str]:
    """Also gives a line for the log. Ranks that chose different routes would wait for each other for ever."""
    platform, config = indexer.runtime.platform, indexer.config
    with in_agreement(ranks, indexer.device, "making the layer") as facts:
        given, min_saved_pairs = map(settings.whole_number, (settings.CROSSOVER, settings.MIN_SAVED_PAIRS))
        layer = SparseLayer(indexer, shape, given or 0, ranks, min_saved_pairs, cache_dtype)
        chip = gaudi.family(platform.chip())
        assert chip is not None  # or the indexer would have refused FP8 keys
        server = estimate.Server(chip, config, shape, ranks.size if ranks else 1, selecting_share, platform.lazy)
        if given is None:
            layer.crossover = estimate.crossover(server)
        facts.update(crossover=layer.crossover, min_saved_pairs=min_saved_pairs, budget=indexer.runtime.budget.bytes)
    even = estimate.break_even(server, layer.crossover)
    slower = f"up to about {even} keys" if even else f"at every length up to {estimate.longest_traced(config)} keys"
    return layer, (
        f"dsa-indexer attends densely up to {config.topk} keys, under a mask up to {max(layer.crossover, config.topk)} "
        f"({'an estimate' if given is None else settings.CROSSOVER}), and gathers beyond. "
        f"By an estimate that no card has confirmed, its prefill is slower than dense attention {slower}"
    )


def prove_routes(layer: SparseLayer, warmed: Mapping[Bucket, bool], caches: LayerCaches) -> str:
    """Tests the smallest warmed bucket of each route, captured or not, and clears the caches. Gives a line for the log.

    Args:
        warmed: whether an HPU graph captured each bucket. Without any, two small steps stand in.
    """
    config = layer.indexer.config
    blocks = ceil_div(min(2 * config.topk, config.max_model_len), config.block_size)
    small = Bucket(1, min(config.block_size, config.max_num_batched_tokens), blocks), Bucket(1, 0, blocks)
    buckets = warmed or dict.fromkeys(small, False)
    smallest: dict[tuple[str, str, bool], Bucket] = {}
    for bucket in sorted(buckets, key=lambda each: (each.tokens, each)):
        kind = "prefill" if bucket.width else "decode"
        smallest.setdefault((layer.choose(bucket), kind, buckets[bucket]), bucket)
    for (_, _, captured), bucket in smallest.items():
        if fault := self_test.find_fault(layer, bucket, caches, captured):
            raise RuntimeError(f"dsa-indexer's self-test failed {fault}. `dsa-indexer check` makes a report of this")
    for tensor in caches:
        if tensor is not None:
            tensor.fill_(0)
    layer.indexer.runtime.platform.synchronize()
    return "dsa-indexer's self-test passed: " + ", ".join(sorted({f"{route} {kind}" for route, kind, _ in smallest}))
