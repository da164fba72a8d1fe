"""How much memory a tile takes when no operator is fused, and so which tiles a budget allows."""

from dataclasses import dataclass
from typing import NamedTuple

from dsa_indexer.config import IndexerConfig
from dsa_indexer.hpu.indexer.selection import DIRECT_FACTOR
from dsa_indexer.intmath import ceil_div, pow2_ceil, round_up

PIECE_ALIGNMENT = 128
LEAST_PIECE = 16
PRODUCT_BYTES = 6  # in BF16, and then in FP32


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
        rows = shape.requests * shape.rows
        scoring = 4 * rows * span + LEAST_PIECE * self._product_bytes(shape)
        return self._held_bytes(shape, span) + max(self.query_bytes(rows), scoring, self._selection_bytes(rows, span))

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
        return self._selection_bytes(rows, span) + 16 * rows * (span // self.config.page_keys) <= self.budget

    def query_bytes(self, rows: int) -> int:
        """Copies of q in its own dtype and in FP32, and quantisation's temporaries."""
        return rows * self.config.num_heads * (10 * self.config.head_dim + 48)

    def gathered_bytes(self, requests: int, span: int) -> int:
        return requests * (span // self.config.page_keys) * (self.config.page_bytes + 16)

    def listed_block_bytes(self) -> int:
        """What scoring one block of a flat list takes: its keys, its owner's query and their products."""
        config, span = self.config, self.config.page_keys
        operands = config.num_heads * (config.key_format.key_bytes(config.head_dim) + 4) + 64
        if self.copies_operands:
            operands += 4 * config.head_dim * (config.num_heads + span)
        return self.gathered_bytes(1, span) + operands + span * (8 + config.num_heads * PRODUCT_BYTES)

    def _held_bytes(self, shape: TileShape, span: int) -> int:
        rows = shape.requests * shape.rows
        return self.gathered_bytes(shape.requests, span) + self._operand_bytes(rows) + 16 * rows * self.config.topk

    def _operand_bytes(self, rows: int) -> int:
        """Quantised queries, the FP32 copy that devices without an FP8 matmul make, and weights."""
        return rows * (self.config.num_heads * (6 * self.config.head_dim + 8) + 64)

    def _product_bytes(self, shape: TileShape) -> int:
        """Per key: its products, and an FP32 copy of it."""
        return shape.requests * (shape.rows * self.config.num_heads * PRODUCT_BYTES + 4 * self.config.head_dim)

    def _room_for_products(self, shape: TileShape, span: int) -> int:
        return self.budget - self._held_bytes(shape, span) - 4 * shape.requests * shape.rows * span

    def _selection_bytes(self, rows: int, span: int) -> int:
        """Scores with masks and a copy, for group maxima; then candidates with their labels and running counts."""
        depth = pow2_ceil(self.config.topk)
        candidates = min(span, DIRECT_FACTOR * depth) + depth
        return rows * (max(15 * span if span % 8 else 11 * span, 6 * span + 36 * candidates) + 32 * depth) + 8 * span
