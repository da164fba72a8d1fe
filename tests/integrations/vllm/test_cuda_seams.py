"""vLLM's own layers call the CUDA adapter, on metadata from its own builder, in Triton's interpreter."""

import copy
import functools
import importlib
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import EagerAndRecordGraphs

from dsa_indexer import Indexer
from dsa_indexer.integrations import vllm as plugin
from dsa_indexer.integrations.vllm import cuda
from dsa_indexer.integrations.vllm.settings import has_indexer, indexer_config
from dsa_indexer.integrations.vllm.step import Step
from tests.integrations.vllm.recorded import SCENARIOS, SIZE, TOPK, Layer, load

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("in-process")]

HOPPER = (9, 0)


@pytest.fixture(scope="module")
def real():
    return importlib.import_module("tests.integrations.vllm.real_vllm")


@pytest.fixture(autouse=True)
def triton_kernels(real, monkeypatch):
    from dsa_indexer.integrations.vllm import seams

    monkeypatch.setattr(seams, "Indexer", functools.partial(Indexer, backend="cuda"))
    monkeypatch.setattr(seams, "_adapters", {})


@pytest.fixture(autouse=True)
def tensor_group(real, monkeypatch):
    """Two ranks, of which the other sends what this one does. Any step is large enough to divide."""
    from dsa_indexer.integrations.vllm import parallel

    group = mock.Mock(rank_in_group=0, world_size=2)
    group.all_gather.side_effect = lambda tensor, dim: torch.cat((tensor, tensor), dim)
    monkeypatch.setattr(parallel, "get_tp_group", lambda: group)
    monkeypatch.setenv("DSA_INDEXER_MIN_SAVED_PAIRS", "1")
    return group


class Model:
    """Two of vLLM's indexer layers, built as its models build them."""

    def __init__(self, real, name):
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
        from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
        from vllm.models.deepseek_v4.attention import DeepseekV4IndexerCache

        self.real, self.scenario = real, SCENARIOS[name]
        self.config, self.builder = real.config_of(self.scenario), real.builder_of(self.scenario)
        ratio = self.scenario.ratio
        cache_type = DeepseekV32IndexerCache if ratio == 1 else DeepseekV4IndexerCache
        self.ops, self.layers = [], []
        with set_current_vllm_config(self.config):
            for number in range(2):
                cache = cache_type(SIZE + 4, torch.uint8, f"layer{number}", self.config.cache_config)
                op = SparseAttnIndexer(cache, SIZE, "ue8m0", TOPK, SIZE, 256, 256, None, compress_ratio=ratio)
                cache.dsa_adapter._prepared = self.scenario.rank is not None  # a sharded warmup is slow here
                layer = Layer(cache.dsa_adapter.indexer, number)
                cache.bind_kv_cache(layer.pages[:, None])
                op.topk_indices_buffer = layer.buffer
                self.ops.append(op)
                self.layers.append(layer)
        self.config.compilation_config.static_forward_context["attention"] = SimpleNamespace(kv_cache=None)

    def build(self, number=0):
        return self.real.build(self.scenario, self.builder, *self.scenario.steps[number])

    def context(self, metadata, attention=None, **options):
        from vllm.forward_context import set_forward_context

        by_layer = metadata and {"layer0": metadata, "layer1": metadata, "attention": attention}
        return set_forward_context(by_layer, self.config, **options)


def through_the_op(op, q, k, weights):
    assert op(q, q, k, weights) is op.topk_indices_buffer
    return k


def through_the_v32_model(op, q, k, weights):
    """Its attention layer calls the function itself, after a kernel of its own has stored the keys."""
    from vllm.models.deepseek_v32.attention import DeepseekV32Attention

    layer = mock.Mock(
        layer_name="attention", skip_topk=False, use_pcp=False, topk_indices_buffer=op.topk_indices_buffer
    )
    layer.indexer.k_cache, layer._dense_mha_metadata_layer_name = op.k_cache, "attention"
    DeepseekV32Attention._sparse_indexer_and_attn(
        layer, None, q, None, None, q, None, weights, *[None] * 4, torch.ones(1)
    )


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_recording_is_what_the_builder_makes(real, name):
    assert real.record(SCENARIOS[name]) == load()[name]


@pytest.mark.parametrize("call", [through_the_op, through_the_v32_model])
@pytest.mark.parametrize("name", SCENARIOS)
def test_both_seams_select_in_place_and_plan_once_a_step(real, name, call):
    model = Model(real, name)
    record, metadata = model.build()
    with model.context(metadata), mock.patch.object(Step, "plan", autospec=True, side_effect=Step.plan) as plan:
        for op, layer in zip(model.ops, model.layers, strict=True):
            q, k, weights = layer.inputs(len(record["slot_mapping"]) + 1)
            layer.check(record, q, call(op, q, k, weights), weights)
    stores_more_rows = model.scenario.rank is not None and call is through_the_op
    assert plan.call_count == 1 + stores_more_rows


@pytest.mark.parametrize("attention_has_shardq", [True, False])
@pytest.mark.parametrize("name", ["first-rank", "second-rank-drafts"])
def test_ranks_divide_a_step_unless_shardq_already_has(real, tensor_group, name, attention_has_shardq):
    model = Model(real, name)
    op, layer, scenario = model.ops[0], model.layers[0], model.scenario._replace(rank=None)
    tensor_group.all_gather.reset_mock()
    model.builder.use_shardq = attention_has_shardq
    record, metadata = (
        model.build() if attention_has_shardq else real.build(scenario, model.builder, *scenario.steps[0])
    )
    q, k, weights = layer.inputs(len(record["slot_mapping"]))
    with model.context(metadata):
        op(q, q, k, weights)
    assert tensor_group.all_gather.called != attention_has_shardq


def test_a_draft_that_rewrites_its_metadata_is_planned_again(real):
    model = Model(real, "draft-graph")
    op, layer = model.ops[0], model.layers[0]
    op.skip_k_cache_insert = True
    metadata = real.build(model.scenario._replace(graph_tokens=4), model.builder, [1] * 4, [64, 32, 128, 200])[1]
    q, _, weights = layer.inputs(8)
    for _ in range(2):
        with model.context(metadata):
            op(q, q, None, weights)
        layer.check({"rows": real.rows_of(metadata)}, q, None, weights)
        metadata.seq_lens[:3] += 20  # within the step's bound, as drafts are
        model.builder.update_draft_decode_metadata(metadata)


def test_a_profile_run_takes_the_budget_of_vllms_variable_and_selects_nothing(real, monkeypatch):
    monkeypatch.setenv("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", "3")
    model = Model(real, "mixed")
    op, layer = model.ops[0], model.layers[0]
    op.k_cache.kv_cache = torch.tensor([])
    scratch = layer.indexer.runtime.budget.scratch
    with model.context(None):
        through_the_op(op, *layer.inputs(8))
    assert layer.indexer.config.max_scratch_mb == 3
    assert layer.indexer is model.layers[1].indexer
    assert scratch.held > 0
    assert not layer.buffer.any()


def test_room_for_exchanges_is_a_passing_peak_in_every_layer_of_a_profile_run(real, monkeypatch):
    """vLLM's extensible cache is sized after warmup, when memory that was only held for a while is not counted."""
    monkeypatch.setenv("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", "8")
    model, rooms, zeros = Model(real, "first-rank"), [], torch.zeros

    def watched_zeros(*args, **kwargs):
        tensor = zeros(*args, **kwargs)
        if tensor.nbytes == 3 << 20:
            rooms.append(weakref.ref(tensor))
        return tensor

    monkeypatch.setattr(torch, "zeros", watched_zeros)
    model.ops[0].k_cache.dsa_adapter._prepared = False
    with model.context(None):
        for op, layer in zip(model.ops, model.layers, strict=True):
            through_the_op(op, *layer.inputs(8))
    assert [room() for room in rooms] == [None, None]


def test_a_model_that_calls_the_operator_without_the_layer_is_refused(real):
    from vllm.transformers_utils.configs.kimi_linear import KimiLinearConfig

    model = Model(real, "mixed")
    del model.ops[0].k_cache.dsa_adapter
    with model.context(None), pytest.raises(RuntimeError, match=r"cannot serve layer0.*unset DSA_INDEXER"):
        through_the_op(model.ops[0], *model.layers[0].inputs(8))
    # Kimi's is known, and stops before its weights load.
    for settings, indexed in ((None, False), ({"dsa_layers": [1]}, True)):
        model.config.model_config.hf_text_config = KimiLinearConfig(dsa_config=settings)
        assert has_indexer(model.config.model_config) == indexed


def test_keys_are_stored_but_not_scored_where_attention_is_dense(real, monkeypatch):
    from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    model = Model(real, "mixed")
    op, layer, (record, metadata) = model.ops[0], model.layers[0], model.build()
    op.dense_mha_metadata_layer_name = "attention"
    dense = SimpleNamespace(prefill=SimpleNamespace(route=SparseMLAPrefillRoute.DENSE_MHA), num_decode_tokens=0)
    q, k, weights = layer.inputs(len(record["slot_mapping"]))
    with model.context(metadata, dense):
        op(q, q, k, weights)
    layer.check({**record, "rows": []}, q[:0], k, weights)


@pytest.mark.parametrize(("mode", "breaks"), [("PIECEWISE", 1), ("FULL", 0)])
def test_the_indexer_breaks_a_piecewise_graph_and_joins_a_full_one(real, monkeypatch, mode, breaks):
    from vllm.compilation import breakable_cudagraph
    from vllm.config import CUDAGraphMode

    capture = mock.Mock(_capturing=True, add_eager=mock.Mock(side_effect=lambda run: run()))
    monkeypatch.setattr(breakable_cudagraph.BreakableCUDAGraphCapture, "current", lambda: capture)
    monkeypatch.setattr(breakable_cudagraph, "weak_ref_tensor", lambda value: value)
    model = Model(real, "decode-graph")
    layer, (record, metadata) = model.layers[0], model.build()
    inputs = layer.inputs(4)
    with model.context(metadata, cudagraph_runtime_mode=CUDAGraphMode[mode]):
        through_the_op(model.ops[0], *inputs)
    assert capture.add_eager.call_count == breaks
    layer.check(record, *inputs)


def test_a_compiled_model_sees_the_operator_at_which_vllm_splits_graphs(real):
    model, backend = Model(real, "decode-graph"), EagerAndRecordGraphs()
    layer, (record, metadata) = model.layers[0], model.build()
    q, k, weights = layer.inputs(4)
    with model.context(metadata):
        torch.compile(model.ops[0], backend=backend, fullgraph=True)(q, q, k, weights)
    calls = [str(node.target) for node in backend.graphs[0].graph.nodes if node.op == "call_function"]
    assert calls == ["vllm.sparse_attn_indexer"]
    assert "vllm::sparse_attn_indexer" in model.config.compilation_config._attention_ops
    layer.check(record, q, k, weights)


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
    assert not list(cuda.obstacles(config, HOPPER))
    monkeypatch.setattr(getattr(config, f"{section}_config"), name, value)
    (obstacle,) = cuda.obstacles(config, HOPPER)
    assert message in obstacle


@pytest.mark.parametrize("key_ranks", [1, 2])
def test_prefill_context_parallelism_is_accepted(real, key_ranks):
    config = real.config_of(SCENARIOS["mixed"])
    config.parallel_config.prefill_context_parallel_size = 2
    config.parallel_config.decode_context_parallel_size = key_ranks
    assert not list(cuda.obstacles(config, HOPPER))


@pytest.mark.parametrize(
    ("method", "draft_ranks", "refused"), [("mtp", 1, True), ("mtp", 2, False), ("dspark", 1, False)]
)
def test_a_draft_with_an_indexer_must_shard_its_keys_as_the_target_does(real, method, draft_ranks, refused):
    config = real.config_of(SCENARIOS["draft-graph"])
    config.parallel_config.decode_context_parallel_size = 2
    speculation = config.speculative_config
    speculation.method, speculation.draft_decode_context_parallel_size = method, draft_ranks
    message = "the draft's draft_decode_context_parallel_size must be the target's, 2, got 1"
    assert list(cuda.obstacles(config, HOPPER)) == [message] * refused


def test_deepseek_v4_is_accepted_without_prefill_context_parallelism(real):
    from transformers import DeepseekV4Config
    from vllm.models.deepseek_v4.compressor import CompressorBackend

    assert not CompressorBackend.supports_pcp()  # vLLM would refuse it too, once the weights are loaded
    config = real.config_of(SCENARIOS["mixed"])
    geometry = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512}
    config.model_config.hf_text_config = DeepseekV4Config(**geometry)
    config.model_config._architecture = "DeepseekV4ForCausalLM"
    assert not list(cuda.obstacles(config, HOPPER))
    assert indexer_config(config, block_size=256, compress_ratio=4).page_keys == 64
    config.parallel_config.prefill_context_parallel_size = 2
    assert list(cuda.obstacles(config, HOPPER)) == ["for DeepSeek V4, --prefill-context-parallel-size must be 1, got 2"]


@pytest.mark.parametrize("name", ["mixed", "draft-graph"])
@pytest.mark.parametrize(("capability", "message"), [((7, 5), "sm_80 or later, got sm_75"), ((10, 3), "on sm_103")])
def test_a_server_on_an_unsupported_gpu_stops_as_its_config_is_made(real, monkeypatch, name, capability, message):
    from vllm import platforms

    class Cuda(platforms.Platform):
        _enum = platforms.PlatformEnum.CUDA
        get_device_capability = staticmethod(lambda: platforms.interface.DeviceCapability(*capability))

    config = real.config_of(SCENARIOS[name])
    monkeypatch.setattr(platforms, "current_platform", Cuda())
    monkeypatch.setattr(cuda, "install", cuda.install.__wrapped__)
    plugin.general_plugin()
    with pytest.raises(ValueError, match=f"(?s)unset DSA_INDEXER.*{message}"):
        Cuda().check_and_update_config(config)
    dense = copy.deepcopy(config)
    dense.model_config.hf_text_config.index_topk = dense.model_config.hf_text_config.index_n_heads = 0
    Cuda().check_and_update_config(dense)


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
