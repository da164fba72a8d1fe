"""A field that changes selection is honoured, or refused by its name."""

import copy
import json
import pickle

import pytest

from dsa_indexer import IndexerConfig, SparseLayer, sparse_layers
from dsa_indexer.families.model_config import PRESETS

GEOMETRY = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
V32 = {"model_type": "deepseek_v32", "num_hidden_layers": 8, **GEOMETRY}
V4_FLASH = {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    **GEOMETRY,
    "index_topk": 512,
}
V41 = PRESETS["deepseek-v4.1"]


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


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({**V32, "index_some_new_rule": 16}, "index_some_new_rule"),
        ({**V4_FLASH, "index_local_tokens": 16}, "index_local_tokens of the model counts tokens"),
        ({**V41, "candidate_source_layer_id": 21}, "candidate_source_layer_id .* runs an indexer, got 21"),
        ({**V41, "candidate_source_layer_id": 14}, r"must have one compression ratio, got \[1, 2\]"),
        ({**V41, "candidate_block_size": None}, "candidate_block_size of the model must be an integer"),
        ({**V32, "index_kpool": 4, "candidate_source_layer_id": 0, "candidate_topk_blocks": 9}, "pools or regions"),
    ],
)
def test_a_rule_that_is_not_supported_is_refused_by_name(config, message):
    with pytest.raises((TypeError, ValueError), match=message):
        IndexerConfig.from_model(config, compress_ratio=1)


def candidate_fields(model, ratio):
    config = IndexerConfig.from_model(model, compress_ratio=ratio)
    return config.candidate_source_layer, config.candidate_topk_blocks, config.candidate_block_size


def test_a_layer_unpacks_as_three_items_and_its_copies_keep_their_source():
    layer = sparse_layers(V41)[25]
    assert tuple(layer) == (1, 24, 20)
    copies = copy.copy(layer), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), SparseLayer(**layer._asdict())
    assert set(map(repr, copies)) == {
        "SparseLayer(compress_ratio=1, indices_from=24, keys_from=20, candidates_from=20)"
    }
    assert repr(layer._replace(keys_from=7)) == repr(SparseLayer(1, 24, 7, 20))
    assert layer._replace(candidates_from=None).candidates_from is None
    with pytest.raises(AttributeError):
        layer.candidates_from = 3


@pytest.mark.parametrize(
    "change", [{"num_hidden_layers": 20}, {"candidate_topk_blocks": 0}, {"candidate_source_layer_id": -1}]
)
def test_v41_without_a_source_layer_has_no_candidates(change):
    assert candidate_fields({**V41, **change}, 1) == (None, None, None)
    assert {layer.candidates_from for layer in sparse_layers({**V41, **change}).values()} == {None}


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
