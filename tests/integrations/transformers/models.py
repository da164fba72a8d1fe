"""Tiny models, padded batches for them, and their comparison with stock."""

import contextlib
import copy
import functools

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dsa_indexer.integrations.transformers import disable, enable
from dsa_indexer.scripts.bench.transformers_models import (
    CACHE_ARGUMENT,
    FAMILIES,
    RELEASE,
    SHARED,
    build,
    indexers,
    latent_attentions,
)

__all__ = ["CACHE_ARGUMENT", "FAMILIES", "RELEASE", "build", "indexers", "latent_attentions"]

COUNTS_TOKENS = RELEASE >= (5, 26)  # earlier releases give V3.2 and GLM a dense mask, and V4 positions alone
TOKEN_FAMILIES = ["deepseek_v32", "glm_moe_dsa"]
TOKENS = 61
ROUNDINGS = 16  # how many of its dtype's epsilons a row of attention may differ by, as a share of the largest row
GREEDY = {"max_new_tokens": 5, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
_built = functools.cache(build)


def tiny(family, dtype=torch.float32, device="cpu"):
    return copy.deepcopy(_built(family)).to(device, dtype)


def batch(padding="none", tokens=TOKENS, device="cpu"):
    ids = torch.randint(1, SHARED["vocab_size"], (3, tokens), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    for entry, missing in ((0, 7), (2, tokens - 3)):
        where = {"none": slice(0), "left": slice(missing), "right": slice(-missing, None), "inner": slice(2, missing)}
        mask[entry, where[padding]] = 0
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def generate(model, inputs, **options):
    result = model.generate(**inputs, **{**GREEDY, **options})
    return result.sequences, result.logits


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs))
    return calls


@contextlib.contextmanager
def attention_hooks(model, hook):
    with contextlib.ExitStack() as stack:
        for module in latent_attentions(model):
            stack.enter_context(module.register_forward_hook(hook))
        yield


# Not cuDNN's, which gives a token that sees no key arbitrary values.
@sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
def require_alike(model, expected_run, run, dtype=None):
    """Each attention's output must be the expected one within rounding, and is then replaced by it.

    Left in, that rounding would move a later layer's near-ties. Without it, all else must agree bit for bit.
    """
    outputs = []
    with attention_hooks(model, lambda module, args, output: outputs.append(output[0])):
        expected = expected_run()

    def compare(module, args, output):
        found, wanted = output[0].double(), outputs.pop(0)
        allowed = ROUNDINGS * torch.finfo(dtype or wanted.dtype).eps * wanted.double().norm(dim=2).max()
        errors = (found - wanted).norm(dim=2)
        if model.config._attn_implementation == "eager":  # which averages all keys for a token that sees none
            errors = errors[found.any(2)]
        assert output[0].dtype == wanted.dtype
        assert errors.max() <= allowed, f"layer {module.layer_idx}'s attention differs"
        return wanted, *output[1:]

    with attention_hooks(model, compare):
        torch.testing.assert_close(run(), expected, rtol=0, atol=0)
    assert not outputs


def require_same(model, run, **overrides):
    require_alike(model, lambda: run(disable(model)), lambda: run(enable(model, **overrides)))
