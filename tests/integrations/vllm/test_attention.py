"""vLLM's own V3.2 layer on this package's prologue, indexer and attention, in Triton's interpreter."""

import functools
import importlib
import sys
from unittest import mock

import pytest
import torch

from dsa_indexer import Indexer

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("in-process")]

HEADS, TOPK, BLOCKS = 4, 128, 9
TABLE = torch.tensor([[3, 1, 7, 5], [2, 8, 4, 6]], dtype=torch.int32)


@pytest.fixture
def real(monkeypatch):
    real = importlib.import_module("tests.integrations.vllm.real_vllm")
    from vllm.distributed import parallel_state
    from vllm.models.deepseek_v32 import attention
    from vllm.v1.attention.backends.mla import index_group

    from dsa_indexer.integrations.vllm import seams
    from dsa_indexer.integrations.vllm.cuda import prologue

    monkeypatch.setattr(seams, "Indexer", functools.partial(Indexer, backend="cuda"))
    monkeypatch.setattr(seams, "_adapters", {})
    monkeypatch.setattr(parallel_state, "_TP", mock.Mock(world_size=1, rank_in_group=0))
    monkeypatch.setattr(attention, "fused_q", prologue.fused_q)
    monkeypatch.setattr(attention, "fused_norm_rope", prologue.fused_norm_rope)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch, "Stream", mock.MagicMock())
    monkeypatch.setattr(torch, "Event", mock.MagicMock())
    monkeypatch.setattr(index_group, "current_stream", mock.MagicMock())
    return real


class Layer:
    """With caches full of earlier tokens, and a gap after each block."""

    def __init__(self, real, backend, cache_dtype, ranks=1):
        from vllm.config import set_current_vllm_config
        from vllm.models.deepseek_v32.attention import DeepseekV32Attention
        from vllm.utils.torch_utils import set_default_torch_dtype
        from vllm.v1.kv_cache_interface import MLAAttentionSpec

        torch.manual_seed(0)
        sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_attention_heads": HEADS, "index_topk": TOPK}
        self.config = config = real.engine_config(dtype="bfloat16", hf_overrides=sizes)
        config.cache_config.cache_dtype, config.parallel_config.tensor_parallel_size = cache_dtype, ranks
        self.indices = torch.zeros((64, TOPK), dtype=torch.int32)
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
            self.layer = layer = DeepseekV32Attention(
                config, config.model_config.hf_config, "model.layers.0.self_attn", self.indices, backend
            )
            for weight in layer.parameters():
                weight.data.normal_(weight.ndim == 1, 0.1)
            layer.process_weights_after_loading()
            for module in layer.modules():
                module.cpu_linear = torch.nn.functional.linear
            caches = {layer.layer_name: layer, layer.indexer.k_cache.prefix: layer.indexer.k_cache}
            spec = MLAAttentionSpec(block_size=64, num_kv_heads=1, head_size=576, dtype=torch.bfloat16)
            self.builders = {
                name: cache.get_attn_backend().get_builder_cls()(spec, [name], config, torch.device("cpu"))
                for name, cache in caches.items()
            }
        layer.indexer.k_cache.dsa_adapter._prepared = True  # a warmup is slow here
        self.is_packed = cache_dtype == "fp8_ds_mla"
        rows = torch.randn(BLOCKS, 66, 576).bfloat16()
        if self.is_packed:
            parts = rows[..., :512].to(torch.float8_e4m3fn), torch.ones(BLOCKS, 66, 4), rows[..., 512:]
            rows = torch.cat([part.view(torch.uint8) for part in parts], -1)
        parts = torch.randn(BLOCKS, 64 * 128).to(torch.float8_e4m3fn), torch.ones(BLOCKS, 64)
        layer.kv_cache = rows[:, :64]
        layer.indexer.k_cache.kv_cache = torch.cat([part.view(torch.uint8) for part in parts], -1).view(-1, 64, 132)

    def run(self, query_lens, seq_lens):
        """Returns the arguments and the result of the back end's call."""
        from vllm.forward_context import set_forward_context
        from vllm.v1.attention.backend import CommonAttentionMetadata

        counts, lengths = torch.tensor(query_lens), torch.tensor(seq_lens, dtype=torch.int32)
        self.requests = torch.arange(len(counts)).repeat_interleave(counts)
        self.positions = torch.cat([torch.arange(end - count, end) for count, end in zip(counts, lengths, strict=True)])
        slots = TABLE[self.requests, self.positions // 64] * 64 + self.positions % 64
        starts = torch.tensor([0, *counts.cumsum(0)], dtype=torch.int32)
        common = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts,
            seq_lens=lengths,
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=len(counts),
            num_actual_tokens=len(slots),
            max_query_len=max(query_lens),
            max_seq_len=max(seq_lens),
            block_table_tensor=TABLE[: len(counts)],
            slot_mapping=slots,
        )
        self.metadata = metadata = {name: builder.build(0, common) for name, builder in self.builders.items()}
        forward, calls = self.layer.impl.forward_mqa, []

        def watched(q, *others):
            calls.append((torch.cat(q, -1), *forward(q, *others)))
            return calls[-1][1:]

        with (
            set_forward_context(metadata, self.config, slot_mapping=dict.fromkeys(self.builders, slots)),
            mock.patch.object(self.layer.impl, "forward_mqa", watched),
        ):
            self.layer(self.positions, self.hidden(len(slots)))
        return calls[0]

    def profile(self):
        from vllm.forward_context import set_forward_context

        with set_forward_context(None, self.config, slot_mapping={}):
            self.layer(torch.arange(2), self.hidden(2))

    def hidden(self, tokens):
        return torch.randn(tokens, self.config.model_config.hf_config.hidden_size).bfloat16()

    def check(self, q, out, lse):
        rows = self.layer.kv_cache
        if self.is_packed:
            scales = rows[..., 512:528].view(torch.float32).repeat_interleave(128, -1)
            latents = rows[..., :512].view(torch.float8_e4m3fn).float() * scales
            rows = torch.cat((latents, rows[..., 528:].view(torch.bfloat16)), -1)
        for token, (request, position) in enumerate(zip(self.requests, self.positions, strict=True)):
            chosen = self.indices[token][self.indices[token] >= 0]
            assert len(chosen) == min(position + 1, TOPK)
            keys = rows[TABLE[request, chosen // 64], chosen % 64].double()
            logits = q[token].double() @ keys.T * self.layer.scale
            torch.testing.assert_close(out[token].double(), logits.softmax(-1) @ keys[:, :512], rtol=0.02, atol=0.02)
            if lse is not None:
                torch.testing.assert_close(lse[token].double(), logits.logsumexp(-1), rtol=0, atol=0.01)


@torch.inference_mode()
def test_our_back_end_takes_every_ranks_heads_under_shardq(real, monkeypatch):
    from vllm.model_executor.layers.attention import mla_attention

    from dsa_indexer.integrations.vllm import seams
    from dsa_indexer.integrations.vllm.cuda.attention import SparseBackend

    monkeypatch.setattr(mla_attention, "allocate_shardq_buffers", mock.Mock())
    monkeypatch.setattr(seams, "shard_options", lambda config: {})
    model = Layer(real, SparseBackend, "auto", ranks=2)
    layer, (q, _, _) = model.layer, model.run([1, 2], [200, 66])
    exchanged = torch.cat((q, torch.randn_like(q)), 1)  # in one tensor, as the exchange leaves them
    model.check(exchanged, *layer.impl.forward_mqa(exchanged, layer.kv_cache, model.metadata[layer.layer_name], layer))


@pytest.mark.parametrize(("cache_dtype", "with_lse"), [("auto", False), ("fp8_ds_mla", True)])
@torch.inference_mode()
def test_our_back_end_attends_to_the_selection_with_kernels_that_the_profile_run_launched(real, cache_dtype, with_lse):
    from dsa_indexer.cuda.attention import TritonAttention
    from dsa_indexer.integrations.vllm.cuda.attention import SparseBackend

    model = Layer(real, SparseBackend, cache_dtype)
    model.layer.impl.need_to_return_lse_for_decode = with_lse
    with mock.patch.object(TritonAttention, "attend", autospec=True, side_effect=TritonAttention.attend) as attend:
        model.profile()
        assert attend.call_count == 1
        q, out, lse = model.run([1, 3], [200, 66])
    assert (lse is not None) == with_lse
    model.check(q, out, lse)
    warmed, served = ([(each.dtype, each.shape[1:]) for each in call.args[1:6]] for call in attend.call_args_list)
    assert warmed == served


@pytest.mark.parametrize("layers_that_share", [1, 2])
@torch.inference_mode()
def test_a_back_end_of_vllms_gives_us_its_small_and_large_steps(real, layers_that_share, monkeypatch):
    from vllm.model_executor.layers.attention.sparse_mla_attention import SparseMLACommonImpl
    from vllm.utils.import_utils import resolve_obj_by_qualname

    from dsa_indexer.integrations.vllm.cuda import attention, faster_steps

    class StockImpl(SparseMLACommonImpl):
        supports_dense_mha_prefill = False

        def _forward_mqa_kernel(self, q, *others, **options):
            return torch.zeros(q[0].shape, dtype=q[0].dtype), None

    class Stock(attention.SparseBackend):
        get_impl_cls = staticmethod(lambda: StockImpl)

    monkeypatch.setattr(faster_steps, "FEW_TOKENS", 2)
    monkeypatch.setattr(faster_steps, "MANY_TOKENS", 5)
    model = Layer(real, resolve_obj_by_qualname(faster_steps.derive_from(Stock)), "auto")
    assert Stock.get_impl_cls() is StockImpl
    model.layer.impl.index_group.num_layers = layers_that_share
    model.check(*model.run([1, 1], [200, 66]))
    assert not model.run([1, 3], [201, 69])[1].any()
    model.check(*model.run([1, 4], [202, 73]))


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8_ds_mla"])
@torch.inference_mode()
def test_hoppers_own_back_ends_give_us_decodes_and_keep_shardqs_prefills(real, cache_dtype, monkeypatch):
    for extension in ("vllm_flash_attn", "vllm_flash_attn.flash_attn_interface"):
        monkeypatch.setitem(sys.modules, f"vllm.{extension}", mock.MagicMock())
    from vllm.model_executor.layers.attention import mla_attention
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.attention.backends.mla import flashattn_mla_sparse, flashmla_sparse

    from dsa_indexer.integrations.vllm import seams
    from dsa_indexer.integrations.vllm.cuda import faster_steps

    stock = flashattn_mla_sparse.FlashAttnMLASparseBackend
    if cache_dtype == "fp8_ds_mla":
        stock = flashmla_sparse.FlashMLASparseBackend
    monkeypatch.setattr(mla_attention, "allocate_shardq_buffers", mock.Mock())
    monkeypatch.setattr(seams, "shard_options", lambda config: {})
    monkeypatch.setattr(flashmla_sparse, "num_compute_units", lambda *_: 132)
    monkeypatch.setattr(flashmla_sparse, "current_workspace_manager", mock.MagicMock())
    monkeypatch.setattr(flashmla_sparse, "get_mla_metadata", lambda: (None, None))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(stock.get_impl_cls(), "supports_dense_mha_prefill", False)
    monkeypatch.setattr(stock.get_impl_cls(), "forward_mqa", lambda *_: "vLLM's")
    model = Layer(real, resolve_obj_by_qualname(faster_steps.derive_from(stock)), cache_dtype, ranks=2)
    layer = model.layer
    assert layer.impl.use_shardq
    q, *results = model.run([1, 2], [200, 66])
    model.check(q, *results)
    others = layer.kv_cache, model.metadata[layer.layer_name], layer
    model.check(q, *layer.impl.forward_mqa(q, *others))  # in one tensor, as ShardQ passes its decodes
    assert layer.impl.forward_mqa(torch.cat((q, q), 1), *others) == "vLLM's"
