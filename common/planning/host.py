"""Plans a step from lengths that the host knows, without reading the device."""

import numpy as np
import torch

from dsa_indexer import checks
from dsa_indexer.backend import Backend
from dsa_indexer.checks import HostIntegers
from dsa_indexer.config import MAX_STEP_TOKENS, IndexerConfig, decode_tokens
from dsa_indexer.intmath import ceil_div, largest
from dsa_indexer.planning.plan import HighestUsed, HostStep, Plan, Rows
from dsa_indexer.planning.rows import competing_tokens, keeps_seen_tokens, narrowed, own_copy, without_wrapping


def plan_from_host(
    backend: Backend,
    owner: str,
    query_lens: HostIntegers,
    seq_lens: HostIntegers,
    block_table: torch.Tensor,
    num_tokens: int | None,
    slot_mapping: HostIntegers | None,
) -> Plan:
    config, shard = backend.config, backend.key_shard
    step = checked_step(config, query_lens, seq_lens)
    tokens, seq_lens = step.tokens, step.scheduled_seq_lens
    if num_tokens is None:
        padded = backend.traits.padding.tokens(tokens)
    else:
        padded = checks.integer("num_tokens", num_tokens, tokens, MAX_STEP_TOKENS)
    longest = largest(seq_lens)
    blocks = ceil_div(shard.most(longest), config.block_size)
    table, highest_block = _own_table(backend, seq_lens, block_table, blocks)
    mapping = _checked_mapping(backend, slot_mapping, tokens)
    host_mapping = mapping if isinstance(mapping, np.ndarray) else None

    # All that the host can work out goes up in one copy: a launch costs as much as a pass over every token.
    request_ids, seen_tokens, decoding = _expand(config, step, tokens, padded)
    visible = _floor_div(shard.count(competing_tokens(config, seen_tokens)), config.compress_ratio)
    slots = _slots(config, table, request_ids, shard.count_if_newest(seen_tokens), host_mapping)
    on_host = [table] if isinstance(table, np.ndarray) else []
    seen = [seen_tokens] if keeps_seen_tokens(config, shard) else []
    arrays = [np.array([blocks], dtype=np.int32), request_ids, visible, decoding, *slots, *on_host, *seen]
    table_blocks, *uploaded = upload_all(arrays, backend.device)
    own_seen = uploaded.pop() if seen else None
    own_table = uploaded.pop() if isinstance(table, np.ndarray) else table
    rows = Rows(uploaded[0], uploaded[1], _finish_slots(config, own_table, uploaded[3:], mapping), uploaded[2])
    given_slots = host_mapping is not None and config.compress_ratio == 1
    plan = Plan(
        owner=owner,
        kind="host",
        min_tokens=tokens,
        max_query_len=largest(step.query_lens),
        max_keys=longest // config.compress_ratio,
        rows=rows,
        block_table=own_table,
        table_blocks=table_blocks,
        schedule=backend.schedule(step),
        highest=HighestUsed(highest_block, int(slots[0].max(initial=-1)) if given_slots else -1),
        seen_tokens=own_seen,
    )
    return backend.find_shared_pages(plan)


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return upload_all([array], device)[0]


def upload_all(arrays: list[np.ndarray], device: torch.device) -> list[torch.Tensor]:
    """int32 arrays. On Gaudi each is its own tensor, since a view's offset would become part of a graph."""
    kind = device.type
    if kind == "cpu":
        return list(map(torch.from_numpy, arrays))
    if kind != "cuda":
        return [torch.from_numpy(array).to(device, non_blocking=True) for array in arrays]
    sizes = [array.size for array in arrays]
    staged = torch.empty(sum(sizes), dtype=torch.int32, pin_memory=True)  # a pageable copy may wait for the stream
    np.concatenate(arrays, axis=None, out=staged.numpy())
    parts = staged.to(device, non_blocking=True).split_with_sizes(sizes)
    return [part if array.ndim == 1 else part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


def checked_step(config: IndexerConfig, query_lens: HostIntegers, seq_lens: HostIntegers) -> HostStep:
    queries = checks.host_integers("query_lens", query_lens, 0, checks.INT32_MAX)
    lengths = checks.host_integers("seq_lens", seq_lens, 0, checks.INT32_MAX)
    checks.same_length("seq_lens", len(lengths), "query_lens", len(queries))
    step = HostStep(np.add.accumulate(queries) - queries, queries, lengths)
    for what, value, limit in (
        ("len(query_lens)", len(queries), "max_num_seqs"),
        ("sum(query_lens)", step.tokens, "max_num_batched_tokens"),
        ("max(seq_lens)", largest(lengths), "max_model_len"),
    ):
        if value > getattr(config, limit):
            raise ValueError(f"{what} must be at most {limit} ({getattr(config, limit)}), got {value}")
    check_queries_fit(queries, lengths)
    return step


def check_queries_fit(query_lens: np.ndarray, seq_lens: np.ndarray) -> None:
    """A request of length 0 may still have tokens: that is how servers pad a captured batch."""
    short = seq_lens < query_lens
    if np.count_nonzero(short) and (short := short & (seq_lens > 0)).any():
        request = int(short.argmax())
        raise ValueError(
            f"seq_lens[{request}] includes this step's tokens, so it must be 0 or at least "
            f"query_lens[{request}] ({query_lens[request]}), got {seq_lens[request]}"
        )


def highest_block(table: np.ndarray, used_blocks: np.ndarray) -> int:
    """The largest entry among the first `used_blocks` of each row; a negative one is an error."""
    (requests,) = used_blocks.nonzero()
    if not requests.size:
        return -1
    edges = (requests * table.shape[1]).repeat(2)
    edges[1::2] += used_blocks[requests]
    # Read as unsigned, a negative entry is the largest of all, so one pass finds both faults.
    entries = table.reshape(-1)[: edges[-1]].view(np.uint32)
    highest = np.maximum.reduceat(entries, edges[:-1])[::2]
    row = highest.argmax()
    if highest[row] > checks.INT32_MAX:
        request = int(requests[row])
        checks.within(f"block_table[{request}]", table[request, : used_blocks[request]], 0, checks.INT32_MAX)
    return int(highest[row])


def _expand(config: IndexerConfig, step: HostStep, tokens: int, padded: int) -> np.ndarray:
    """Each token's request, the tokens it sees and whether it decodes."""
    per_request = np.empty((3, len(step.query_lens) + 1), dtype=np.int32)
    per_request[0, :-1] = np.arange(len(step.query_lens))
    per_request[1, :-1] = step.seq_lens - step.query_lens - step.first_rows
    per_request[2, :-1] = step.query_lens <= decode_tokens(config)
    per_request[:, -1] = (-1, 0, 0)  # padding, as one more request
    counts = np.empty(per_request.shape[1], dtype=np.intp)
    counts[:-1], counts[-1] = step.query_lens, padded - tokens
    rows = per_request.repeat(counts, axis=1)
    seen_tokens = rows[1, :tokens]
    seen_tokens += np.arange(1, tokens + 1, dtype=np.int32)
    if np.count_nonzero(step.seq_lens) < len(step.seq_lens):
        np.maximum(seen_tokens, 0, out=seen_tokens)
    return rows


def _floor_div(values: np.ndarray, divisor: int) -> np.ndarray:
    if divisor & (divisor - 1):
        return values // divisor
    return values >> (divisor.bit_length() - 1) if divisor > 1 else values


def _own_table(
    backend: Backend, seq_lens: np.ndarray, block_table: torch.Tensor, blocks: int
) -> tuple[np.ndarray | torch.Tensor, int]:
    """A copy where the table is, and its highest block if that is the host."""
    requests = len(seq_lens)
    on_host = isinstance(block_table, torch.Tensor) and block_table.is_cpu
    device = None if on_host else backend.device
    checks.tensor("block_table", block_table, ("requests", "blocks"), (torch.int32,), device)
    if block_table.shape[0] < requests or block_table.shape[1] < blocks:
        raise ValueError(
            f"block_table must be at least [{requests}, {blocks}] for these seq_lens, got {list(block_table.shape)}"
        )
    shape = backend.traits.padding.table(requests, blocks)
    if not on_host:
        used = block_table[:requests, :blocks]
        if shape == used.shape:
            return own_copy(used), -1
        table = block_table.new_zeros(shape)
        table[:requests, :blocks].copy_(used)
        return table, -1
    entries, block_size = block_table.numpy()[:requests, :blocks].copy(), backend.config.block_size
    highest = highest_block(entries, _floor_div(backend.key_shard.count(seq_lens) + (block_size - 1), block_size))
    if shape == entries.shape:
        return entries, highest
    # Spare entries stay uninitialised: like those past a request's last block, they may hold anything.
    host_table = np.empty(shape, dtype=np.int32)
    host_table[:requests, :blocks] = entries
    return host_table, highest


def _checked_mapping(
    backend: Backend, slot_mapping: HostIntegers | None, tokens: int
) -> np.ndarray | torch.Tensor | None:
    if slot_mapping is None:
        return None
    given: np.ndarray | torch.Tensor
    if isinstance(slot_mapping, torch.Tensor) and not slot_mapping.is_cpu:
        checks.tensor("slot_mapping", slot_mapping, None, checks.INTEGERS, backend.device)
        given = slot_mapping.reshape(-1)
    else:
        flat = slot_mapping.reshape(-1) if isinstance(slot_mapping, (torch.Tensor, np.ndarray)) else slot_mapping
        given = checks.host_integers("slot_mapping", flat, -1, checks.INT32_MAX)[:tokens]
    if len(given) < tokens:
        raise ValueError(f"slot_mapping must have a slot for each of the {tokens} tokens, got {len(given)}")
    return given


def _slots(
    config: IndexerConfig,
    table: np.ndarray | torch.Tensor,
    request_ids: np.ndarray,
    seen_tokens: np.ndarray,
    mapping: np.ndarray | None,
) -> list[np.ndarray]:
    """`rows.key_slots` on the host. For a table on the device: offsets, table entries and, unless every token is
    stored, what to multiply those by."""
    stored = seen_tokens > 0
    if mapping is not None:
        given = np.full(len(stored), -1, dtype=np.int32)
        given[: len(mapping)] = mapping
        if config.compress_ratio == 1:
            return [np.where(stored, given, -1)]
        stored &= given >= 0
    key = seen_tokens - 1
    if config.compress_ratio > 1:
        key = _floor_div(key, config.compress_ratio)
        stored &= (key + 1) * config.compress_ratio == seen_tokens
    column = _floor_div(key, config.page_keys)
    entry = request_ids * table.shape[1] + column
    if isinstance(table, np.ndarray):
        slots = (table.take(entry, mode="clip") - column) * config.page_keys + key
        slots[~stored] = -1
        return [slots]
    offset = key - column * config.page_keys
    if np.count_nonzero(stored) == len(stored):
        return [offset, entry]
    offset[~stored] = -1
    return [offset, entry * stored, stored * np.int32(config.page_keys)]


def _finish_slots(
    config: IndexerConfig, table: torch.Tensor, parts: list[torch.Tensor], mapping: np.ndarray | torch.Tensor | None
) -> torch.Tensor:
    """Brings in what the host could not see: a table, or a mapping, on the device."""
    slots = parts[0]
    if len(parts) > 1:
        blocks = without_wrapping(config, table.view(-1).index_select(0, parts[1]))
        slots = blocks.mul_(parts[2]).add_(slots) if len(parts) > 2 else slots.add_(blocks, alpha=config.page_keys)
    if isinstance(mapping, torch.Tensor):
        given = torch.nn.functional.pad(narrowed(mapping), (0, len(slots) - len(mapping)), value=-1)
        slots = torch.where((given >= 0) & (slots >= 0), given if config.compress_ratio == 1 else slots, -1)
    return slots
