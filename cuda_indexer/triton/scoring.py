"""Scores query rows against paged keys, on tensor cores.

A program holds a few tokens' heads as the columns of one matrix and streams keys past it as the rows, so the sum
over heads stays within a thread or two. A score depends on its own query and key alone, never on their neighbours.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from dsa_indexer.config import IndexerConfig, decode_tokens
from dsa_indexer.cuda.pipeline import Operands, from_row
from dsa_indexer.cuda.target import Target
from dsa_indexer.cuda.triton.formats import decode_fp8, unpack_scale
from dsa_indexer.cuda.triton.jit import INTERPRETED, bound, dependent_launch, follow, kernel
from dsa_indexer.intmath import ceil_div, pow2_ceil

_INTERPRETED = tl.constexpr(INTERPRETED)
PROGRAMS_PER_MULTIPROCESSOR = 32  # enough that the last wave is a small share
PROGRAMS_AT_ONCE = 4  # on a multiprocessor
# Of keys, for a program. If one of these spans leaves a launch a single wave, it takes the shortest that does.
SHORT_SPAN, LONG_SPAN = 256, 1024
KEYS_PER_COLUMN = 8  # in any other span, so that loading the queries is a small share


def scoring_constants(config: IndexerConfig, target: Target) -> dict[str, Any]:
    """With as many tokens as a program can hold."""
    heads, dim = max(pow2_ceil(config.num_heads), 16), max(pow2_ceil(config.head_dim), 32)
    native = target.has_fp8 and config.key_format.is_fp8
    # Wide operands must fit the 99 KiB of shared memory that the smaller GPUs have.
    wide = dim * (1 if native else 2) > 256
    return {
        "HEADS": config.num_heads,
        "HEADS_PADDED": heads,
        "DIM": config.head_dim,
        "DIM_PADDED": dim,
        "PAGE": config.page_keys,
        "TOKENS": max((64 if wide else 128) // heads, 1),
        "BLOCK": 1024 if INTERPRETED else 32 if wide else 64,
        "NATIVE": native,
        "EXPONENT_BYTES": config.key_format.exponent_bytes,
        "num_warps": 4,
        "num_stages": 2 if wide else 3,
        "maxnreg": 128 if native and not wide else None,  # four programs a multiprocessor, not three
    }


def cache_arguments(step: Operands) -> tuple[Any, ...]:
    """A scoring kernel's, from `block_table` to `pages`."""
    table, keys, scales = step.block_table, step.keys, step.scales
    scale_stride = 0 if scales is None else scales.stride(0)
    return table, table.shape[1], keys, keys.stride(0), scales, scale_stride, keys.shape[0]


class TritonScorer:
    """Scores either the rows of decoding requests or the others, and passes over the rest."""

    def __init__(self, config: IndexerConfig, target: Target, decoding: bool) -> None:
        constants = scoring_constants(config, target) | dependent_launch(target.has_dependent_launch)
        constants["STAGES"] = constants.pop("num_stages")
        if decoding:
            constants["TOKENS"] = min(constants["TOKENS"], pow2_ceil(decode_tokens(config)))
        self.tokens: int = constants["TOKENS"]
        self._decoding = int(decoding)
        spans = SHORT_SPAN, LONG_SPAN, max(KEYS_PER_COLUMN * self.tokens * constants["HEADS_PADDED"], SHORT_SPAN)
        self._spans = short, long, usual = [max(constants["BLOCK"], span) for span in spans]
        self._launch = _score_kernel.with_constants(**constants, SHORT_SPAN=short, LONG_SPAN=long, USUAL_SPAN=usual)
        self._wave = PROGRAMS_AT_ONCE * target.multiprocessors
        self._programs = PROGRAMS_PER_MULTIPROCESSOR * target.multiprocessors

    def score(
        self,
        step: Operands,
        first_row: int,
        queries: tuple[torch.Tensor, torch.Tensor],
        rows: range,
        keys: range,
        unscored: int,
        out: torch.Tensor,
    ) -> None:
        """Writes `out[row, key - keys.start]` for each visible key, in rows that see more than `unscored` keys.

        `queries`, `rows` and `out` count from the step's `first_row`.
        """
        tiles = ceil_div(len(rows), self.tokens)
        wave_splits, (short, long, usual) = max(self._wave // tiles, 1), self._spans
        if len(keys) <= wave_splits * long:
            splits = min(wave_splits, ceil_div(len(keys), short))
        else:
            splits = min(ceil_div(self._programs, tiles), ceil_div(len(keys), usual))
        self._launch(
            (tiles, splits),
            *queries,
            from_row(first_row, step.request_ids),
            from_row(first_row, step.visible),
            from_row(first_row, step.decoding),
            self._decoding,
            *cache_arguments(step),
            out,
            out.stride(0),
            rows.start,
            rows.stop,
            keys.start,
            keys.stop,
            unscored,
            wave_splits,
        )


@triton.jit
def load_operand(base: tl.tensor, offsets: tl.tensor, mask: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Values in a dtype that this GPU's tensor cores take."""
    if NATIVE:
        base = base.to(tl.pointer_type(tl.float8e4nv))
    values = tl.load(base + offsets) if mask is None else tl.load(base + offsets, mask, 0.0)
    if values.dtype == tl.uint8:
        values = decode_fp8(values)
    if _INTERPRETED:
        values = values.to(tl.float32)  # NumPy has no BF16
    return values


@triton.jit
def sum_heads(
    keys: tl.tensor,
    places: tl.tensor,
    queries: tl.tensor,
    weight: tl.tensor,
    real: tl.tensor,
    HEADS: tl.constexpr,
    HEADS_PADDED: tl.constexpr,
    DIM: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """[keys, tokens]: the scores of the keys that start at `places`, before their scales."""
    dim = tl.arange(0, queries.shape[1])[None, :]
    values = load_operand(keys, places[:, None] + dim, None if queries.shape[1] == DIM else dim < DIM, NATIVE)
    terms = tl.maximum(tl.dot(values, queries.T), 0.0, propagate_nan=tl.PropagateNan.ALL) * weight[None, :]
    if keys.dtype.element_ty == tl.bfloat16 and HEADS != HEADS_PADDED:
        terms = tl.where(real[None, :], terms, 0.0)  # a BF16 key may be infinite, and 0 * inf is NaN
    return tl.sum(tl.reshape(terms, (places.shape[0], queries.shape[0] // HEADS_PADDED, HEADS_PADDED)), 2)


@triton.jit
def _page_of(
    table_row: tl.tensor, block: tl.tensor, end: tl.tensor, PAGE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The page of a block's keys: one for all where that holds. Past `end`, the request's last."""
    position = block if PAGE % BLOCK == 0 else block + tl.arange(0, BLOCK)
    return tl.load(table_row + tl.minimum(position, end - 1).to(tl.uint32) // PAGE)


@kernel("q", "keys", "key_page_stride", "scales", "scale_page_stride")
def _score_kernel(
    q: tl.tensor,
    weights: tl.tensor,
    request_ids: tl.tensor,
    visible: tl.tensor,
    decoding: tl.tensor,
    wants_decoding: tl.int32,
    block_table: tl.tensor,
    table_width: tl.int64,
    keys: tl.tensor,
    key_page_stride: tl.int64,
    scales: tl.tensor,
    scale_page_stride: tl.int64,
    pages: tl.int32,
    out: tl.tensor,
    out_stride: tl.int64,
    first_row: tl.int32,
    stop_row: tl.int32,
    first_key: tl.int32,
    stop_key: tl.int32,
    unscored: tl.int32,
    wave_splits: tl.int32,
    HEADS: tl.constexpr,
    HEADS_PADDED: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    NATIVE: tl.constexpr,
    EXPONENT_BYTES: tl.constexpr,
    STAGES: tl.constexpr,
    SHORT_SPAN: tl.constexpr,
    LONG_SPAN: tl.constexpr,
    USUAL_SPAN: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    follow(DEPENDENT)
    tile_row = first_row + tl.program_id(0) * TOKENS
    row = tile_row + tl.arange(0, TOKENS)
    request = tl.load(request_ids + row, row < stop_row, -1)
    seen = tl.load(visible + row, row < stop_row, 0)
    mine = tl.load(decoding + row, row < stop_row, 0) == wants_decoding
    ends = tl.where(mine & (seen > unscored), tl.minimum(seen, stop_key), 0)
    # The rows' own lengths set the split, so a launch sized for a long bound does no more work on short rows.
    least_span = tl.cdiv(tl.max(ends) - first_key, wave_splits * BLOCK) * BLOCK
    least_span = tl.where(least_span <= LONG_SPAN, tl.maximum(least_span, SHORT_SPAN), USUAL_SPAN)
    nearest_start = first_key + tl.program_id(1) * least_span
    if tl.max(ends) <= nearest_start:
        return

    column = tl.arange(0, TOKENS * HEADS_PADDED)
    column_row, head = tile_row + column // HEADS_PADDED, column % HEADS_PADDED
    vector = column_row.to(tl.int64) * HEADS + head
    real = (column_row < stop_row) & (head < HEADS)
    dim = tl.arange(0, DIM_PADDED)[None, :]
    queries = load_operand(q, vector[:, None] * DIM + dim, real[:, None] & (dim < DIM), NATIVE)
    weight = tl.load(weights + vector, real, 0.0)
    out_rows = out + row.to(tl.int64) * out_stride - first_key
    lane = tl.arange(0, BLOCK)

    # Nearly always one pass: a tile takes more only where it straddles requests.
    while tl.max(ends) > nearest_start:
        current = tl.max(tl.where(ends > nearest_start, request, -1))
        own_ends = tl.where(request == current, ends, 0)
        ends -= own_ends
        end = tl.max(own_ends)
        span = tl.maximum(tl.cdiv(end - first_key, tl.num_programs(1) * BLOCK) * BLOCK, least_span)
        start = first_key + tl.program_id(1) * span
        table_row = block_table + current.to(tl.int64) * table_width
        next_page = _page_of(table_row, start, end, PAGE, BLOCK)
        # Given to the loop, and not only to the kernel, its stages prefetch the scales too.
        for block in tl.range(bound(start), bound(tl.minimum(start + span, end)), BLOCK, num_stages=STAGES):
            # Looked up a round early, the page lets the compiler prefetch keys as if they were contiguous.
            page, next_page = next_page, _page_of(table_row, block + BLOCK, end, PAGE, BLOCK)
            page = tl.minimum(tl.maximum(page, 0), pages - 1).to(tl.int64)
            position = block + lane
            offset = block // BLOCK % (PAGE // BLOCK) * BLOCK + lane if PAGE % BLOCK == 0 else position % PAGE
            place = page * key_page_stride + offset * DIM
            score = sum_heads(keys, place, queries, weight, real, HEADS, HEADS_PADDED, DIM, NATIVE)
            if scales is not None:
                score *= unpack_scale(tl.load(scales + page * scale_page_stride + offset), EXPONENT_BYTES)[:, None]
            tl.store(out_rows[None, :] + position[:, None], score, position[:, None] < own_ends[None, :])
