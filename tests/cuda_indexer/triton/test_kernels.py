"""What is particular to the cuda back end: its codecs, vLLM's layout, long rows and bit-for-bit invariance."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dsa_indexer import Indexer, IndexerConfig, reference
from dsa_indexer.cuda.scheduling import ranking_bytes
from dsa_indexer.cuda.triton.selection import TritonRanking
from dsa_indexer.cuda.triton.tiling import Selector
from dsa_indexer.scripts.support import verify
from dsa_indexer.scripts.support.scene import Scene
from tests.support import backends

FP8 = torch.float8_e4m3fn
ON_GPUS = [backends.CUDA, backends.CUDA_WITHOUT_FP8]


@pytest.mark.parametrize("where", backends.TRITON)
def test_fp8_rounding_at_every_code_and_midpoint(where):
    codes = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    middles = (codes[1:] + codes[:-1]) / 2
    values = torch.cat([codes, middles, middles.nextafter(codes[1:]), middles.nextafter(codes[:-1])])
    values = torch.cat([values, -values])
    k = torch.zeros(len(values), 32)
    k[:, 0], k[:, 1] = values, 448  # which makes every scale 1
    scene = Scene(Indexer(IndexerConfig(num_heads=2, head_dim=32), **where), [len(k)]).fill([k])
    stored = verify.stored_keys(scene.cache, scene.table[0], len(k))
    assert torch.equal(stored.values.view(torch.uint8), k.to(FP8).view(torch.uint8))

    q = torch.zeros(1, 2, 32)
    q[0, :, 0] = torch.tensor([1, -1])
    inputs = (tensor.to(scene.indexer.device) for tensor in (q, torch.tensor([[1.0, -1.0]])))
    scores = scene.indexer.scores(scene.plan("host", [1]), *inputs, scene.cache)
    assert torch.equal(scores[0].cpu(), values.to(FP8).float())


@pytest.mark.parametrize("where", backends.TRITON)
@pytest.mark.parametrize(("page_keys", "stride"), [(64, 8448), (64, 8640), (64, 3 * 8704), (2, 264)])
def test_vllms_layout_is_used_in_place(page_keys, stride, where):
    indexer = Indexer(IndexerConfig(num_heads=8, topk=16, block_size=page_keys), **where)
    blocks, page_bytes, length = 5, 132 * page_keys, 4 * page_keys + 1
    memory = torch.full((blocks, stride), 0x7F, dtype=torch.uint8, device=indexer.device)  # NaN as FP8
    cache = indexer.wrap_cache(memory[:, :page_bytes].unflatten(1, (page_keys, 132)))
    scene = Scene(indexer, [length], cache=cache).fill()
    scene.check_step("host", [2])

    memory, keys = memory.cpu(), scene.keys[0]
    for position in range(length):
        page, offset = memory[scene.table[0, position // page_keys]], position % page_keys
        assert torch.equal(page[128 * offset :][:128], keys.values[position].view(torch.uint8))
        assert page[128 * page_keys + 4 * offset :][:4].view(torch.float32) == keys.scales[position]
    assert (memory[:, page_bytes:] == 0x7F).all()


def planted(pattern, length):
    random = torch.Generator().manual_seed(length)
    normal, position = torch.randn(length, generator=random), torch.arange(length)
    bits = torch.randint(-(2**31), 2**31, (length,), generator=random).int()
    return {
        "normal": normal,
        "tied": normal.round(),
        "rising": position.float(),
        "one high in a group": normal + 10 * (position % 32 == 0),  # so that no fewer than k groups will do
        "in pairs": normal[position // 2],
        "heavy tail": (20 * normal).exp(),
        "infinite": torch.where(position % 50 == 0, normal * torch.inf, normal),
        "any bits": bits.view(torch.float32) * 1.0,  # like any score, a product: its NaNs are quiet
        "mostly NaN": torch.where(position % 997 == 5, normal, torch.nan),
    }[pattern]


PATTERNS = [
    "normal",
    "tied",
    "rising",
    "one high in a group",
    "in pairs",
    "heavy tail",
    "infinite",
    "any bits",
    "mostly NaN",
]


def select_directly(scores, lengths, topk, window):
    selector, keys = Selector(topk), len(scores)
    window = min(window, selector.widest_window(keys))
    out = torch.empty((len(lengths), topk), dtype=torch.int32, device=scores.device)
    memory = out.new_empty(len(lengths) * sum(ranking_bytes(selector, keys, window)), dtype=torch.uint8)
    ranking = TritonRanking(selector, memory, len(lengths), keys, window)
    for first in range(0, keys, window):
        part = scores[first : first + window]
        ranking.scores.fill_(1e30)[:, : len(part)] = part
        ranking.select(out.new_tensor(lengths), first, out, None)
    for row in {*range(min(len(lengths), 4)), len(lengths) - 1}:
        expected = reference.top_positions(scores[: lengths[row]].cpu(), topk).tolist()
        assert out[row].tolist() == expected + [-1] * (topk - len(expected)), (topk, keys, row)


@pytest.mark.parametrize("where", [backends.INTERPRETER, backends.CUDA])
def test_selection_of_mixed_patterns(where):
    @settings(max_examples=25)
    @given(
        patterns=st.tuples(*[st.sampled_from(PATTERNS)] * 2),
        period=st.sampled_from([2, 16, 5000]),
        topk=st.one_of(st.integers(1025, 2048), st.just(2048)),
        more=st.one_of(st.integers(1, 9), st.integers(1, 60000)),
    )
    def check(patterns, period, topk, more):
        keys = topk + more
        scores = torch.where(torch.arange(keys) % period < period / 8, *(planted(each, keys) for each in patterns))
        select_directly(scores.to(where["device"]), [keys], topk, keys)

    check()


@pytest.mark.parametrize("where", [backends.INTERPRETER, backends.CUDA])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_selection_across_tiles_segments_and_windows(pattern, where):
    device = where["device"]
    cases = [(4096, 70001, 70001), (2048, 20001, 9216), (2048, 100_000, 100_000), (100, 9000, 9000)]
    if device == "cuda":
        cases += [
            (topk, keys, keys) for topk in (1, 1000, 2048, 4096) for keys in (4097, 8193, 32769, 1 << 17, 1100001)
        ]
    for topk, keys, window in cases:
        lengths = [keys] if device == "cpu" else [keys, keys // 2, topk, 0, *[keys - 1] * (140 * (keys < 1 << 20))]
        select_directly(planted(pattern, keys).to(device), lengths, topk, window)


@pytest.mark.parametrize("where", ON_GPUS)
@pytest.mark.parametrize("heads", [64, 32, 8])
def test_a_row_depends_on_nothing_but_its_request(heads, where):
    """Not on the budget, the pages, the other requests, the kind of plan or where the prefill was cut."""
    length, rows = 20000, 37
    k = torch.randn(length, 128, generator=torch.Generator().manual_seed(0))

    def results(budget=512, block_size=64, neighbours=(), cut=0, kind="host", own_rows=rows):
        indexer = Indexer(IndexerConfig(num_heads=heads, block_size=block_size, max_scratch_mb=budget), **where)
        scene = Scene(indexer, [*[9000] * len(neighbours), length], seed=block_size)
        scene.fill([*[k[-9000:]] * len(neighbours), k])
        query_lens = [*neighbours, own_rows - cut]
        random = torch.Generator().manual_seed(1)
        q, weights = (
            torch.randn(100, heads, *more, generator=random)[-sum(query_lens) :].cuda() for more in ((128,), ())
        )
        inputs = scene.plan(kind, query_lens), q, weights, scene.cache
        return [method(*inputs)[-min(own_rows, 20) :, :length] for method in (indexer.select, indexer.scores)]

    variations = [
        {"budget": 0.2},
        {"block_size": 16},
        {"block_size": 256},
        {"neighbours": (1, 4, 2)},
        {"kind": "device"},
    ]
    for own_rows, more in ((rows, [{"cut": 1}, {"cut": 14}]), (1, [{"kind": "blocks"}])):
        expected = results(own_rows=own_rows)
        for variation in variations + more:
            assert all(map(torch.equal, results(own_rows=own_rows, **variation), expected)), variation


@pytest.mark.parametrize("where", ON_GPUS)
def test_element_offsets_beyond_32_bits(where):
    indexer = Indexer(IndexerConfig(num_heads=8, topk=4), **where)
    scene = Scene(indexer, [600]).fill()
    memory = torch.empty((3, 2**31 + 16), dtype=torch.bfloat16, device="cuda")
    q, weights = scene.queries(3)
    far_q = memory[:, :1024].unflatten(1, (8, 128)).copy_(q)
    plan = scene.plan("host", [3])
    out = indexer.select(plan, far_q, weights, scene.cache, out=memory.view(torch.int32)[:, -4:])
    scene.check(plan, [3], q, weights, out)


@pytest.mark.parametrize("where", [backends.INTERPRETER, backends.CUDA])
def test_the_smallest_budget_works(where):
    fields = {"num_heads": 4, "head_dim": 32, "topk": 1100, "max_model_len": 4096}
    with pytest.raises(ValueError, match="max_scratch_mb must be at least") as error:
        Indexer(IndexerConfig(**fields, max_scratch_mb=0.001), **where)
    least = float(str(error.value).split()[5])
    Scene(Indexer(IndexerConfig(**fields, max_scratch_mb=least), **where), [4096, 1500]).fill().check_step(
        "host", [2, 1]
    )
