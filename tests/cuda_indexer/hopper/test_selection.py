"""Hopper's selection: on an H100, and in emulation where there is no GPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dsa_indexer import reference
from dsa_indexer.cuda.hopper.runtime import build, compiler
from dsa_indexer.cuda.hopper.scoring import launch as scoring
from dsa_indexer.cuda.hopper.selection import grids, two_pass_grids
from dsa_indexer.cuda.hopper.selection import launch as selection
from dsa_indexer.intmath import round_up
from dsa_indexer.scripts.support.scene import Scene
from tests.cuda_indexer.hopper import emulated_hopper
from tests.cuda_indexer.hopper.indexers import hopper

K = 1024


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
