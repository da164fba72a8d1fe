"""An enabled model gives the stock model's logits and tokens."""

import functools

import pytest
import torch
import transformers

from dsa_indexer import IndexerConfig, reference
from dsa_indexer.integrations.transformers import disable, enable
from dsa_indexer.integrations.transformers.selector import Selector
from tests.integrations.transformers.models import (
    CACHE_ARGUMENT,
    COUNTS_TOKENS,
    FAMILIES,
    TOKEN_FAMILIES,
    TOKENS,
    batch,
    generate,
    indexers,
    require_alike,
    require_same,
    tiny,
)
from tests.support import backends

every_family = pytest.mark.parametrize("family", FAMILIES)
either_kind = pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])  # GLM's indexer differs in RoPE alone
# One for each path: FP32 tiles, and pages through an Indexer.
both_paths = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


@every_family
@both_paths
@pytest.mark.parametrize("padding", ["none", "left", "right", "inner"])
def test_logits(family, dtype, padding):
    require_same(tiny(family, dtype), lambda model: model(**batch(padding)).logits)


@pytest.mark.parametrize("family", TOKEN_FAMILIES)
def test_rounding_does_not_build_up_over_layers_and_steps(family):
    model = tiny(family)
    expected = generate(model, batch("left"))
    torch.testing.assert_close(generate(enable(model), batch("left")), expected, rtol=0, atol=1e-4)


@every_family
def test_other_keys_would_be_noticed(family, monkeypatch):
    select = Selector.select

    def with_other_queries(self, layer, queries, *rest):
        return select(self, layer, lambda tokens: queries(tokens).flip(2), *rest)

    monkeypatch.setattr(Selector, "select", with_other_queries)
    with pytest.raises(AssertionError, match=r"attention differs|not equal"):
        require_same(tiny(family, torch.bfloat16), lambda model: model(**batch()).logits)


@every_family
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_other_dtypes_keep_their_precision(family, dtype):
    model = tiny(family, dtype)
    model.set_experts_implementation("eager")  # the default has no FP64
    require_same(model, lambda model: model(**batch("left")).logits)


@pytest.mark.parametrize("family", TOKEN_FAMILIES)
@both_paths
def test_eager_attention(family, dtype):
    model = tiny(family, dtype)
    model.set_attn_implementation("eager")
    require_same(model, lambda model: model(**batch("left"), use_cache=False).logits)


@every_family
@both_paths
@pytest.mark.parametrize("padding", ["left", "right"])
def test_generate(family, dtype, padding):
    require_same(tiny(family, dtype), lambda model: generate(model, batch(padding)))


@every_family
@both_paths
def test_beam_search(family, dtype):
    require_same(tiny(family, dtype), lambda model: generate(model, batch("left"), num_beams=3))


@every_family
@pytest.mark.parametrize(("padding", "beams"), [("none", 1), ("inner", 2)])
def test_a_back_end_decodes_from_the_keys_in_place(family, padding, beams):
    model = tiny(family, torch.bfloat16)
    require_same(model, lambda model: generate(model, batch(padding), num_beams=beams), backend="hpu")


@either_kind
@both_paths
def test_a_static_cache(family, dtype):
    if family == "deepseek_v4" and not COUNTS_TOKENS:
        pytest.skip("the stock model has none")
    require_same(tiny(family, dtype), lambda model: generate(model, batch("left"), cache_implementation="static"))


@pytest.mark.parametrize("family", TOKEN_FAMILIES)
def test_rejected_drafts_are_cropped(family):
    prompt = {"input_ids": batch()["input_ids"][:1, :20].repeat(1, 3)}
    require_same(tiny(family, torch.bfloat16), lambda model: generate(model, prompt, prompt_lookup_num_tokens=3))


@every_family
def test_chunked_prefill(family):
    require_same(tiny(family, torch.bfloat16), lambda model: generate(model, batch("left"), prefill_chunk_size=20))


@every_family
@both_paths
def test_a_cache_passes_between_stock_and_enabled(family, dtype):
    model, inputs = tiny(family, dtype), batch("left")

    def in_pieces(switches):
        cache, logits = transformers.DynamicCache(config=model.config), []
        for switch, start, stop in zip(switches, (0, 2, 29, 30), (2, 29, 30, TOKENS), strict=True):
            piece = inputs["input_ids"][:, start:stop], inputs["attention_mask"][:, :stop]
            logits.append(switch(model)(*piece, **{CACHE_ARGUMENT: cache}).logits)
        return logits

    for switches in ([enable] * 4, [enable, disable, enable, disable]):
        require_alike(model, lambda: in_pieces([disable] * 4), functools.partial(in_pieces, switches))


@pytest.mark.parametrize("family", TOKEN_FAMILIES)
@both_paths
def test_packed_sequences(family, dtype):
    lengths = torch.tensor([20, 1, 3, 37])
    inputs = {"position_ids": torch.cat([torch.arange(length) for length in lengths])[None], "use_cache": False}
    if COUNTS_TOKENS:
        inputs["cu_seq_lens_q"] = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    model, ids = tiny(family, dtype), batch()["input_ids"][:1]
    require_same(model, lambda model: model(ids, **inputs).logits)
    if dtype == torch.float32:
        torch.testing.assert_close(model(ids, **inputs).logits[:, 24:], model(ids[:, 24:]).logits, rtol=0, atol=1e-3)


@either_kind
@both_paths
def test_small_limits_only_cut_the_step(family, dtype):
    limits = {"max_num_batched_tokens": 17, "max_num_seqs": 2, "block_size": 8, "max_scratch_mb": 0.1}
    require_same(tiny(family, dtype), lambda model: generate(model, batch("right")), **limits)


@either_kind
@pytest.mark.parametrize("tokens", [1, 3, 5])
def test_prompts_with_fewer_keys_than_topk(family, tokens):
    prompt = {"input_ids": batch()["input_ids"][:, :tokens]}
    require_same(tiny(family, torch.bfloat16), lambda model: generate(model, prompt))


@pytest.mark.parametrize(("family", "tokens"), [("deepseek_v32", 16), ("deepseek_v4", 40)])
@pytest.mark.parametrize("where", [backends.REFERENCE, backends.INTERPRETER, backends.CUDA])
def test_other_back_ends(family, tokens, where):
    inputs = {name: tensor[:1] for name, tensor in batch("left", tokens, where["device"]).items()}
    model = tiny(family, torch.bfloat16, where["device"])
    model.set_experts_implementation("eager")
    del model.model.layers[1:]  # the interpreter takes a tenth of a second a row
    require_same(model, lambda model: generate(model, inputs, max_new_tokens=2), backend=where["backend"])


@pytest.mark.gpu
@either_kind
@both_paths
def test_generate_on_a_gpu(family, dtype):
    model = tiny(family, dtype, "cuda")
    model.set_experts_implementation("eager")  # the default's kernels need larger experts
    require_same(model, lambda model: generate(model, batch("left", device="cuda")))


@every_family
@pytest.mark.parametrize(
    ("cache_dtype", "padding", "options"),
    [
        ("bf16", "left", {}),
        ("fp8", "left", {}),
        ("fp8", "right", {"num_beams": 3}),
        ("fp8", "inner", {"cache_implementation": "static"}),
    ],
)
def test_a_narrower_cache_equals_stock_on_rounded_queries_and_keys(family, cache_dtype, padding, options, monkeypatch):
    if "cache_implementation" in options and family == "deepseek_v4" and not COUNTS_TOKENS:
        pytest.skip("the stock model has none")
    model, inputs, matmul = tiny(family), batch(padding), torch.matmul
    exact = model(**inputs).logits
    assert cache_dtype == "bf16" or (enable(model, cache_dtype=cache_dtype)(**inputs).logits - exact).abs().max() > 0.1

    def rounded(x):
        values, scales = reference.quantize(IndexerConfig(cache_dtype=cache_dtype), x, 448.0)
        return values.float() * scales[..., None]

    def on_rounded(q, keys):
        scoring = q.shape[2:] == (model.config.index_n_heads, model.config.index_head_dim)
        return matmul(rounded(q), rounded(keys.mT).mT) if scoring else matmul(q, keys)

    def stock():
        with monkeypatch.context() as patch:
            patch.setattr(torch, "matmul", on_rounded)
            return generate(disable(model), inputs, **options)

    require_alike(model, stock, lambda: generate(enable(model, cache_dtype=cache_dtype), inputs, **options))


@either_kind
def test_indices_have_the_stock_shape_and_dtype(family):
    model, found = tiny(family), []
    indexers(model)[0].register_forward_hook(lambda module, args, out: found.append((out.shape, out.dtype)))
    for tokens in (5, TOKENS):
        for switch in (disable, enable):
            switch(model)(batch()["input_ids"][:, :tokens])
        assert found[-1] == found[-2]


@every_family
def test_gradients(family):
    def gradients(model):
        inputs = batch()["input_ids"]
        return torch.autograd.grad(model(inputs, labels=inputs).loss, model.get_input_embeddings().weight)

    model = tiny(family).requires_grad_(True)
    expected = gradients(model)
    torch.testing.assert_close(gradients(enable(model)), expected)
