"""How the adapter enters vllm-gaudi, and what it refuses, in a host reduced to the names that it touches."""

import dataclasses
import importlib
import sys
import types
from types import SimpleNamespace as Space
from unittest import mock

import pytest
import torch

from dsa_indexer.checks import FP8
from dsa_indexer.families.model_config import PRESETS
from dsa_indexer.integrations.serving import self_test
from dsa_indexer.integrations.vllm import gaudi as adapter
from dsa_indexer.sharding.lone_rank import LoneRank
from tests.support.gaudi import runner_metadata, steps
from tests.support.gaudi.stand_in import gaudi_stand_in

MODEL = {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 12}
BLOCK, LATENT, ROPE, HIDDEN = 16, 16, 8, 10
FREE_BYTES = 9 << 20


def linear(inputs, outputs):
    weight = torch.randn(inputs, outputs, generator=torch.Generator().manual_seed(outputs))
    return lambda x: (x @ weight, None)


def make_host(own_indexer, pattern="FSF"):
    """With `own_indexer` it is a revision that runs its indexers, and gives each a BF16 cache."""
    registry, context = {}, Space(attn_metadata=None)

    class Platform:
        @classmethod
        def check_and_update_config(cls, vllm_config):
            if vllm_config.parallel_config.worker_cls == "auto":
                vllm_config.parallel_config.worker_cls = adapter.STOCK_WORKER

    class Indexer(torch.nn.Module):
        n_head, head_dim, rope_dim, softmax_scale, n_head_scale = 2, 16, ROPE, 0.25, 0.7

        def __init__(self, prefix):
            super().__init__()
            self.wq_b, self.wk_weights_proj, self.k_norm = linear(HIDDEN, 32), linear(HIDDEN, 18), torch.tanh
            self.k_cache = registry[prefix] = Space(prefix=prefix, width=16)

        def forward(self, hidden_states, qr, positions, rotary_emb):
            raise AssertionError("the host's indexer ran")

    class Attention(torch.nn.Module):
        num_heads, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, scale, width = 3, LATENT, 4, ROPE, 0.3, 24
        v_head_dim, W_UK_T, W_UV = LATENT, torch.zeros(3, 4, LATENT), torch.eye(LATENT).repeat(3, 1, 1)

        def forward(self, q, kv_c_normed, k_pe, output_shape=None):
            raise AssertionError("dense attention ran")

    class Wrapper(torch.nn.Module):
        def __init__(self, number, kind):
            super().__init__()
            self.mla_attn = registry[f"{number}.attn"] = Attention()
            self.indexer = Indexer(f"{number}.k_cache") if kind == "F" else None
            self.is_sparse, self.skip_topk = True, kind == "S" or not own_indexer

        def forward(self, hidden, latent):
            if self.indexer and not self.skip_topk:
                self.indexer(hidden, hidden, None, lambda positions, q, k: (-q, -k))
            q = torch.zeros(hidden.shape[:2].numel(), 3, 4 + ROPE)
            return self.mla_attn(q, latent[..., :LATENT], latent[:, None, :, LATENT:], output_shape=None)

    class Runner:
        _PAD_BLOCK_ID, kv_caches, max_cudagraph_capture_size = -1, (), 64
        if own_indexer:
            dsa_index_topk, _dsa_index_width = 12, None

        def initialize_kv_cache(self, kv_cache_config):
            self._PAD_BLOCK_ID = kv_cache_config.num_blocks
            cached = [module for module in registry.values() if own_indexer or isinstance(module, Attention)]
            for module in cached:
                module.kv_cache = torch.zeros((self._PAD_BLOCK_ID + 1) * BLOCK, module.width), None, None, None
            self.kv_caches = [module.kv_cache for module in cached]

    class Processor:
        def _set_attn_bias(self, attn_metadata, batch_size, seq_len, device, dtype):
            raise AssertionError("the dense mask was built")

    class Worker:
        def __init__(self, vllm_config):
            self.vllm_config, self.model_config, self.model_runner = vllm_config, vllm_config.model_config, Runner()

        def load_model(self):
            self.model_runner.model = torch.nn.ModuleList(Wrapper(*layer) for layer in enumerate(pattern))
            self.model_runner.model.metadata_processor = Processor()

        def determine_available_memory(self):
            return FREE_BYTES

        def compile_or_warm_up_model(self):
            return "times"

    features = Space(use_contiguous_pa=False, defrag=False, merged_prefill=False, get_all=lambda: vars(features))
    config = Space(
        model_config=Space(
            model="tiny",
            hf_text_config=Space(**MODEL, to_dict=MODEL.copy),
            max_model_len=256,
            dtype=torch.float32,
            enforce_eager=True,
        ),
        cache_config=Space(block_size=BLOCK, cache_dtype="auto"),
        scheduler_config=Space(max_num_batched_tokens=64, max_num_seqs=4),
        parallel_config=Space(
            worker_cls="auto", tensor_parallel_size=1, decode_context_parallel_size=1, prefill_context_parallel_size=1
        ),
        compilation_config=Space(static_forward_context=registry),
        speculative_config=None,
        kv_transfer_config=None,
    )
    metadata = dataclasses.make_dataclass("HPUAttentionMetadataV1", runner_metadata.Metadata._fields)
    tensor_group = Space(device_group=LoneRank(1, 2))
    modules = {
        "vllm.distributed": {"get_tp_group": lambda: tensor_group},
        "vllm.forward_context": {"get_forward_context": lambda: context},
        "vllm.model_executor.models.deepseek_v2": {"Indexer": Indexer},
        "vllm_gaudi.platform": {"HpuPlatform": Platform},
        "vllm_gaudi.attention.oot_mla": {"HPUMLAAttention": Attention, "HPUMultiHeadLatentAttentionWrapper": Wrapper},
        "vllm_gaudi.extension.runtime": {"get_config": lambda: features},
        "vllm_gaudi.v1.attention.backends.hpu_attn": {"HPUAttentionMetadataV1": metadata},
        "vllm_gaudi.v1.worker.hpu_worker": {"HPUWorker": Worker},
    }
    return Space(**locals())


@pytest.fixture
def start(monkeypatch):
    """Starts a host's server as vLLM does, and gives its worker."""

    def start_server(host):
        for name, contents in host.modules.items():
            monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
            vars(sys.modules[name]).update(contents)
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
    with gaudi_stand_in(mode="compile"):
        yield start_server
    for package, name in ((adapter, "worker"), (adapter, "modules")):  # they import this host
        sys.modules.pop(f"{package.__name__}.{name}", None)
        vars(package).pop(name, None)


@pytest.mark.parametrize("own_indexer", [False, True])
def test_every_layer_attends_to_what_its_indexer_selects(start, own_indexer, caplog):
    host = make_host(own_indexer)
    with caplog.at_level("INFO", "vllm.dsa_indexer"), mock.patch("logging.Logger.handle", caplog.handler.handle):
        worker = start(host)
    assert "is active: sparse attention in 3 layers, 2 with an indexer, top-k 12" in caplog.text
    model, config = worker.model_runner.model, worker._step.layer.indexer.config
    table = steps.shuffled_table(config)
    host.context.attn_metadata = runner_metadata.build(config, (2, 32, 0), [30, 5], [0, 0], table)
    generator = torch.Generator().manual_seed(0)
    hidden, latent = torch.randn(2, 32, HIDDEN, generator=generator), torch.randn(2, 32, 24, generator=generator)
    results = [layer(hidden, latent) for layer in model]

    indexer, sign = model[0].indexer, torch.tensor([-1] * ROPE + [1] * 8)
    k, weights = indexer.wk_weights_proj(hidden[0, :30])[0].split([16, 2], 1)
    q = indexer.wq_b(hidden[0, 29])[0].view(2, 16)
    best = (weights[29] @ (q * sign @ (k.tanh() * sign).T).relu()).topk(12).indices
    for result in results:  # zero queries weigh the selected tokens alike
        torch.testing.assert_close(result[29, :LATENT], latent[0, best, :LATENT].mean(0))
    assert model.metadata_processor._set_attn_bias("metadata", 1, 32) == "metadata"
    assert getattr(worker.model_runner, "dsa_index_topk", None) is None


@pytest.mark.parametrize("own_indexer", [False, True])
def test_the_keys_are_fp8_and_fit_what_was_set_aside(start, own_indexer):
    worker = start(make_host(own_indexer))
    blocks = worker.determine_available_memory() // (3 * BLOCK * 24 * 4)
    worker.model_runner.initialize_kv_cache(Space(num_blocks=blocks))  # as on waking from sleep
    caches = [layer.mla_attn.kv_cache for layer in worker.model_runner.model]
    assert [cache.keys is not None and cache.keys.dtype for cache in caches] == [FP8, False, FP8]
    hosts_pad_block = 3 * BLOCK * 24 * 4
    used = sum(tensor.nbytes for cache in caches for tensor in cache if tensor is not None) - hosts_pad_block
    assert FREE_BYTES - 2 * hosts_pad_block < used + (1 << 20) + worker._step.layer.held_bytes <= FREE_BYTES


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
        ("features.use_contiguous_pa", True, "set VLLM_CONTIGUOUS_PA=false"),
        ("features.defrag", True, "set VLLM_DEFRAG=false"),
        ("features.merged_prefill", True, "set VLLM_MERGED_PREFILL=false"),
        ("config.cache_config.cache_dtype", "fp8_inc", "--kv-cache-dtype fp8_inc"),
        ("config.cache_config.block_size", 512, "--block-size 512"),
        ("Worker.load_model", lambda self, path: None, r"Worker.load_model takes \(path\)"),
        ("config.speculative_config", object(), "speculative decoding"),
        ("config.kv_transfer_config", object(), "KV transfer"),
        ("config.parallel_config.decode_context_parallel_size", 2, "--decode-context-parallel-size 2"),
        ("config.parallel_config.worker_cls", "my.Worker", "--worker-cls my.Worker"),
        ("config.model_config.hf_text_config.to_dict", lambda: {**MODEL, "model_type": "deepseek_v4"}, "compressed"),
        ("config.model_config.hf_text_config", Space(**PRESETS["step5"], to_dict=PRESETS["step5"].copy), "compressed"),
        ("Runner._dsa_index_width", None, "Runner has no dsa_index_topk"),
        ("Processor._set_attn_bias", lambda self, batch_size: None, "Processor._set_attn_bias takes"),
        ("features.get_all", dict, "its config has no defrag, merged_prefill, use_contiguous_pa"),
        ("Indexer.forward", lambda self, hidden_states, qr: None, r"Indexer.forward takes \(hidden_states, qr\)"),
        ("Attention.forward", lambda self, q, kv_c_normed, k_pe, mask: None, "Attention.forward takes"),
        ("Attention.W_UK_T", mock.PropertyMock(side_effect=AttributeError), "Attention has no W_UK_T"),
        ("Attention.W_UV", torch.zeros(3, 4, LATENT), "W_UK_T and W_UV have the shapes"),
        ("Attention.width", 32, r"a latent cache is torch.float32 \[1040, 32\]"),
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


def test_a_stage_that_starts_with_shared_indices_is_refused(start):
    with pytest.raises(ValueError, match="first layer shares indices"):
        start(make_host(True, "SF"))
