"""vLLM's own layers call the CUDA adapter in Triton's interpreter. vLLM's own builder says what each row sees."""

import functools
import importlib
import inspect
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import EagerAndRecordGraphs

from dsa_indexer import Indexer
from dsa_indexer.integrations.vllm.settings import has_indexer
from dsa_indexer.integrations.vllm.step import Step
from tests.integrations.vllm.recorded import SCENARIOS, SIZE, TOPK, Layer, load

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("in-process")]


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
                cache.dsa_adapter._prepared = True  # a warmup is slow here
                layer = Layer(cache.dsa_adapter.indexer, number)
                cache.bind_kv_cache(layer.pages[:, None])
                op.topk_indices_buffer = layer.buffer
                self.ops.append(op)
                self.layers.append(layer)
        self.config.compilation_config.static_forward_context["attention"] = SimpleNamespace(kv_cache=None)

    def build(self, scenario=None):
        """The record of the first step, and our builder's metadata."""
        scenario = scenario or self.scenario
        step = scenario.steps[0]
        return self.real.record_step(scenario, *step), self.real.build(scenario, self.builder, *step)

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
    method = DeepseekV32Attention._sparse_indexer_and_attn
    given = {"self": layer, "q_c": q, "index_q_fp8": q, "index_weights_out": weights}
    given.update(output=torch.ones(1), layer_name="attention")
    method(*map(given.get, inspect.signature(method).parameters))


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_recording_is_what_vllms_builder_makes(real, name):
    assert real.record(SCENARIOS[name]) == load()[name]


@pytest.mark.parametrize("name", SCENARIOS)
def test_our_builder_gives_v4s_layers_what_vllms_does(real, name):
    scenario = SCENARIOS[name]
    builders = real.builder_of(scenario), real.builder_of(scenario, stock=True)
    for step in scenario.steps:
        ours, stock = (real.build(scenario, builder, *step) for builder in builders)
        assert torch.equal(ours.slot_mapping, stock.slot_mapping)
        assert ours.max_seq_len == stock.max_seq_len
        assert ours.num_decode_tokens + ours.num_prefill_tokens == stock.num_decode_tokens + stock.num_prefill_tokens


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
    record, metadata = model.build(None if attention_has_shardq else scenario)
    q, k, weights = layer.inputs(len(record["slot_mapping"]))
    with model.context(metadata):
        op(q, q, k, weights)
    assert tensor_group.all_gather.called != attention_has_shardq


@pytest.mark.parametrize("name", ["draft-graph", "compressed-uneven-draft-graph"])
def test_a_draft_that_rewrites_its_metadata_is_planned_again(real, name):
    model = Model(real, name)
    op, layer, scenario = model.ops[0], model.layers[0], model.scenario._replace(graph_tokens=4)
    op.skip_k_cache_insert = True
    builders = model.builder, real.builder_of(scenario, stock=True)
    ours, stock = (real.build(scenario, builder, [1] * 4, [64, 31, 128, 200]) for builder in builders)
    q, _, weights = layer.inputs(8)
    for _ in range(2):
        with model.context(ours):
            op(q, q, None, weights)
        layer.check({"rows": real.rows_of(stock)}, q, None, weights)
        for builder, metadata, lengths in zip(
            builders, (ours, stock), (ours.step.seq_lens, stock.seq_lens), strict=True
        ):
            lengths[:3] += 21  # within the step's bound, as drafts are
            builder.update_draft_decode_metadata(metadata)
        assert torch.equal(ours.slot_mapping, stock.slot_mapping)


def test_sm_100s_scales_are_read_as_exponent_bytes(real, monkeypatch):
    from dsa_indexer.integrations.vllm import seams

    config = real.config_of(SCENARIOS["mixed"])
    assert not seams.adapter_for(config, 64, 1).indexer.config.key_format.exponent_bytes
    monkeypatch.setattr(seams, "mqa_logits_use_mx_scales", lambda: True)
    assert seams.adapter_for(config, 64, 1).indexer.config.key_format.exponent_bytes


def test_a_profile_run_launches_the_planning_kernel_that_graphs_capture(real):
    from dsa_indexer.cuda.triton import planning

    model = Model(real, "decode-graph")
    model.ops[0].k_cache.dsa_adapter._prepared = False
    with model.context(None), mock.patch.object(planning, "_expand_kernel") as kernel:
        through_the_op(model.ops[0], *model.layers[0].inputs(8))
    kernel.__getitem__.return_value.assert_called()


def test_a_profile_run_takes_the_budget_of_vllms_variable_and_selects_nothing(real, monkeypatch):
    monkeypatch.setenv("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", "3")
    model = Model(real, "mixed")
    op, layer = model.ops[0], model.layers[0]
    op.k_cache.kv_cache, op.k_cache.dsa_adapter._prepared = torch.tensor([]), False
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
