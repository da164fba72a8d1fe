"""A field that changes selection is honoured, or refused by its name."""

import json

import pytest

from dsa_indexer import IndexerConfig, sparse_layers

GEOMETRY = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
V32 = {"model_type": "deepseek_v32", "num_hidden_layers": 8, **GEOMETRY}
V4_FLASH = {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    **GEOMETRY,
    "index_topk": 512,
}


def test_a_folder_wins_over_a_preset_of_its_name(tmp_path, monkeypatch):
    (tmp_path / "GLM-5").mkdir()
    (tmp_path / "GLM-5" / "config.json").write_text(json.dumps({**V32, "index_topk": 1024}))
    assert IndexerConfig.from_model("GLM-5").topk == 2048
    monkeypatch.chdir(tmp_path)
    assert IndexerConfig.from_model("GLM-5").topk == 1024


@pytest.mark.parametrize("model_type", ["deepseek_v4", "deepseek_ref", "my_finetune"])
def test_compression_is_read_from_the_fields_whatever_the_type(model_type):
    config = {**V4_FLASH, "model_type": model_type}
    assert list(sparse_layers(config)) == list(range(2, 43, 2))
    assert IndexerConfig.from_model(config).compress_ratio == 4


def test_sharing_on_v4_counts_the_layers_with_an_indexer():
    layers = sparse_layers({**V4_FLASH, "use_index_cache": True, "index_topk_freq": 4})
    assert [own for own, layer in layers.items() if layer.indices_from == own] == [2, 4, 12, 20, 28, 36]


@pytest.mark.parametrize("field", ["index_init_tokens", "index_local_tokens", "index_some_new_rule"])
def test_a_rule_that_is_not_supported_is_refused_by_name(field):
    with pytest.raises(ValueError, match=field):
        IndexerConfig.from_model({**V32, field: 16})


def test_the_cache_has_the_dtype_that_the_config_names():
    assert IndexerConfig.from_model({**V32, "indexer_kv_dtype": "bf16"}).cache_dtype == "bf16"


@pytest.mark.parametrize(("variable", "budget"), [("32", 32), ("512", 128)])
def test_step5_keeps_to_a_smaller_budget(monkeypatch, variable, budget):
    monkeypatch.setenv("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", variable)
    assert IndexerConfig.from_model("step5").max_scratch_mb == budget


def test_the_presets_are_the_published_models():
    flash = IndexerConfig.from_model("glm-5.3-flash")
    assert (flash.compress_ratio, flash.topk) == (4, 512)
    assert IndexerConfig.from_model("deepseek-v4.1", compress_ratio=2).max_model_len == 1 << 20


def test_a_config_cut_down_to_fewer_layers_is_read():
    assert list(sparse_layers({**V4_FLASH, "num_hidden_layers": 5})) == [2, 4]
    config = {**V32, "num_hidden_layers": 2, "indexer_types": ["full", "shared", "shared", "full"]}
    assert [layer.indices_from for layer in sparse_layers(config).values()] == [0, 0]
