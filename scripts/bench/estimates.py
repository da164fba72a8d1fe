"""The layer's estimated times on Gaudi, and the same method applied to work that thediymaker/gaudi-cookbook timed."""

import functools
from collections.abc import Callable, Iterator

import torch

from dsa_indexer.integrations.serving.estimate import layer as estimate
from dsa_indexer.integrations.serving.estimate.card import META, TracedPlatform, TracedRunner
from dsa_indexer.integrations.serving.estimate.layer import Server
from dsa_indexer.integrations.serving.estimate.tally import Tally
from dsa_indexer.integrations.serving.operands import Bucket
from dsa_indexer.integrations.serving.route import ROUTES
from dsa_indexer.scripts.bench import layer
from dsa_indexer.scripts.bench.layer import BASELINE, Result
from dsa_indexer.scripts.support.layers import Model

empty = functools.partial(torch.empty, dtype=torch.bfloat16, device=META)


def server(model: Model, chip: str, ranks: int) -> Server:
    return Server(chip, layer.config_for(model), model.shape(ranks), ranks, model.selecting_share)


def estimate_routes(server: Server, buckets: dict[str, Bucket]) -> Iterator[Result]:
    """The further figures are of the quickest route. Launches and bytes are those of a layer that selects."""
    for name, bucket in buckets.items():
        costs = {route: cost for route in ROUTES if (cost := estimate.sparse_cost(server, bucket, route))}
        seconds = {route: estimate.mean_seconds(server, bucket, route) for route in costs}
        quickest = min(seconds, key=seconds.__getitem__)
        best, pessimist = costs[quickest], server._replace(pessimistic=True)
        unfused = estimate.mean_seconds(pessimist, bucket, quickest) / estimate.dense_cost(server, bucket).seconds
        seconds[BASELINE] = estimate.dense_cost(server, bucket).seconds
        yield {
            "shape": name,
            "milliseconds": {route: round(1e3 * each, 3) for route, each in seconds.items()},
            "pessimistic_ratio": round(unfused, 2),
            "launches": best.launches,
            "gathered_bytes": best.gathered_bytes,
            "milliseconds_by_kind": {kind: round(1e3 * each, 3) for kind, each in best.device_seconds.items()},
        }


def limits(server: Server) -> dict[str, int | None]:
    crossover = estimate.crossover(server)
    return {"crossover": crossover, "quicker than dense from": estimate.break_even(server, crossover)}


def cookbook_checks() -> list[Result]:
    """Each is one of 8 ranks of GLM-5.3, with 8,192 tokens."""
    return [
        {"work": name, "measured": measured, "estimated": _milliseconds(work), "pessimistic": _milliseconds(work, True)}
        for name, measured, work in (
            ("attention over 70K keys", 33.5, _dense_attention),
            ("indexer at 64K, all rows, topk", 276, _indexer_by_topk),
            ("indexer at 64K, an eighth, bisection", 35, _indexer_by_bisection),
            ("attention over unions of 3K keys", 4, _union_attention),
        )
    ]


def _milliseconds(work: Callable[[TracedPlatform, TracedRunner], None], pessimistic: bool = False) -> float:
    tally = Tally("GAUDI2", pessimistic)
    work(TracedPlatform(META, True, tally=tally), TracedRunner(tally))
    return round(1e3 * sum(tally.seconds.values()), 1)


def _dense_attention(platform: TracedPlatform, runner: TracedRunner) -> None:
    k = empty(1, 8, 70_000, 256)
    runner.run(platform.fused_attention, empty(1, 8, 8192, 256), k, k, None, 1, False)


def _scores(rows: int = 512, keys: int = 1 << 16) -> torch.Tensor:
    """BF16 products for half the heads at a time, which a second matmul sums."""
    products = (torch.bmm(empty(1, rows * 16, 128), empty(1, 128, keys)).relu_() for _ in range(2))
    first, second = (torch.bmm(empty(rows, 1, 16), each.view(rows, 16, keys))[:, 0].float() for each in products)
    return (first + second).masked_fill(empty(rows, keys, dtype=torch.bool), 0)


def _indexer_by_topk(platform: TracedPlatform, runner: TracedRunner) -> None:
    def bias() -> torch.Tensor:
        scores = _scores().bfloat16()
        cutoff = scores.view(512, 4, -1).topk(2048).values.flatten(1).topk(2048).values[:, -1:]
        return scores.masked_fill(scores < cutoff, 0)

    for _ in range(16):
        runner.run(bias)


def _indexer_by_bisection(platform: TracedPlatform, runner: TracedRunner) -> None:
    def bits() -> torch.Tensor:
        scores = _scores()
        low, high = scores.amin(1, True), scores.amax(1, True)
        for _ in range(20):
            middle = (low + high) / 2
            enough = (scores >= middle).sum(1, True) >= 2048
            low, high = torch.where(enough, middle, low), torch.where(enough, high, middle)
        return torch.mm((scores >= low).view(-1, 8).bfloat16(), empty(8, 1))

    for _ in range(2):
        runner.run(bits)
    platform.tally.collective(7 * 1024 * 8192)
    runner.run(lambda: ((empty(8192, 8192, 1, dtype=torch.int8) & empty(8, dtype=torch.int8)) != 0).bfloat16())


def _union_attention(platform: TracedPlatform, runner: TracedRunner) -> None:
    def attend() -> torch.Tensor:
        latents = empty(1 << 16, 576).index_select(0, empty(128 * 3072, dtype=torch.int32)).view(128, 1, 3072, 576)
        return platform.fused_attention(empty(128, 8, 64, 576), latents, latents, empty(128, 1, 64, 3072), 1, False)

    runner.run(attend)
