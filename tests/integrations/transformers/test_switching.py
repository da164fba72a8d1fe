"""What `enable` and `disable` change, what they leave alone, and what they refuse."""

import copy
import functools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.integrations.transformers import disable, enable, masks
from dsa_indexer.integrations.transformers.float32 import Float32Step
from dsa_indexer.integrations.transformers.selector import Selector
from dsa_indexer.scripts.support.memory import peak_scratch
from tests.integrations.transformers.models import (
    FAMILIES,
    TOKENS,
    batch,
    count_calls,
    indexers,
    require_alike,
    require_same,
    tiny,
)

every_family = pytest.mark.parametrize("family", FAMILIES)
GEOMETRY = {"num_heads": 4, "head_dim": 8, "topk": 3, "compress_ratio": 1}


@every_family
def test_disable_leaves_no_trace(family, monkeypatch):
    model, calls = tiny(family), count_calls(monkeypatch, Selector, "select")
    before = repr(model), [set(vars(module)) for module in model.modules()], list(model.state_dict())
    assert enable(enable(model, topk=2)) is model
    assert all("dsa-indexer: top 6 within 512 MiB, FP32 keys" in repr(module) for module in indexers(model))
    assert list(model.state_dict()) == before[2]
    model(**batch())
    tiny(family)(**batch())  # another model of the same class
    disable(disable(model))(**batch())
    assert len(calls) == len(indexers(model))
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert (repr(model), [set(vars(module)) for module in model.modules()], list(model.state_dict())) == before


@every_family
def test_a_step_is_planned_once_and_follows_the_models_dtype(family, monkeypatch):
    model = enable(tiny(family))
    plans, selections = (count_calls(monkeypatch, Indexer, name) for name in ("plan", "select"))
    model(**batch("left"))
    assert not selections
    model.bfloat16()(**batch("left"))
    assert "BF16 keys, hpu back end" in repr(model)
    assert (len(plans), len(selections)) == (1, len(indexers(model)))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_uses_its_own_weights(clone):
    model, found = enable(tiny("deepseek_v32", torch.bfloat16)), []
    original = indexers(model)[0]
    with original.register_forward_hook(lambda _, *call: found.append(call), with_kwargs=True):
        model(**batch(), use_cache=False)
    (args, kwargs, expected), copied = found[0], clone(original)
    original.wq_b.weight.neg_()
    assert "dsa-indexer" in repr(copied)
    assert torch.equal(copied(*args, **kwargs), expected)
    assert not torch.equal(original(*args, **kwargs), expected)


def test_a_copied_model_is_switched_by_itself(monkeypatch):
    model, calls = enable(tiny("deepseek_v32")), count_calls(monkeypatch, Selector, "attend")
    copied = copy.deepcopy(model)
    assert torch.equal(copied(**batch()).logits, model(**batch()).logits)
    disable(copied)(**batch())
    model(**batch())
    assert len(calls) == 9
    assert not copied.model._forward_pre_hooks


@pytest.mark.parametrize("part", ["model.layers.1", "model.layers.0.self_attn.indexer"])
def test_a_part_can_be_disabled(part):
    def run(model):
        disable(model.get_submodule(part))
        return model(**batch("left")).logits

    require_same(tiny("glm_moe_dsa"), run)


@pytest.mark.parametrize("wrapped_first", [True, False])
def test_the_wrapper_of_a_device_map_stays_outside(wrapped_first, monkeypatch):
    def wrap(module):  # as accelerate does
        module._old_forward = module.forward
        module.forward = functools.partial(
            lambda module, *args, **kwargs: wrapped.append(module) or module._old_forward(*args, **kwargs), module
        )

    model, wrapped, calls = tiny("deepseek_v32"), [], count_calls(monkeypatch, Selector, "select")
    for module in indexers(model if wrapped_first else enable(model)):
        wrap(module)
    (enable(model) if wrapped_first else model)(**batch())
    disable(model)(**batch())
    assert (len(wrapped), len(calls)) == (6, 3)


def test_a_model_on_the_meta_device_can_be_enabled_before_it_is_loaded():
    stock = tiny("deepseek_v32", torch.bfloat16)
    model = enable(tiny("deepseek_v32", torch.bfloat16, "meta")).to_empty(device="cpu")
    model.load_state_dict(stock.state_dict())
    model.model.rotary_emb = stock.model.rotary_emb
    assert torch.equal(model(**batch()).logits, enable(stock)(**batch()).logits)


def test_a_compiled_model_leaves_its_graph_for_the_indexer():
    model = tiny("deepseek_v32", torch.bfloat16)
    del model.model.layers[1:]
    expected = enable(model)(**batch("left")).logits
    model.model.compile(backend="eager")
    assert torch.equal(model(**batch("left")).logits, expected)


def ones(tokens, dtype=torch.float32):
    return torch.ones(1, tokens.stop - tokens.start, 4, 8, dtype=dtype)


def test_autocast_does_not_round_the_scores():
    selector = Selector(GEOMETRY, "auto", {})
    keys = (1 + torch.arange(9) * 2.0**-20)[None, :, None].expand(1, 9, 8)
    inputs = 0, ones, keys, torch.ones(1, 1, 4), torch.tensor([[8]]), masks.from_positions
    with torch.autocast("cpu"):
        assert selector.select(*inputs).tolist() == [[[6, 7, 8]]]


def test_a_model_runs_under_autocast():
    model = tiny("deepseek_v32")
    del model.model.layers[1:]
    for module in indexers(model):
        module.index_topk = TOKENS  # since stock's rounded scores would select other keys
    with torch.autocast("cpu"):
        require_alike(model, lambda: model(**batch()).logits, lambda: enable(model)(**batch()).logits)


def test_threads_share_a_model():
    model = tiny("deepseek_v32", torch.bfloat16)
    inputs = [batch(padding) for padding in ("left", "right", "inner")] * 2
    expected = [enable(model)(**each).logits for each in inputs]
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(lambda each: model(**each).logits, inputs), expected))


def select_under(mask, selector=None, dtype=torch.bfloat16):
    """Later keys score higher."""
    _, tokens, keys = mask.shape
    k = torch.arange(1.0, keys + 1)[None, :, None].expand(1, keys, 8).to(dtype)
    inputs = functools.partial(ones, dtype=dtype), k, torch.ones(1, tokens, 4), mask, masks.from_dense
    return (selector or Selector(GEOMETRY, "auto", {})).select(0, *inputs)[0].tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_dense_mask_refilled_in_place_is_read_again(dtype):
    selector, mask = Selector(GEOMETRY, "auto", {}), torch.tensor([[[0, 1, 0, 1, 0, 0], [0, 1, 0, 1, 1, 1]]]).bool()
    assert select_under(mask, selector, dtype) == [[1, 3, 0], [3, 4, 5]]  # a hidden key fills the short row
    mask[0, 1, 5] = False
    assert select_under(mask, selector, dtype) == [[1, 3, 0], [1, 3, 4]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[0, 0, -1e4], [0, -1e4, 0]], "adjacent keys.* for token 1 of batch entry 0"),
        ([[0, 0, -1e9], [-1e9, 0, 0]], "moving window for token 0"),
        ([[0, 0, -torch.inf], [0, -0.5, 0]], "another bias for token 1"),
    ],
)
def test_masks_that_are_refused(rows, message):
    with pytest.raises(ValueError, match=message):
        select_under(torch.tensor([rows]))


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([4, 1, 5, 2, 3, 9], [0, 2, 4]), ([2, 1, 5, 2, 2, 9], [0, 2, 3]), ([4, torch.nan, 5, 2, 1, 9], [0, 2, 3])],
)
def test_a_decode_takes_no_hidden_key_no_nan_and_the_lower_of_a_tie(scores, expected):
    keys = torch.tensor(scores).float()[None, :, None].expand(2, 6, 8)
    inputs = lambda tokens: torch.ones(2, 1, 4, 8), keys, torch.ones(2, 1, 4), torch.tensor([[4], [5]])
    assert Selector(GEOMETRY, "auto", {}).select(0, *inputs, masks.from_positions)[0, 0].tolist() == expected


def test_a_sequence_is_limited_only_on_request():
    length = IndexerConfig.max_model_len + 5
    keys = torch.zeros(1, length, 8, dtype=torch.bfloat16).index_fill(1, torch.tensor([length - 1]), 1)
    inputs = functools.partial(ones, dtype=torch.bfloat16), keys, torch.ones(1, 1, 4), torch.tensor([[length - 1]])
    assert Selector(GEOMETRY, "auto", {}).select(0, *inputs, masks.from_positions).tolist() == [[[0, 1, length - 1]]]
    with pytest.raises(ValueError, match=rf"max_model_len \(50\) tokens, got {TOKENS}"):
        enable(tiny("deepseek_v32"), max_model_len=50)(**batch())


@pytest.mark.parametrize("shape", [masks.Shape(1, 12, 40000), masks.Shape(24, 1, 3000), masks.Shape(2, 700, 700)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_fp32_tiles_keep_the_budget(shape, dtype):
    config = IndexerConfig(num_heads=8, head_dim=32, topk=100, max_scratch_mb=2)
    positions = torch.arange(shape.keys - shape.tokens, shape.keys)[None]
    step = Float32Step(config, masks.from_positions(config, positions, shape), shape, torch.device("cpu"))
    random, results = torch.Generator().manual_seed(0), []
    # Small whole numbers score exactly, and tie often.
    q, keys, weights = (
        torch.randint(-2, 3, (shape.batch, *size), generator=random).to(dtype)
        for size in ((shape.tokens, 8, 32), (shape.keys, 32), (shape.tokens, 8))
    )
    weights = weights.float()
    peak = peak_scratch(
        Indexer(config, "cpu"), lambda: results.append(step.select(slice(0, shape.tokens), q, keys, weights))
    )
    assert 0 < peak - results[0].nbytes <= 2 << 20
    scores = weights[-1, -1] @ (q[-1, -1].float() @ keys[-1].float().T).relu()
    assert results[0][-1, -1].tolist() == sorted(scores.argsort(descending=True, stable=True)[:100].tolist())


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"top_k": 4}, TypeError, "fields of IndexerConfig .* got 'top_k'"),
        ({"num_heads": 8}, ValueError, "num_heads must be the model's own, 32, got 8"),
        ({"head_groups": 2}, ValueError, "head_groups must be the model's own, None, got 2"),
        ({"recent_keys": 2}, ValueError, "recent_keys must be the model's own, 0, got 2"),
        ({"selects": "pools"}, ValueError, "selects must be the model's own, 'keys', got 'pools'"),
        ({"scale_format": "none", "cache_dtype": "fp8"}, ValueError, "scale_format must be one of .*, got 'none'"),
        ({"cache_dtype": "int8"}, ValueError, "cache_dtype must be one of"),
        ({"sparse_attention": "no"}, TypeError, "sparse_attention must be True or False, got 'no'"),
        ({"backend": "tpu"}, ValueError, "backend must be one of"),
        ({"backend": "hpu"}, ValueError, "torch.float32 queries .* pass cache_dtype"),
        ({"max_scratch_mb": 0.001}, ValueError, "max_scratch_mb must be at least"),
        ({"max_scratch_mb": 0.001, "cache_dtype": "fp8"}, ValueError, "max_scratch_mb must be at least"),
    ],
)
def test_bad_overrides_leave_the_model_as_it_was(overrides, error, message):
    model = enable(tiny("deepseek_v32"), topk=5)
    with pytest.raises(error, match=message):
        enable(model, **overrides)
    assert "dsa-indexer: top 5" in repr(model)


def test_models_and_releases_that_are_refused(monkeypatch):
    with pytest.raises(TypeError, match=r"model must be a torch.nn.Module.* got str"):
        enable("deepseek-v3.2")
    model = tiny("deepseek_v32")
    stock_class = type(indexers(model)[0])
    namesake = type(stock_class.__name__, (torch.nn.Module,), {})
    for other in (model.lm_head, namesake()):
        with pytest.raises(ValueError, match="transformers' own DeepseekV32ForCausalLM"):
            enable(other)
    with pytest.raises(ValueError, match="one geometry"):
        enable(torch.nn.ModuleList([model, tiny("deepseek_v4")]))
    monkeypatch.setattr(stock_class, "forward", lambda self, hidden_states, layout: None)
    with pytest.raises(RuntimeError, match=rf"{transformers.__version__} takes \(hidden_states layout\)"):
        enable(model)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.16.1")
    with pytest.raises(RuntimeError, match=r"5.17 or later, got 5.16.1"):
        enable(model)


class PackedLinear(torch.nn.Module):
    """As 4-bit layers are: it has no `weight`."""

    def __init__(self, linear):
        super().__init__()
        self.register_buffer("qweight", linear.weight.detach().view(torch.int32))

    def forward(self, x):
        return x @ self.qweight.view(torch.float32).T


def test_packed_projections_are_served():
    model = tiny("deepseek_v32")
    for layer in model.model.layers:
        for owner, name in (
            (layer.self_attn.indexer, "wq_b"),
            (layer.self_attn, "q_b_proj"),
            (layer.self_attn, "kv_b_proj"),
        ):
            setattr(owner, name, PackedLinear(getattr(owner, name)))
    require_same(model, lambda model: model(**batch()).logits)
