"""Compressed keys, pools, regions and shared layers, against plain Python and transformers' own modules."""

import pytest
import torch

from dsa_indexer import Indexer, IndexerConfig, SparseLayer, sparse_layers
from dsa_indexer.checks import FP8
from dsa_indexer.scripts.support.memory import peak_scratch
from dsa_indexer.scripts.support.scene import PLAN_KINDS, Scene
from tests.support import backends

LIMITS = {"max_model_len": 1024, "max_num_batched_tokens": 1024, "max_num_seqs": 4}
V32 = {"index_n_heads": 4, "index_head_dim": 32, "index_topk": 8}


def preset(name, where=None, **fields):
    return Indexer(IndexerConfig.from_model(name, **{**LIMITS, **fields}), **(where or {"device": "cpu"}))


def select(scene, kind, query_lens):
    """The plan, the checked indices, and the tokens that each row sees."""
    plan = scene.plan(kind, query_lens, spare=1)
    q, weights = scene.queries(plan.padded_tokens)
    indices = scene.indexer.select(plan, q, weights, scene.cache)
    scene.check(plan, query_lens, q, weights, indices)
    return plan, indices, [*scene.rows(query_lens), (-1, 0)]


def valid(row):
    return [index for index in row.tolist() if index >= 0]


@pytest.mark.parametrize("where", [backends.REFERENCE, backends.HPU_ON_CPU, *backends.TRITON])
@pytest.mark.parametrize("stride", [8640, 2 * 8704])
def test_v4_reads_and_writes_its_own_pages_of_a_packed_pool(stride, where):
    indexer = preset("deepseek-v4", where, topk=8, num_heads=4)
    pool = torch.full((4, stride), 0x38, dtype=torch.uint8, device=indexer.device)
    cache = indexer.wrap_cache(pool[:, 192 : 192 + 8448].unflatten(1, (64, 132)))
    Scene(indexer, [300, 3], cache=cache).fill().check_step("host", [2, 1])
    assert (pool[:, :192] == 0x38).all()
    assert (pool[:, 192 + 8448 :] == 0x38).all()


@pytest.mark.parametrize("kind", PLAN_KINDS)
def test_static_programs_never_copy_a_packed_pool(kind):
    indexer = preset("deepseek-v4", topk=8, num_heads=4, max_scratch_mb=2)
    pool = torch.zeros((1024, 8640), dtype=torch.uint8)
    scene = Scene(indexer, [300, 3], cache=indexer.wrap_cache(pool[:, :8448].unflatten(1, (64, 132)))).fill()
    scene.check_step(kind, [2, 1])
    plan = scene.plan(kind, [2, 1])
    q, weights = scene.queries(plan.padded_tokens)
    assert 0 < peak_scratch(indexer, lambda: indexer.select(plan, q, weights, scene.cache)) <= 2 << 20
    assert 0 < peak_scratch(indexer, lambda: indexer.store(plan, q[:, 0], scene.cache)) <= 2 << 20


@pytest.mark.parametrize("where", [backends.HPU_ON_CPU, backends.CUDA])
@pytest.mark.parametrize("block_size", [64, 128])
def test_v41_mixes_two_ratios_in_one_scratch(block_size, where):
    first = preset("deepseek-v4.1", where, compress_ratio=1, block_size=block_size, topk=16)
    config = IndexerConfig.from_model("deepseek-v4.1", **LIMITS, compress_ratio=2, block_size=block_size, topk=16)
    scenes = [Scene(each, [201, 1]).fill() for each in (first, Indexer(config, **where, share_scratch_with=first))]
    for scene in scenes:
        scene.check_step("host", [5, 1])
    assert [scene.cache.keys.shape[1] for scene in scenes] == [block_size, block_size // 2]


@pytest.mark.parametrize("name", ["deepseek-v4", "glm-5.3-flash", "step5"])
def test_a_token_whose_own_slot_is_padding_closes_no_group(name):
    indexer = preset(name)
    ratio, cache = indexer.config.compress_ratio, indexer.new_cache(1)
    slots = [-1 if token == ratio - 1 else token for token in range(2 * ratio)]
    plan = indexer.plan([2 * ratio], [2 * ratio], torch.zeros((1, 1), dtype=torch.int32), slot_mapping=slots)
    indexer.store(plan, torch.ones(2 * ratio, indexer.config.head_dim), cache)
    assert cache.keys[0].float().any(1).nonzero().flatten().tolist() == [1]


@pytest.mark.parametrize("kind", PLAN_KINDS)
@pytest.mark.parametrize("tail", [True, False])
def test_pools_expand_to_tokens(tail, kind):
    scene = Scene(preset("glm-5.3-flash", topk=3, select_tail=tail, compress_ratio=16), [208, 33, 5]).fill()
    plan, indices, rows = select(scene, kind, [3, 3, 1])
    buffer = torch.full((9, 128), 7, dtype=torch.int32)
    tokens = scene.indexer.expand_pools(plan, indices, out=buffer)
    assert tokens.shape == (8, 48 + 15 * tail)
    assert (buffer[8:] == 7).all()
    assert (buffer[:, 48 + 15 * tail :] == 7).all()
    for (_, seen), pools, row in zip(rows, indices, tokens.tolist(), strict=True):
        expected = [16 * pool + offset for pool in valid(pools) for offset in range(16)]
        expected += range(seen // 16 * 16, seen) if tail else []
        assert row == expected + [-1] * (len(row) - len(expected))


@pytest.mark.parametrize(
    ("where", "kind"),
    [
        *(pytest.param({"device": "cpu"}, kind, id=kind) for kind in PLAN_KINDS),
        *(pytest.param(*each.values, "host", id=each.id, marks=each.marks) for each in backends.TRITON),
        pytest.param(*backends.REFERENCE.values, "host", id="reference"),
    ],
)
def test_regions_for_each_head_group(where, kind):
    indexer = preset("step5", where, topk=4, block_size=32, num_heads=8, head_groups=2)
    scene = Scene(indexer, [97, 8]).fill()
    plan, indices, rows = select(scene, kind, [2, 1])
    assert plan.visible.tolist() == [11, 12, 0, 0]  # position 95 closes region 11, and does not rank it
    assert not torch.equal(indices[:, 0], indices[:, 1])
    padded, history = indexer.format_regions(plan, indices), indexer.format_regions(plan, indices, history_only=True)
    assert padded.dtype == history.dtype == torch.int64
    assert torch.equal(history, indices.long())
    for group in range(2):
        starts, pages = (each.tolist() for each in indexer.list_pages(plan, indices[:, group], block_stride=10))
        assert set(pages[starts[-1] :]) == {-1}
        for row, (request, seen) in enumerate(rows):
            regions = [*valid(indices[row, group]), (seen - 1) // 8] if seen else []
            assert padded[row, group].tolist() == [-1] * (5 - len(regions)) + regions
            own_pages = [int(scene.table[request, region // 4]) * 10 + region % 4 for region in regions]
            assert pages[starts[row] : starts[row + 1]] == own_pages


def test_a_step_within_topk_is_not_scored_and_lists_its_pages_directly():
    indexer = preset("step5", topk=6, block_size=16)
    scene = Scene(indexer, [40, 9]).fill()
    plan, indices, _ = select(scene, "host", [2, 2])
    assert indexer.runtime.scored_pairs(plan) == 0
    for direct, selected in zip(indexer.list_pages(plan), indexer.list_pages(plan, indices[:, 3]), strict=True):
        assert torch.equal(direct, selected)
    taller = torch.nn.functional.pad(indices[:, 0], (0, 0, 0, 2))  # as a server's buffer is
    assert indexer.list_pages(plan, taller)[0].tolist() == [0, 5, 10, 11, 13, 13, 13, 13]
    assert indexer.list_pages(indexer.plan([], [], scene.table, 0), taller)[0].tolist() == [0] * 8
    narrow = indexer.format_regions(plan, indices, num_regions=5, dtype=torch.int32)[:, 0]
    assert narrow.tolist() == [[-1, 0, 1, 2, 3, 4]] * 2 + [[-1] * 5 + [0], [-1] * 4 + [0, 1], [-1] * 6]
    with pytest.raises(ValueError, match=r"indices must be given for a step with more than topk \(6\) regions"):
        indexer.list_pages(Scene(indexer, [57]).plan("host", [1]))


@pytest.mark.parametrize("where", [backends.REFERENCE, backends.HPU_ON_CPU, backends.CUDA])
def test_unscaled_keys_are_plain_fp8_in_a_servers_strided_bytes(where):
    indexer = preset("step5", where, block_size=16)
    pool = torch.ones((3, 2, 2, 256), dtype=torch.uint8, device=indexer.device)
    cache = indexer.wrap_cache(pool[:, 1])
    assert (indexer.config.page_bytes, len(cache.tensors), cache.scales) == (512, 1, None)
    k = torch.linspace(-500, 500, 24 * 256, device=indexer.device).view(24, 256)
    indexer.store(indexer.plan([24], [24], torch.tensor([[2, 1]], dtype=torch.int32)), k, cache)
    expected = torch.ones_like(pool)
    expected[2, 1], expected[1, 1, :1] = k[7::8].clamp(-448, 448).to(FP8).view(torch.uint8).split(2)
    assert torch.equal(pool, expected)


@pytest.mark.parametrize("where", [backends.HPU_ON_CPU, backends.CUDA])
def test_step5_stays_within_128_mib_at_a_million_tokens(where):
    indexer = Indexer(IndexerConfig.from_model("step5"), **where)
    rows, cache = 4096 if where["device"] == "cuda" else 16, indexer.new_cache(1)
    plan = indexer.plan([rows], [1 << 20], torch.zeros((1, 8192), dtype=torch.int32))
    q, weights = Scene(indexer, [1]).queries(rows)
    out = torch.empty((rows, 4, 512), dtype=torch.int32, device=indexer.device)
    assert 0 < peak_scratch(indexer, lambda: indexer.select(plan, q, weights, cache, out)) <= 128 << 20
    assert (out == torch.arange(512, device=indexer.device)).all()  # every score ties


def test_refusals_name_what_they_refuse():
    v4, step5 = preset("deepseek-v4"), preset("step5", topk=2, pad=False)
    with pytest.raises(ValueError, match="68-byte rows of an MXFP4 cache"):
        v4.wrap_cache(torch.zeros((1, 64, 68), dtype=torch.uint8))
    with pytest.raises(ValueError, match="scales must be None for unscaled keys"):
        step5.wrap_cache(torch.zeros((1, 16, 256), dtype=torch.uint8), torch.ones(1, 16))
    with pytest.raises(ValueError, match=r"ratios \[1, 2\]: pass compress_ratio as one of them, got 4"):
        preset("deepseek-v4.1", compress_ratio=4)
    scene, scaled = Scene(step5, [9]), Scene(preset("step5", scale_format="ue8m0"), [9])
    for own, other, message in ((scene, scaled, "no scales for scale_format='none'"), (scaled, scene, "scales for")):
        with pytest.raises(ValueError, match=f"cache must have {message}"):
            own.indexer.store(own.plan("host", [2]), torch.ones(2, 256), other.cache)
    plan, indices = scene.plan("host", [2]), torch.zeros((2, 4, 2), dtype=torch.int32)
    with pytest.raises(ValueError, match="expand_pools needs a config with selects='pools', got selects='regions'"):
        step5.expand_pools(plan, indices)
    with pytest.raises(ValueError, match=r"indices must have shape \[tokens, 2\], got \[2, 4, 2\]"):
        step5.list_pages(plan, indices)
    for out, message in ((indices[:, 0], r"shape \[tokens, 4, topk\]"), (indices[:, :1].expand(2, 4, 2), "overlap")):
        with pytest.raises(ValueError, match=message):
            step5.select(plan, *scene.queries(2), scene.cache, out)


def test_layers_of_each_family():
    v41 = {"compress_ratios": [0, 2, 2, 2, 1, 1], "kv_source_layer_ids": [1, 4], "index_source_layer_ids": [1, 3, 4]}
    assert sparse_layers({"text_config": {**v41, "num_hidden_layers": 6}}) == {
        1: SparseLayer(2, 1, 1),
        2: SparseLayer(2, 1, 1),
        3: SparseLayer(2, 3, 1),
        4: SparseLayer(1, 4, 4),
        5: SparseLayer(1, 4, 4),
    }
    v4 = {"model_type": "deepseek_v4", "num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4, 4]}
    assert sparse_layers(v4) == {1: (4, 1, 1), 3: (4, 3, 3)}
    step5 = {"sparse_config": {}, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    assert sparse_layers(step5) == {1: (8, 1, 1)}
    nulls = {
        "model_type": "new",
        **V32,
        "num_hidden_layers": 1,
        "index_topk_freq": None,
        "index_skip_topk_offset": None,
    }
    assert sparse_layers(nulls) == {0: (1, 0, 0)}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_hidden_layers": None}, "the model gives no num_hidden_layers"),
        ({"indexer_types": ["full"]}, "indexer_types of the model must be a list that covers 3 layers"),
        ({"index_topk_pattern": "FXF"}, "must have an F or S for each layer"),
        ({"index_topk_pattern": "SFF"}, "layer 0 of the model shares indices, but no earlier layer has any"),
        ({"index_topk_freq": 0.5}, "index_topk_freq of the model must be an integer"),
        ({"compress_ratios": [1, 2]}, "compress_ratios of the model must cover 3 layers"),
        ({"compress_ratios": [1, -2, 1]}, "compress_ratios of the model must hold only"),
        ({"model_type": "llama"}, "model_type 'llama'. has no indexer"),
        ({"model_type": "step5", "sparse_config": {"enabled": False}}, "its sparse_config is not enabled"),
    ],
)
def test_bad_layer_keys(keys, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sparse_layers({"num_hidden_layers": 3, **keys})


@pytest.mark.parametrize(
    ("name", "class_name"),
    [
        ("deepseek-v3.2", "DeepseekV32Config"),
        ("deepseek-v4", "DeepseekV4Config"),
        ("glm-5", "GlmMoeDsaConfig"),
        ("glm-5.3-flash", "Glm5NextTextConfig"),
    ],
)
def test_presets_and_layers_follow_transformers_configs(name, class_name):
    transformers = pytest.importorskip("transformers")
    if not hasattr(transformers, class_name):
        pytest.skip(f"this transformers has no {class_name}")
    config = getattr(transformers, class_name)().to_dict()
    if "index_kpool" in config:  # the class's default is not the published model's
        config["index_kpool"] = 4
    assert IndexerConfig.from_model(config) == IndexerConfig.from_model(name)
    indexed = ("indexed_attention", "compressed_sparse_attention", "deepseek_sparse_attention")
    expected = [layer for layer, kind in enumerate(config["layer_types"]) if kind in indexed]
    assert list(sparse_layers(config)) == list(sparse_layers({**config, "layer_types": None})) == expected


@pytest.mark.parametrize("tail", [True, False])
def test_pools_equal_transformers_own_indexer(tail):
    modeling = pytest.importorskip("transformers.models.glm5_next.modeling_glm5_next")
    if not hasattr(modeling, "select_compression_indices"):
        pytest.skip("this transformers has an older interface")
    sizes = {"hidden_size": 32, "q_lora_rank": 32, "index_n_heads": 16, "index_head_dim": 16, "index_topk": 12}
    config = modeling.Glm5NextTextConfig(**sizes, index_kpool=4, index_kpool_always_select_tail=tail)
    torch.manual_seed(0)
    module = modeling.Glm5NextTextIndexer(config, 0).requires_grad_(False)
    # Quarters: their pools' means are exact in BF16, so both sides score the same numbers.
    for part in (module.wq_b, module.k_norm):
        part.register_forward_hook(lambda _, inputs, output: (output * 4).round() / 4)
    hidden = torch.randn(1, 70, 32)
    expected = module(hidden, hidden, torch.arange(71)[None])[0]

    indexer = Indexer(IndexerConfig.from_model(config.to_dict(), **LIMITS, cache_dtype="bf16"), "cpu")
    k = module.k_norm(module.wk(hidden[0]))
    k[3::4] = k[:68].view(17, 4, 16).mean(1)  # a new module's gates are zero
    cache, plan = indexer.new_cache(1), indexer.plan([70], [70], torch.zeros((1, 1), dtype=torch.int32))
    indexer.store(plan, k, cache)
    pools = indexer.select(plan, module.wq_b(hidden[0]).view(70, 16, 16), module.weights_proj(hidden[0]), cache)
    tokens = indexer.expand_pools(plan, pools)
    assert tokens.shape == expected.shape
    assert [valid(row) for row in tokens] == [sorted(valid(row)) for row in expected]
