"""Makes a device plan's rows in one launch. `planning/lengths.py` defines the arithmetic."""

import torch
import triton
import triton.language as tl

from dsa_indexer.cache import most_blocks
from dsa_indexer.config import decode_tokens
from dsa_indexer.cuda.triton.jit import bound, kernel, launching
from dsa_indexer.intmath import ceil_div
from dsa_indexer.planning.lengths import DeviceLengths, DeviceRows
from dsa_indexer.planning.plan import Rows

BLOCK = 1024  # a program's tokens, or entries of the table


def expand_lengths(step: DeviceLengths) -> DeviceRows:
    config, tokens, (requests, blocks) = step.config, step.num_tokens, step.block_table.shape
    device = step.block_table.device
    # Apart, since a caller's compiled function may refresh them, and compilers mishandle writes through views.
    *rows, seen_tokens, starts, table, table_blocks = (
        torch.empty(shape, dtype=torch.int32, device=device)
        for shape in (*[(tokens,)] * 5, (requests + 1,), (requests, blocks), (1,))
    )
    token_programs = ceil_div(tokens, BLOCK)
    with launching(device):
        _expand_kernel[(token_programs + ceil_div(requests * blocks, BLOCK),)](
            *_integers(step.query_start_loc),
            *_integers(step.seq_lens),
            int(step.slot_mapping is not None),
            *_integers(step.seq_lens if step.slot_mapping is None else step.slot_mapping),
            step.block_table,
            *step.block_table.stride(),
            requests,
            blocks,
            tokens,
            step.max_query_len,
            step.max_seq_len,
            *step.shard,
            decode_tokens(config),
            int(config.selects == "regions"),
            config.compress_ratio,
            config.page_keys,
            most_blocks(config),
            *rows,
            seen_tokens,
            starts,
            table,
            table_blocks,
            BLOCK=BLOCK,
        )
    return DeviceRows(Rows(*rows), seen_tokens, starts, table, table_blocks)


def _integers(values: torch.Tensor) -> tuple[int, int, int]:
    """By address, so that one kernel serves both widths."""
    return values.data_ptr(), values.stride(0), values.itemsize


@triton.jit
def _read(address: tl.tensor, stride: tl.tensor, size: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """As `rows.narrowed`, in int64."""
    address, offset = address.to(tl.int64), index * stride  # the interpreter makes a low address int32
    if size == 4:
        values = tl.load(address.to(tl.pointer_type(tl.int32)) + offset, mask, 0).to(tl.int64)
    else:
        values = tl.minimum(tl.maximum(tl.load(address.to(tl.pointer_type(tl.int64)) + offset, mask, 0), -1), 2**31 - 1)
    return values


@triton.jit
def _own_count(length: tl.tensor, ranks: tl.tensor, rank: tl.tensor, interleave: tl.tensor) -> tl.tensor:
    """As `KeyShard.count`."""
    whole = length // (ranks * interleave) * interleave
    return whole + tl.minimum(tl.maximum(length - whole * ranks - rank * interleave, 0), interleave)


@kernel()
def _expand_kernel(
    given: tl.int64,
    given_stride: tl.int64,
    given_size: tl.int32,
    lengths: tl.int64,
    length_stride: tl.int64,
    length_size: tl.int32,
    has_mapping: tl.int32,
    mapping: tl.int64,
    mapping_stride: tl.int64,
    mapping_size: tl.int32,
    block_table: tl.tensor,
    request_stride: tl.int64,
    block_stride: tl.int64,
    requests: tl.int32,
    blocks: tl.int32,
    tokens: tl.int32,
    max_query_len: tl.int32,
    max_seq_len: tl.int32,
    ranks: tl.int32,
    rank: tl.int32,
    interleave: tl.int32,
    most_decoded: tl.int32,
    skips_newest: tl.int32,
    ratio: tl.int32,
    page_keys: tl.int32,
    highest_block: tl.int32,
    request_ids: tl.tensor,
    visible: tl.tensor,
    slots: tl.tensor,
    decoding: tl.tensor,
    seen_tokens: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    table_blocks: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The first programs take the tokens, and the others copy the table."""
    lane, program = tl.arange(0, BLOCK), tl.program_id(0)
    if program * BLOCK >= tokens:
        entry = (program - tl.cdiv(tokens, BLOCK)).to(tl.int64) * BLOCK + lane
        inside = entry < requests.to(tl.int64) * blocks
        source = block_table + entry // blocks * request_stride + entry % blocks * block_stride
        tl.store(table + entry, tl.load(source, inside), inside)
        return

    token = program * BLOCK + lane
    is_token, falls = token < tokens, 0
    for first in range(0, bound(requests + 1), BLOCK):
        index = first + lane
        start = _read(given, given_stride, given_size, index, index <= requests)
        following = _read(given, given_stride, given_size, index + 1, index < requests)
        falls |= tl.max(((index < requests) & (following < start)).to(tl.int32))
        if program == 0:
            tl.store(starts + index, tl.minimum(tl.maximum(start, 0), tokens), index <= requests)
    tl.store(table_blocks, blocks, program == 0)

    reached, stride = tl.zeros_like(token), 1  # a binary search for how many requests start by each token
    while 2 * stride <= requests + 1:
        stride *= 2
    while stride > 0:
        probed = is_token & (reached + stride <= requests + 1)
        start = _read(given, given_stride, given_size, reached + stride - 1, probed)
        reached += tl.where(probed & (start <= token), stride, 0)
        stride //= 2
    real = (reached > 0) & (reached <= requests)
    request = tl.minimum(tl.maximum(reached - 1, 0), requests - 1)
    begin = _read(given, given_stride, given_size, request, is_token)
    end = _read(given, given_stride, given_size, request + 1, is_token)
    length = _read(lengths, length_stride, length_size, request, is_token)
    seen = length - tl.minimum(tl.maximum(end, 0), tokens) + token + 1
    seen = tl.where(real, tl.minimum(tl.maximum(seen, 0), max_seq_len), 0).to(tl.int32)
    sound = (end - begin <= tl.minimum(length, max_query_len)) & (length <= max_seq_len)
    sound &= (begin >= 0) & (end <= tl.where(falls == 0, tokens, -1))

    own, own_before = (
        _own_count(seen, ranks, rank, interleave),
        _own_count(tl.maximum(seen - 1, 0), ranks, rank, interleave),
    )
    stored = is_token & sound & (own > own_before) & (own % ratio == 0)
    mapped = tl.zeros_like(length)
    if has_mapping != 0:
        mapped = _read(mapping, mapping_stride, mapping_size, token, stored)
    stored &= mapped >= 0
    if has_mapping != 0 and ratio == 1:
        slot = mapped.to(tl.int32)
    else:
        key = own // ratio - 1
        block = tl.load(block_table + request * request_stride + key // page_keys * block_stride, stored, -1)
        slot = tl.maximum(tl.minimum(tl.maximum(block, -1), highest_block) * page_keys + key % page_keys, -1)
    tl.store(request_ids + token, tl.where(real, request, -1), is_token)
    tl.store(visible + token, tl.where(skips_newest != 0, own_before, own) // ratio, is_token)
    tl.store(slots + token, tl.where(stored, slot, -1), is_token)
    tl.store(decoding + token, (end - begin <= most_decoded).to(tl.int32), is_token)
    tl.store(seen_tokens + token, seen, is_token)
