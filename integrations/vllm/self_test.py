"""Tries a later release of vLLM on one planted step, from its metadata through its operator to attention's slots."""

from types import SimpleNamespace
from typing import Any

import torch
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla.sparse_utils import triton_convert_req_index_to_global_index

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.checks import FP8
from dsa_indexer.integrations.vllm.adapter import Adapter
from dsa_indexer.integrations.vllm.builder import StepMetadata
from dsa_indexer.integrations.vllm.step import Step

PAGE, TOKENS, TOPK, DIM, NAME = 64, 160, 128, 128, "self-test"
TABLE = (2, 0, 1)


def check_selection(layer: Any, device: torch.device) -> None:
    """One prefill, in which each of the last 128 keys outscores all before it. `layer` lends its settings."""
    config = IndexerConfig(
        num_heads=1, topk=TOPK, block_size=PAGE, max_model_len=TOKENS, max_num_batched_tokens=TOKENS, max_scratch_mb=8
    )
    position = torch.arange(TOKENS)
    slots = torch.tensor(TABLE)[position // PAGE] * PAGE + position % PAGE
    k = (torch.arange(DIM) <= position[:, None] - (TOKENS - DIM)).bfloat16()  # ones, which FP8 holds exactly
    q, weights = torch.ones(TOKENS, 1, DIM).to(device, FP8), torch.ones(TOKENS, 1, device=device)
    common = _prefill(slots, device)
    cache = SimpleNamespace(
        prefix=NAME,
        kv_cache=torch.zeros((len(TABLE), PAGE, DIM + 4), dtype=torch.uint8, device=device),
        dsa_adapter=Adapter(Indexer(config, device, backend="hpu")),  # plain PyTorch, so that nothing compiles
    )
    indices = torch.zeros((TOKENS, TOPK), dtype=torch.int32, device=device)
    own = {"k_cache": cache, "topk_indices_buffer": indices, "skip_k_cache_insert": False, "use_pcp": False}
    metadata = StepMetadata(Step.of(common, speculating=False), common.slot_mapping, TOKENS, 0, TOKENS)
    with override_forward_context(ForwardContext({NAME: cache}, {NAME: metadata}, {})):
        SparseAttnIndexer.forward_cuda(SimpleNamespace(**{**vars(layer), **own}), q, q, k.to(device), weights)
    requests = torch.zeros(TOKENS, dtype=torch.int32, device=device)
    found = triton_convert_req_index_to_global_index(
        requests, common.block_table_tensor, indices, BLOCK_SIZE=PAGE, NUM_TOPK_TOKENS=TOPK
    ).tolist()
    for token in (0, PAGE, TOKENS - 1):
        if set(found[token]) - {-1} != set(slots[: token + 1][-TOPK:].tolist()):
            raise ValueError(f"the self-test selected the wrong keys for token {token}")


def _prefill(slots: torch.Tensor, device: torch.device) -> CommonAttentionMetadata:
    starts = torch.tensor([0, TOKENS], dtype=torch.int32)
    return CommonAttentionMetadata(
        query_start_loc=starts.to(device),
        query_start_loc_cpu=starts,
        seq_lens=starts[1:].to(device),
        seq_lens_cpu_upper_bound=starts[1:],
        num_reqs=1,
        num_actual_tokens=TOKENS,
        max_query_len=TOKENS,
        max_seq_len=TOKENS,
        block_table_tensor=torch.tensor([TABLE], dtype=torch.int32, device=device),
        slot_mapping=slots.to(device),
    )
