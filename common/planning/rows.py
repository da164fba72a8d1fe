"""The row arithmetic that every kind of plan shares, in operators that Gaudi documents."""

from typing import Any

import torch

from dsa_indexer.cache import most_blocks
from dsa_indexer.checks import INT32_MAX
from dsa_indexer.config import IndexerConfig
from dsa_indexer.sharding.key_shard import KeyShard


def take(values: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Flat `values[index]`, as `index_select`: tensor indexing leaves Gaudi's compiled graphs."""
    return values.reshape(-1).index_select(0, index.reshape(-1)).view(index.shape)


def first_rows(rows: int, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.shape[0] == rows else tensor[:rows]


def joined(parts: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """As `cat`, which would copy a single part too."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def iota(length: int, like: torch.Tensor) -> torch.Tensor:
    return torch.arange(length, dtype=torch.int32, device=like.device)


def running_count(flags: torch.Tensor) -> torch.Tensor:
    """int32: how many of each row's flags are set, up to and including each."""
    if flags.is_cuda and torch.compiler.is_compiling():
        return _opaque_running_count(flags)
    return flags.cumsum(1, dtype=torch.int32)


@torch.library.custom_op("dsa_indexer::running_count", mutates_args=())
def _opaque_running_count(flags: torch.Tensor) -> torch.Tensor:
    """Hidden from Inductor, which in PyTorch 2.11 crashes on some GPU scans of a few long rows."""
    return flags.contiguous().cumsum(1, dtype=torch.int32)


_opaque_running_count.register_fake(lambda flags: flags.new_empty(flags.shape, dtype=torch.int32))


def count_reached(bounds: torch.Tensor, length: int) -> torch.Tensor:
    """int32 [length]: for each number below `length`, how many of the ascending `bounds` are at most that."""
    if bounds.is_cuda:  # one launch there, but Gaudi's compiler leaves it out of its graphs
        return torch.searchsorted(bounds, iota(length, bounds), right=True, out_int32=True)
    marks = bounds.new_zeros(length + 1).index_add_(0, bounds.clamp(0, length), torch.ones_like(bounds))
    return marks[:length].cumsum(0, dtype=torch.int32)


def narrowed(values: torch.Tensor) -> torch.Tensor:
    """As int32. A value beyond its range stays out of range, where a plain cast would wrap it onto a valid one."""
    return values if values.dtype == torch.int32 else values.clamp(-1, INT32_MAX).int()


def own_copy(tensor: torch.Tensor, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def floor_div(values: torch.Tensor, divisor: int) -> torch.Tensor:
    """A shift where possible, since integer division is many times slower."""
    if divisor & (divisor - 1):
        return values // divisor
    return torch.bitwise_right_shift(values, divisor.bit_length() - 1) if divisor > 1 else values


def competing_tokens(config: IndexerConfig, seen_tokens: Any) -> Any:
    """Those whose keys a row ranks, for an array or a tensor. A token that closes its own region does not rank it."""
    return (seen_tokens - 1).clip(0) if config.selects == "regions" else seen_tokens


def visible_keys(config: IndexerConfig, shard: KeyShard, seen_tokens: torch.Tensor) -> torch.Tensor:
    return floor_div(shard.count(competing_tokens(config, seen_tokens)), config.compress_ratio)


def keeps_seen_tokens(config: IndexerConfig, shard: KeyShard) -> bool:
    return config.selects != "keys" or shard.ranks > 1


def repeat_a_write(slots: torch.Tensor, stored: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """No index means "nowhere", so an unstored token repeats a stored one's write, or rewrites slot 0 as it is.

    Returns each token's slot and the value it takes, of slot 0's followed by the tokens' own.
    """
    token = torch.where(stored, iota(slots.shape[0], slots) + 1, 0)
    source = torch.where(stored, token, token.amax(0, keepdim=True))
    return take(torch.nn.functional.pad(slots, (1, 0)), source), source


def key_slots(
    config: IndexerConfig,
    block_table: torch.Tensor,
    request_ids: torch.Tensor,
    seen_tokens: torch.Tensor,
    slot_mapping: torch.Tensor | None,
) -> torch.Tensor:
    """Where each token's key goes, or -1. `seen_tokens` is its position in this cache plus one, else 0."""
    stored = seen_tokens > 0
    if slot_mapping is not None:
        stored = stored & (slot_mapping >= 0)
        if config.compress_ratio == 1:
            return torch.where(stored, slot_mapping, -1)
    # Under compression only the mapping's sign is read, so token slots and key slots serve alike.
    visible = floor_div(seen_tokens, config.compress_ratio)
    if config.compress_ratio > 1:
        stored = stored & (visible * config.compress_ratio == seen_tokens)
    key = visible - 1
    column = floor_div(key, config.page_keys)
    entry = (request_ids * block_table.shape[1] + column).clamp(0, block_table.numel() - 1)
    slots = (without_wrapping(config, take(block_table, entry)) - column) * config.page_keys + key
    return torch.where(stored, slots, -1).clamp(min=-1)


def without_wrapping(config: IndexerConfig, blocks: torch.Tensor) -> torch.Tensor:
    """Blocks whose slots would overflow int32 become ones whose slots no cache has."""
    return blocks.clamp(-1, most_blocks(config))


def list_keys(visible: torch.Tensor, out: torch.Tensor) -> None:
    """The result of rows that see at most topk keys. In place, since a mask would not fit the budget."""
    column = iota(out.shape[1], out)
    out.copy_(visible[: out.shape[0], None])
    out.sub_(column).clamp_(0, 1).mul_(column + 1).sub_(1)
