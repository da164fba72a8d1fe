"""Two-layer checkpoints with one tensor-parallel rank's attention and the real indexer. The second has experts."""

from unittest import mock

from dsa_indexer.scripts import tiny_model

TOPK = 256
VOCABULARY = tiny_model.GEOMETRY["vocab_size"]
SIZES = {"num_hidden_layers": 2, "hidden_size": 512, "q_lora_rank": 256, "index_topk": TOPK}
ATTENTION = {
    "tiny-deepseek": {"num_attention_heads": 16, "qk_nope_head_dim": 128, "v_head_dim": 128, "index_n_heads": 64},
    "tiny-glm": {"num_attention_heads": 8, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32},
}
SHARING = {"indexer_types": ["full", "shared"], "index_skip_topk_offset": 1}


def write_checkpoint(name, folder, fp8):
    sizes = {**SIZES, **ATTENTION[name], "num_key_value_heads": ATTENTION[name]["num_attention_heads"]}
    with mock.patch.dict(tiny_model.GEOMETRY, sizes), mock.patch.dict(tiny_model.FAMILIES["tiny-glm"], SHARING):
        tiny_model.write_tiny_model(name, folder, fp8)
