"""When attention is sparse, and the memory that a prefill then takes."""

import pytest
import torch
import transformers
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dsa_indexer import Indexer, IndexerConfig, SparseAttention
from dsa_indexer.integrations.transformers import disable, enable
from dsa_indexer.integrations.transformers.selector import Selector
from dsa_indexer.scripts.support.memory import peak_scratch
from tests.integrations.transformers.models import (
    CACHE_ARGUMENT,
    COUNTS_TOKENS,
    TOKEN_FAMILIES,
    TOKENS,
    batch,
    build,
    count_calls,
    generate,
    indexers,
    require_same,
    tiny,
)

token_families = pytest.mark.parametrize("family", TOKEN_FAMILIES)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        return result


@pytest.mark.parametrize(
    ("family", "case"),
    [("deepseek_v32", "padded"), ("deepseek_v32", "static"), ("glm_moe_dsa", "continued"), ("glm_moe_dsa", "packed")],
)
def test_nothing_has_the_size_of_queries_by_keys(family, case):
    tokens, model = 1024, enable(build(family, index_n_heads=2), max_scratch_mb=2)
    inputs = {name: tensor[:1] for name, tensor in batch("left", tokens).items()}
    if case == "continued":
        cache = transformers.DynamicCache(config=model.config)
        disable(model)(*(tensor[:, :16] for tensor in inputs.values()), **{CACHE_ARGUMENT: cache})
        enable(model, max_scratch_mb=2)
        inputs[CACHE_ARGUMENT] = cache
    with LargestTensor() as largest:
        if case == "packed":
            packing = {"cu_seq_lens_q": torch.tensor([0, 600, tokens]).int()} if COUNTS_TOKENS else {}
            model(inputs["input_ids"], position_ids=torch.arange(tokens)[None] % 600, use_cache=False, **packing)
        else:
            generate(model, inputs, **({"cache_implementation": "static"} if case == "static" else {}))
    assert largest.elements < tokens**2 // 2


@pytest.mark.parametrize(
    ("tokens", "topk", "budget", "most"),
    [(2048, 64, 8, 12), pytest.param(16384, 2048, 32, 250, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_one_layer_of_two_heads_stays_within_its_memory(tokens, topk, budget, most, dtype):
    """In MiB. The layer's own activations and cache count too, of which the indices alone are 4 * tokens * topk."""
    model = build("deepseek_v32", dtype, num_hidden_layers=1, index_topk=topk, index_n_heads=4)
    enable(model, max_scratch_mb=budget)
    ids = batch(tokens=tokens)["input_ids"][:1]
    peak = peak_scratch(Indexer(IndexerConfig(), "cpu"), lambda: model(ids, logits_to_keep=1))
    assert 4 * tokens * topk < peak < most << 20


@token_families
def test_every_layer_attends_sparsely_where_no_gradient_is_wanted(family, monkeypatch):
    model, calls = enable(tiny(family).requires_grad_(True)), count_calls(monkeypatch, SparseAttention, "__call__")
    assert repr(model).count("dsa-indexer: sparse attention, hpu back end") > 0
    model(**batch())
    assert not calls
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            model(**batch())
    assert len(calls) == 6


@token_families
@pytest.mark.parametrize("through_config", [False, True])
def test_attention_weights_are_the_stock_ones(family, through_config):
    model = tiny(family)
    model.set_attn_implementation("eager")
    model.config.output_attentions = through_config
    options = {} if through_config else {"output_attentions": True}
    expected, found = (switch(model)(**batch("left"), **options) for switch in (disable, enable))
    assert len(found.attentions) == 3
    torch.testing.assert_close((found.logits, found.attentions), (expected.logits, expected.attentions), rtol=0, atol=0)


@token_families
@pytest.mark.parametrize("trained", ["1.self_attn.kv_b_proj", "0.self_attn.indexer.wk", "0.mlp"])
def test_gradients_reach_a_layer_above_frozen_ones(family, trained):
    model, inputs = tiny(family), batch("left")
    model.model.layers.get_submodule(trained).requires_grad_(True)
    wanted = [*model.lm_head.requires_grad_(True).parameters(), *model.model.layers.get_submodule(trained).parameters()]

    def gradients(model):
        loss = model(**inputs, labels=inputs["input_ids"]).loss
        return torch.autograd.grad(loss, wanted, materialize_grads=True)

    torch.testing.assert_close(gradients(enable(model)), gradients(disable(model)), rtol=0, atol=1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_gradients_are_the_stock_ones(reentrant):
    """A reentrant checkpoint first runs without autograd, so sparsely, and then hands those indices to dense layers."""
    model, inputs = tiny("glm_moe_dsa").train().requires_grad_(True), batch("left")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def gradient(model):
        model.zero_grad()
        model(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
        return model.model.layers[0].self_attn.kv_b_proj.weight.grad

    torch.testing.assert_close(gradient(enable(model)), gradient(disable(model)), rtol=0, atol=1e-5)


def test_dropout_is_the_stock_one():
    model = build("deepseek_v32", attention_dropout=0.5).train()

    def run(model):
        torch.manual_seed(0)
        return model(**batch()).logits

    assert torch.equal(run(enable(model)), run(disable(model)))


@pytest.mark.skipif(COUNTS_TOKENS, reason="the stock model takes no such mask")
def test_a_custom_mask_is_followed():
    sees = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril()
    sees[:20, :20] = True
    model, ids = tiny("glm_moe_dsa"), batch()["input_ids"]
    require_same(model, lambda model: model(ids, sees.expand(3, 1, -1, -1)).logits)


class Adapted(torch.nn.Module):
    def __init__(self, base, bias=False):
        super().__init__()
        torch.manual_seed(0)
        self.base, self.extra = base, torch.nn.Linear(base.in_features, base.out_features, bias).requires_grad_(False)

    def forward(self, x):
        return self.base(x) + self.extra(x)


class StaticallyQuantised(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.register_buffer("activation_scale", torch.tensor(0.7))

    def forward(self, x):
        return self.base((x / self.activation_scale).round() * self.activation_scale)


def steered(projection):
    projection.register_forward_hook(lambda module, args, out: out + 1)
    return projection


def clamped(projection):
    projection.register_forward_pre_hook(lambda module, args: args[0].clamp(-1, 1))
    return Adapted(projection)


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (Adapted, "sparse"),
        (lambda projection: Adapted(projection, bias=True), "dense"),
        (StaticallyQuantised, "dense"),
        (steered, "dense"),
        (clamped, "dense"),
    ],
    ids=["adapter", "bias", "input scale", "hook", "inner hook"],
)
def test_only_a_linear_up_projection_is_absorbed(change, kind):
    model = tiny("glm_moe_dsa")
    module = model.model.layers[1].self_attn
    module.kv_b_proj = change(module.kv_b_proj)
    require_same(model, lambda model: generate(model, batch("left")))
    assert f"dsa-indexer: {kind} attention" in repr(module)


def test_forward_mode_gradients_are_the_stock_ones():
    model = tiny("deepseek_v32")
    model.set_attn_implementation("eager")  # the only one that has them
    embedded = model.get_input_embeddings()(batch()["input_ids"])

    def tangent(model):
        with torch.no_grad(), forward_ad.dual_level():
            logits = model(inputs_embeds=forward_ad.make_dual(embedded, embedded.flip(1))).logits
            return forward_ad.unpack_dual(logits).tangent

    torch.testing.assert_close(tangent(enable(model)), tangent(disable(model)), rtol=0, atol=0)


@token_families
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_without_sparse_attention_the_logits_keep_their_bits(family, dtype, cache, monkeypatch):
    model, selections = tiny(family, dtype), count_calls(monkeypatch, Selector, "select")
    expected = generate(model, batch("left"), cache_implementation=cache)
    enable(enable(model), sparse_attention=False)
    torch.testing.assert_close(generate(model, batch("left"), cache_implementation=cache), expected, rtol=0, atol=0)
    assert len(selections) == len(expected[1]) * len(indexers(model))
    assert "sparse attention" not in repr(model)
