"""The published checkpoints of DeepSeek V4.1 and LongCat: their indexers' fields, and others that look like them."""

import pytest

from dsa_indexer import IndexerConfig, sparse_layers

V41_TEXT = {
    "model_type": "deepseek_v41_text",
    "num_hidden_layers": 40,
    "num_nextn_predict_layers": 3,
    "max_position_embeddings": 1 << 20,
    "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20 + [0] * 3,
    "compress_rope_theta": 160000,
    "kv_source_layer_ids": [2, 8, 14, 20],
    "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 512,
    "candidate_source_layer_id": 20,
    "candidate_topk_blocks": 2048,
    "candidate_block_size": 8,
    "head_dim": 512,
    "sliding_window": 128,
    "topk_method": "noaux_tc",
    "dspark_block_size": 5,
}
V41_OUTER = {"model_type": "deepseek_v41", "architectures": ["DeepseekV41ForCausalLM"]}
V41_FORMS = {
    "as published": {**V41_OUTER, "text_config": V41_TEXT, "vision_config": {"num_hidden_layers": 32}},
    "as vLLM flattens it": {**V41_TEXT, **V41_OUTER, "vision_n_layers": 32},
    "its language model": V41_TEXT,
    "the preset": "deepseek-v4.1",
}

LONGCAT = {
    "architectures": ["LongcatCausalLM"],  # most have no model_type
    "index_head_dim": 128,
    "index_topk": 2048,
    "index_init_tokens": 16,
    "index_local_tokens": 1024,
    "index_k_norm_type": "rms",
    "cli_factor": 2,
    "moe_topk": 12,
}
LONGCAT_2 = {"num_layers": 38, "index_n_heads": 32, "max_position_embeddings": 262144, "dsa_mtp_cli": True}
LONGCAT_25 = {**LONGCAT_2, "model_type": "pro_v", "max_position_embeddings": 524288, "index_dtype": "bf16"}
LONGCATS = {  # with their attention layers and their cache's dtype
    "Flash-Lite-Sparse": ({"num_layers": 14, "index_n_heads": 16, "max_position_embeddings": 983040}, 28, "fp8"),
    "2.0": (LONGCAT_2, 76, "fp8"),
    "2.0 as SGLang holds it": ({**LONGCAT_2, "model_type": "longcat_flash", "num_hidden_layers": 38}, 76, "fp8"),
    "2.5": (LONGCAT_25, 76, "bf16"),
}


@pytest.mark.parametrize("model", V41_FORMS.values(), ids=V41_FORMS)
def test_v41(model):
    geometry = {"num_heads": 32, "topk": 512, "max_model_len": 1 << 20}
    candidates = {"candidate_source_layer": 20, "candidate_topk_blocks": 2048, "candidate_block_size": 8}
    assert IndexerConfig.from_model(model, compress_ratio=2) == IndexerConfig(**geometry, compress_ratio=2)
    assert IndexerConfig.from_model(model, compress_ratio=1) == IndexerConfig(**geometry, **candidates)
    early = [(2, own, own, None) for own in (2, 8, 14) for _ in range(6)]
    late = [(1, own, 20, 20) for own in (20, 24, 28, 32, 36) for _ in range(4)]
    layers = {number: (*layer, layer.candidates_from) for number, layer in sparse_layers(model).items()}
    assert layers == dict(enumerate(early + late, 2))


@pytest.mark.parametrize(("own", "layers", "cache_dtype"), LONGCATS.values(), ids=LONGCATS)
def test_longcat(own, layers, cache_dtype):
    model, sizes = (
        {**LONGCAT, **own},
        {"num_heads": own["index_n_heads"], "max_model_len": own["max_position_embeddings"]},
    )
    expected = IndexerConfig(**sizes, first_keys=16, recent_keys=1024, cache_dtype=cache_dtype)
    assert IndexerConfig.from_model(model) == expected
    assert [layer.indices_from for layer in sparse_layers(model).values()] == [n - n % 2 for n in range(layers)]
