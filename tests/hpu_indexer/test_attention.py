"""Sparse attention: its results, its operators, its memory and its graphs."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensorMode

from dsa_indexer import Indexer, IndexerConfig, SparseAttention
from dsa_indexer.hpu import gaudi
from tests.support.gaudi.audit import gaudi_audit
from tests.support.gaudi.stand_in import MODES, gaudi_stand_in
from tests.support.gaudi.work import Work

DTYPES = (torch.bfloat16, torch.float32)
SHAPE = {"num_heads": 3, "latent_dim": 16, "rope_dim": 8, "scale": 0.3}
DEEPSEEK = {"num_heads": 128, "latent_dim": 512, "rope_dim": 64, "topk": 2048}
FOUR_ROWS_MB = 0.02


def make(topk=12, max_scratch_mb=FOUR_ROWS_MB, compile=None, **shape):
    limits = {"max_model_len": 16, "block_size": 16, "max_num_batched_tokens": 24, "max_num_seqs": 1}
    config = IndexerConfig(num_heads=1, head_dim=8, topk=topk, max_scratch_mb=max_scratch_mb, **limits)
    attention = SparseAttention(Indexer(config, "cpu", compile=compile), **{**SHAPE, **shape})
    attention.topk = topk
    return attention


def inputs(attention, tokens, dtype=torch.float32, seed=0, cached=5000):
    """Rows range from empty to full, with their gaps anywhere. Slot 0 is never selected."""
    generator = torch.Generator().manual_seed(seed)
    width = attention.shape.latent_dim + attention.shape.rope_dim
    q = torch.randn(tokens, attention.shape.num_heads, width, generator=generator).to(dtype)
    cache = torch.randn(cached, width, generator=generator).to(dtype)
    slots = torch.randint(1, cached, (tokens, attention.topk), generator=generator, dtype=torch.int32)
    unused = torch.rand(slots.shape, generator=generator) < (torch.arange(tokens)[:, None] + seed) % 4 / 3
    return q, cache, slots.masked_fill(unused, -1)


def check(attention, q, cache, slots, result):
    expected = torch.zeros(len(q), attention.shape.num_heads, attention.shape.latent_dim, dtype=torch.float64)
    for row, chosen in enumerate(slots):
        latents = cache[chosen[chosen >= 0]].double()
        expected[row] = (q[row].double() @ latents.T * attention.shape.scale).softmax(1) @ latents[
            :, : attention.shape.latent_dim
        ]
    assert result.dtype == q.dtype
    torch.testing.assert_close(result.double(), expected, rtol=0, atol=1e-5 if q.dtype == torch.float32 else 0.04)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 30), st.integers(1, 20), st.sampled_from((0, 8)), st.sampled_from(DTYPES), st.integers(0, 99))
def test_it_is_softmax_attention_over_the_slots(tokens, topk, rope_dim, dtype, seed):
    attention = make(topk=topk, rope_dim=rope_dim)
    arguments = inputs(attention, tokens, dtype, seed)
    check(attention, *arguments, attention(*arguments))


def test_a_callers_autocast_rounds_nothing():
    attention = make()
    arguments = inputs(attention, 9)
    with torch.autocast("cpu"):
        result = attention(*arguments)
    check(attention, *arguments, result)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 7.0])
def test_only_selected_tokens_matter(value):
    attention = make()
    q, cache, slots = inputs(attention, 11)
    before = attention(q, cache, slots)
    for row, chosen in enumerate(slots):
        others = torch.full_like(cache, value).index_copy(0, chosen[chosen >= 0].long(), cache[chosen[chosen >= 0]])
        assert torch.equal(attention(q, others, slots)[row], before[row])
    cache[slots[0, 0]] = value
    assert not torch.equal(attention(q, cache, slots)[0], before[0])


def test_a_slot_beyond_the_cache_is_passed_over():
    attention = make()
    q, cache, slots = inputs(attention, 7)
    check(attention, q, cache, slots, attention(q, cache, slots.masked_fill(slots < 0, len(cache))))


def test_two_halves_of_a_selection_merge_by_their_log_sum_exp():
    attention = make()
    q, cache, slots = inputs(attention, 3, seed=4)
    first_half = torch.arange(attention.topk) < 5
    lse = torch.empty(2, *q.shape[:2])
    halves = [attention(q, cache, slots.masked_fill(first_half == half, -1), lse_out=lse[half]) for half in (0, 1)]
    check(attention, q, cache, slots, (lse.softmax(0)[..., None] * torch.stack(halves)).sum(0))


def test_work_follows_topk_and_not_the_context():
    attention = make(**DEEPSEEK, max_scratch_mb=512)
    for cached in (4096, 1 << 22):
        with FakeTensorMode():
            arguments = torch.empty(200, 128, 576), torch.empty(cached, 576), torch.empty(200, 2048, dtype=torch.int32)
            with Work() as work:
                attention(*arguments)
        assert work.products == 200 * 128 * (2048 + 576)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "budget_mb"), [(2, 4), (64, 4), (16, 9)])
def test_it_keeps_to_the_budget(dtype, heads, budget_mb):
    with gaudi_stand_in():
        attention = make(num_heads=heads, latent_dim=128, topk=256, max_scratch_mb=budget_mb)
        arguments = inputs(attention, 70, dtype)
        peak = gaudi.peak_memory_during(lambda: attention(*arguments)) - 70 * heads * 128 * dtype.itemsize
    assert budget_mb * 2**20 / 5 < peak <= budget_mb * 2**20


@pytest.mark.parametrize("mode", MODES)
def test_nothing_compiles_after_warm_up(mode):
    with gaudi_stand_in(mode=mode) as card, gaudi_audit() as audit:
        attention = make()
        attention.warm_up(inputs(attention, 1, torch.bfloat16)[1], [7, 18])
        audit.seal()
        warmed = card.compilations
        assert warmed
        for tokens in (1, 2, 4, 7, 16, 18, 24):
            arguments = inputs(attention, tokens, torch.bfloat16, tokens)
            check(attention, *arguments, attention(*arguments))
        assert (card.compilations, card.captures) == (warmed, 0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_a_callers_graph_holds_one_node_for_any_number_of_tokens(mode):
    torch._dynamo.reset()
    with gaudi_stand_in(mode="compile"), mode():
        attention, counter = make(), CompileCounterWithBackend("hpu_backend")
        attention.warm_up(inputs(attention, 1)[1])
        warmed = counters["stats"]["unique_graphs"]
        layer = torch.compile(lambda *arguments: attention(*arguments), backend=counter, fullgraph=True)
        for tokens in (5, 9, 23, 4):
            arguments = inputs(attention, tokens, seed=tokens)
            check(attention, *arguments, layer(*arguments))
    assert counters["stats"]["unique_graphs"] - warmed == counter.frame_count == 2  # static, then symbolic
    assert [sum("run_opaque" in str(node.target) for node in graph.graph.nodes) for graph in counter.graphs] == [1, 1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_heads": 0}, "num_heads must be"),
        ({"scale": float("nan")}, "scale must be above 0 and finite, got nan"),
        ({"scale": "1"}, "scale must be a number"),
        ({"num_heads": 256}, "max_scratch_mb must be at least 0.1.* for attention"),
    ],
)
def test_bad_settings_are_refused(overrides, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(**overrides)


def test_bad_tensors_are_refused():
    attention = make()
    q, cache, slots = inputs(attention, 4)
    for arguments, message in (
        ((q.bfloat16(), cache, slots), "q must have dtype torch.float32"),
        ((q[:, :2], cache, slots), r"q must have shape \[tokens, 3, 24\]"),
        ((q, cache[:, :8], slots), "latents must have shape"),
        ((q, cache[:0], slots), "latents must have at least one slot"),
        ((q, cache, slots[:3]), r"slots must have shape \[4, 12\]"),
        ((q, cache, slots.long()), "slots must have dtype"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            attention(*arguments)
