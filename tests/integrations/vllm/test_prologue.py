"""The prologue against the vLLM kernels that it replaces, through their own signatures."""

import functools
import importlib

import pytest
import torch

from tests.cuda_indexer.triton import prologue_inputs
from tests.cuda_indexer.triton.prologue_inputs import DIM, LATENT, PAGE

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("in-process")]

FP8 = torch.float8_e4m3fn
DEVICE, TOKENS = ("cuda", 1000) if torch.cuda.is_available() else ("cpu", 4)


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.gpu)], ids=["emulated", "native"])
def kernels(request, monkeypatch):
    """Ours, and vLLM's."""
    if DEVICE == "cpu":
        importlib.import_module("tests.integrations.vllm.real_vllm")
        round_as_a_gpu(monkeypatch)
    else:
        monkeypatch.setenv("DSA_INDEXER", "0")  # or vLLM would take the CPU platform
    from dsa_indexer.integrations.vllm.cuda import prologue

    monkeypatch.setattr(prologue, "has_fp8", lambda: request.param)
    return prologue, prologue.stock


def round_as_a_gpu(monkeypatch):
    """Has PyTorch make the casts to FP8 and BF16, which Triton's interpreter rounds wrongly."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    narrow = {"fp8e4nv": (FP8, torch.uint8), "bf16": (torch.bfloat16, torch.uint16)}

    def cast(builder, source, dtype, *rounding, original):
        if source.dtype.name != "fp32" or dtype.scalar.name not in narrow:
            return original(builder, source, dtype, *rounding)
        values, bits = narrow[dtype.scalar.name]
        return TensorHandle(torch.tensor(source.data).to(values).view(bits).numpy(), dtype.scalar)

    for name in ("cast_impl", "create_fp_to_fp"):
        original = getattr(InterpreterBuilder, name)
        monkeypatch.setattr(InterpreterBuilder, name, functools.partialmethod(cast, original=original))


@pytest.mark.parametrize(("heads", "index_heads", "interleaved"), [(16, 64, False), (8, 32, True), (17, 0, False)])
def test_queries_have_vllms_bits(kernels, heads, index_heads, interleaved):
    positions, q_pe, table, index = prologue_inputs.queries(TOKENS, heads, index_heads, interleaved, device=DEVICE)
    q, rotation, weights, scales = index or (None, (None,), None, (0.0, 0.0))
    unused = q_pe.new_empty(TOKENS, heads, LATENT), torch.ones(1, device=DEVICE)
    arguments = positions, q_pe, table, q, rotation[0], *unused, weights, *scales, index is not None, interleaved
    ours, stock = (each.fused_q(*arguments, quantize_mqa=False) for each in kernels)
    for part in range(3) if index else [2]:
        assert torch.equal(ours[part].view(torch.uint8), stock[part].view(torch.uint8))


def test_the_self_test_passes_and_notices_other_scales(kernels, monkeypatch):
    from dsa_indexer.integrations.vllm.cuda.self_test import check_prologue

    check_prologue(torch.device(DEVICE))
    stock = kernels[1]
    monkeypatch.setattr(stock, "mqa_logits_use_mx_scales", lambda: not kernels[0].mqa_logits_use_mx_scales())
    with pytest.raises(ValueError, match="vLLM's kernels give other index scales"):
        check_prologue(torch.device(DEVICE))


def run_keys(module, cache, interleaved):
    positions, q, latents, index = prologue_inputs.keys(TOKENS, cache, interleaved, device=DEVICE)
    own, options = (None, None, None, 1e-6, None), {}
    if index is not None:
        own = *index.norm[:2], index.bias, index.norm.epsilon, index.rotation.table
        if cache:  # vLLM's kernel looks only at attention's slots for padding
            options = {
                "indexer_k_cache": index.pages,
                "indexer_slot_mapping": latents.slots.where(latents.slots < 0, latents.slots ^ 1),
            }
        options["index_k_out"] = index.out
    q_out = module.fused_norm_rope(
        positions,
        *q,
        *latents.norm,
        latents.rotary,
        latents.rotation.table,
        *own,
        torch.empty((TOKENS, 32), dtype=torch.int32, device=DEVICE),
        slot_mapping=latents.slots,
        mla_kv_cache=latents.pages,
        mla_kv_cache_dtype=cache or "auto",
        has_indexer=index is not None,
        index_rope_interleave=bool(interleaved),
        kv_c_out=latents.out,
        k_pe_out=latents.rotary_out,
        **options,
    )
    results = [q_out, latents.out, latents.rotary_out]
    if cache == "fp8_ds_mla":
        parts = latents.pages.tensor_split([LATENT, LATENT + 16], dim=-1)
        results += map(torch.Tensor.view, parts, (FP8, torch.float32, torch.bfloat16))
    elif cache:
        results.append(latents.pages)
    if index is not None and cache:
        results += map(
            torch.Tensor.view, index.pages.flatten(1).tensor_split([PAGE * DIM], dim=1), (FP8, torch.float32)
        )
    elif index is not None:
        results.append(index.out)
    return results


@pytest.mark.parametrize("cache", [None, "auto", "fp8_ds_mla"])
@pytest.mark.parametrize("interleaved", [None, False, True], ids=["no-indexer", "neox", "interleaved"])
def test_keys_differ_from_vllms_only_by_the_order_of_a_norms_sum(kernels, interleaved, cache):
    for ours, stock in zip(*(run_keys(each, cache, interleaved) for each in kernels), strict=True):
        torch.testing.assert_close(ours.float(), stock.float(), rtol=torch.finfo(ours.dtype).eps, atol=2**-9)
        assert (ours.float() != stock.float()).float().mean() < 0.005
