"""Turns positions within a request into physical slots."""

import torch
import triton.language as tl

from dsa_indexer.cuda.triton.jit import kernel
from dsa_indexer.intmath import ceil_div

COLUMNS_PER_PROGRAM = 1024


def to_slots(
    page_keys: int,
    indices: torch.Tensor,
    request_ids: torch.Tensor,
    block_table: torch.Tensor,
    table_blocks: torch.Tensor,
    block_stride: int,
    out: torch.Tensor,
) -> None:
    rows, columns = indices.shape
    _slot_kernel[(rows, ceil_div(columns, COLUMNS_PER_PROGRAM))](
        indices,
        *indices.stride(),
        columns,
        request_ids,
        block_table,
        block_table.shape[1],
        table_blocks,
        block_stride,
        out,
        *out.stride(),
        PAGE=page_keys,
        COLUMNS=COLUMNS_PER_PROGRAM,
    )


@kernel()
def _slot_kernel(
    indices: tl.tensor,
    row_stride: tl.int64,
    column_stride: tl.int64,
    columns: tl.int32,
    request_ids: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.int64,
    table_blocks: tl.tensor,
    block_stride: tl.int32,
    out: tl.tensor,
    out_row_stride: tl.int64,
    out_column_stride: tl.int64,
    PAGE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    request = tl.load(request_ids + row).to(tl.int64)
    index = tl.load(indices + row * row_stride + column * column_stride, column < columns, -1)
    valid = (index >= 0) & (index // PAGE < tl.where(request >= 0, tl.load(table_blocks), 0))
    block = tl.load(block_table + request * table_width + index // PAGE, valid, -1)
    slot = tl.where(block >= 0, block * block_stride + index % PAGE, -1)
    tl.store(out + row * out_row_stride + column * out_column_stride, slot, column < columns)
