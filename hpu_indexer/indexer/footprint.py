"""How much memory a tile takes when no operator is fused, and so which tiles a budget allows."""

from dataclasses import dataclass
from typing import NamedTuple

from dsa_indexer.config import IndexerConfig
from dsa_indexer.families.candidate_blocks import candidate_blocks
from dsa_indexer.hpu.indexer.selection import DIRECT_FACTOR
from dsa_indexer.intmath import ceil_div, pow2_ceil, round_up

PIECE_ALIGNMENT = 128
LEAST_PIECE = 16
PRODUCT_BYTES = 6  # in BF16, and then in FP32
LIST_BYTES = 48  # for each entry of a row's candidate list: a selection of blocks, or the indices that gather them
USEFUL_GATHER = 1024  # a tile leaves room for each row to gather this many candidate keys at once
GATHERED_KEY_COST = 2  # a key that one row gathers for itself costs at least as much as this many that rows share


class TileShape(NamedTuple):
    requests: int
    rows: int  # of each request


@dataclass(frozen=True)
class Footprint:
    config: IndexerConfig
    budget: int
    on_chip_bytes: int | None  # bounds a piece's BF16 products
    copies_operands: bool  # whether the matmul takes FP8 in a wider dtype

    def fits(self, shape: TileShape, span: int) -> bool:
        """Whether the tile can take `span` keys at once, with room for products in pieces of useful size."""
        products = min(span * self._product_bytes(shape), self.budget // 4)
        return self.least_bytes(shape, span) <= self.budget and products <= self._room_for_products(shape, span)

    def least_bytes(self, shape: TileShape, span: int) -> int:
        return max(self._sweep_bytes(shape, span), self._gathering_bytes(shape.requests * shape.rows, span))

    def most_shared_keys(self, shape: TileShape) -> int:
        """Up to this many keys, a later layer scores a tile's whole spans. Beyond, its rows gather their candidates."""
        return candidate_blocks(self.config).keys * min(shape.rows, GATHERED_KEY_COST)

    def gathered_span(self, rows: int, keys: int) -> int:
        """How many of its candidate keys each row gathers at once: an even share, in whole blocks."""
        shape, size, span = TileShape(rows, 1), candidate_blocks(self.config).size, keys
        while span > USEFUL_GATHER and not self.fits(shape, span):
            span = round_up(ceil_div(span, 2), size)
        while span > size and self._sweep_bytes(shape, span) > self.budget:
            span = round_up(ceil_div(span, 2), size)
        return span

    def piece(self, shape: TileShape, span: int) -> int:
        """How many keys' per-head products exist at once."""
        most = self._room_for_products(shape, span) // self._product_bytes(shape)
        if self.on_chip_bytes:
            each = 2 * shape.requests * (shape.rows * self.config.num_heads + self.config.head_dim)
            most = min(most, self.on_chip_bytes // each)
        most = max(most, LEAST_PIECE)
        alignment = PIECE_ALIGNMENT if most >= 4 * PIECE_ALIGNMENT else 1
        return round_up(ceil_div(span, ceil_div(span, most - most % alignment)), alignment)

    def fits_selection(self, rows: int, span: int) -> bool:
        """As `fits`, for scores that exist already."""
        held = 16 * rows * (span // self.config.page_keys) + self._list_bytes(rows)
        return max(held + self._selection_bytes(rows, span), self._gathering_bytes(rows, span)) <= self.budget

    def query_bytes(self, rows: int) -> int:
        """Copies of q in its own dtype and in FP32, and quantisation's temporaries."""
        return rows * self.config.num_heads * (10 * self.config.head_dim + 48)

    def gathered_bytes(self, requests: int, span: int) -> int:
        return requests * (span * (self.config.page_bytes + 16) // self.config.page_keys)

    def listed_block_bytes(self) -> int:
        """What scoring one block of a flat list takes: its keys, its owner's query and their products."""
        config, span = self.config, self.config.page_keys
        operands = config.num_heads * (config.key_format.key_bytes(config.head_dim) + 4) + 64
        if self.copies_operands:
            operands += 4 * config.head_dim * (config.num_heads + span)
        return self.gathered_bytes(1, span) + operands + span * (8 + config.num_heads * PRODUCT_BYTES)

    def _sweep_bytes(self, shape: TileShape, span: int) -> int:
        rows = shape.requests * shape.rows
        scoring = 4 * rows * span + LEAST_PIECE * self._product_bytes(shape)
        return self._held_bytes(shape, span) + max(self.query_bytes(rows), scoring, self._selection_bytes(rows, span))

    def _gathering_bytes(self, rows: int, span: int) -> int:
        """What the same rows take in a layer that selects among candidate blocks."""
        if self.config.candidate_topk_blocks is None:
            return 0
        return self._sweep_bytes(TileShape(rows, 1), min(span, candidate_blocks(self.config).keys, USEFUL_GATHER))

    def _held_bytes(self, shape: TileShape, span: int) -> int:
        rows = shape.requests * shape.rows
        selections = 16 * rows * self.config.topk + self._list_bytes(rows)
        return self.gathered_bytes(shape.requests, span) + self._operand_bytes(rows) + selections

    def _list_bytes(self, rows: int) -> int:
        return rows * LIST_BYTES * (self.config.candidate_topk_blocks or 0)

    def _operand_bytes(self, rows: int) -> int:
        """Quantised queries, the FP32 copy that devices without an FP8 matmul make, and weights."""
        return rows * (self.config.num_heads * (6 * self.config.head_dim + 8) + 64)

    def _product_bytes(self, shape: TileShape) -> int:
        """Per key: its products, and an FP32 copy of it."""
        return shape.requests * (shape.rows * self.config.num_heads * PRODUCT_BYTES + 4 * self.config.head_dim)

    def _room_for_products(self, shape: TileShape, span: int) -> int:
        return self.budget - self._held_bytes(shape, span) - 4 * shape.requests * shape.rows * span

    def _selection_bytes(self, rows: int, span: int) -> int:
        config = self.config
        keys = _merge_bytes(rows, span, config.topk, config.first_keys + config.recent_keys > 0)
        if config.candidate_topk_blocks is None:
            return keys
        blocks = candidate_blocks(config)
        maxima = span // blocks.size
        beside_scores = (
            rows * (5 * span + 4 * maxima),  # pooling
            _merge_bytes(rows, maxima, blocks.most, True),
            rows * 4 * min(span, blocks.keys),  # picking out the candidate keys
        )
        return max(keys, 4 * rows * span + max(beside_scores)) + 8 * rows * config.topk


def _merge_bytes(rows: int, span: int, k: int, any_forced: bool) -> int:
    """Scores with masks and a copy, for group maxima; then the keys that remain, with labels and running counts."""
    depth = pow2_ceil(k)
    remaining = min(span, DIRECT_FACTOR * depth) + depth
    masks = 2 * (span + remaining) * any_forced
    return rows * (max(15 * span if span % 8 else 11 * span, 6 * span + 36 * remaining) + 32 * depth + masks) + 8 * span
