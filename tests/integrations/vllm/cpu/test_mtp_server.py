"""vLLM's own MTP speculator, whose draft layer has an indexer too, in a server on the CPU."""

import json

import pytest
import torch

from dsa_indexer.scripts.tiny_model import GEOMETRY, write_tiny_model
from tests.integrations.vllm.cpu.server import rehearse

pytestmark = pytest.mark.vllm

LAYERS, WIDTH, DRAFTS, PROMPT = GEOMETRY["num_hidden_layers"], GEOMETRY["hidden_size"], 3, 62


def write_model_with_draft_layer(folder):
    from safetensors.torch import load_file, save_file

    write_tiny_model("tiny-deepseek", folder)
    weights, last = load_file(folder / "model.safetensors"), f"model.layers.{LAYERS - 1}."
    draft = {name.removeprefix(last): value for name, value in weights.items() if name.startswith(last)}
    draft |= {f"{name}.weight": torch.ones(WIDTH) for name in ("enorm", "hnorm", "shared_head.norm")}
    draft |= {
        "eh_proj.weight": torch.eye(WIDTH).repeat(1, 2),
        "embed_tokens.weight": weights["model.embed_tokens.weight"],
        "shared_head.head.weight": weights["lm_head.weight"],
    }
    weights |= {f"model.layers.{LAYERS}.{name}": value.clone() for name, value in draft.items()}
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config.update(num_nextn_predict_layers=1, first_k_dense_replace=LAYERS + 1)
    (folder / "config.json").write_text(json.dumps(config))


def test_each_draft_selects_among_the_keys_it_has_then(tmp_path):
    write_model_with_draft_layer(tmp_path / "model")
    speculation = json.dumps({"method": "mtp", "num_speculative_tokens": DRAFTS})
    flags = "-w", tmp_path / "model", "-k", 128, "-x", 512, "-b", 4, "-e", f"--speculative-config {speculation}"
    with rehearse(tmp_path, tmp_path / "cache", "hpu", *flags) as server:
        server.complete([list(range(PROMPT))], max_tokens=2)
    assert server.log.count("is active") == 1  # one indexer serves both models
    # The prompt in every layer and the draft's, a token for each later draft, then the target's check of them all.
    expected = [(PROMPT, PROMPT)] * (LAYERS + 1) + [(1, PROMPT + draft) for draft in range(1, DRAFTS)]
    expected += [(1 + DRAFTS, PROMPT + 1 + DRAFTS)] * LAYERS
    assert len(server.steps) >= len(expected)
    for step, (rows, length) in zip(server.steps, expected, strict=False):
        assert [visible for visible, _ in step["selections"]] == list(range(length - rows + 1, length + 1))
        for visible, chosen in step["selections"]:
            assert len(set(chosen) & set(range(visible))) == min(visible, GEOMETRY["index_topk"])
