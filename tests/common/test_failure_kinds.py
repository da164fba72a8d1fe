"""Ways in which indexers fail in the field, at the sizes where they did. test_conformance.py holds the others."""

import itertools
import random

import pytest
import torch

from dsa_indexer import Indexer, IndexerConfig, SparseAttention, reference
from dsa_indexer.hpu import gaudi
from dsa_indexer.scripts.support.memory import peak_scratch
from dsa_indexer.scripts.support.scene import Scene
from dsa_indexer.warmup import run, warm_up
from dsa_indexer.warmup.server_buckets import ServerLimits, design_buckets, token_totals
from tests.support.gaudi import steps
from tests.support.gaudi.stand_in import gaudi_stand_in


def whole_numbers(indexer, length, rows):
    """A request and its queries. Small whole numbers score exactly in any tile."""
    scene = Scene(indexer, [length])
    k = scene.random(length, indexer.config.head_dim).round()
    return scene.fill([k]), k, *(tensor.round() for tensor in scene.queries(rows))


def test_256_queries_over_65536_keys_fit_8_mib_and_64_chunks_leave_nothing_behind():
    indexer = Indexer(steps.small_config(topk=2048, max_model_len=65536, max_num_batched_tokens=8192), "cpu")
    scene, k, q, weights = whole_numbers(indexer, 65536, 256)
    out = torch.empty((256, 2048), dtype=torch.int32)

    def chunks(rows, contexts):
        for context in contexts:
            indexer.select(indexer.plan([rows], [context], scene.table), q[:rows], weights[:rows], scene.cache, out)

    # Whatever a chunk left behind would count towards the peaks of those after it.
    last, successive = (
        peak_scratch(indexer, lambda each=each: chunks(1, each)) for each in ([65536], range(1024, 65537, 1024))
    )
    assert successive <= 1.01 * last
    assert 0 < peak_scratch(indexer, lambda: chunks(256, [65536])) <= 8 << 20
    for row in (0, 100, 255):
        visible = 65536 - 255 + row
        scores = reference.score(q[row], weights[row], k[:visible], torch.ones(visible))
        assert out[row].tolist() == reference.top_positions(scores, 2048).tolist()


@pytest.mark.parametrize(("capability", "path"), [(80, "decoded"), (89, "tensor cores"), (120, "tensor cores")])
def test_other_gpus_are_dispatched_to_kernels_that_they_have(capability, path, monkeypatch):
    """cuda/test_offline_builds.py compiles those kernels for each."""
    target = pytest.importorskip("dsa_indexer.cuda.target")
    monkeypatch.setattr(target, "describe", lambda device, *_: target.for_capability(divmod(capability, 10), 64))
    reason = Indexer(IndexerConfig(), "cpu", "cuda").reason
    assert f"Triton kernels on sm_{capability}" in reason
    assert path in reason
    monkeypatch.setenv("DSA_INDEXER_CUDA_KERNELS", "hopper")
    with pytest.raises(ValueError, match=f"need sm_90, got sm_{capability}"):
        Indexer(IndexerConfig(), "cpu", "cuda")


@pytest.mark.parametrize("tokens", [8, 1], ids=["prefill", "decode"])
def test_attention_over_2_of_8_keys_reads_no_other(tokens):
    indexer = Indexer(steps.small_config(topk=2), "cpu")
    attention, scene = SparseAttention(indexer, 2, 8, 0, 0.3), Scene(indexer, [8]).fill()
    plan = scene.plan("host", [tokens])
    indices = indexer.select(plan, *scene.queries(tokens), scene.cache)
    slots, q = indexer.to_slots(plan, indices), scene.random(tokens, 2, 8, dtype=torch.float32)
    latents = scene.random(scene.cache.num_blocks * 16, 8, dtype=torch.float32)
    before = attention(q, latents, slots)
    for position in range(8):
        changed = latents.index_fill(0, scene.table[0, :1].long() * 16 + position, 3.0)
        moved = (attention(q, changed, slots) != before).flatten(1).any(1)
        assert torch.equal(moved, (indices == position).any(1))


def test_a_long_warmup_is_announced_first_capped_and_free_of_duplicates(monkeypatch, capsys):
    indexer = Indexer(IndexerConfig(max_num_seqs=21, max_model_len=131072, block_size=128), "cpu", compile=True)
    warmed, printed = [], []

    def record(indexer, cache, step):
        plan = step.prepare(indexer.plan([], [], steps.ints([[0]])))
        warmed.append((step.tokens, step.every_dtype, plan.schedule.launches.scored))
        printed.append(capsys.readouterr().err)

    monkeypatch.setattr(run, "_run", record)
    warm_up(indexer, indexer.new_cache(1))
    assert 0 < int(printed[0].removeprefix("dsa-indexer: warming ").split()[0]) <= 100
    assert len(set(warmed)) == len(warmed)

    buckets = design_buckets(ServerLimits(131072, 8192, 21), max_prompt_buckets=24, max_decode_buckets=24)
    for listed in (buckets.prompt, buckets.decode):
        assert 0 < len(set(listed)) == len(listed) <= 24


def test_buckets_revisited_in_any_order_compile_nothing():
    config = steps.small_config(topk=1200, block_size=128, max_model_len=1300, max_num_batched_tokens=4)
    visits = list(itertools.product(range(1, 5), (1, 1024, 1025, 1201, 1280, 1281, 1300))) * 2
    random.Random(0).shuffle(visits)
    with gaudi_stand_in():
        indexer = Indexer(config)
        cache, table = steps.filled_cache(indexer), steps.shuffled_table(config)
        warm_up(indexer, cache, progress=False)
        warmed = gaudi.compilations()
        for batch, length in visits:
            plan = indexer.plan([1] * batch, [length] * batch, table)
            steps.run_layer(indexer, plan, cache, *steps.activations(config, plan.padded_tokens))
        gaudi.synchronize()
        assert gaudi.compilations() == warmed > 0


def test_a_restart_finds_its_recipes():
    """Free memory decides a cache's size, which reaches only the copies to and from the cache."""
    config = steps.small_config(max_model_len=64, max_num_batched_tokens=1, max_num_seqs=1)

    def recipes(num_blocks):
        with gaudi_stand_in() as card:
            indexer = Indexer(config)
            warm_up(indexer, indexer.new_cache(num_blocks), progress=False)
            return card.recipes, card.captures

    def cache_free(recipes, blocks):
        marks = [f"Size([{rows}" for rows in (blocks + 1, (blocks + 1) * config.page_keys)]  # with the pad block
        return {recipe for recipe in recipes if not any(mark in repr(recipe) for mark in marks)}

    first, again, smaller = recipes(1000), recipes(1000), recipes(998)
    assert again == first
    assert smaller[1] == first[1]
    assert cache_free(smaller[0], 998) == cache_free(first[0], 1000) != set()


def test_lengths_one_above_each_bucket_are_padded_within_the_limit_and_select_the_same():
    buckets = design_buckets(ServerLimits(1500, 600, 1), max_padding=0.25)
    edges = token_totals(buckets.prompt)
    indexer = Indexer(steps.small_config(max_model_len=1500, max_num_batched_tokens=600), "cpu")
    scene, _, q, weights = whole_numbers(indexer, 1500, edges[-1])
    whole = indexer.select(indexer.plan([600], [1500], scene.table), q, weights, scene.cache)
    assert len(edges) > 4
    for edge, bucket in itertools.pairwise(edges):
        tokens = edge + 1
        assert 1 - tokens / bucket <= 0.25
        plan = indexer.plan([tokens], [900 + tokens], scene.table, num_tokens=bucket)
        indices = indexer.select(plan, q[:bucket], weights[:bucket], scene.cache)
        assert torch.equal(indices[:tokens], whole[:tokens])
        assert (indices[tokens:] == -1).all()
