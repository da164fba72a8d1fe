"""The Hopper kernels: on an H100, and in emulation where there is no GPU."""

import collections

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.cuda import choice, target
from dsa_indexer.cuda.hopper.runtime import compiler
from dsa_indexer.cuda.hopper.scoring import launch as scoring
from dsa_indexer.cuda.hopper.selection import grids
from dsa_indexer.cuda.hopper.selection import launch as selection
from dsa_indexer.cuda.scheduling import UNIFORM_DECODE_TOKENS
from dsa_indexer.intmath import ceil_div
from dsa_indexer.scripts.check import subject
from dsa_indexer.scripts.check.command import CASES
from dsa_indexer.scripts.support import verify
from dsa_indexer.scripts.support.scene import PLAN_KINDS, Scene
from tests.cuda_indexer.hopper.indexers import hopper

FP8 = torch.float8_e4m3fn
K = 1024


@pytest.mark.parametrize("case", CASES)
def test_conformance(case, device):
    if case == "scoring.head_counts" and device == "cpu":
        pytest.skip("most of these are Triton's, and slow in its interpreter")
    under_test = subject.Subject(lambda config: Indexer(config, device, "cuda"), heads=32, dim=128)
    assert "Hopper kernels on sm_90" in under_test.default.reason
    try:
        CASES[case](under_test)
    except subject.NotApplicable as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize("heads", scoring.HEAD_COUNTS)
def test_ragged_steps_are_shared_out_whole(heads, device):
    @settings(max_examples=3 if device == "cpu" else 12)
    @given(st.lists(st.tuples(st.integers(0, 140), st.integers(1, 1300)), min_size=2, max_size=4), st.integers(0, 2))
    def check(requests, spare):
        scene = Scene(indexer, [rows + context for rows, context in requests]).fill()
        scene.check_step(PLAN_KINDS[spare % 2], [rows for rows, _ in requests], spare)

    indexer = hopper(device, num_heads=heads, topk=600, max_model_len=2 * K, max_num_batched_tokens=K)
    check()


@given(topk=st.integers(1, selection.LIST), keys=st.integers(1, 2 * K * K), window=st.integers(1, K * K))
def test_rows_of_scratch_start_on_lines_of_the_caches(topk, keys, window):
    """Otherwise a scorer writes parts of sectors, which memory must read first."""
    assert all(words % 32 == 0 for words in grids.HopperSelector(topk).row_layout(keys, min(window, keys)))


def test_more_rows_than_a_round(device):
    indexer = hopper(device, num_heads=64, topk=1020, max_model_len=2 * K)
    Scene(indexer, [1030, 1100]).fill().check_step("host", [1030, 9])


@pytest.mark.parametrize("kind", PLAN_KINDS)
def test_windows(kind, device):
    indexer = hopper(device, topk=100, max_model_len=8 * K, max_scratch_mb=0.02)
    scene = Scene(indexer, [7001, 1025, 100, 2048]).fill()
    assert any(launch.window < launch.keys for launch in scene.plan(kind, [2, 1, 1, 1]).schedule.launches)
    scene.check_step(kind, [2, 1, 1, 1], spare=1)


@pytest.mark.parametrize("scale_format", ["ue8m0", "fp32"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_strided_inputs_of_every_dtype(dtype, scale_format, device):
    indexer = hopper(device, topk=16, scale_format=scale_format)
    scene = Scene(indexer, [70])
    scene.fill([scene.random(70, 257, dtype=dtype)[:, 1::2]])
    plan = scene.plan("host", [3])
    for q in (scene.random(3, 32, 128, dtype=dtype), scene.random(3, 32, 128, dtype=FP8)):
        weights = scene.random(32, 3, dtype=dtype).T
        expected = indexer.select(plan, q, weights.float().contiguous(), scene.cache)
        scene.check(plan, [3], q, weights, expected)
        for strided in (q, q.permute(2, 1, 0).contiguous().permute(2, 1, 0)):
            out = torch.empty((16, 3), dtype=torch.int32, device=device).T
            assert torch.equal(indexer.select(plan, strided, weights, scene.cache, out=out), expected)


@pytest.mark.parametrize(
    ("page_keys", "stride"), [(64, 8448), (64, 3 * 8704), (64, 8640), (16, 2128), (2, 264), (48, 6340)]
)
def test_vllms_layout_aligned_or_not(page_keys, stride, device):
    indexer = hopper(device, topk=16, block_size=page_keys)
    blocks, page_bytes = 200 // page_keys + 2, 132 * page_keys
    memory = torch.full((blocks, stride), 0x7F, dtype=torch.uint8, device=device)  # NaN as FP8
    scene = Scene(indexer, [201], cache=indexer.wrap_cache(memory[:, :page_bytes].unflatten(1, (page_keys, 132))))
    scene.fill().check_step("host", [2])
    scene.check_step("host", [1])
    stored = verify.stored_keys(scene.cache, scene.table[0], 201)
    assert torch.equal(stored.values.view(torch.uint8), scene.keys[0].values.view(torch.uint8))
    assert (memory[:, page_bytes:] == 0x7F).all()


def test_a_lone_page_with_any_stride_and_16_bytes_of_alignment(device):
    indexer = hopper(device, topk=16)
    memory = torch.zeros(16 + 64 * 132, dtype=torch.uint8, device=device)
    scene = Scene(indexer, [60], cache=indexer.wrap_cache(memory.as_strided((1, 64, 132), (16, 132, 1), 16)))
    scene.fill().check_step("host", [1])


def test_more_rows_than_one_launch_scores(device, monkeypatch):
    indexer = hopper(device, topk=16)
    scene = Scene(indexer, [90]).fill()
    monkeypatch.setattr(scoring, "MOST_ROWS", 10)
    scene.check_step("host", [25])


def test_more_decodes_than_one_launch_scores(device):
    requests = scoring.MOST_DECODES // 3 + 2
    indexer = hopper(device, topk=16, num_speculative_tokens=2, max_num_seqs=requests)
    Scene(indexer, [10 + request % 40 for request in range(requests)]).fill().check_step("host", [3] * requests)


@pytest.mark.parametrize(("heads", "tokens", "page_keys"), [(64, 1, 64), (64, 4, 16), (32, 1, 48), (32, 7, 256)])
def test_decodes_get_the_bits_that_a_prefill_gets(heads, tokens, page_keys, device, monkeypatch):
    indexer = hopper(device, num_heads=heads, topk=100, block_size=page_keys, num_speculative_tokens=tokens - 1)
    longest = 50_000 if device == "cpu" else 130_000  # more than 16 steps for a block
    scene = Scene(indexer, [longest if tokens == 1 else 2001, 101, 7, 193, 1500, 600]).fill()
    query_lens = [tokens, tokens, 1, max(tokens - 1, 1), 0, tokens]
    rows, plan = sum(query_lens), scene.plan("host", query_lens)
    q, weights = scene.queries(rows + 9)
    with monkeypatch.context() as patch:
        patch.setattr(scoring, "GENERAL_KERNELS", None)
        scene.check(plan, query_lens, q, weights, indexer.select(plan, q[:rows], weights[:rows], scene.cache))
        alone = indexer.scores(plan, q[:rows], weights[:rows], scene.cache)
    indexer._backend._pipeline.scorer.streams = False
    mixed = indexer.scores(scene.plan("host", [*query_lens[:-1], tokens + 9]), q, weights, scene.cache)
    assert torch.equal(alone[: rows - tokens].view(torch.int32), mixed[: rows - tokens].view(torch.int32))


@pytest.mark.parametrize("heads", scoring.HEAD_COUNTS)
def test_a_prefill_row_gets_the_same_bits_whatever_its_tile_holds(heads, device):
    """Some rows' terms cannot stand for their queries, so those keep relu."""
    indexer = hopper(device, num_heads=heads, topk=16)
    scene, rows = Scene(indexer, [700]).fill(), 24
    q, weights = scene.queries(rows, torch.float32)
    awkward = [5, 14, 15, 20]
    weights[5] *= 2.0**70
    weights[14] = 0
    weights[15, 1:] *= 2.0**-40  # and only those heads have a first dimension
    q[15, 0, 0] = 0
    q[20, 3, 7] = torch.nan
    plan = scene.plan("host", [rows])
    scores = indexer.scores(plan, q, weights, scene.cache).cpu()
    assert scores[20, :600].isnan().all()
    for row in range(20):
        exact, allowed = verify.true_scores(indexer, q[row], weights[row], scene.keys[0].first(600))
        assert ((scores[row, :600] - exact).abs() <= allowed / 2).all()
    best = torch.empty(rows, 16, device=device)  # scratch is written another way, up to a band's first awkward row
    indices = indexer.select(plan, q, weights, scene.cache, scores_out=best).cpu()
    assert torch.equal(best[:20].cpu().view(torch.int32), scores[:20].gather(1, indices[:20].long()).view(torch.int32))
    for first in (1, 3, 16):
        own = indexer.scores(scene.plan("host", [rows - first]), q[first:], weights[first:], scene.cache).cpu()
        assert torch.equal(own.view(torch.int32), scores[first:].view(torch.int32))
    as_decodes = torch.cat(
        [indexer.scores(scene.plan("host", [1]), q[row, None], weights[row, None], scene.cache) for row in range(20)]
    )
    kept_relu = (as_decodes.cpu()[:, :600] == scores[:20, :600]).all(1).nonzero().flatten().tolist()
    assert kept_relu == awkward[:3]


@pytest.mark.parametrize("heads", scoring.HEAD_COUNTS)
def test_with_deep_drafts_a_prefill_gets_the_bits_of_a_decode(heads, device):
    """vLLM's batch-invariant mode relies on this."""
    indexer = hopper(device, num_heads=heads, topk=16, num_speculative_tokens=UNIFORM_DECODE_TOKENS - 1)
    scene = Scene(indexer, [700]).fill()
    q, weights = scene.queries(24)
    prefill = indexer.scores(scene.plan("host", [24]), q, weights, scene.cache)
    decode = indexer.scores(scene.plan("host", [3]), q[-3:], weights[-3:], scene.cache)
    assert torch.equal(prefill[-3:].view(torch.int32), decode.view(torch.int32))


def scored_steps(plan, heads, blocks):
    """From a plan's jobs: how many steps of keys are read, and how many times each row is scored against each."""
    (words,) = (tensor.cpu() for tensor in plan.schedule.tensors)
    rows = plan.min_tokens
    jobs, order = words[: -2 * rows].view(-1, scoring.JOB_WORDS).tolist(), words[-2 * rows : -rows].tolist()
    read, scored = 0, collections.Counter()
    for place in range(blocks):
        while True:
            first, count, _, _, first_step, steps, first_turn, stop_turn, place = jobs[place][:9]
            for turn in range(first_turn, stop_turn):
                own = order[first : first + count]
                each = -(-count // -(-count * heads // scoring.HELD_VECTORS))
                read += turn < steps
                scored.update((row, first_step + turn % steps) for row in own[turn // steps * each :][:each])
            if not place:
                break
    return read, scored


@pytest.mark.parametrize("step_keys", [scoring.LEAST_DECODE_THREADS, scoring.MOST_DECODE_THREADS])
@pytest.mark.parametrize("heads", scoring.HEAD_COUNTS)
def test_shared_pages_are_read_once_and_give_the_bits_of_each_request_alone(heads, step_keys, device, monkeypatch):
    """Each request copies some of an earlier one's pages. Any page may be anywhere, since nothing is stored."""

    @settings(max_examples=3 if device == "cpu" else 30)
    @given(
        st.lists(st.tuples(st.integers(1, 1400), st.integers(0, 99), st.integers(0, 24)), min_size=2, max_size=12),
        st.sampled_from(["host", "device"]),
        st.integers(1, 2),
    )
    @example([(900, 0, 24)] * 9, "host", 2)  # more rows than a block holds
    def check(requests, kind, tokens):
        requests = [*requests, (700, 0, 5)]  # a step within top-k has no jobs
        table = torch.randint(cache.num_blocks, (len(requests), 22), dtype=torch.int32)
        for request, (_, parent, pages) in enumerate(requests[1:], 1):
            table[request, :pages] = table[parent % request, :pages]
        scene.table, scene.seq_lens = table, [length + tokens - 1 for length, _, _ in requests]
        plan, (q, weights) = scene.plan(kind, [tokens] * len(requests)), scene.queries(tokens * len(requests))
        alone = torch.empty(len(q), 100, device=device)
        assert torch.equal(
            indexer.select(plan, q, weights, cache), indexer.select(plan, q, weights, cache, scores_out=alone)
        )
        read, scored = scored_steps(plan, heads, indexer._backend._pipeline._multiprocessors)
        seen = {row: keys for row, keys in enumerate(plan.visible.tolist()) if keys > 100}
        assert scored == {(row, step): 1 for row, keys in seen.items() for step in range(ceil_div(keys, step_keys))}
        beginnings = {
            tuple(table[row // tokens, : min((step + 1) * step_keys, seen[row] + 63) // 64].tolist())
            for row, step in scored
        }
        assert read <= len(beginnings)

    monkeypatch.setattr(scoring.Piece, "decode_threads", step_keys)
    indexer = hopper(device, num_heads=heads, topk=100, num_speculative_tokens=1, max_model_len=22 * 64)
    scene = Scene(indexer, [22 * 64] * 3).fill()
    cache = scene.cache
    torch.manual_seed(0)
    check()


@pytest.mark.parametrize(
    ("capability", "fields", "variable", "said"),
    [
        ((9, 0), {}, "", "Hopper kernels on sm_90"),
        ((9, 0), {}, "triton", "Triton kernels on sm_90, FP8 tensor cores (not the Hopper kernels: DSA_INDEXER_CUDA"),
        (
            (9, 0),
            {"num_heads": 16},
            "auto",
            "not the Hopper kernels: they need an FP8 cache, and 32 or 64 heads of 128",
        ),
        ((9, 0), {"cache_dtype": "bf16"}, "", "not the Hopper kernels: they need an FP8 cache"),
        ((10, 0), {}, "", "Triton kernels on sm_100"),
    ],
)
def test_dispatch_says_what_it_chose(capability, fields, variable, said, monkeypatch):
    monkeypatch.setattr(target, "describe", lambda device, *_: target.for_capability(capability, 132))
    monkeypatch.setattr(compiler, "absence", lambda: None)
    monkeypatch.setenv(choice.VARIABLE, variable)
    assert said in Indexer(IndexerConfig(**fields), "cpu", "cuda").reason


def test_kernels_that_were_asked_for_are_not_replaced(monkeypatch):
    monkeypatch.setattr(target, "describe", lambda device, *_: target.for_capability((9, 0), 132))
    monkeypatch.setattr(compiler, "absence", lambda: "cuda-core is not installed")
    monkeypatch.setenv(choice.VARIABLE, "hopper")
    with pytest.raises(ValueError, match="asks for the Hopper kernels, but cuda-core is not installed"):
        Indexer(IndexerConfig(), "cpu", "cuda")
    monkeypatch.setenv(choice.VARIABLE, "fast")
    with pytest.raises(ValueError, match=r"DSA_INDEXER_CUDA_KERNELS must be .*'triton'"):
        Indexer(IndexerConfig(), "cpu", "cuda")
