import json

import pytest

from dsa_indexer import IndexerConfig
from dsa_indexer.families.model_config import PRESETS
from dsa_indexer.families.screening import names_an_indexer

V32 = {"model_type": "deepseek_v32", "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
BLOCKS = {"candidate_block_size": 8, "candidate_topk_blocks": 2048}


def geometry(config):
    return config.num_heads, config.head_dim, config.topk, config.compress_ratio


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("deepseek-v3.2", (64, 128, 2048, 1)),
        ("deepseek-v4", (64, 128, 512, 4)),
        ("GLM-5", (32, 128, 2048, 1)),
        ("glm-5.3-flash", (32, 128, 512, 4)),
        ("step5", (16, 256, 512, 8)),
    ],
)
def test_presets(preset, expected):
    config = IndexerConfig.from_model(preset, max_model_len=32768)
    assert (geometry(config), config.max_model_len) == (expected, 32768)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_or_its_config_file(tmp_path, encoding):
    nested = {"model_type": "vision", "text_config": {**V32, "index_n_heads": 32, "max_position_embeddings": 5000}}
    (tmp_path / "config.json").write_text(json.dumps(nested, indent=2), encoding=encoding, newline="\r\n")
    for model in (tmp_path, str(tmp_path / "config.json"), nested):
        config = IndexerConfig.from_model(model)
        assert (geometry(config), config.max_model_len) == ((32, 128, 2048, 1), 5000)


@pytest.mark.parametrize(
    "ratios", [{"compress_ratios": [0, 4, 128]}, {"compress_rates": {"compressed_sparse_attention": 4}}]
)
def test_deepseek_v4_compresses(ratios):
    config = IndexerConfig.from_model({**V32, "model_type": "deepseek_v4", "index_topk": 512, **ratios})
    assert (geometry(config), config.block_size, config.page_keys) == ((64, 128, 512, 4), 256, 64)


def test_other_models_give_their_own_ratio_or_take_one():
    assert IndexerConfig.from_model({**V32, "compress_ratios": [0, 0, 1]}).compress_ratio == 1
    halved = {**V32, "compress_ratios": [2, 2], "candidate_source_layer_id": -1}
    assert IndexerConfig.from_model(halved).compress_ratio == 2
    assert geometry(IndexerConfig.from_model("deepseek-v4.1", compress_ratio=2)) == (32, 128, 512, 2)


def test_a_hub_id(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    (tmp_path / "config.json").write_text(json.dumps(V32))
    monkeypatch.setattr(hub, "hf_hub_download", lambda model, file: {"org/model": tmp_path}[model] / file)
    assert geometry(IndexerConfig.from_model("org/model")) == (64, 128, 2048, 1)
    with pytest.raises(ValueError, match="'org/other' is no preset or path, and Hugging Face gave no config"):
        IndexerConfig.from_model("org/other")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"model_type": "llama"}, "'llama'.* has no indexer"),
        ({**V32, "index_kpool": 3}, r"index_topk .* must be a multiple of index_kpool \(3\), got 2048"),
        ({**V32, "indexer_kv_dtype": "mxfp4"}, "uses an MXFP4 cache"),
        ({"model_type": "step5", "sparse_config": {"enabled": False}}, "its sparse_config is not enabled"),
        ({"model_type": "minicpm", "sparse_config": {"topk": 64}}, "another kind of sparse attention"),
        (
            {"sparse_config": {"proxy_dim": 256, "sparse_indexer_num_k_heads": 2}},
            "num_k_heads .* must be one of 1, got 2",
        ),
        ("deepseek-v4.1", r"mixes compression ratios \[1, 2\]"),
        ({**V32, "compress_ratios": [2, 0, 1]}, r"mixes compression ratios \[1, 2\]: pass compress_ratio"),
        ({**V32, "compress_ratios": "2"}, "must be a list of integers"),
        ("deepseek", "must be a preset .*deepseek-v3.2"),
        ("", "must be a preset"),
        ("missing/config.json", "must be a preset"),
    ],
)
def test_models_that_cannot_be_read(model, message):
    with pytest.raises(ValueError, match=message):
        IndexerConfig.from_model(model)


@pytest.mark.parametrize(
    ("config", "indexed"),
    [
        *((preset, True) for preset in PRESETS.values()),
        ({"model_type": "step5", "sparse_config": {}}, True),
        ({"step3p5_sparse_config": {"topk": 8}}, True),
        ({"dsa_config": {"dsa_layers": [1]}}, True),
        ({"model_type": "step5", "sparse_config": {"enabled": False}}, False),
        ({"model_type": "minicpm", "sparse_config": {"topk": 64}}, False),
        ({"index_topk": 0, "candidate_source_layer_id": -1, "dsa_config": None}, False),
        ({**V32, "index_topk": 0, "index_n_heads": 0}, False),
    ],
)
def test_which_models_have_an_indexer(config, indexed):
    assert names_an_indexer(config.get) == indexed


@pytest.mark.parametrize("key", ["index_topk", "index_n_heads", "max_position_embeddings"])
def test_a_count_is_whole_or_its_key_is_named(key):
    assert IndexerConfig.from_model({**V32, key: 128.0}) == IndexerConfig.from_model({**V32, key: 128})
    for value in ("128k", 1.5):
        with pytest.raises(TypeError, match=f"{key} of the model must be an integer"):
            IndexerConfig.from_model({**V32, key: value})
    with pytest.raises(TypeError, match="proxy_dim of the sparse_config of the model must be an integer"):
        IndexerConfig.from_model({"sparse_config": {"proxy_dim": "256"}})


def test_damaged_files(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        IndexerConfig.from_model(tmp_path)
    for text, message in (('{\n"a": 1,,', "not valid JSON.*line 2"), ("[]", "must hold a JSON object")):
        (tmp_path / "config.json").write_text(text)
        with pytest.raises(ValueError, match=message):
            IndexerConfig.from_model(tmp_path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_heads": 129}, "num_heads must be between 1 and 128, got 129"),
        ({"topk": 0}, "topk must be between 1 and 4096, got 0"),
        ({"topk": 2048.0}, "topk must be an integer, got 2048.0"),
        ({"max_num_seqs": True}, "max_num_seqs must be an integer"),
        ({"max_num_prefill_seqs": 33}, "max_num_prefill_seqs must be between 1 and 32"),
        ({"compress_ratio": 3}, r"block_size must be a multiple of compress_ratio \(3\), got 128"),
        ({"cache_dtype": "mxfp4"}, "cache_dtype must be one of 'fp8', 'bf16', got 'mxfp4': MXFP4 caches are not"),
        ({"head_groups": 3}, r"head_groups must divide num_heads \(64\), got 3"),
        ({"selects": "blocks"}, "selects must be one of 'keys', 'pools', 'regions'"),
        ({"select_tail": False}, "select_tail=False needs selects='pools'"),
        ({"max_scratch_mb": float("nan")}, "max_scratch_mb must be above 0"),
        ({"max_scratch_mb": "512"}, "max_scratch_mb must be a number"),
        ({"max_num_batched_tokens": 3, "num_speculative_tokens": 3}, r"must hold a decode .*\(4\), got 3"),
        ({"max_num_batched_tokens": 3, "max_num_prefill_seqs": 4}, r"must hold a token for each .*\(4\), got 3"),
        ({"first_keys": -1}, "first_keys must be between 0 and 4096, got -1"),
        ({"first_keys": 16, "recent_keys": 2033}, r"recent_keys must be at most topk \(2048\), got 16 \+ 2033"),
        ({"candidate_block_size": 8}, "must be given together, got 8 and None"),
        ({**BLOCKS, "candidate_topk_blocks": 0}, "candidate_topk_blocks must be between 1 and 4096, got 0"),
        ({**BLOCKS, "candidate_topk_blocks": 255}, r"must be at least topk \(2048\), got 8 \* 255"),
        ({**BLOCKS, "candidate_block_size": 6, "block_size": 48}, "must be a power of two"),
        ({**BLOCKS, "compress_ratio": 32}, r"divides block_size / compress_ratio \(4\), got 8"),
        ({**BLOCKS, "recent_keys": 1}, "first_keys and recent_keys must be 0 with candidate blocks"),
        ({"pad": 1}, "pad must be one of"),
    ],
)
def test_bad_fields(fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        IndexerConfig(**fields)


def test_the_budget_defaults_to_vllms(monkeypatch):
    variable = "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB"
    monkeypatch.delenv(variable, raising=False)
    assert IndexerConfig().max_scratch_mb == 512
    monkeypatch.setenv(variable, "64")
    assert (IndexerConfig().max_scratch_mb, IndexerConfig(max_scratch_mb=8).max_scratch_mb) == (64, 8)
    monkeypatch.setenv(variable, "lots")
    with pytest.raises(ValueError, match=f"{variable} must be a number of MiB, got 'lots'"):
        IndexerConfig()


def test_page_bytes():
    assert IndexerConfig(block_size=64).page_bytes == 8448
    assert IndexerConfig(block_size=256, compress_ratio=4, cache_dtype="bf16").page_bytes == 16384
