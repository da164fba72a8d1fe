"""Families and sharding under Gaudi's rules, and inside a caller's graph."""

import functools

import pytest
import torch

from dsa_indexer import Indexer
from dsa_indexer.scripts.support import timing
from dsa_indexer.sharding.lone_rank import LoneRank
from dsa_indexer.warmup import warm_up
from tests.support.gaudi.audit import gaudi_audit
from tests.support.gaudi.stand_in import gaudi_stand_in
from tests.support.multi_card import SHARDS, activations, on_threads, serve, sharded, small_config

CPU = {"device": "cpu"}
POOLS = {"selects": "pools", "compress_ratio": 4, "topk": 3}
REGIONS = {"selects": "regions", "compress_ratio": 2, "scale_format": "none", "head_groups": 2}
CASES = {
    "pools": (POOLS, None),
    "regions": (REGIONS, None),
    **{shard: ({"scale_format": "none"} if shard == "keys" else {}, shard) for shard in SHARDS},
}
STEPS = [([4], [4]), ([1, 3], [3, 64]), ([4, 0], [40, 0]), ([1, 1], [50, 9]), ([2, 1], [33, 0]), ([3, 1], [9, 60])]


def make(case, where, **fields):
    own, shard = CASES[case]
    config = small_config(**{"max_num_seqs": 2, "num_speculative_tokens": 0, **own, **fields})
    return Indexer(config, **where) if shard is None else sharded(config, where, LoneRank(1, 2), shard)


def layer(indexer, plan, cache, k, q, weights):
    indexer.store(plan, k, cache)
    indices = indexer.select(plan, q, weights, cache)
    results = [indices, indexer.to_slots(plan, indices)]
    if indexer.config.selects == "pools":
        results.append(indexer.expand_pools(plan, indices))
    if indexer.config.selects == "regions":
        results += [indexer.format_regions(plan, indices), *indexer.list_pages(plan, indices[:, 1])]
    return results


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_after_warm_up_lazy_mode_meets_only_documented_operators_in_known_graphs(case, monkeypatch):
    table = torch.arange(16, dtype=torch.int32).view(2, 8)
    with gaudi_stand_in("GAUDI2") as card, gaudi_audit() as audit:

        def watched(*args, method, **kwargs):
            with audit.watching(), card:
                return method(*args, **kwargs)

        for name in ("expand_pools", "format_regions", "list_pages"):
            method = functools.partial(watched, method=getattr(Indexer, name))
            monkeypatch.setattr(Indexer, name, functools.partialmethod(method))
        indexer = make(case, CPU, max_num_batched_tokens=4)
        cache = indexer.new_cache(16)
        steps, graphs = indexer.runtime.warmup([])
        steps = [step._replace(prepare=functools.partial(watched, method=step.prepare)) for step in steps]
        indexer.runtime = indexer.runtime._replace(warmup=lambda totals: (steps, graphs))
        warm_up(indexer, cache, progress=False)
        audit.seal()
        compiled = card.compilations
        for seed, lengths in enumerate(STEPS):
            plan = indexer.plan(*lengths, table)
            k, q, weights = activations(indexer.config, plan.padded_tokens, seed, exact=False)
            layer(indexer, plan, cache, k.half(), q.bfloat16(), weights)
            assert card.compilations == compiled, lengths


def test_gaudis_gather_of_fp8_keys_loses_nothing():
    config = small_config()
    with gaudi_stand_in(mode="compile"):
        where = {**CPU, "compile": False}
        by_rank = on_threads(2, lambda group: serve(sharded(config, where, group, "prefill+keys"), [([30], [30])]))
        ((_, indices, *_),) = serve(Indexer(config, **where), [([30], [30])])
    for ((held, own, *_),) in by_rank:
        assert torch.equal(own, indices[held])


def test_gaudi_refuses_packed_and_strided_pages_by_name():
    with gaudi_stand_in():
        indexer = Indexer(small_config(), **CPU)
        with pytest.raises(ValueError, match=r"on Gaudi, keys and scales must be separate .* vLLM's uint8 layout"):
            indexer.wrap_cache(torch.zeros((2, 8, 20), dtype=torch.uint8))
        with pytest.raises(ValueError, match=r"contiguous tensors, got strides \[\(256, 16, 1\), \(16, 1\)\]"):
            indexer.wrap_cache(*(tensor[::2] for tensor in indexer.new_cache(3).tensors))


def test_a_callers_compile_writes_and_reads_packed_pages_in_place():
    torch._dynamo.reset()
    indexer, pools, results = Indexer(small_config(), **CPU), torch.zeros((2, 4, 200), dtype=torch.uint8), []
    table = torch.tensor([[2, 1]], dtype=torch.int32)
    plan = indexer.plan_from_device(torch.tensor([0, 11]), torch.tensor([11]), table, 12, 12, 16)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=False)
    for run, pool in zip((layer, compiled), pools, strict=True):
        cache = indexer.wrap_cache(pool[:, 8:168].unflatten(1, (8, 20)))
        results.append(run(indexer, plan, cache, *activations(indexer.config, 12, 0, exact=True))[0])
    assert torch.equal(*results)
    assert torch.equal(*pools)
    assert pools[1].any(1).tolist() == [False, True, True, False]


class Replayed:
    """A device plan that is refreshed in place, and one layer that reads it."""

    def __init__(self, case, where):
        self.indexer = indexer = make(case, where)
        self.cache, self.plan = indexer.new_cache(16), None
        self.table = torch.arange(16, dtype=torch.int32, device=indexer.device).view(2, 8)
        self.inputs = [each.to(indexer.device) for each in activations(indexer.config, 5, 0, exact=True)]
        self.cache.keys.copy_(torch.randint(-2, 3, self.cache.keys.shape, generator=torch.Generator().manual_seed(0)))
        if self.cache.scales is not None:
            self.cache.scales.fill_(1)

    def make_plan(self, starts, seq_lens, out=None):
        lengths = (torch.tensor(each, device=self.indexer.device) for each in (starts, seq_lens))
        return self.indexer.plan_from_device(*lengths, self.table, 5, 4, 64, out=out)

    def layer(self, plan=None):
        return layer(self.indexer, plan or self.plan, self.cache, *self.inputs)

    def check(self, run):
        for lengths in (([0, 1, 5], [60, 33]), ([0, 3, 3], [21, 0])):
            self.make_plan(*lengths, out=self.plan)
            results = [each.tolist() for each in run()]
            assert results == [each.tolist() for each in self.layer(self.make_plan(*lengths))]


@pytest.mark.parametrize(
    ("case", "device"),
    [("rows", "cpu"), ("keys", "cpu"), *(pytest.param(case, "cuda", marks=pytest.mark.gpu) for case in CASES)],
)
def test_a_callers_compile_traces_a_whole_layer(case, device):
    torch._dynamo.reset()
    server = Replayed(case, {"device": device})
    server.plan = server.make_plan([0, 2, 4], [9, 9])
    server.check(torch.compile(server.layer, backend="eager", fullgraph=True, dynamic=False))


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_a_cuda_graph_replays_a_whole_layer_and_nothing_compiles_after_warm_up(case):
    server = Replayed(case, {"device": "cuda"})
    warm_up(server.indexer, server.cache, progress=False)
    compiled = server.indexer.runtime.traits.compilations()
    server.plan = server.make_plan([0, 2, 4], [9, 9])
    results = server.layer()
    graph = timing.capture(server.indexer.device, lambda: results.__setitem__(slice(None), server.layer()))
    server.check(lambda: (graph.replay(), results)[1])
    for lengths in STEPS:
        plan = server.indexer.plan(*lengths, server.table)
        layer(server.indexer, plan, server.cache, *server.inputs)
    assert server.indexer.runtime.traits.compilations() == compiled
