"""vllm-gaudi and vLLM, reduced to the names that the adapter touches."""

import contextlib
import dataclasses
import sys
import types
from types import SimpleNamespace as Space

import torch

from dsa_indexer.checks import FP8
from dsa_indexer.integrations.vllm import gaudi as adapter
from dsa_indexer.integrations.vllm.gaudi.limits import STOCK_WORKER
from dsa_indexer.sharding.lone_rank import LoneRank
from tests.support.gaudi import runner_metadata

MODEL = {"model_type": "glm_moe_dsa", "index_n_heads": 2, "index_head_dim": 16, "index_topk": 12}
BLOCK, LATENT, ROPE, HIDDEN = 16, 16, 8, 10
FREE_BYTES = 9 << 20


def linear(inputs, outputs):
    weight = torch.randn(inputs, outputs, generator=torch.Generator().manual_seed(outputs))
    return lambda x: (x @ weight, None)


def make_host(own_indexer, pattern="FSF"):
    """With `own_indexer` it is a revision that runs its indexers, and gives each a BF16 cache."""
    registry, context = {}, Space(attn_metadata=None)

    class Platform:
        @classmethod
        def check_and_update_config(cls, vllm_config):
            if vllm_config.parallel_config.worker_cls == "auto":
                vllm_config.parallel_config.worker_cls = STOCK_WORKER

    class Indexer(torch.nn.Module):
        n_head, head_dim, rope_dim, softmax_scale, n_head_scale = 2, 16, ROPE, 0.25, 0.7

        def __init__(self, prefix):
            super().__init__()
            self.wq_b, self.wk_weights_proj, self.k_norm = linear(HIDDEN, 32), linear(HIDDEN, 18), torch.tanh
            self.k_cache = registry[prefix] = Space(prefix=prefix, width=16)

        def forward(self, hidden_states, qr, positions, rotary_emb):
            raise AssertionError("the host's indexer ran")

    class Impl:
        def __init__(self, topk_indices_buffer=None):
            if topk_indices_buffer is not None and config.cache_config.cache_dtype == "fp8_inc":
                raise NotImplementedError
            self.latent_cache_k = None

    class Attention(torch.nn.Module):
        num_heads, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, scale, width = 3, LATENT, 4, ROPE, 0.3, 24
        v_head_dim, W_UK_T, W_UV = LATENT, torch.zeros(3, 4, LATENT), torch.eye(LATENT).repeat(3, 1, 1)

        def forward(self, q, kv_c_normed, k_pe, output_shape=None):
            raise AssertionError("dense attention ran")

    class Wrapper(torch.nn.Module):
        def __init__(self, number, kind):
            super().__init__()
            self.mla_attn = registry[f"{number}.attn"] = Attention()
            self.mla_attn.layer_name, self.mla_attn.impl = (
                f"{number}.attn",
                Impl(topk_indices_buffer=own_indexer or None),
            )
            self.indexer = Indexer(f"{number}.k_cache") if kind == "F" else None
            self.is_sparse, self.skip_topk = True, kind == "S" or not own_indexer

        def forward(self, hidden, latent):
            if self.indexer and not self.skip_topk:
                self.indexer(hidden, hidden, None, lambda positions, q, k: (-q, -k))
            q = torch.zeros(hidden.shape[:2].numel(), 3, 4 + ROPE)
            return self.mla_attn(q, latent[..., :LATENT], latent[:, None, :, LATENT:], output_shape=None)

    class Runner:
        _PAD_BLOCK_ID, kv_caches, max_cudagraph_capture_size, use_contiguous_pa = -1, (), 64, True
        if own_indexer:
            dsa_index_topk, _dsa_index_width = 12, None

        def _update_states(self, scheduler_output):
            return True

        def sample_tokens(self, grammar_output):
            for state in self.requests.values():
                state.output_token_ids.append(9)
            return Space(sampled_token_ids=[[9] for _ in self.requests])

        def _execute_model_generic(self, token_ids):
            return torch.zeros(token_ids.numel(), HIDDEN), "logits"

        def get_kv_cache_spec(self):
            dtype = FP8 if config.cache_config.cache_dtype == "fp8_inc" else torch.float32
            known = (Attention, Space) if own_indexer else Attention
            return {
                name: Space(head_size=each.width, dtype=dtype)
                for name, each in registry.items()
                if isinstance(each, known)
            }

        def initialize_kv_cache(self, kv_cache_config):
            self._PAD_BLOCK_ID, self.kv_caches = kv_cache_config.num_blocks, []
            for name, spec in self.get_kv_cache_spec().items():
                cache = torch.zeros((self._PAD_BLOCK_ID + 1) * BLOCK, spec.head_size, dtype=spec.dtype)
                registry[name].kv_cache = cache, None, None, None
                self.kv_caches.append(registry[name].kv_cache)

    class Processor:
        def _set_attn_bias(self, attn_metadata, batch_size, seq_len, device, dtype):
            raise AssertionError("the dense mask was built")

        def _set_block_mapping(self, metadata, batch_size, device, dtype):
            raise AssertionError("the dense mask was built")

    class Worker:
        def __init__(self, vllm_config):
            self.vllm_config, self.model_config, self.model_runner = vllm_config, vllm_config.model_config, Runner()
            self.model_runner.vllm_config = vllm_config

        def load_model(self):
            self.model_runner.model = torch.nn.ModuleList(Wrapper(*layer) for layer in enumerate(pattern))
            self.model_runner.model.metadata_processor = Processor()

        def determine_available_memory(self):
            return FREE_BYTES

        def compile_or_warm_up_model(self):
            return "times"

    features = Space(merged_prefill=False, get_all=lambda: vars(features))
    config = Space(
        model_config=Space(
            model="tiny",
            hf_text_config=Space(**MODEL, to_dict=MODEL.copy),
            max_model_len=256,
            dtype=torch.float32,
            enforce_eager=True,
        ),
        cache_config=Space(block_size=BLOCK, cache_dtype="auto"),
        scheduler_config=Space(max_num_batched_tokens=64, max_num_seqs=4),
        parallel_config=Space(
            worker_cls="auto",
            pipeline_parallel_size=1,
            tensor_parallel_size=1,
            decode_context_parallel_size=1,
            prefill_context_parallel_size=1,
        ),
        compilation_config=Space(static_forward_context=registry),
        speculative_config=None,
        lora_config=None,
        kv_transfer_config=None,
    )
    metadata = dataclasses.make_dataclass("HPUAttentionMetadataV1", runner_metadata.Metadata._fields)
    tensor_group = Space(device_group=LoneRank(1, 2))
    modules = {
        "vllm.distributed": {"get_tp_group": lambda: tensor_group, "get_pp_group": None},
        "vllm.model_executor.layers.attention_layer_base": {"AttentionLayerBase": object},
        "vllm.sequence": {"IntermediateTensors": dict},
        "vllm.v1.kv_cache_interface": {"MLAAttentionSpec": Space},
        "vllm.v1.outputs": {"DraftTokenIds": None},
        "vllm_gaudi.attention.backends.hpu_attn": {"HPUMLAImpl": Impl},
        "vllm_gaudi.v1.worker.hpu_model_runner": {"trim_attn_metadata": lambda metadata: metadata},
        "vllm.forward_context": {"get_forward_context": lambda: context},
        "vllm.model_executor.models.deepseek_v2": {"Indexer": Indexer},
        "vllm_gaudi.platform": {"HpuPlatform": Platform},
        "vllm_gaudi.attention.oot_mla": {"HPUMLAAttention": Attention, "HPUMultiHeadLatentAttentionWrapper": Wrapper},
        "vllm_gaudi.extension.runtime": {"get_config": lambda: features},
        "vllm_gaudi.v1.attention.backends.hpu_attn": {"HPUAttentionMetadataV1": metadata},
        "vllm_gaudi.v1.worker.hpu_worker": {"HPUWorker": Worker},
    }
    return Space(**locals())


@contextlib.contextmanager
def imported(modules):
    """The adapter's modules that import a host are forgotten afterwards."""
    fakes = {name: types.ModuleType(name) for name in modules}
    for name, contents in modules.items():
        vars(fakes[name]).update(contents)
    hidden = {name: sys.modules.get(name) for name in fakes}
    sys.modules.update(fakes)
    try:
        yield
    finally:
        for name, module in hidden.items():
            sys.modules.update({name: module}) if module else sys.modules.pop(name)
        for name in ("worker", "modules", "key_caches", "pipeline", "drafts.drafters", "drafts.speculation"):
            package, _, child = f"{adapter.__name__}.{name}".rpartition(".")
            if sys.modules.pop(f"{package}.{child}", None):
                delattr(sys.modules[package], child)
