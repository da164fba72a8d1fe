"""Plans a step from lengths that the host knows, without reading the device."""

import numpy as np
import torch

from dsa_indexer import checks
from dsa_indexer.backend import Backend
from dsa_indexer.checks import HostIntegers
from dsa_indexer.config import MAX_STEP_TOKENS, IndexerConfig, decode_tokens
from dsa_indexer.intmath import ceil_div
from dsa_indexer.plan import HighestUsed, HostStep, Plan, Rows
from dsa_indexer.rows import key_slots, visible_keys


def plan_from_host(
    backend: Backend,
    owner: str,
    query_lens: HostIntegers,
    seq_lens: HostIntegers,
    block_table: torch.Tensor,
    num_tokens: int | None,
    slot_mapping: HostIntegers | None,
) -> Plan:
    config = backend.config
    step = checked_step(config, query_lens, seq_lens)
    tokens = int(step.query_lens.sum())
    if num_tokens is None:
        padded = backend.padded_tokens(tokens)
    else:
        padded = checks.integer("num_tokens", num_tokens, tokens, MAX_STEP_TOKENS)
    longest = int(step.seq_lens.max(initial=0, where=step.query_lens > 0))
    blocks = ceil_div(longest, config.block_size)
    table, highest_block = _own_table(backend, step, block_table, blocks)
    mapping, highest_slot = _own_mapping(backend, slot_mapping, tokens, padded)

    request_ids, seen_tokens, decoding = (upload(row, backend.device) for row in _expand(config, step, tokens, padded))
    slots = key_slots(config, table, request_ids, seen_tokens, mapping)
    return Plan(
        owner=owner,
        kind="host",
        min_tokens=tokens,
        max_query_len=int(step.query_lens.max(initial=0)),
        max_keys=longest // config.compress_ratio,
        rows=Rows(request_ids, visible_keys(config, seen_tokens), slots, decoding),
        block_table=table,
        table_blocks=upload(np.array([blocks], dtype=np.int32), backend.device),
        schedule=backend.schedule_host(step),
        highest=HighestUsed(highest_block, highest_slot),
    )


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()  # a copy from pageable memory may wait for the stream
    return tensor.to(device, non_blocking=True)


def checked_step(config: IndexerConfig, query_lens: HostIntegers, seq_lens: HostIntegers) -> HostStep:
    queries = checks.host_integers("query_lens", query_lens, 0, checks.INT32_MAX)
    lengths = checks.host_integers("seq_lens", seq_lens, 0, checks.INT32_MAX)
    checks.same_length("seq_lens", len(lengths), "query_lens", len(queries))
    for what, value, limit in (
        ("len(query_lens)", len(queries), "max_num_seqs"),
        ("sum(query_lens)", queries.sum(), "max_num_batched_tokens"),
        ("max(seq_lens)", lengths.max(initial=0), "max_model_len"),
    ):
        if value > getattr(config, limit):
            raise ValueError(f"{what} must be at most {limit} ({getattr(config, limit)}), got {value}")
    check_queries_fit(queries, lengths)
    return HostStep(np.cumsum(queries) - queries, queries, lengths)


def check_queries_fit(query_lens: np.ndarray, seq_lens: np.ndarray) -> None:
    """A request of length 0 may still have tokens: that is how servers pad a captured batch."""
    short = (seq_lens < query_lens) & (seq_lens > 0)
    if short.any():
        request = int(short.argmax())
        raise ValueError(
            f"seq_lens[{request}] includes this step's tokens, so it must be 0 or at least "
            f"query_lens[{request}] ({query_lens[request]}), got {seq_lens[request]}"
        )


def highest_block(table: np.ndarray, used_blocks: np.ndarray) -> int:
    """The largest entry among the first `used_blocks` of each row; a negative one is an error."""
    requests = np.flatnonzero(used_blocks)
    if not requests.size:
        return -1
    starts = requests * table.shape[1]
    edges = np.stack((starts, starts + used_blocks[requests]), axis=1).ravel()
    # Read as unsigned, a negative entry is the largest of all, so one pass finds both faults.
    entries = table.reshape(-1)[: edges[-1]].view(np.uint32)
    highest = np.maximum.reduceat(entries, edges[:-1])[::2]
    if highest.max() > checks.INT32_MAX:
        request = int(requests[highest.argmax()])
        checks.within(f"block_table[{request}]", table[request, : used_blocks[request]], 0, checks.INT32_MAX)
    return int(highest.max())


def _expand(config: IndexerConfig, step: HostStep, tokens: int, padded: int) -> np.ndarray:
    """Each token's request, the tokens it sees and whether it decodes."""
    per_request = np.empty((3, len(step.query_lens) + 1), dtype=np.int32)
    per_request[0, :-1] = np.arange(len(step.query_lens))
    per_request[1, :-1] = step.seq_lens - step.query_lens - step.first_rows
    per_request[2, :-1] = step.query_lens <= decode_tokens(config)
    per_request[:, -1] = (-1, -padded, 0)  # padding, as one more request
    rows = np.repeat(per_request, np.append(step.query_lens, padded - tokens), axis=1)
    rows[1] += np.arange(1, padded + 1, dtype=np.int32)
    np.maximum(rows[1], 0, out=rows[1])
    return rows


def _own_table(backend: Backend, step: HostStep, block_table: torch.Tensor, blocks: int) -> tuple[torch.Tensor, int]:
    requests = len(step.seq_lens)
    on_host = isinstance(block_table, torch.Tensor) and block_table.device.type == "cpu"
    checks.tensor(
        "block_table", block_table, ("requests", "blocks"), (torch.int32,), None if on_host else backend.device
    )
    if block_table.shape[0] < requests or block_table.shape[1] < blocks:
        raise ValueError(
            f"block_table must be at least [{requests}, {blocks}] for these seq_lens, got {list(block_table.shape)}"
        )
    shape = backend.table_shape(requests, blocks)
    if not on_host:
        table = block_table.new_zeros(shape)
        table[:requests, :blocks].copy_(block_table[:requests, :blocks])
        return table, -1
    # Spare entries stay uninitialised: like those past a request's last block, they may hold anything.
    host_table = np.empty(shape, dtype=np.int32)
    host_table[:requests, :blocks] = block_table.numpy()[:requests, :blocks]
    used_blocks = np.where(step.query_lens > 0, -(-step.seq_lens // backend.config.block_size), 0)
    return upload(host_table, backend.device), highest_block(host_table, used_blocks)


def _own_mapping(
    backend: Backend, slot_mapping: HostIntegers | None, tokens: int, padded: int
) -> tuple[torch.Tensor | None, int]:
    if slot_mapping is None:
        return None, -1
    given: np.ndarray | torch.Tensor
    if isinstance(slot_mapping, torch.Tensor) and slot_mapping.device.type != "cpu":
        checks.tensor("slot_mapping", slot_mapping, None, checks.INTEGERS, backend.device)
        given = slot_mapping.reshape(-1)
    else:
        flat = slot_mapping.reshape(-1) if isinstance(slot_mapping, (torch.Tensor, np.ndarray)) else slot_mapping
        given = checks.host_integers("slot_mapping", flat, -1, checks.INT32_MAX)[:tokens]
    if len(given) < tokens:
        raise ValueError(f"slot_mapping must have a slot for each of the {tokens} tokens, got {len(given)}")
    if isinstance(given, torch.Tensor):
        return torch.nn.functional.pad(given[:padded].int(), (0, max(padded - len(given), 0)), value=-1), -1
    mapping = np.full(padded, -1, dtype=np.int32)
    mapping[:tokens] = given
    highest = int(mapping.max(initial=-1)) if backend.config.compress_ratio == 1 else -1
    return upload(mapping, backend.device), highest
