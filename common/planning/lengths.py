"""Turns requests' lengths on the device into rows. A back end may do the same arithmetic in a kernel."""

from typing import NamedTuple

import torch

from dsa_indexer.config import IndexerConfig, decode_tokens
from dsa_indexer.planning.plan import Rows
from dsa_indexer.planning.rows import count_reached, iota, key_slots, narrowed, own_copy, take, visible_keys
from dsa_indexer.sharding.key_shard import KeyShard


class DeviceLengths(NamedTuple):
    """The arguments of `plan_from_device`. Their shapes are checked, and their values may be anything."""

    config: IndexerConfig
    shard: KeyShard
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor  # the part that the bounds can reach
    slot_mapping: torch.Tensor | None  # flat, with a slot for each token
    num_tokens: int
    max_query_len: int
    max_seq_len: int


class DeviceRows(NamedTuple):
    """All int32, and the plan's own."""

    rows: Rows
    seen_tokens: torch.Tensor
    starts: torch.Tensor  # `query_start_loc`, within the tokens
    block_table: torch.Tensor
    table_blocks: torch.Tensor


def expand_lengths(step: DeviceLengths) -> DeviceRows:
    config, shard, num_tokens, max_seq_len = step.config, step.shard, step.num_tokens, step.max_seq_len
    requests, blocks = step.block_table.shape
    # Unchecked values may break their promises. The clamps keep reads in bounds, and such a request stores nothing.
    given, lengths = narrowed(step.query_start_loc), narrowed(step.seq_lens)
    starts, counts = given.clamp(0, num_tokens), given[1:] - given[:-1]
    sound = (counts <= lengths.clamp(max=step.max_query_len)) & (lengths <= max_seq_len)
    sound = sound & (given[:-1] >= 0) & (given[1:] <= num_tokens) & (counts.amin(0, keepdim=True) >= 0)
    token = iota(num_tokens, starts)
    # Not `starts[1:]`: Inductor in PyTorch 2.11 mishandles a sliced sequence.
    request = count_reached(starts, num_tokens) - 1
    real, request = (request >= 0) & (request < requests), request.clamp(0, requests - 1)
    seen_tokens = torch.where(real, (take(lengths - starts[1:], request) + token + 1).clamp(0, max_seq_len), 0)
    decoding = take(counts, request) <= decode_tokens(config)

    table = own_copy(step.block_table)
    storing = shard.count_if_newest(torch.where(take(sound, request), seen_tokens, 0))
    slots = key_slots(
        config, table, request, storing, None if step.slot_mapping is None else narrowed(step.slot_mapping)
    )
    rows = Rows(torch.where(real, request, -1), visible_keys(config, shard, seen_tokens), slots, decoding.int())
    return DeviceRows(rows, seen_tokens, starts, table, starts.new_full((1,), blocks))
