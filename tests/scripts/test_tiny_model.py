"""The tiny checkpoints, as transformers reads them."""

import pytest
import torch

from dsa_indexer.scripts.tiny_model import FAMILIES, write_tiny_model
from tests.integrations.vllm.cpu.stock_model import load

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("name", FAMILIES)
def test_the_fp8_checkpoint_has_experts_and_dequantises_to_the_plain_one(name, tmp_path):
    from safetensors.torch import load_file

    write_tiny_model(name, tmp_path / "fp8")
    write_tiny_model(name, tmp_path / "plain", fp8=False)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    torch.testing.assert_close(load(tmp_path / "fp8").state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert plain.config.architectures == [type(plain).__name__]
    assert [hasattr(layer.mlp, "shared_experts") for layer in plain.model.layers] == [False, True, True]
    assert (plain.model.layers[2].self_attn.indexer is None) == (name == "tiny-glm")

    stored = load_file(tmp_path / "fp8" / "model.safetensors")
    in_fp8 = {key.split(".")[-2] for key, value in stored.items() if value.dtype == torch.float8_e4m3fn}
    attention = {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj", "wq_b", "wk"}
    assert in_fp8 == attention | {"gate_proj", "up_proj", "down_proj"}
    scales = stored["model.layers.0.self_attn.kv_a_proj_with_mqa.weight_scale_inv"]
    assert scales.shape == (5, 1)  # 576 rows
    assert len(scales.unique()) > 1
    assert bool((scales.log2() % 1 == 0).all()) == (name == "tiny-deepseek")
