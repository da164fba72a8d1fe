"""A decode adds to what earlier steps left, and stays right whatever is done to the cache between them."""

import copy
import gc
import weakref

import pytest
import torch
import transformers

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.integrations.transformers import enable, latents
from dsa_indexer.integrations.transformers.rounded_keys import RoundedKeys
from dsa_indexer.scripts.support.memory import peak_scratch
from tests.integrations.transformers.models import (
    CACHE_ARGUMENT,
    FAMILIES,
    RELEASE,
    batch,
    build,
    count_calls,
    generate,
    indexers,
    require_alike,
    require_same,
    tiny,
)

PROMPT = 40


def new_cache(model, static=False, places=PROMPT + 8):
    if static:
        return transformers.StaticCache(config=model.config, max_cache_len=places)
    return transformers.DynamicCache(config=model.config)


def step(model, cache, inputs, start, stop):
    ids, mask = inputs["input_ids"][:, start:stop], inputs["attention_mask"][:, :stop]
    return model(ids, mask, **{CACHE_ARGUMENT: cache}).logits


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("cache_dtype", ["bf16", "fp8"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_decode_stores_no_old_key(family, cache_dtype, mode, monkeypatch):
    model, inputs = enable(tiny(family, torch.bfloat16), backend="hpu", cache_dtype=cache_dtype), batch("left")
    with mode():
        cache = new_cache(model)
        step(model, cache, inputs, 0, PROMPT)
        stores = count_calls(monkeypatch, Indexer, "store")
        for token in range(PROMPT, PROMPT + 4):
            step(model, cache, inputs, token, token + 1)
    assert [len(k) for _, _, k, _ in stores] == [3] * (4 * len(indexers(model)) if cache_dtype == "fp8" else 0)


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_a_decode_copies_no_old_latent(static):
    wide = {"kv_lora_rank": 256, "v_head_dim": 128, "index_n_heads": 2, "index_head_dim": 8}
    model, inputs = enable(build("deepseek_v32", num_hidden_layers=1, **wide)), batch("left", 1002)
    cache = new_cache(model, static, 1002)
    step(model, cache, inputs, 0, 1000)
    step(model, cache, inputs, 1000, 1001)
    peak = peak_scratch(Indexer(IndexerConfig(), "cpu"), lambda: step(model, cache, inputs, 1001, 1002))
    assert peak < (cache.layers[0].keys.nbytes + cache.layers[0].values.nbytes) / 4


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_a_cache_outgrows_its_room(family, monkeypatch):
    monkeypatch.setattr(latents, "SPARE_TOKENS", 1)
    require_same(tiny(family), lambda model: generate(model, batch("left")))


def reorder(cache, inputs):
    cache.reorder_cache(torch.tensor([1, 1, 0]))
    return cache, {name: tensor[[1, 1, 0]] for name, tensor in inputs.items()}, PROMPT + 1


def crop(cache, inputs):
    cache.crop(-3)
    return cache, {**inputs, "input_ids": inputs["input_ids"].flip(1)}, PROMPT - 2


def clone(cache, inputs):
    return copy.deepcopy(cache), inputs, PROMPT + 1


def edit(cache, inputs):
    cache.layers[0].values.mul_(2)
    return cache, inputs, PROMPT + 1


def hide(cache, inputs):
    mask = inputs["attention_mask"].index_fill(1, torch.tensor([9, 20]), 0)
    return cache, {**inputs, "attention_mask": mask}, PROMPT + 1


@pytest.mark.parametrize("change", [reorder, crop, clone, edit, hide])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_changes_between_steps(change, static, monkeypatch):
    if static and change is crop and not hasattr(transformers.StaticLayer, "crop"):
        pytest.skip(f"transformers {RELEASE} cannot crop it")

    def run(model):
        cache, inputs = new_cache(model, static), batch("left")
        step(model, cache, inputs, 0, PROMPT)
        step(model, cache, inputs, PROMPT, PROMPT + 1)
        cache, inputs, start = change(cache, inputs)
        return [step(model, cache, inputs, token, token + 1) for token in range(start, start + 3)]

    def rounding_all_keys_anew():
        with monkeypatch.context() as patch:
            patch.setattr(RoundedKeys, "take", lambda self, layer: None)
            return run(enable(model, cache_dtype="fp8"))

    model = tiny("deepseek_v32", torch.bfloat16)
    require_same(model, run)
    require_alike(model, rounding_all_keys_anew, lambda: run(model))


def test_two_continuations_of_one_cache_stay_apart():
    def run(model):
        cache, inputs = new_cache(model), batch()
        step(model, cache, inputs, 0, PROMPT)
        fork, other = copy.copy(cache), {**inputs, "input_ids": inputs["input_ids"].flip(0)}
        fork.layers = [copy.copy(layer) for layer in cache.layers]
        for layer in fork.layers:
            vars(layer).update({name: value.copy() for name, value in vars(layer).items() if isinstance(value, dict)})
        branches = (cache, inputs), (fork, other)
        return [step(model, *branch, token, token + 1) for token in (PROMPT, PROMPT + 1) for branch in branches]

    require_same(tiny("deepseek_v32"), run)


def test_a_cache_filled_in_inference_mode_continues_outside_it():
    def run(model):
        cache = new_cache(model)
        with torch.inference_mode():
            step(model, cache, batch(), 0, PROMPT)
        return step(model, cache, batch(), PROMPT, PROMPT + 1)

    require_same(tiny("deepseek_v32"), run)
    assert run(enable(tiny("deepseek_v32"), cache_dtype="fp8")).isfinite().all()


def test_the_model_keeps_no_cache_alive(monkeypatch):
    model = enable(tiny("deepseek_v32"), cache_dtype="fp8")
    cache, stores = new_cache(model), count_calls(monkeypatch, Indexer, "store")
    step(model, cache, batch(), 0, PROMPT)
    memory = [weakref.ref(tensor.untyped_storage()) for tensor in (cache.layers[0].keys, stores[0][3].keys)]
    assert all(each() is not None for each in memory)
    stores.clear()
    del cache
    gc.collect()
    assert [each() for each in memory] == [None, None]
