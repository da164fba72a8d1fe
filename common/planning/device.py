"""Plans a step from device tensors. Shapes follow static bounds alone, so this can be captured or compiled."""

import functools
from collections.abc import Callable
from typing import ParamSpec

import torch

from dsa_indexer import checks
from dsa_indexer.backend import Backend
from dsa_indexer.config import MAX_STEP_TOKENS, max_blocks
from dsa_indexer.intmath import ceil_div
from dsa_indexer.planning.lengths import DeviceLengths, expand_lengths
from dsa_indexer.planning.plan import BlockStep, DeviceStep, HighestUsed, Plan, Rows, Schedule
from dsa_indexer.planning.rows import (
    iota,
    keeps_seen_tokens,
    key_slots,
    narrowed,
    own_copy,
    running_count,
    take,
    visible_keys,
)

Arguments = ParamSpec("Arguments")


def refreshable(make_plan: Callable[Arguments, Plan]) -> Callable[Arguments, Plan]:
    """Plans outside inference mode, whose tensors a caller's compiled function could not update in any other mode."""

    @functools.wraps(make_plan)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Plan:
        if torch.compiler.is_compiling():
            return make_plan(*args, **kwargs)
        with torch.inference_mode(False):
            return make_plan(*args, **kwargs)

    return call


@refreshable
def plan_from_lengths(
    backend: Backend,
    owner: str,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    block_table: torch.Tensor,
    num_tokens: int,
    max_query_len: int,
    max_seq_len: int,
    slot_mapping: torch.Tensor | None,
) -> Plan:
    config, device, shard = backend.config, backend.device, backend.key_shard
    checks.tensor("seq_lens", seq_lens, ("requests",), checks.INTEGERS, device)
    requests = checks.integer("len(seq_lens)", seq_lens.shape[0], 1)
    checks.tensor("query_start_loc", query_start_loc, (requests + 1,), checks.INTEGERS, device)
    checks.tensor("block_table", block_table, ("requests", "blocks"), (torch.int32,), device)
    num_tokens = checks.integer("num_tokens", num_tokens, 1, MAX_STEP_TOKENS)
    max_query_len = min(checks.integer("max_query_len", max_query_len, 1), num_tokens)
    max_seq_len = checks.integer("max_seq_len", max_seq_len, 1, config.max_model_len)
    blocks = ceil_div(shard.most(max_seq_len), config.block_size)
    if block_table.shape[0] < requests or block_table.shape[1] < blocks:
        raise ValueError(
            f"block_table must be at least [{requests}, {blocks}] for max_seq_len={max_seq_len}, "
            f"got {list(block_table.shape)}"
        )
    mapping = None if slot_mapping is None else _flat_mapping(slot_mapping, num_tokens, device)
    table = block_table[:requests, :blocks]
    step = DeviceLengths(
        config, shard, query_start_loc, seq_lens, table, mapping, num_tokens, max_query_len, max_seq_len
    )
    kernel = None if torch.compiler.is_compiling() else backend.traits.expand_lengths  # a compiler fuses it itself
    expanded = (kernel or expand_lengths)(step)
    max_keys = max_seq_len // config.compress_ratio
    plan = Plan(
        owner=owner,
        kind="device",
        min_tokens=num_tokens,
        max_query_len=max_query_len,
        max_keys=max_keys,
        rows=expanded.rows,
        block_table=expanded.block_table,
        table_blocks=expanded.table_blocks,
        schedule=backend.schedule(DeviceStep(expanded.starts, num_tokens, max_query_len, max_keys)),
        highest=HighestUsed(),
        seen_tokens=expanded.seen_tokens if keeps_seen_tokens(config, shard) else None,
    )
    return backend.find_shared_pages(plan)


def plan_from_block_list(
    backend: Backend,
    owner: str,
    block_list: torch.Tensor,
    block_groups: torch.Tensor,
    block_usage: torch.Tensor,
    slot_mapping: torch.Tensor,
) -> Plan:
    config, device = backend.config, backend.device
    checks.tensor("block_list", block_list, ("blocks",), checks.INTEGERS, device)
    listed = checks.integer("len(block_list)", block_list.shape[0], 1)
    checks.tensor("block_groups", block_groups, (listed,), checks.INTEGERS, device)
    checks.tensor("block_usage", block_usage, (listed,), (*checks.INTEGERS, *checks.FLOATS), device)
    if block_usage.is_floating_point() and config.block_size > 2 / torch.finfo(block_usage.dtype).eps:
        raise TypeError(f"block_usage must count to {config.block_size} exactly, got dtype {block_usage.dtype}")
    checks.tensor("slot_mapping", slot_mapping, None, checks.INTEGERS, device)
    requests = checks.integer("the number of slots in slot_mapping", slot_mapping.numel(), 1, MAX_STEP_TOKENS)
    width = min(listed, max_blocks(config))
    max_seq_len = min(width * config.block_size, config.max_model_len)

    blocks, owners = own_copy(narrowed(block_list)), own_copy(narrowed(block_groups))
    usage = block_usage.clamp(-1, 2 * config.block_size).int()
    request = iota(requests, blocks)
    owned = owners[None, :] == request[:, None]
    total = torch.where(owned, usage[None, :], 0).sum(1, dtype=torch.int32)
    sound = (total <= max_seq_len) & ~(owned & ((usage < 0) | (usage > config.block_size))[None, :]).any(1)
    seen_tokens = total.clamp(0, max_seq_len)
    entries = _list_entries(owned, usage, config.block_size, width)

    table = take(blocks, entries)
    visible = visible_keys(config, backend.key_shard, seen_tokens)
    slots = key_slots(config, table, request, torch.where(sound, seen_tokens, 0), narrowed(slot_mapping.reshape(-1)))
    max_keys = max_seq_len // config.compress_ratio
    plan = Plan(
        owner=owner,
        kind="blocks",
        min_tokens=requests,
        max_query_len=1,
        max_keys=max_keys,
        rows=Rows(torch.where(seen_tokens > 0, request, -1), visible, slots, torch.ones_like(request)),
        block_table=table,
        table_blocks=blocks.new_full((1,), width),
        schedule=backend.schedule(BlockStep(blocks, owners, entries, visible, max_keys)),
        highest=HighestUsed(),
        seen_tokens=seen_tokens if keeps_seen_tokens(config, backend.key_shard) else None,
    )
    return backend.find_shared_pages(plan)


def plan_from_slot_mapping(backend: Backend, owner: str, slots: torch.Tensor) -> Plan:
    checks.tensor("slots", slots, None, checks.INTEGERS, backend.device)
    tokens = checks.integer("the number of slots", slots.numel(), 1, MAX_STEP_TOKENS)
    own = own_copy(narrowed(slots.reshape(-1)))
    nothing = torch.zeros_like(own)
    return Plan(
        owner=owner,
        kind="slots",
        min_tokens=tokens,
        max_query_len=0,
        max_keys=0,
        rows=Rows(nothing - 1, nothing, own, nothing),
        block_table=nothing[:1, None],
        table_blocks=nothing[:1],
        schedule=Schedule(),
        highest=HighestUsed(),
    )


def _list_entries(owned: torch.Tensor, usage: torch.Tensor, block_size: int, width: int) -> torch.Tensor:
    """[requests, width]: where in the list each request's full blocks stand, in list order, then its unfinished one."""
    place = iota(owned.shape[1], usage).expand(owned.shape)
    full = owned & (usage >= block_size)[None, :]
    unfinished = place.masked_fill(~(owned & ~full & (usage > 0)[None, :]), 0).amax(1, True)
    column = running_count(full)
    column = column.masked_fill(~full | (column > width), 0)  # column 0 takes whatever is left out
    return own_copy(unfinished.expand(-1, width + 1)).scatter_(1, column.long(), place)[:, 1:].contiguous()


def _flat_mapping(slot_mapping: torch.Tensor, num_tokens: int, device: torch.device) -> torch.Tensor:
    checks.tensor("slot_mapping", slot_mapping, None, checks.INTEGERS, device)
    if slot_mapping.numel() < num_tokens:
        raise ValueError(f"slot_mapping must have num_tokens ({num_tokens}) slots, got {slot_mapping.numel()}")
    return slot_mapping.reshape(-1)[:num_tokens]
