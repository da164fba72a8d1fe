"""The prologue kernels against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from dsa_indexer.cuda.triton import prologue
from tests.cuda_indexer.triton import prologue_inputs
from tests.cuda_indexer.triton.prologue_inputs import DIM, LATENT, PAGE, ROPE

FP8 = torch.float8_e4m3fn
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NATIVE = [False, pytest.param(True, marks=pytest.mark.gpu)]
TOKENS = 7 if DEVICE == "cpu" else 1000


def rotated(x, rotation, positions):
    cos, sin = rotation.table[positions].float().view(len(x), *[1] * (x.ndim - 2), ROPE).chunk(2, -1)
    first, second = (slice(0, ROPE, 2), slice(1, ROPE, 2)) if rotation.interleaved else (slice(32), slice(32, ROPE))
    x, out = x.float(), x.float().clone()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out


def quantised(x, least_scale=1e-4 / 448):
    scale = (x.abs().amax(-1, keepdim=True) / 448).clamp(min=least_scale).log2().ceil().exp2()
    return (x / scale).to(FP8), scale.squeeze(-1)


def rms_norm(norm):
    return F.rms_norm(norm.x.float(), norm.weight.shape, norm.weight.float(), norm.epsilon)


def assert_rounded_alike(actual, expected):
    """Another order of FP32 operations may tip a rare value over to its neighbour."""
    expected = expected.to(actual.dtype).float()
    torch.testing.assert_close(actual.float(), expected, rtol=torch.finfo(actual.dtype).eps, atol=2**-9)
    assert (actual.float() != expected).float().mean() < 0.005


@pytest.mark.parametrize("native", NATIVE)
@pytest.mark.parametrize(
    ("heads", "index_heads", "interleaved", "dtype"),
    [
        (16, 64, False, torch.bfloat16),
        (8, 32, True, torch.bfloat16),
        (17, 3, False, torch.float16),
        (128, 0, False, torch.bfloat16),
    ],
)
def test_queries(heads, index_heads, interleaved, dtype, native):
    positions, q_rotary, table, index = prologue_inputs.queries(TOKENS, heads, index_heads, interleaved, dtype, DEVICE)
    codes, weights, out = prologue.prepare_queries(positions, q_rotary, table, index, native)
    assert_rounded_alike(out, rotated(q_rotary, prologue.Rotation(table, True), positions))
    if index is None:
        assert codes is None
        assert weights is None
        return
    expected, scales = quantised(rotated(index.q, index.rotation, positions))
    assert_rounded_alike(codes, expected)
    assert torch.equal(weights, index.weights.float() * scales * index.weight_scales[0] * index.weight_scales[1])


@pytest.mark.parametrize("native", NATIVE)
@pytest.mark.parametrize("cache", [None, "auto", "fp8_ds_mla"])
@pytest.mark.parametrize(("interleaved", "exponent_bytes"), [(None, False), (False, False), (True, True)])
def test_keys(interleaved, exponent_bytes, cache, native):
    positions, q, latents, index = prologue_inputs.keys(TOKENS, cache, interleaved, exponent_bytes, device=DEVICE)
    assert_rounded_alike(prologue.prepare_keys(positions, q, latents, index, native), rms_norm(q))
    latent, rotary = rms_norm(latents.norm), rotated(latents.rotary, latents.rotation, positions)
    assert_rounded_alike(latents.out, latent)
    assert_rounded_alike(latents.rotary_out, rotary)
    if cache:
        stored = latents.slots >= 0
        rows = take_rows(latents.pages, latents.slots)
        if cache == "auto":
            assert torch.equal(rows, torch.cat((latents.out, latents.rotary_out), 1)[stored])
        else:
            codes, scales = quantised(latent[stored].unflatten(1, (4, -1)), least_scale=1e-4)
            assert_rounded_alike(rows[:, :LATENT].view(FP8), codes.flatten(1))
            assert torch.equal(rows[:, LATENT : LATENT + 16].view(torch.float32), scales)
            assert torch.equal(rows[:, LATENT + 16 :].view(torch.bfloat16), latents.rotary_out[stored])
    if index is not None:
        check_index_keys(index, positions)


def take_rows(pages, slots):
    """And checks that no other row was written."""
    rows, slots = pages.flatten(0, 1).clone(), slots[slots >= 0]
    assert (rows.index_fill(0, slots, 3) == 3).all()
    return rows[slots]


def check_index_keys(index, positions):
    normalised = F.layer_norm(index.norm.x.float(), (DIM,), index.norm.weight, index.bias, index.norm.epsilon)
    k = rotated(normalised, index.rotation, positions)
    if index.pages is None:
        return assert_rounded_alike(index.out, k)
    codes, scales = quantised(k[index.slots >= 0])
    values, words = (part.unflatten(1, (PAGE, -1)) for part in index.pages.flatten(1).split((PAGE * DIM, PAGE * 4), 1))
    assert_rounded_alike(take_rows(values, index.slots).view(FP8), codes)
    expected = (scales.log2() + 127).byte()[:, None].expand(-1, 4) if index.exponent_bytes else scales[:, None]
    assert torch.equal(take_rows(words, index.slots).view(expected.dtype), expected)
