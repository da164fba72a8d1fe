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
# vLLM chooses some kernels by a projection's exact shape.
V32_WIDTHS = {"hidden_size": 7168, "q_lora_rank": 1536, "num_nextn_predict_layers": 0}


def write_checkpoint(name, folder, fp8, real_widths=False):
    sizes = {**SIZES, **ATTENTION[name], "num_key_value_heads": ATTENTION[name]["num_attention_heads"]}
    sizes |= V32_WIDTHS if real_widths else {}
    with mock.patch.dict(tiny_model.GEOMETRY, sizes), mock.patch.dict(tiny_model.FAMILIES["tiny-glm"], SHARING):
        tiny_model.write_tiny_model(name, folder, fp8)
