"""From vllm-gaudi's metadata to each token's physical slots. Shapes follow the bucket alone."""

import torch

from dsa_indexer import Indexer, Plan
from dsa_indexer.hpu.runner import Tensors
from dsa_indexer.intmath import ceil_div
from dsa_indexer.planning.rows import floor_div, iota, take

PREFILL_FIELDS = ("seq_lens_tensor", "context_lens_tensor", "block_list")
DECODE_FIELDS = ("block_list", "block_groups", "block_usage")


def select_decode(
    q: torch.Tensor,
    weights: torch.Tensor,
    keys: torch.Tensor,
    scales: torch.Tensor,
    slot_mapping: torch.Tensor,
    block_list: torch.Tensor,
    block_groups: torch.Tensor,
    block_usage: torch.Tensor,
    *,
    indexer: Indexer,
) -> Tensors:
    plan = indexer.plan_from_blocks(block_list, block_groups, block_usage, slot_mapping)
    return (_select(indexer, plan, q, weights, keys, scales),)


def select_prefill(
    q: torch.Tensor,
    weights: torch.Tensor,
    keys: torch.Tensor,
    scales: torch.Tensor,
    slot_mapping: torch.Tensor,
    chunk_lens: torch.Tensor,
    context_lens: torch.Tensor,
    context_blocks: torch.Tensor | None = None,
    *,
    indexer: Indexer,
) -> Tensors:
    """Each request has a row of the bucket's width. Its padding is planned as further tokens, and then blanked."""
    config, requests = indexer.config, chunk_lens.shape[0]
    width = slot_mapping.shape[0] // requests
    known_blocks = 0 if context_blocks is None else context_blocks.shape[0] // requests
    max_seq_len = min(known_blocks * config.block_size + width, config.max_model_len)

    # The list covers the context alone, so a block that starts within the chunk is read off its first token's slot.
    request, column = iota(requests, q)[:, None], iota(ceil_div(max_seq_len, config.block_size), q)[None, :]
    first_token = column * config.block_size - context_lens[:, None]
    table = floor_div(take(slot_mapping.int(), request * width + first_token.clamp(0, width - 1)), config.block_size)
    if context_blocks is not None:
        listed = take(context_blocks.int(), request * known_blocks + column.clamp(max=known_blocks - 1))
        table = torch.where(first_token < 0, listed, table)

    starts = iota(requests + 1, q) * width
    plan = indexer.plan_from_device(starts, context_lens + width, table, requests * width, width, max_seq_len)
    padding = iota(width, q)[None, :] >= chunk_lens[:, None]
    return (_select(indexer, plan, q, weights, keys, scales).masked_fill(padding.view(-1, 1), -1),)


def _select(
    indexer: Indexer, plan: Plan, q: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, scales: torch.Tensor
) -> torch.Tensor:
    return indexer.to_slots(plan, indexer.select(plan, q, weights, indexer.wrap_cache(keys, scales)))
