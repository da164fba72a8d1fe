"""The vllm-gaudi adapter's layer, on its runner's metadata: an indexed layer, then one that shares its slots."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

from dsa_indexer import Indexer
from dsa_indexer.integrations.vllm.gaudi.ranks import UntracedRanks
from dsa_indexer.integrations.vllm.gaudi.step import LayerCaches, SparseStep
from dsa_indexer.intmath import ceil_div
from dsa_indexer.sharding.ranks import Ranks
from tests.hpu_indexer import test_attention
from tests.support.gaudi import runner_metadata, steps
from tests.support.gaudi.audit import Audit
from tests.support.gaudi.stand_in import gaudi_stand_in

CONFIG = steps.small_config(max_model_len=256, max_num_batched_tokens=64, max_scratch_mb=0.2)
TABLE = steps.shuffled_table(CONFIG)
# For each bucket: chunk lengths and context lengths.
STEPS = {
    (1, 32, 15): [([32], [224]), ([1], [5]), ([19], [237])],
    (4, 16, 0): [([16, 3, 9], [0, 0, 0]), ([14], [0])],
    (2, 24, 7): [([24, 7], [100, 33]), ([5, 20], [0, 112])],
    (4, 1, 23): [([1, 1, 1], [255, 16, 3]), ([1], [47])],
}


class Model:
    def __init__(self, compile, **sharding):
        self.indexer = Indexer(CONFIG, compile=compile, **sharding)
        self.attention = test_attention.make(compile=compile, max_scratch_mb=0.08)
        self.buffer = torch.zeros((CONFIG.max_num_batched_tokens, CONFIG.topk), dtype=torch.int32)
        self.step = SparseStep(self.indexer, self.attention, self.buffer, compile)
        self.cache = steps.filled_cache(self.indexer)
        latents = torch.randn(2, self.cache.scales.numel(), 24, generator=torch.Generator().manual_seed(0))
        keys = (tensor.flatten(0, 1) for tensor in self.cache.tensors)
        self.layers = LayerCaches(latents[0].clone(), *keys), LayerCaches(latents[1].clone(), None, None)

    def forward(self, metadata, operands, q, latent):
        self.step.offer(*operands)
        return [self.step.attend(q, latent, caches, metadata) for caches in self.layers]

    def check(self, forward, bucket, chunks, contexts):
        batch, query, _ = bucket
        metadata, tokens = runner_metadata.build(CONFIG, bucket, chunks, contexts, TABLE), batch * query
        operands = steps.activations(CONFIG, tokens, seed=sum(contexts))
        q, latent, _ = test_attention.inputs(self.attention, tokens, seed=sum(chunks), cached=tokens + 1)
        real = torch.cat([request * query + torch.arange(chunk) for request, chunk in enumerate(chunks)])
        padding = torch.ones(tokens, dtype=torch.bool).index_fill(0, real, False)
        for tensor in (*operands, q, latent[:tokens]):
            tensor[padding] = torch.nan
        written = metadata.slot_mapping.flatten()[real]
        expected = [caches.latents.index_copy(0, written, latent[real]) for caches in self.layers]
        keys_before = self.layers[0].keys.float()

        results = forward(metadata, operands, q, latent[:tokens].clone())

        slots = self.step._slot_rows(tokens)
        assert tokens > len(self.buffer) or slots.data_ptr() == self.buffer.data_ptr()
        assert (slots[padding] == -1).all()
        size = CONFIG.block_size
        columns = TABLE.flatten().argsort() % TABLE.shape[1]
        positions = torch.where(slots < 0, -1, columns[slots // size] * size + slots % size).int()
        lengths = [chunk + context for chunk, context in zip(chunks, contexts, strict=True)]
        selected = positions[real], slots[real]
        steps.check_layer(self.indexer, chunks, lengths, TABLE, self.cache, [x[real] for x in operands], selected)
        changed = (self.layers[0].keys.float() != keys_before)[:-size].any(1).nonzero().flatten()
        assert set(changed.tolist()) <= set(written.tolist())
        for caches, latents, result in zip(self.layers, expected, results, strict=True):
            assert torch.equal(caches.latents[:-size], latents[:-size])
            test_attention.check(self.attention, q, latents, slots, result)


@st.composite
def random_steps(draw):
    rng = draw(st.randoms(use_true_random=True))
    batch, query = rng.choice((1, 2, 4)), rng.choice((1, 5, 16, 40))
    chunks = [rng.randint(1, query) for _ in range(rng.randint(1, batch))]
    most = rng.choice((0, 20, 256))
    contexts = [rng.randint(0, min(most, CONFIG.max_model_len - chunk)) for chunk in chunks]
    if query == 1:
        blocks = sum(context // CONFIG.block_size + 1 for context in contexts)
    else:
        blocks = ceil_div(max(contexts), CONFIG.block_size)
    return (batch, query, blocks + rng.choice((0, 0, 3))), chunks, contexts


@settings(max_examples=15)
@given(random_steps(), st.sampled_from(("GAUDI2", "GAUDI3")))
def test_layers_cache_select_and_attend(step, chip):
    with gaudi_stand_in(chip):
        model = Model(compile=False)
        model.check(model.forward, *step)


@pytest.mark.parametrize(
    "step",
    [
        ((1, 384, 2), [250], [6]),  # wider than the model is long
        ((1, 64, 16), [1], [255]),
        ((16, 16, 0), [16, 13], [0, 0]),  # more rows than the server has requests
        ((32, 1, 600), [1, 1], [255, 12]),
    ],
)
def test_buckets_may_exceed_the_servers_limits(step):
    with gaudi_stand_in():
        model = Model(compile=False)
        model.check(model.forward, *step)


def test_in_lazy_mode_a_warmed_bucket_compiles_and_captures_nothing():
    audit = Audit()
    with gaudi_stand_in() as card:
        model = Model(compile=False)

        def forward(*arguments):
            with audit.watching(), card:
                results = model.forward(*arguments)
            card.launch()
            return results

        for bucket, (first, *_) in STEPS.items():
            model.check(forward, bucket, *first)
        audit.seal()
        warmed = card.compilations
        for bucket, (_, *others) in STEPS.items():
            for lengths in others:
                model.check(forward, bucket, *lengths)
    assert (card.compilations, card.captures) == (warmed, 0)


def test_a_callers_compile_stays_symbolic_and_a_warmed_bucket_compiles_nothing():
    torch._dynamo.reset()
    buckets = (2, 24, 7), (4, 1, 23)
    with gaudi_stand_in(mode="compile"), torch.inference_mode():
        model, counter = Model(compile=True), CompileCounterWithBackend("hpu_backend")
        forward = torch.compile(model.forward, backend=counter, fullgraph=True, dynamic=True)
        for bucket in buckets:
            model.check(forward, bucket, *STEPS[bucket][0])
        assert model.indexer._backend._runner._graphs  # the prefill looped
        warmed = counters["stats"]["unique_graphs"]
        for bucket in buckets:
            model.check(forward, bucket, *STEPS[bucket][1])
        assert counters["stats"]["unique_graphs"] == warmed
        model.check(forward, (4, 1, 5), [1, 1], [4, 15])
    assert counter.frame_count == 2  # prefill and decode
    assert all(
        sum(node.op == "call_function" for node in graph.graph.nodes) == 4 for graph in counter.graphs
    )  # two a layer


class RankInTurn(Ranks):
    """Ranks run one after another, so only the last receives what all have sent."""

    def __init__(self, rank, sent):
        self.rank, self.size, self._sent, self.gathers = rank, len(sent), sent, 0

    def gather(self, tensor):
        self.gathers += 1
        self._sent[self.rank].append(tensor.clone())
        last = self.rank == self.size - 1
        return torch.cat([queue.pop(0) if last else tensor for queue in self._sent])


@pytest.mark.parametrize(("mode", "size", "buckets"), [("lazy", 3, list(STEPS)), ("compile", 2, [(2, 24, 7)])])
def test_tensor_parallel_ranks_divide_prefills_and_compile_nothing_once_warm(mode, size, buckets):
    sent = [[] for _ in range(size)]
    ranks = [RankInTurn(rank, sent) for rank in range(size)]
    with gaudi_stand_in(mode=mode) as card, torch.inference_mode():
        *others, last = (
            Model(mode == "compile" and rank is ranks[-1], group=UntracedRanks(rank), shard="rows", min_saved_pairs=1)
            for rank in ranks
        )

        def forward(*arguments):
            with Audit().watching() if mode == "lazy" else contextlib.nullcontext():
                return [model.forward(*arguments) for model in (*others, last)][-1]

        for bucket in buckets:
            first, second, *_ = STEPS[bucket]
            last.check(forward, bucket, *first)
            card.launch()
            warmed, gathers = card.compilations, ranks[-1].gathers
            last.check(forward, bucket, *second)
            card.launch()
            assert card.compilations == warmed
            assert (ranks[-1].gathers > gathers) == (bucket[1] > 1)
    assert not any(sent)


def test_a_layer_whose_indexer_did_not_run_is_an_error():
    with gaudi_stand_in():
        model = Model(compile=False)
        metadata = runner_metadata.build(CONFIG, (1, 1, 1), [1], [3], TABLE)
        q, latent, _ = test_attention.inputs(model.attention, 1, cached=2)
        model.forward(metadata, steps.activations(CONFIG, 1), q, latent[:1])
        with pytest.raises(RuntimeError, match="without having run its indexer"):
            model.step.attend(q, latent[:1], model.layers[0], metadata)
        with pytest.raises(RuntimeError, match="blocks of 32 tokens, not 16"):
            model.step.attend(q, latent[:1], model.layers[1], metadata._replace(block_size=32))
