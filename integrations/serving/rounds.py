"""Cuts a prefill into pieces of one height, each within one request. In a round, each rank takes one piece."""

from typing import NamedTuple

import torch

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.config import max_blocks
from dsa_indexer.hpu.indexer.buckets import MAX_TILE_ROWS
from dsa_indexer.hpu.indexer.numerics import Numerics
from dsa_indexer.hpu.runner import sums_heads_unrolled
from dsa_indexer.integrations.serving.operands import Bucket, Prefill
from dsa_indexer.intmath import ceil_div, pow2_ladder, round_up
from dsa_indexer.planning.rows import floor_div, iota, joined, take

ROUND_COST = 32  # what a round's launches are charged, in rows
KEY_BITS = 4  # a round's keys are rounded up to this many significant bits, so that buckets share programs


class Rounds(NamedTuple):
    bucket: Bucket
    height: int
    rank: int
    ranks: int

    @classmethod
    def cheapest(cls, bucket: Bucket, tallest: int, rank: int, ranks: int) -> "Rounds":
        heights = [height for height in pow2_ladder(MAX_TILE_ROWS) if height <= tallest]
        choices = (cls(bucket, height, rank, ranks) for height in heights)
        return min(choices, key=lambda rounds: rounds.number * (rounds.height + ROUND_COST))

    @property
    def pieces(self) -> int:
        """Of each request."""
        return ceil_div(self.bucket.width, self.height)

    @property
    def number(self) -> int:
        return ceil_div(self.bucket.requests * self.pieces, self.ranks)

    def owner(self, token: int) -> int:
        request, row = divmod(token, self.bucket.width)
        return (request * self.pieces + row // self.height) % self.ranks

    def most_keys(self, config: IndexerConfig) -> list[int]:
        """For each round, a bound on the keys that its rows see."""
        bounds, total = [], self.bucket.requests * self.pieces
        for first in range(0, total, self.ranks):
            pieces = max(piece % self.pieces + 1 for piece in range(first, min(first + self.ranks, total)))
            keys = self.bucket.blocks * config.block_size + min(pieces * self.height, self.bucket.width)
            keys = round_up(keys, 1 << max(keys.bit_length() - KEY_BITS, 0))
            bounds.append(min(round_up(keys, config.block_size), config.max_model_len))
        return bounds


class Round(NamedTuple):
    """A round's rows, on the device. Spare places repeat a real token."""

    tokens: torch.Tensor  # [ranks * height]: all ranks'
    own_tokens: torch.Tensor  # [height]
    query_start_loc: torch.Tensor  # these three plan this rank's piece
    seq_lens: torch.Tensor
    block_table: torch.Tensor


def block_table(step: Prefill, *, config: IndexerConfig) -> torch.Tensor:
    """[requests, the most blocks]. The list covers only the context; later blocks are read off their first slots."""
    requests, width, listed = step.bucket
    request, column = iota(requests, step.chunk_lens)[:, None], iota(max_blocks(config), step.chunk_lens)[None, :]
    first_row = column * config.block_size - step.context_lens[:, None]
    first_slots = take(step.slot_mapping.int(), request * width + first_row.clamp(0, width - 1))
    table = floor_div(first_slots, config.block_size)
    if step.context_blocks is None:
        return table
    known = take(step.context_blocks.int(), request * listed + column.clamp(max=listed - 1))
    return torch.where(first_row < 0, known, table)


def open_rounds(step: Prefill, *, config: IndexerConfig, rounds: Rounds) -> tuple[torch.Tensor, list[Round]]:
    """The step's block table, and its rounds."""
    table, (requests, width, _) = block_table(step, config=config), rounds.bucket
    piece = iota(rounds.number * rounds.ranks, table).view(-1, rounds.ranks)
    request = floor_div(piece, rounds.pieces).clamp(max=requests - 1)
    first_row = (piece - request * rounds.pieces) * rounds.height
    rows = (first_row[..., None] + iota(rounds.height, table)).clamp(max=width - 1)
    tokens = request[..., None] * width + rows
    request, first_row = request[:, rounds.rank], first_row[:, rounds.rank]
    real = (take(step.chunk_lens, request) - first_row).clamp(0, rounds.height)[:, None]
    seq_lens = (take(step.context_lens, request) + first_row)[:, None] + real
    starts, tables = torch.nn.functional.pad(real, (1, 0)), table.index_select(0, request)[:, None]
    fields = tokens.flatten(1), tokens[:, rounds.rank], starts, seq_lens, tables
    # Copies, since a program that gets a view is compiled for its offset.
    return table, [Round(*(field[number].clone() for field in fields)) for number in range(rounds.number)]


def own_queries(
    q: torch.Tensor, weights: torch.Tensor, tokens: torch.Tensor, *, indexer: Indexer
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantised here. In one program with the scores, a compiler works out each scale again for every product."""
    numerics = Numerics(indexer.config.key_format, indexer.fp8_max, indexer.runtime.platform)
    return numerics.quantize_queries(q.index_select(0, tokens).float(), weights.index_select(0, tokens).float())


@sums_heads_unrolled
def select_piece(
    q: torch.Tensor,
    weights: torch.Tensor,
    keys: torch.Tensor,
    scales: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    table: torch.Tensor,
    *,
    indexer: Indexer,
    most_keys: int,
    as_slots: bool,
) -> torch.Tensor:
    """The costly program. It knows a height and a number of keys, and nothing of the bucket."""
    plan = indexer.plan_from_device(query_start_loc, seq_lens, table, q.shape[0], q.shape[0], most_keys)
    indices = indexer.select(plan, q, weights, indexer.wrap_cache(keys, scales))
    return indexer.to_slots(plan, indices) if as_slots else indices


def in_token_order(*parts: torch.Tensor, rounds: Rounds) -> torch.Tensor:
    """[tokens, size], from each round's [ranks * height, size]."""
    requests, width, _ = rounds.bucket
    rows = joined(list(parts))[: requests * rounds.pieces * rounds.height].unflatten(0, (requests, -1))
    return rows[:, :width].flatten(0, 1).contiguous()
