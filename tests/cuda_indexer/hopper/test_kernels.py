"""The Hopper kernels: on an H100, and in emulation where there is no GPU."""

import collections
import os
import shutil

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dsa_indexer import Indexer, IndexerConfig, reference
from dsa_indexer.cuda import choice, target
from dsa_indexer.cuda.hopper.runtime import build, compiler
from dsa_indexer.cuda.hopper.scoring import launch as scoring
from dsa_indexer.cuda.hopper.selection import grids, two_pass_grids
from dsa_indexer.cuda.hopper.selection import launch as selection
from dsa_indexer.cuda.scheduling import UNIFORM_DECODE_TOKENS
from dsa_indexer.intmath import ceil_div, round_up
from dsa_indexer.scripts.check import subject
from dsa_indexer.scripts.check.command import CASES
from dsa_indexer.scripts.support import verify
from dsa_indexer.scripts.support.scene import PLAN_KINDS, Scene
from tests.cuda_indexer.hopper import emulated_hopper

FP8 = torch.float8_e4m3fn
K = 1024


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids=["emulated", "sm_90"])
def device(request, monkeypatch):
    monkeypatch.delenv(choice.VARIABLE, raising=False)
    if request.param == "cuda":
        if torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs sm_90")
    elif not os.environ.get("TRITON_INTERPRET") or not shutil.which("g++"):
        pytest.skip("the emulation needs g++, and Triton's interpreter for slots")
    else:
        emulated_hopper.emulate(monkeypatch)
    return request.param


def hopper(device, **fields):
    indexer = Indexer(IndexerConfig(**{"num_heads": 32, "block_size": 64, **fields}), device, "cuda")
    assert "Hopper kernels on sm_90" in indexer.reason
    return indexer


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


def scores_like(pattern, length):
    random = torch.Generator().manual_seed(length)
    normal, position = torch.randn(length, generator=random), torch.arange(length)
    bits = torch.randint(-(2**31), 2**31, (length,), generator=random).int()
    sampled = position % selection.SAMPLE_STRIDE == 0
    return {
        "normal": normal,
        "clustered": 1000 + normal / 100,
        "tied": normal.round(),
        "repeated": normal[position % (length // 3 + 1)],
        "half tied": (normal + 2).clamp(max=0) + (position % 70 == 0) * normal.abs(),
        "close ties, misleading": torch.where(sampled, -normal.abs(), 1000 + normal.sign() / 2**13),
        "equal": torch.zeros(length).copysign(normal),
        "two values": (position % 17 == 3).float(),
        "rising": position.float(),
        "falling": -position.float(),
        "any bits": bits.view(torch.float32),
        "mostly NaN": torch.where(position % 997 == 5, normal, torch.nan),
        "all NaN": normal * torch.nan,
        "infinite": normal.sign() * torch.inf * torch.where(position % 50 == 0, 1, -normal.sign()),
        "some infinite": torch.where(position % 97 == 5, normal * torch.inf, normal),
        "high where pages start": normal + (position % 64 == 0) * 0.7,
        "high where sampled": normal + 3 * sampled,
        "low where sampled": normal - 3 * sampled,
        "NaN where sampled": torch.where(sampled, torch.nan, normal),
    }[pattern]


PATTERNS = [
    *("normal", "clustered", "tied", "equal", "two values", "rising", "falling", "any bits", "mostly NaN", "all NaN"),
    *(
        "infinite",
        "some infinite",
        "high where sampled",
        "low where sampled",
        "NaN where sampled",
        "repeated",
        "half tied",
        "close ties, misleading",
    ),
]


def select_directly(device, scores, lengths, topk, window, blocks, threads, kernel=selection.SELECT_BEST):
    pipeline = hopper(device, topk=topk)._backend._pipeline
    depth = grids.HopperSelector(topk).depth if len(scores) > window else 0
    stride = selection.SAMPLE_STRIDE
    sample_start, groups = round_up(window, 64) + depth // stride, round_up(window, 64) // stride
    space = torch.full((len(lengths), 2 * depth + sample_start + 2 * groups), 1e30, device=device)
    visible = torch.tensor(lengths, dtype=torch.int32, device=device)
    out = torch.full((len(lengths), topk), -2, dtype=torch.int32, device=device)
    best = torch.full(out.shape, 7.0, device=device)
    grid = grids.cluster_grid(len(lengths), window + depth, blocks, threads)
    if kernel is selection.SELECT_IN_TWO_PASSES:
        grid = two_pass_grids.cluster_grid(len(lengths), window, topk, blocks, threads)
    launcher = pipeline._launcher
    for first in range(0, len(scores), window):
        part = scores[first : first + window]
        space[:, 2 * depth : 2 * depth + len(part)] = part
        padded = torch.cat((part, torch.full((groups * stride - len(part),), torch.nan))).view(-1, 4, stride)
        summary = padded[..., 0]
        if kernel is selection.SELECT_BY_MAXIMA:
            summary = torch.cat((summary, padded.masked_fill(padded.isnan(), -torch.inf).amax(2)), 1)
        space[:, 2 * depth + sample_start :][:, : summary.numel()] = summary.flatten()
        with launcher:
            addresses = space[:, 2 * depth :].data_ptr(), visible.data_ptr(), out.data_ptr()
            sizes = first, first + len(part), topk, depth, sample_start, False
            arguments = (*addresses, space.stride(0), *out.stride(), *sizes, best.data_ptr(), *best.stride())
            launcher.launch(kernel, grid, selection.Arguments(*arguments))
    if kernel is selection.SELECT_WITH_SCORES:
        expected = scores[out.cpu().clamp(min=0)].masked_fill(out.cpu() < 0, -torch.inf)
        assert torch.equal(best.cpu().view(torch.int32), expected.view(torch.int32))
    return out.cpu()


def check_selection(device, pattern, kernel, topk, keys, *shape):
    scores = scores_like(pattern, keys)
    lengths = [keys, keys // 5] if device == "cpu" else [keys, keys // 5, topk + 1, topk, 0, *[keys] * 40]
    out = select_directly(device, scores, lengths, topk, *shape, kernel)
    for row, length in enumerate(lengths[:5]):
        expected = reference.top_positions(scores[:length], topk).tolist()
        assert out[row].tolist() == expected + [-1] * (topk - len(expected)), (topk, keys, shape, row)
    assert (out[5:] == out[0]).all()


@pytest.mark.parametrize("kernel", [selection.SELECT_BEST, selection.SELECT_BY_MAXIMA], ids=lambda each: each.name)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_selection_in_every_size_of_block_cluster_and_window(pattern, kernel, device):
    cases = [
        (2048, 5001, 5001, 1, 256),
        (2048, 40003, 40003, 1, 512),
        (4096, 70001, 70001, 1, 1024),
        (2048, 33002, 33002, 4, 1024),
        (2048, 70001, 70001, 8, 256),
        (1000, 30001, 9216, 2, 1024),
        (2048, 4500, K, 1, 256),
        (1, 9000, 9000, 2, 1024),
    ]
    if device == "cuda":
        cases += [(topk, K * K, K * K, blocks, 1024) for topk, blocks in ((2048, 1), (4096, 8))]
        cases += [(512, 128 * K, 128 * K, 8, 1024), (2048, 300001, 128 * K, 8, 1024), (63, 30000, 30000, 1, 256)]
    for case in cases:
        check_selection(device, pattern, kernel, *case)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_selection_in_two_passes(pattern, device):
    cases = [
        (2048, 5001, 1, 160),
        (2048, 2051, 1, 128),
        (4096, 32002, 1, 1024),
        (2048, 40003, 1, 256),
        (2048, 33002, 4, 288),
        (2048, 70001, 8, 256),
        (1, 9000, 2, 128),
        (3, 15, 1, 128),
    ]
    if device == "cuda":
        cases += [(2048, 128 * K, 8, 512), (4096, 256 * K, 8, 1024), (512, 95 * K, 1, 256), (63, 30000, 1, 960)]
    for topk, keys, *shape in cases:
        check_selection(device, pattern, selection.SELECT_IN_TWO_PASSES, topk, keys, keys, *shape)


def test_selection_of_mixed_patterns(device):
    @settings(max_examples=80)
    @given(
        patterns=st.tuples(*[st.sampled_from(PATTERNS)] * 2),
        period=st.sampled_from([2, 16, 128, 256, 5000]),
        topk=st.one_of(st.integers(1, selection.LIST), st.sampled_from([512, 2048, selection.LIST])),
        more=st.one_of(st.integers(1, 9), st.integers(1, 50 * K)),
        windows=st.integers(1, 3),
        blocks=st.sampled_from([1, 2, 8]),
        kernel=st.sampled_from(selection.BUILD.kernels),
    )
    def check(patterns, period, topk, more, windows, blocks, kernel):
        keys = topk + more
        scores = torch.where(torch.arange(keys) % period < period / 8, *(scores_like(each, keys) for each in patterns))
        window = min(keys, round_up(keys // windows + 1, K))
        if kernel is selection.SELECT_IN_TWO_PASSES:
            window = keys
        expected = reference.top_positions(scores, topk).tolist()
        row, _ = select_directly(device, scores, [keys, topk - 1], topk, window, blocks, 256, kernel).tolist()
        assert row == expected + [-1] * (topk - len(expected))

    check()


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("topk", "keys", "blocks", "threads", "kernel"),
    [
        (2048, 2050, 1, 256, selection.SELECT_BEST),
        (2048, 8191, 1, 256, selection.SELECT_BEST),
        (512, 30001, 1, 256, selection.SELECT_BEST),
        (4096, 70001, 1, 512, selection.SELECT_BEST),
        (2048, 128 * K, 8, 256, selection.SELECT_BEST),
        (512, 300001, 2, 256, selection.SELECT_BEST),
        (2048, 2050, 1, 128, selection.SELECT_IN_TWO_PASSES),
        (2048, 8191, 1, 128, selection.SELECT_IN_TWO_PASSES),
        (512, 30001, 1, 512, selection.SELECT_IN_TWO_PASSES),
        (4096, 70001, 2, 1024, selection.SELECT_IN_TWO_PASSES),
        (2048, 128 * K, 8, 512, selection.SELECT_IN_TWO_PASSES),
        (512, 300001, 4, 1024, selection.SELECT_IN_TWO_PASSES),
    ],
    ids=lambda each: getattr(each, "name", None),
)
def test_ordinary_scores_take_the_short_way(topk, keys, blocks, threads, kernel, device):
    for pattern in ("normal", "clustered", "rising", "equal"):
        select_directly(device, scores_like(pattern, keys), [keys, keys - 1], topk, keys, blocks, threads, kernel)
        assert emulated_hopper.narrowed() == (pattern == "equal"), pattern


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("pattern", ["some infinite", "high where pages start"])
def test_the_sample_for_two_passes_is_not_easily_misled(pattern, device):
    keys = 128 * K
    select_directly(device, scores_like(pattern, keys), [keys], 2048, keys, 8, 512, selection.SELECT_IN_TWO_PASSES)
    assert not emulated_hopper.narrowed()


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize(("heads", "rows", "budget"), [(32, 1, 512), (64, 1, 0.1), (32, 3, 512), (64, 3, 512)])
def test_the_scorers_write_a_sample_that_holds(heads, rows, budget, device):
    indexer = hopper(device, num_heads=heads, topk=512, max_model_len=40 * K, max_scratch_mb=budget)
    scene = Scene(indexer, [40 * K - 5]).fill()
    plan, (q, weights) = scene.plan("host", [rows]), scene.queries(rows)
    assert (plan.schedule.launches[0].window < 20 * K + 1) == (budget < 1)
    indices = indexer.select(plan, q, weights, scene.cache)
    assert not emulated_hopper.narrowed()
    scene.check(plan, [rows], q, weights, indices)


@pytest.mark.parametrize("heads", scoring.HEAD_COUNTS)
def test_maxima_serve_a_prefill_beside_decodes_that_have_none(heads, device):
    indexer = hopper(device, num_heads=heads, topk=300, max_model_len=20 * K)
    scene, query_lens = Scene(indexer, [9001, 19 * K + 3]).fill(), [1, 18]
    plan, (q, weights) = scene.plan("host", query_lens), scene.queries(sum(query_lens))
    indexer.runtime.budget.scratch.take().fill_(0xFF)  # NaN, as which a missing maximum would hide its group
    indices = indexer.select(plan, q, weights, scene.cache)
    assert device == "cuda" or not emulated_hopper.narrowed()
    scene.check(plan, query_lens, q, weights, indices)


@pytest.fixture(scope="module")
def layout_bytes():
    binary = compiler.binary(selection.BUILD)
    return {kernel: build.shared_bytes(binary, kernel) for kernel in selection.BUILD.kernels}


@given(
    rows=st.integers(1, 8 * K),
    keys=st.integers(0, grids.WIDEST_WINDOW + selection.LIST),
    only_decodes=st.booleans(),
)
def test_every_selection_grid_fits(layout_bytes, rows, keys, only_decodes):
    grid = grids.choose_grid(rows, keys, only_decodes, 132, lambda grid: 132 * K // (grid[1] * grid[2]))
    _, blocks, threads, more_shared = grid
    assert blocks <= threads // 32  # a warp sends to each block
    assert layout_bytes[selection.SELECT_BEST] + more_shared <= build.MOST_SHARED_BYTES
    assert 8 * more_shared >= max(keys / blocks, min(keys, 32 * threads))


@given(
    rows=st.integers(1, 300), keys=st.integers(0, 32 * K) | st.integers(0, K * K), topk=st.integers(1, selection.LIST)
)
def test_every_grid_for_two_passes_fits(layout_bytes, rows, keys, topk):
    grid = two_pass_grids.choose_grid(rows, keys, topk, 132, lambda grid: 132 // grid.blocks)
    if grid is None:
        assert keys > 32 * K
        return
    _, blocks, threads, more_shared = grid
    shared = layout_bytes[selection.SELECT_IN_TWO_PASSES] + more_shared
    assert max(32 * blocks, selection.LEAST_TWO_PASS_THREADS) <= threads <= selection.MOST_THREADS
    assert keys / blocks <= (selection.MOST_SPANS - 1) * selection.SPAN
    assert more_shared >= 4 * max(topk, selection.LEAST_COLUMNS) + keys / blocks / 8
    assert shared <= build.MOST_SHARED_BYTES
    if rows <= 132:  # each block has a multiprocessor to itself
        assert rows * blocks <= 132
        assert 2 * shared > build.MOST_SHARED_BYTES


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
