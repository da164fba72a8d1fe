"""A checkpoint with random weights, small enough for vLLM on a CPU: real layers, and a token for each byte."""

import os
import tempfile
from pathlib import Path

import torch

FAMILIES = {"tiny-deepseek": "deepseek_v32", "tiny-glm": "glm_moe_dsa"}
END_OF_TEXT = "<|end|>"
CHAT_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant: "
GEOMETRY = {
    "vocab_size": 257,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": None,
    "max_position_embeddings": 163840,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 3,  # no experts
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 64,
    "v_head_dim": 32,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 32,
    "initializer_range": 0.1,  # large enough for the choice of keys to change the output
}
# GLM's last layer reads the indices of the one before. transformers reads one key, and vLLM's portable model the other.
GLM_KEYS = {
    "indexer_types": ["full", "full", "shared"],
    "index_topk_pattern": "FFS",
    "indexer_rope_interleave": True,
    "mlp_layer_types": ["dense"] * 3,
}


def write_tiny_model(name: str, folder: Path) -> None:
    """The folder appears whole, or not at all."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    config = AutoConfig.for_model(FAMILIES[name], **GEOMETRY, **(GLM_KEYS if name == "tiny-glm" else {}))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    by_byte = Tokenizer(models.BPE({symbol: token for token, symbol in enumerate(alphabet)}, merges=[]))
    by_byte.pre_tokenizer, by_byte.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=by_byte, eos_token=END_OF_TEXT, chat_template=CHAT_TEMPLATE)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        for part in (model, tokenizer):
            part.save_pretrained(Path(scratch, name))
        try:
            os.rename(Path(scratch, name), folder)
        except OSError:
            if not (folder / "config.json").is_file():  # otherwise another launch was first
                raise
