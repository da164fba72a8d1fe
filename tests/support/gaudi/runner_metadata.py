"""Attention metadata with the fields, dtypes and padding that vllm-gaudi's model runner gives it."""

from typing import NamedTuple

import torch

from dsa_indexer.integrations.serving.operands import Decode, Prefill
from dsa_indexer.integrations.vllm.gaudi.step import DECODE_FIELDS, PREFILL_FIELDS
from dsa_indexer.intmath import ceil_div
from tests.support.gaudi import steps


class Metadata(NamedTuple):
    is_prompt: bool
    block_size: int
    slot_mapping: torch.Tensor
    block_list: torch.Tensor | None
    seq_lens_tensor: torch.Tensor | None = None
    context_lens_tensor: torch.Tensor | None = None
    block_groups: torch.Tensor | None = None
    block_usage: torch.Tensor | None = None


def build(config, bucket, chunks, contexts, table):
    """A bucket is (batch, query, blocks), and a query of 1 means decode. The pad block follows the table's."""
    batch, query, blocks = bucket
    size, idle = config.block_size, batch - len(chunks)
    if query == 1:
        lengths = [context + 1 for context in contexts]
        listed, groups, usage, slots = steps.block_list(config, lengths, table, blocks)
        slots = torch.cat((slots, table.numel() * size + torch.arange(idle)[:, None] % size))
        return Metadata(False, size, slots, listed, block_groups=groups.long(), block_usage=usage)
    slots = torch.full((batch, query), -1)
    listed = torch.full((batch, blocks), -1, dtype=torch.int32)
    for request, (chunk, context) in enumerate(zip(chunks, contexts, strict=True)):
        positions = torch.arange(context, context + chunk)
        slots[request, :chunk] = table[request, positions // size] * size + positions % size
        listed[request, : ceil_div(context, size)] = table[request, : ceil_div(context, size)]
    lengths = steps.ints(chunks + [0] * idle), steps.ints(contexts + [0] * idle)
    return Metadata(True, size, slots, listed.flatten() if blocks else None, *lengths)


def as_step(metadata):
    kind, fields = (Prefill, PREFILL_FIELDS) if metadata.is_prompt else (Decode, DECODE_FIELDS)
    return kind(metadata.slot_mapping.flatten(), *(getattr(metadata, field) for field in fields[1:]))


def of_step(step, block_size):
    prefill = isinstance(step, Prefill)
    fields = dict(zip(PREFILL_FIELDS if prefill else DECODE_FIELDS, step, strict=True))
    return Metadata(prefill, block_size, **fields)
