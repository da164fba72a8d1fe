"""The attention kernels, beyond the conformance cases."""

import pytest
import torch

from dsa_indexer import Indexer, IndexerConfig, SparseAttention, reference
from dsa_indexer.checks import FP8
from dsa_indexer.cuda import attention as kernels
from dsa_indexer.cuda.triton import jit
from tests.support import backends

ON_GPU = [backends.CUDA, backends.CUDA_WITHOUT_FP8]


class Layer:
    def __init__(self, where, heads, latent, rope, topk, packed=False, **fields):
        self.indexer = Indexer(IndexerConfig(topk=topk, **fields), **where)
        self.attention = SparseAttention(self.indexer, heads, latent, rope, (latent + rope) ** -0.5)
        self.shape, self.topk, self.device = self.attention.shape, topk, self.indexer.device
        torch.manual_seed(0)
        self.latents = torch.randn(3 * topk, latent + rope, device=self.device).bfloat16()
        if packed:
            scales = 0.5 + torch.rand(3 * topk, latent // 128, device=self.device)
            parts = self.latents[:, :latent].to(FP8), scales, self.latents[:, latent:].contiguous()
            self.latents = torch.cat([part.view(torch.uint8) for part in parts], 1)

    def step(self, tokens):
        """Row i leaves out its last 3i slots, and a few others."""
        q = 2 * torch.randn(tokens, self.shape.num_heads, self.shape.width, device=self.device).bfloat16()
        slots = torch.randint(-self.topk // 8, len(self.latents), (tokens, self.topk), device=self.device)
        beyond = torch.arange(self.topk) + 3 * torch.arange(tokens)[:, None] >= self.topk
        return q, slots.int().clamp(min=-1).masked_fill(beyond.to(self.device), -1)

    def __call__(self, q, slots, **outputs):
        lse = torch.empty(q.shape[:2], device=self.device)
        return self.attention(q, self.latents, slots, lse_out=lse, **outputs), lse

    def check(self, q, slots, out, lse, rows):
        for row in rows:
            selected = self.shape.widen(self.latents[slots[row][slots[row] >= 0]], torch.float64)
            expected, expected_lse = reference.attend(self.shape, q[row], selected)
            assert (out[row] - expected).norm() <= 0.02 * expected.norm()
            torch.testing.assert_close(lse[row].double(), expected_lse, atol=0.03, rtol=0)


@pytest.mark.parametrize("where", ON_GPU)
@pytest.mark.parametrize(("heads", "packed"), [(8, False), (16, True), (24, False), (128, True)])
def test_a_rows_bits_do_not_depend_on_the_step(where, heads, packed):
    layer = Layer(where, heads, 512, 64, 2048, packed)
    q, slots = layer.step(700)
    out, lse = layer(q, slots)
    layer.check(q, slots, out, lse, [0, 300, 680, 699])
    for first, tokens in ((0, 1), (5, 7), (300, 33), (600, 100), (1, 699)):
        rows = slice(first, first + tokens)
        own, own_lse = layer(q[rows], slots[rows])
        assert torch.equal(own.view(torch.int16), out[rows].view(torch.int16))
        assert torch.equal(own_lse, lse[rows])


@pytest.mark.parametrize("where", backends.TRITON)
@pytest.mark.parametrize(("heads", "latent", "rope", "packed"), [(3, 20, 0, False), (17, 384, 6, True)])
def test_odd_sizes_give_the_same_bits_spread_or_not(where, heads, latent, rope, packed, monkeypatch):
    layer = Layer(where, heads, latent, rope, 150, packed)
    q, slots = layer.step(2)
    slots[1, 40:] = -1
    results = []
    for programs in (0, 8):
        monkeypatch.setattr(kernels, "PROGRAMS", programs)
        results.append(layer(q, slots))
    layer.check(q, slots, *results[0], [0, 1])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("where", backends.TRITON)
def test_strided_and_unaligned_tensors_compile_nothing_once_warm(where):
    layer = Layer(where, 4, 32, 8, 70)
    layer.attention.warm_up(layer.latents)
    warmed, (q, slots) = jit.compilations(), layer.step(3)
    expected, _ = layer(q, slots)
    shifted = torch.cat((q.flatten()[:1], q.flatten()))[1:].view_as(q)
    out = torch.empty(32, 4, 3, dtype=q.dtype, device=layer.device).permute(2, 1, 0)
    assert torch.equal(layer(shifted, slots)[0], expected)
    assert torch.equal(layer(q, slots.T.contiguous().T, out=out)[0], expected)
    assert jit.compilations() == warmed


@pytest.mark.parametrize("where", backends.TRITON)
def test_a_slot_beyond_the_cache_is_passed_over(where):
    layer = Layer(where, 4, 32, 8, 70)
    q, slots = layer.step(1)
    assert torch.equal(layer(q, slots.masked_fill(slots < 0, 2**31 - 1))[0], layer(q, slots)[0])


@pytest.mark.parametrize("where", backends.TRITON)
def test_packed_rows_must_be_contiguous(where):
    layer = Layer(where, 4, 128, 8, 8, packed=True)
    layer.latents = layer.latents.T.contiguous().T
    with pytest.raises(ValueError, match="uint8 latents must have contiguous rows"):
        layer(*layer.step(1))


@pytest.mark.parametrize("where", [backends.CUDA])
def test_a_compiled_and_captured_call_follows_its_inputs(where):
    layer = Layer(where, 16, 512, 64, 2048)
    q, slots = layer.step(4)
    call = torch.compile(lambda: layer.attention(q, layer.latents, slots), fullgraph=True, backend="aot_eager")
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    for target, source in zip((q, slots), layer.step(4), strict=True):
        target.copy_(source)
    graph.replay()
    assert torch.equal(out, layer(q, slots)[0])
