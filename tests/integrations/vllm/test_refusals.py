"""The settings that stop a server before it loads any weights."""

import importlib
from unittest import mock

import pytest
import torch

from dsa_indexer.integrations.vllm.settings import indexer_config
from tests.integrations.vllm.recorded import SCENARIOS

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("in-process")]

AMPERE, ADA, HOPPER, BLACKWELL = (8, 0), (8, 9), (9, 0), (10, 0)


@pytest.fixture(scope="module")
def real():
    return importlib.import_module("tests.integrations.vllm.real_vllm")


def obstacles(config, capability=HOPPER):
    from dsa_indexer.integrations.vllm.cuda import server_settings

    return list(server_settings.obstacles(config, capability))


@pytest.mark.parametrize(
    ("section", "name", "value", "message"),
    [
        ("parallel", "decode_context_parallel_size", 2, "--decode-context-parallel-size must be 1, got 2"),
        ("parallel", "enable_dbo", True, "--enable-dbo"),
        ("attention", "indexer_kv_dtype", "mxfp4", "indexer_kv_dtype must be auto or fp8, got mxfp4"),
        ("attention", "indexer_logits_dtype", "bfloat16", "indexer_logits_dtype must be auto or float32"),
        ("attention", "sparse_mla_shard_q_mode", "fuse_sp", "must be default, got fuse_sp"),
        ("model", "_architecture", "DeepseekV41ForCausalLM", "got DeepseekV41ForCausalLM"),
    ],
)
def test_unsupported_settings_are_named(real, monkeypatch, section, name, value, message):
    config = real.config_of(SCENARIOS["draft-graph"])
    config.kv_transfer_config = mock.Mock()
    assert not obstacles(config)
    monkeypatch.setattr(getattr(config, f"{section}_config"), name, value)
    (obstacle,) = obstacles(config)
    assert message in obstacle


@pytest.mark.parametrize("key_ranks", [1, 2])
def test_prefill_context_parallelism_is_accepted(real, key_ranks):
    config = real.config_of(SCENARIOS["mixed"])
    config.parallel_config.prefill_context_parallel_size = 2
    config.parallel_config.decode_context_parallel_size = key_ranks
    assert not obstacles(config)


@pytest.mark.parametrize(
    ("method", "draft_ranks", "refused"), [("mtp", 1, True), ("mtp", 2, False), ("dspark", 1, False)]
)
def test_a_draft_with_an_indexer_must_shard_its_keys_as_the_target_does(real, method, draft_ranks, refused):
    config = real.config_of(SCENARIOS["draft-graph"])
    config.parallel_config.decode_context_parallel_size = 2
    speculation = config.speculative_config
    speculation.method, speculation.draft_decode_context_parallel_size = method, draft_ranks
    message = "the draft's draft_decode_context_parallel_size must be the target's, 2, got 1"
    assert obstacles(config) == [message] * refused


@pytest.fixture
def v4(real):
    from transformers import DeepseekV4Config

    config = real.config_of(SCENARIOS["mixed"])
    config.model_config.hf_text_config = DeepseekV4Config(index_n_heads=64, index_head_dim=128, index_topk=512)
    config.model_config._architecture = "DeepseekV4ForCausalLM"
    return config


def test_deepseek_v4_is_accepted_from_hopper_on_with_vllms_attention(v4):
    from dsa_indexer.integrations.vllm.cuda import backend_choice

    assert indexer_config(v4, block_size=256, compress_ratio=4).page_keys == 64
    assert obstacles(v4, HOPPER) == obstacles(v4, BLACKWELL) == []
    assert obstacles(v4, ADA) == ["for DeepSeek V4, the GPU must be sm_90 or later, got sm_89"]
    v4.attention_config.backend = backend_choice.registered()
    assert obstacles(v4) == ["for DeepSeek V4, --attention-backend must be one of vLLM's own, got DSA_INDEXER"]


@pytest.mark.parametrize("kind", ["prefill", "decode"])
def test_deepseek_v4_is_refused_with_context_parallelism(v4, kind):
    setattr(v4.parallel_config, f"{kind}_context_parallel_size", 2)
    assert obstacles(v4) == [f"for DeepSeek V4, --{kind}-context-parallel-size must be 1, got 2"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"index_init_tokens": 4}, "index_init_tokens"),
        ({"index_local_tokens": 4}, "index_local_tokens"),
        ({"candidate_source_layer_id": 0, "candidate_block_size": 8, "candidate_topk_blocks": 64}, "candidate blocks"),
    ],
)
def test_a_known_architecture_with_another_way_of_selecting_is_refused(real, keys, message):
    config = real.config_of(SCENARIOS["mixed"])
    config.model_config.hf_text_config.update(keys)
    (obstacle,) = obstacles(config)
    assert message in obstacle


@pytest.mark.parametrize(
    ("section", "name", "value", "message"),
    [
        ("model", "dtype", torch.float32, "--dtype must be bfloat16 or float16, got torch.float32"),
        ("cache", "cache_dtype", "float16", "must be the model's torch.bfloat16, got float16"),
        ("cache", "cache_dtype", "fp8_e5m2", "got fp8_e5m2"),
        ("cache", "cache_dtype", "nvfp4_ds_mla", "got nvfp4_ds_mla"),
        ("parallel", "prefill_context_parallel_size", 2, "--prefill-context-parallel-size must be 1, got 2"),
        ("attention", "hisparse_config", mock.Mock(), "HiSparse must be off"),
    ],
)
def test_what_our_attention_lacks_is_named_where_vllm_has_none(real, section, name, value, message):
    config = real.config_of(SCENARIOS["mixed"])
    config.model_config.dtype = torch.bfloat16
    setattr(getattr(config, f"{section}_config"), name, value)
    (obstacle,) = obstacles(config, ADA)
    assert message in obstacle
    assert not obstacles(config, HOPPER)


def test_a_shape_that_needs_vllms_prologue_needs_fp8_instructions(real):
    config = real.config_of(SCENARIOS["mixed"])
    config.model_config.dtype, config.model_config.hf_text_config.qk_rope_head_dim = torch.bfloat16, 32
    assert obstacles(config, AMPERE) == ["on sm_80, index_head_dim must be twice qk_rope_head_dim, got 128 and 32"]
    assert not obstacles(config, ADA)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float16"}, "--dtype must be bfloat16 or float32"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype must be auto"),
        ({"block_size": 32}, "--block-size must be a multiple of 64, got 32"),
        ({"pipeline_parallel_size": 2}, "--pipeline-parallel-size must be 1 on a CPU, got 2"),
        ({"prefill_context_parallel_size": 2}, "--prefill-context-parallel-size must be 1 on a CPU, got 2"),
    ],
)
def test_the_cpu_platform_refuses_what_it_cannot_serve(real, options, message):
    with pytest.raises(ValueError, match=message):
        real.engine_config(**options)
