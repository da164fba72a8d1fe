"""A caller's compiled function or CUDA graph, replayed with other lengths."""

import itertools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.scripts.support import timing, verify
from dsa_indexer.scripts.support.scene import PLAN_KINDS, Scene
from dsa_indexer.warmup import warm_up
from tests.support import backends

CONFIG = IndexerConfig(
    num_heads=8, head_dim=64, topk=32, block_size=64, max_model_len=1024, max_num_batched_tokens=512, max_num_seqs=4
)
TOKENS, LISTED = 6, 40
STEPS = {
    "device": [([2, 1, 2, 1], [300, 400, 20, 500]), ([3, 0, 0, 0], [1000, 0, 0, 0])],
    "blocks": [([1, 1, 1, 1], [300, 400, 20, 500]), ([1, 0, 0, 0], [1000, 0, 0, 0])],
}


class Server:
    """Static inputs that each step rewrites, and a layer that reads only those."""

    def __init__(self, where, kind):
        self.kind, self.indexer = kind, Indexer(CONFIG, **where)
        self.scene = Scene(self.indexer, [1000, 400, 20, 500]).fill()
        self.table = torch.nn.functional.pad(self.scene.table, (0, 16)).to(self.indexer.device)
        sizes = (5, 4) if kind == "device" else (LISTED, LISTED, LISTED, TOKENS)
        self.metadata = [self.scene.on_device([0] * size) for size in sizes]
        self.k, (self.q, self.weights) = self.scene.random(TOKENS, 64), self.scene.queries(TOKENS)
        self.out = torch.zeros((TOKENS + 2, 40), dtype=torch.int32, device=self.indexer.device)

    def layer(self):
        if self.kind == "device":
            plan = self.indexer.plan_from_device(*self.metadata, self.table, TOKENS, 3, 1024)
        else:
            plan = self.indexer.plan_from_blocks(*self.metadata)
        self.indexer.store(plan, self.k, self.scene.cache)
        indices = self.indexer.select(plan, self.q, self.weights, self.scene.cache, out=self.out)
        return self.indexer.to_slots(plan, indices)

    def prepare(self, query_lens, seq_lens):
        self.rows = [
            (request, seq_lens[request] - rows + row + 1)
            for request, rows in enumerate(query_lens)
            for row in range(rows)
        ]
        values = [[0, *itertools.accumulate(query_lens)], seq_lens]
        if self.kind == "blocks":
            listed = [
                (int(self.scene.table[request, first // 64]), request, min(64, seen - first))
                for request, seen in self.rows
                for first in range(0, seen, 64)
            ]
            slots = [self.slot(request, seen - 1) for request, seen in self.rows]
            values = [
                *zip(*listed, *[(0, -1, 1)] * (LISTED - len(listed)), strict=True),
                slots + [-1] * (TOKENS - len(slots)),
            ]
        for tensor, new in zip(self.metadata, values, strict=True):
            tensor.copy_(self.scene.on_device(new))
        self.k.copy_(self.scene.random(TOKENS, 64))

    def slot(self, request, position):
        return int(self.scene.table[request, position // 64]) * 64 + position % 64

    def check(self, slots):
        new_keys = verify.quantized_keys(self.indexer, self.k)
        for row, (request, seen) in enumerate(self.rows):
            keys = verify.stored_keys(self.scene.cache, self.scene.table[request], seen)
            assert torch.equal(keys.values[-1].float(), new_keys.values[row].float())
            verify.check_random_row(self.indexer, self.q[row], self.weights[row], keys, self.out[row, :32])
            expected = [self.slot(request, index) if index >= 0 else -1 for index in self.out[row, :32].tolist()]
            assert slots[row].tolist() == expected
        assert (self.out[len(self.rows) : TOKENS, :32] == -1).all()
        assert (slots[len(self.rows) :] == -1).all()
        assert not self.out[TOKENS:].any()
        assert not self.out[:, 32:].any()


@pytest.mark.parametrize("where", [backends.INTERPRETER, backends.CUDA, backends.HPU_ON_GPU])
@pytest.mark.parametrize("kind", STEPS)
def test_one_compile_serves_other_lengths(kind, where):
    torch._dynamo.reset()
    server = Server(where, kind)
    compiler = CompileCounterWithBackend("inductor" if where["device"] == "cuda" else "aot_eager")
    layer = torch.compile(server.layer, backend=compiler, fullgraph=True, dynamic=False)
    for step in STEPS[kind]:
        server.prepare(*step)
        server.check(layer())
    assert compiler.frame_count == 1


@pytest.mark.parametrize("where", [backends.CUDA, backends.CUDA_WITHOUT_FP8, backends.HPU_ON_GPU])
@pytest.mark.parametrize("kind", STEPS)
def test_one_capture_serves_other_lengths(kind, where):
    server, results = Server(where, kind), []
    server.prepare(*STEPS[kind][0])
    server.layer()
    graph = timing.capture(server.indexer.device, lambda: results.append(server.layer()))
    for step in STEPS[kind]:
        server.prepare(*step)
        graph.replay()
        server.check(results[0])


@pytest.mark.parametrize("where", [backends.CUDA, backends.HPU_ON_GPU])
def test_a_host_plan_is_captured_too(where):
    scene = Scene(Indexer(CONFIG, **where), [1000, 400, 20, 500]).fill()
    query_lens, results = [300, 1, 20, 1], []
    plan = scene.plan("host", query_lens)
    inputs = scene.queries(plan.padded_tokens)
    scene.indexer.select(plan, *inputs, scene.cache)
    graph = timing.capture(
        scene.indexer.device, lambda: results.append(scene.indexer.select(plan, *inputs, scene.cache))
    )
    for tensor, new in zip(inputs, scene.queries(plan.padded_tokens), strict=True):
        tensor.copy_(new)
    graph.replay()
    scene.check(plan, query_lens, *inputs, results[0])


@pytest.mark.parametrize("where", [backends.CUDA, backends.HPU_ON_GPU])
def test_a_step_never_waits_for_the_device(where):
    indexer = Indexer(CONFIG, **where)
    scene = Scene(indexer, [1000, 400]).fill()
    warm_up(indexer, scene.cache)
    plans = [scene.plan(kind, [1, 1]) for kind in PLAN_KINDS]
    k, inputs, device_table = scene.random(2, 64), scene.queries(2), scene.table.to(indexer.device)
    results = []
    torch.cuda.set_sync_debug_mode("error")
    try:
        for plan in (*plans, scene.plan("host", [1, 1]), indexer.plan([1, 1], scene.seq_lens, device_table)):
            indexer.store(plan, k, scene.cache)
            results.append(indexer.to_slots(plan, indexer.select(plan, *inputs, scene.cache)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(results[0], results[-1])
