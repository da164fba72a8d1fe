"""How the adapter enters vllm-gaudi, and what it refuses, in a host reduced to the names that it touches."""

import contextlib
import importlib
import json
import os
from pathlib import Path
from types import SimpleNamespace as Space
from unittest import mock

import pytest
import torch

from dsa_indexer.checks import FP8
from dsa_indexer.families.model_config import PRESETS
from dsa_indexer.integrations.serving import self_test
from dsa_indexer.integrations.vllm import gaudi as adapter
from tests.integrations.vllm.gaudi.reduced_host import (
    FREE_BYTES,
    HIDDEN,
    LATENT,
    MODEL,
    ROPE,
    imported,
    make_host,
)
from tests.support.gaudi import runner_metadata, steps
from tests.support.gaudi.stand_in import gaudi_stand_in


@pytest.fixture
def start(monkeypatch):
    """Starts a host's server as vLLM does, and gives its worker."""

    def start_server(host):
        hosts.close()
        hosts.enter_context(imported(host.modules))
        adapter.install()
        adapter.install()
        host.Platform.check_and_update_config(host.config)
        module, _, name = host.config.parallel_config.worker_cls.rpartition(".")
        worker = getattr(importlib.import_module(module), name)(host.config)
        worker.load_model()
        worker.model_runner.initialize_kv_cache(Space(num_blocks=64))
        return worker

    monkeypatch.setenv("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", "1")
    monkeypatch.setenv("DSA_INDEXER_CROSSOVER", "40")
    monkeypatch.setattr("dsa_indexer.sharding.ranks.GroupRanks", lambda group: group)
    with gaudi_stand_in("GAUDI2", "compile"), contextlib.ExitStack() as hosts:
        yield start_server


def prefill(host, worker, size=1):
    """Each layer's result, and the first request's hidden states and latents."""
    config = worker._step.layer.indexer.config
    host.context.attn_metadata = runner_metadata.build(
        config, (2, 32, 0), [30, 5], [0, 0], steps.shuffled_table(config)
    )
    generator = torch.Generator().manual_seed(0)
    hidden, latent = torch.randn(2, 32, HIDDEN, generator=generator), size * torch.randn(2, 32, 24, generator=generator)
    return [layer(hidden, latent) for layer in worker.model_runner.model], hidden[0], latent[0]


def best_keys(indexer, hidden):
    """Of the first request's last token."""
    sign = torch.tensor([-1] * ROPE + [1] * 8)
    k, weights = indexer.wk_weights_proj(hidden[:30])[0].split([16, 2], 1)
    q = indexer.wq_b(hidden[29])[0].view(2, 16)
    return (weights[29] @ (q * sign @ (k.tanh() * sign).T).relu()).topk(12).indices


@pytest.mark.parametrize("own_indexer", [False, True])
def test_every_layer_attends_to_what_its_indexer_selects(start, own_indexer, caplog):
    host = make_host(own_indexer)
    with caplog.at_level("INFO", "vllm.dsa_indexer"), mock.patch("logging.Logger.handle", caplog.handler.handle):
        worker = start(host)
    assert "is active: sparse attention in 3 layers, 2 with an indexer, top-k 12" in caplog.text
    model, (results, hidden, latent) = worker.model_runner.model, prefill(host, worker)
    for result in results:  # zero queries weigh the selected tokens alike
        torch.testing.assert_close(result[29, :LATENT], latent[best_keys(model[0].indexer, hidden), :LATENT].mean(0))
    assert not worker.model_runner.use_contiguous_pa
    assert model.metadata_processor._set_attn_bias("metadata", 1, 32) == "metadata"
    assert getattr(worker.model_runner, "dsa_index_topk", None) is None


@pytest.mark.parametrize("own_indexer", [False, True])
def test_the_server_owns_the_keys_and_scales_so_it_counts_moves_and_transfers_them(start, own_indexer):
    worker = start(make_host(own_indexer))
    runner = worker.model_runner
    runner.initialize_kv_cache(Space(num_blocks=7))  # as on waking from sleep
    used = [tensor for layer in runner.model for tensor in layer.mla_attn.kv_cache if tensor is not None]
    assert [tensor.dtype for tensor in used].count(FP8) == 2
    assert sorted(map(id, used)) == sorted(id(cache[0]) for cache in runner.kv_caches)
    assert sum(spec.head_size * spec.dtype.itemsize for spec in runner.get_kv_cache_spec().values()) == 3 * 96 + 2 * 20
    assert worker.determine_available_memory() == FREE_BYTES - (1 << 20) - worker._step.layer.held_bytes


@pytest.mark.parametrize("scale", [None, 0.5, 4])
def test_an_fp8_cache_takes_the_calibrated_scale_and_keeps_to_the_chips_range(start, scale):
    host = make_host(own_indexer=True)
    host.config.cache_config.cache_dtype, make = "fp8_inc", host.Impl.__init__

    class PatchedVLLMKVCache:
        is_dynamic_quantization, dequant_output = False, lambda self, values: values.float() * scale

    def calibrated(impl, **kwargs):
        make(impl, **kwargs)
        impl.latent_cache_k = scale and PatchedVLLMKVCache()

    host.Impl.__init__ = calibrated
    worker = start(host)
    (result, *_), hidden, latent = prefill(host, worker, size=200)
    cached = (latent / (scale or 1)).clamp(-240, 240).to(FP8).float() * (scale or 1)
    best = best_keys(worker.model_runner.model[0].indexer, hidden)
    torch.testing.assert_close(result[29, :LATENT], cached[best, :LATENT].mean(0), atol=1e-3, rtol=1e-5)


def test_neural_compressor_is_told_to_leave_the_indexer_alone(start, monkeypatch, tmp_path):
    host, given, seen = make_host(False), tmp_path / "quant.json", []
    given.write_text('{"mode": "QUANTIZE", "blocklist": {"types": [], "names": ["lm_head"]}}', encoding="utf-8-sig")
    monkeypatch.setenv("QUANT_CONFIG", str(given))
    load = host.Worker.load_model
    host.Worker.load_model = lambda self: (seen.append(Path(os.environ["QUANT_CONFIG"]).read_text()), load(self))
    start(host)
    assert json.loads(seen[0]) == {"mode": "QUANTIZE", "blocklist": {"types": [], "names": ["lm_head", r"\.indexer\."]}}
    assert os.environ["QUANT_CONFIG"] == str(given)
    given.write_text("[]")
    with pytest.raises(ValueError, match="QUANT_CONFIG must name a Neural Compressor config"):
        start(host)


def test_tensor_parallel_ranks_shard_by_rows(start, monkeypatch):
    host = make_host(False)
    host.config.parallel_config.tensor_parallel_size = 2
    monkeypatch.setenv("DSA_INDEXER_MIN_SAVED_PAIRS", "1e9")
    with pytest.raises(ValueError, match="DSA_INDEXER_MIN_SAVED_PAIRS must be a whole number, got '1e9'"):
        start(host)
    monkeypatch.setenv("DSA_INDEXER_MIN_SAVED_PAIRS", "1000000000000")
    layer = start(host)._step.layer
    assert layer._min_saved_pairs == 10**12
    assert (layer.collectives.ranks.rank, layer.collectives.ranks.size) == (1, 2)


@pytest.mark.parametrize(("crossover", "source"), [("40", "DSA_INDEXER_CROSSOVER"), ("", "an estimate")])
def test_the_log_gives_the_crossover_beyond_which_nothing_is_captured(start, monkeypatch, crossover, source):
    monkeypatch.setenv("DSA_INDEXER_CROSSOVER", crossover)
    with mock.patch.object(adapter.support, "log") as log:
        worker = start(make_host(False))
    keys = worker._step.layer.crossover
    assert keys == 40 or not crossover
    assert f"under a mask up to {keys} ({source})" in log.call_args.args[0]
    assert "its prefill is slower than dense attention" in log.call_args.args[0]
    assert worker.model_runner.max_cudagraph_capture_size == min(keys, 64)


def test_the_self_test_follows_warmup_once_and_a_failure_stops_the_worker(start):
    worker = start(make_host(False))
    with (
        mock.patch.object(self_test, "TOLERANCE", -1),
        pytest.raises(RuntimeError, match="dsa-indexer's self-test failed in a gathered decode"),
    ):
        worker.compile_or_warm_up_model()
    assert worker.compile_or_warm_up_model() == "times"
    worker.model_runner.model[0].mla_attn.kv_cache.latents.fill_(1)
    worker.compile_or_warm_up_model()
    assert worker.model_runner.model[0].mla_attn.kv_cache.latents.all()


def test_a_model_without_an_indexer_keeps_the_stock_worker(start):
    host = make_host(False)
    host.config.model_config.hf_text_config = Space(model_type="step5", sparse_config={"enabled": False})
    assert type(start(host)) is host.Worker


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("features.merged_prefill", True, "set VLLM_MERGED_PREFILL=false"),
        ("config.cache_config.cache_dtype", "fp8_e5m2", "--kv-cache-dtype fp8_e5m2"),
        ("config.cache_config.block_size", 512, "--block-size 512"),
        ("Worker.load_model", lambda self, path: None, r"Worker.load_model takes \(path\)"),
        ("config.speculative_config", Space(method="eagle3"), "the drafting method 'eagle3'"),
        ("config.parallel_config.decode_context_parallel_size", 2, "--decode-context-parallel-size 2"),
        ("config.parallel_config.worker_cls", "my.Worker", "--worker-cls my.Worker"),
        (
            "config.model_config.hf_text_config.to_dict",
            lambda: {**MODEL, "model_type": "deepseek_v4"},
            "it serves DeepSeek V3.2 and GLM-5",
        ),
        (
            "config.model_config.hf_text_config",
            Space(**PRESETS["step5"], to_dict=PRESETS["step5"].copy),
            "it serves DeepSeek V3.2 and GLM-5",
        ),
        ("Runner._dsa_index_width", None, "Runner has no dsa_index_topk"),
        ("Processor._set_attn_bias", lambda self, batch_size: None, "Processor._set_attn_bias takes"),
        ("features.get_all", dict, "its config has no merged_prefill"),
        ("Indexer.forward", lambda self, hidden_states, qr: None, r"Indexer.forward takes \(hidden_states, qr\)"),
        ("Attention.forward", lambda self, q, kv_c_normed, k_pe, mask: None, "Attention.forward takes"),
        ("Attention.W_UK_T", mock.PropertyMock(side_effect=AttributeError), "Attention has no W_UK_T"),
        ("Attention.W_UV", torch.zeros(3, 4, LATENT), "W_UK_T and W_UV have the shapes"),
        ("Attention.width", 32, r"a cache is torch.float32 \[1040, 32\]"),
        ("Runner.initialize_kv_cache", lambda self, kv_cache_config: None, "made 0 caches for 3 sparse layers"),
        ("metadata.__dataclass_fields__", {}, "HPUAttentionMetadataV1 has no block_groups"),
        ("Worker.load_model", lambda self: vars(self.model_runner).update(model=torch.nn.ReLU()), "this model's"),
    ],
)
def test_what_is_unsupported_or_changed_is_refused(start, path, value, message):
    owner = host = make_host(False)
    *parents, name = path.split(".")
    for parent in parents:
        owner = getattr(owner, parent)
    setattr(owner, name, value)
    with pytest.raises((ValueError, RuntimeError), match=message):
        start(host)


@pytest.mark.parametrize(
    ("name", "value"),
    [("PT_HPU_USE_EAGER_FALLBACK", "0"), ("VLLM_HPU_MULTI_MODEL_CONFIG", "x"), ("DSA_INDEXER_CROSSOVER", "8K")],
)
def test_unsupported_variables_are_refused(start, monkeypatch, name, value):
    host = make_host(False)
    host.config.model_config.enforce_eager = False
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=name):
        start(host)


def test_swapping_models_from_python_is_refused(start):
    host = make_host(False)
    worker = start(host)
    with pytest.raises(ValueError, match="swapping models"):
        worker.load_model(vllm_config=host.config)
    host.modules["vllm.v1.engine.core"] = {"EngineCore": Space(gaudi_reconfigure_engine=None)}
    with pytest.raises(ValueError, match="without MultiModelAsyncLLM"):
        start(host)


def test_the_runners_faults_are_mended(start):
    runner = start(make_host(False)).model_runner
    runner.requests = {name: Space(prompt_token_ids=[0] * 20, output_token_ids=[1] * 5) for name in "ab"}
    counts = {name: [20, 20] for name in ("num_prompt_tokens", "num_tokens", "num_tokens_no_spec")}
    runner.input_batch = Space(req_id_to_index={"a": 0, "b": 1}, num_computed_tokens_cpu=[24, 16], **counts)
    cached = Space(req_ids="ab", num_computed_tokens=[24, 16], num_output_tokens=[5, 5])
    runner.scheduler_output = Space(scheduled_cached_reqs=cached, num_scheduled_tokens={"a": 1, "b": 6})
    runner.use_async_scheduling = False
    assert runner._update_states(runner.scheduler_output)
    assert runner.input_batch.num_prompt_tokens == [20, 25]  # b was preempted, and hit one block
    assert runner.sample_tokens("a grammar").sampled_token_ids == [[9], []]
    assert [len(state.output_token_ids) for state in runner.requests.values()] == [6, 5]
    assert runner._execute_model_generic(torch.zeros(2, 3))[0].shape == (2, 3, HIDDEN)


def test_data_parallel_ranks_each_run_the_whole_layer_and_may_have_no_request(start):
    host = make_host(False)
    vars(host.config.parallel_config).update(data_parallel_size=2, enable_expert_parallel=True)
    worker = start(host)
    assert worker._step.layer.collectives is None
    config = worker._step.layer.indexer.config
    host.context.attn_metadata = runner_metadata.build(config, (2, 32, 2), [], [], steps.shuffled_table(config))
    for layer in worker.model_runner.model:
        assert not layer(torch.ones(2, 32, HIDDEN), torch.ones(2, 32, 24)).any()
        assert not layer.mla_attn.kv_cache.latents.any()
