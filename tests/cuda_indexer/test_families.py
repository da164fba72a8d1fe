"""First and recent keys and candidate blocks on both sets of kernels: in windows, in graphs and at real sizes."""

import itertools
import shutil

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.cuda import choice
from dsa_indexer.scripts.check.family_cases import LONGCAT, SMALL_LONGCAT, SMALL_V41, V41, check_rules
from dsa_indexer.scripts.support import timing
from dsa_indexer.scripts.support.scene import PLAN_KINDS, Scene, SharedBlocks
from dsa_indexer.warmup import warm_up
from tests.cuda_indexer.hopper import emulated_hopper
from tests.support import backends

K = 1024
ON_CPU = [
    pytest.param(("cpu", "triton"), id="interpreter", marks=[backends.interpreted, pytest.mark.slow]),
    pytest.param(("cpu", "hopper"), id="emulated", marks=backends.interpreted),
]
ON_GPU = [pytest.param(("cuda", name), id=name, marks=pytest.mark.gpu) for name in ("triton", "hopper")]
on_gpu = pytest.mark.parametrize("make", ON_GPU, indirect=True)
real_families = pytest.mark.parametrize("family", [LONGCAT, V41], ids=["forced keys", "candidates"])
RULES = {
    "first keys across windows": {"topk": 1300, "first_keys": 1100, "recent_keys": 90},
    "no key competes": {"topk": 70, "first_keys": 3, "recent_keys": 67},
    "candidates across windows": {"topk": 100, "candidate_block_size": 8, "candidate_topk_blocks": 200},
    "one block": {"topk": 50, "candidate_block_size": 64, "candidate_topk_blocks": 1},
    "blocks of one key": {"topk": 1100, "candidate_block_size": 1, "candidate_topk_blocks": 1200},
}


@pytest.fixture(params=ON_CPU + ON_GPU)
def make(request, monkeypatch):
    device, kernels = request.param
    monkeypatch.setenv(choice.VARIABLE, kernels)
    if request.param == ("cuda", "hopper") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    if request.param == ("cpu", "hopper"):
        if not shutil.which("g++"):
            pytest.skip("the emulation needs g++")
        emulated_hopper.emulate(monkeypatch)
    return lambda **fields: Indexer(IndexerConfig(**{"num_heads": 32, "block_size": 64, **fields}), device, "cuda")


@pytest.mark.parametrize(("rule", "kind"), list(zip(RULES, itertools.cycle(PLAN_KINDS))))
def test_the_smallest_budget_keeps_the_rules(rule, kind, make):
    fields = {**RULES[rule], "max_model_len": 10 * K}
    with pytest.raises(ValueError, match="max_scratch_mb must be at least") as error:
        make(**fields, max_scratch_mb=0.001)
    scene = Scene(make(**fields, max_scratch_mb=float(str(error.value).split()[5])), [9 * K + 30, 1090]).fill()
    launches = scene.plan(kind, [1, 1]).schedule.launches
    assert len(launches) > 1
    assert launches[0].window < launches[0].keys
    scene.cache.scales[:, ::5] = torch.nan
    check_rules(scene, kind, [1, 1], spare=int(kind == "host"))


@pytest.mark.parametrize("make", ON_CPU[1:], indirect=True)
def test_blocks_and_candidates_get_a_sample_that_holds(make):
    indexer = make(topk=512, candidate_block_size=4, candidate_topk_blocks=2500, max_model_len=40 * K)
    scene = Scene(indexer, [40 * K - 5])
    scene.cache.keys.copy_(scene.random(*scene.cache.keys.shape))
    scene.cache.scales.fill_(1)
    inputs = scene.plan("host", [1]), *scene.queries(1), scene.cache
    blocks = torch.empty((1, 2500), dtype=torch.int32)
    for role in ("candidates_out", "candidates"):
        indexer.runtime.budget.scratch.take().zero_()
        indexer.select(*inputs, **{role: blocks})
        assert not emulated_hopper.narrowed(), role


@pytest.mark.parametrize("make", ON_CPU[1:] + ON_GPU, indirect=True)
@pytest.mark.parametrize(("real", "small"), [(LONGCAT, SMALL_LONGCAT), (V41, SMALL_V41)], ids=["forced", "candidates"])
def test_drafts_on_shared_pages_keep_the_rules(real, small, make):
    fields, length = (real, 40000) if backends.ON_GPU else (small, 300)
    indexer = make(**fields, num_speculative_tokens=1, max_model_len=length, max_num_batched_tokens=64)
    shared = [SharedBlocks(range(3), length // 128)]
    scene = Scene(indexer, [length, length - 71, fields["topk"] + 1], shared=shared)
    scene.cache.keys.copy_(scene.random(*scene.cache.keys.shape))
    scene.cache.scales.fill_(1)
    indexer.runtime.budget.scratch.take().fill_(0x7F)  # any score that is read but was never written wins
    for kind in ("host", "device"):
        check_rules(scene, kind, [2, 1, 2])


@on_gpu
@real_families
@pytest.mark.parametrize("budget", [512, 1])
def test_real_sizes(budget, family, make):
    scene = Scene(make(**family, max_scratch_mb=budget), [128 * K, 70001, 16385, 16384, 2049, 513, 7]).fill()
    for kind in PLAN_KINDS:
        check_rules(scene, kind, [1] * 7)
    for kind in ("host", "device"):
        check_rules(scene, kind, [1, 20, 140, 1, 5, 3, 7])


class Layers:
    """Each kind of layer that the config has, reading only static tensors and writing strided ones."""

    def __init__(self, indexer, length):
        self.indexer, self.scene = indexer, Scene(indexer, [length, length]).fill()
        self.starts, self.lengths = self.scene.on_device([0, 2, 3]), self.scene.on_device([length, length])
        self.table, self.queries, self.length = self.scene.table.to(indexer.device), self.scene.queries(4), length

    def __call__(self):
        indexer, config = self.indexer, self.indexer.config
        plan = indexer.plan_from_device(self.starts, self.lengths, self.table, 4, 2, self.length)
        inputs, results, roles = (plan, *self.queries, self.scene.cache), [], [{}]
        if config.candidate_topk_blocks:
            blocks = self.starts.new_zeros((config.candidate_topk_blocks, 4)).T
            results, roles = [blocks], [{"candidates_out": blocks}, {"candidates": blocks}]
        for role in roles:
            out = self.starts.new_zeros((config.topk, 4)).T
            kept = torch.zeros_like(out, dtype=torch.float32)
            results += [indexer.select(*inputs, out, kept, **role), kept, indexer.select(*inputs, **role)]
        return [*results, indexer.scores(*inputs, roles[-1].get("candidates"))]

    def check(self, replay):
        for lengths in ([self.length, self.length // 2 + 1], [5, self.length - 3]):
            self.lengths.copy_(self.scene.on_device(lengths))
            results = replay()
            assert all(map(torch.equal, results, self()))
            assert torch.equal(results[-4], results[-2])  # the strided indices and the contiguous ones


@pytest.mark.parametrize("make", ON_CPU[1:] + ON_GPU, indirect=True)
@pytest.mark.parametrize(("real", "small"), [(LONGCAT, SMALL_LONGCAT), (V41, SMALL_V41)], ids=["forced", "candidates"])
def test_one_compile_serves_other_lengths(real, small, make):
    torch._dynamo.reset()
    layers = Layers(make(**real), 40000) if backends.ON_GPU else Layers(make(**small, max_model_len=K), 100)
    compiler = CompileCounterWithBackend("inductor" if backends.ON_GPU else "aot_eager")
    layers.check(torch.compile(layers.__call__, backend=compiler, fullgraph=True, dynamic=False))
    assert compiler.frame_count == 1


@on_gpu
@real_families
@pytest.mark.parametrize("budget", [512, 0.25])
def test_one_capture_serves_other_lengths_and_nothing_compiles(budget, family, make):
    layers, results = Layers(make(**family, max_scratch_mb=budget), 70000), []
    warm_up(layers.indexer, layers.scene.cache, progress=False)
    layers.indexer.plan_from_device(layers.starts, layers.lengths, layers.table, 4, 2, layers.length)
    warmed = layers.indexer.runtime.traits.compilations()
    graph = timing.capture(layers.indexer.device, lambda: results.extend(layers()))

    def replay():
        graph.replay()
        return results

    layers.check(replay)
    assert layers.indexer.runtime.traits.compilations() == warmed
