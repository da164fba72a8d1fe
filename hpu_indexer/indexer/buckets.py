"""The few shapes that host plans use. Serving and warmup both take them from here."""

import bisect
import functools
import math
from collections.abc import Iterator

import numpy as np

from dsa_indexer.backend import Padding
from dsa_indexer.budget import Budget
from dsa_indexer.config import decode_tokens, max_blocks, max_keys
from dsa_indexer.hpu.indexer.footprint import Footprint, TileShape
from dsa_indexer.intmath import ceil_div, pow2_ceil, pow2_ladder, round_up

Tile = tuple[TileShape, tuple[int, ...]]
"""A shape, and the spans of keys that it sweeps one after another."""

MAX_TILE_ROWS = 256
MAX_SPAN = 1 << 17
MIN_SPAN = 1024
DECODE_BATCHES = (64, 16, 4, 1)
SPAN_WASTE = 7  # a row's keys are rounded up by at most one part in this many
GROUPING_FACTOR = 32  # from this many times k keys a span, under half of them reach topk
SMALL_TABLE = 1 << 20  # entries; a block table of at most this many has one shape
TABLE_STEP = 16


class Buckets(Padding):
    def __init__(self, budget: Budget, footprint: Footprint) -> None:
        self._budget, self.footprint, config = budget, footprint, footprint.config
        self.token_totals = pow2_ladder(config.max_num_batched_tokens)
        self.table_shapes = _table_shapes(config.max_num_seqs, max_blocks(config))
        self._ladder = self._span_ladder()
        self.widest_span = self._ladder[-1]

        tallest = min(MAX_TILE_ROWS, pow2_ceil(config.max_num_batched_tokens))
        while not self.footprint.fits(TileShape(1, tallest), self.widest_span):
            tallest //= 2
        heights = [height for height in (tallest, tallest // 4, tallest // 16) if height >= min(tallest, 4)]
        self.prefill_shapes = [TileShape(1, height) for height in heights]

        self.decode_rows = min(decode_tokens(config), tallest)
        most_requests = min(config.max_num_seqs, config.max_num_batched_tokens)
        shapes = [TileShape(batch, self.decode_rows) for batch in DECODE_BATCHES if batch < 2 * most_requests]
        self.decode_shapes = [shape for shape in shapes if self.footprint.fits(shape, self._ladder[0])]

        self.spans = {
            shape: [span for span in self._ladder if self.footprint.fits(shape, span)]
            for shape in (*self.prefill_shapes, *self.decode_shapes)
        }
        # A wide batch has narrow spans, which would send most of a longer row to topk.
        enough = min(GROUPING_FACTOR * pow2_ceil(config.topk), self.widest_span)
        self.decode_limits = [
            (shape, self.spans[shape][-1] if self.spans[shape][-1] < enough else math.inf)
            for shape in self.decode_shapes
        ]
        self._tiles = {shape: functools.cache(functools.partial(self.tile, shape)) for shape in self.spans}
        # A prefill's last tile and a decode batch's last lines may be spare.
        self.tile_table_lines = config.max_num_batched_tokens // heights[-1] + most_requests + DECODE_BATCHES[0]

    def tokens(self, tokens: int) -> int:
        largest = self.token_totals[-1]
        if tokens > largest:
            return round_up(tokens, largest)
        return self.token_totals[bisect.bisect_left(self.token_totals, tokens)]

    def table(self, requests: int, blocks: int) -> tuple[int, int]:
        return next(shape for shape in self.table_shapes if shape[0] >= requests and shape[1] >= blocks)

    def tiles(self, shape: TileShape, keys: np.ndarray) -> Iterator[Tile]:
        """A tile for each count of keys."""
        granule = self.spans[shape][0]
        return map(self._tiles[shape], ((keys + (granule - 1)) // granule * granule).tolist())

    def unpadded_tiles(self, shape: TileShape, keys: np.ndarray) -> Iterator[Tile]:
        """As `tiles`, for any shape within one of the buckets', with spans that end at the last page."""
        widest = next(
            span for span in reversed(self._ladder) if self.footprint.least_bytes(shape, span) <= self.footprint.budget
        )
        for count in keys.tolist():
            whole, rest = divmod(round_up(count, self.footprint.config.page_keys), widest)
            yield shape, (widest,) * whole + (rest,) * (rest > 0)

    def tile(self, shape: TileShape, keys: int) -> Tile:
        """Few spans that add up to at least `keys`."""
        spans = self.spans[shape]
        allowance = max(keys // SPAN_WASTE, spans[0])
        chosen = []
        while keys > 0:
            index = len([span for span in spans if span < keys])  # Dynamo cannot trace bisect
            rounds_up = index < len(spans) and spans[index] - keys <= allowance
            chosen.append(spans[index if rounds_up else index - 1])
            keys -= chosen[-1]
        return shape, tuple(chosen)

    def _span_ladder(self) -> list[int]:
        """Whole pages, doubling. Width comes before height, since it is what spares topk."""
        footprint, config = self.footprint, self.footprint.config

        def in_pages(keys: int) -> int:
            return config.page_keys * pow2_ceil(ceil_div(keys, config.page_keys))

        def fits(span: int) -> bool:
            return footprint.fits(TileShape(1, 1), span) and footprint.gathered_bytes(1, span) <= footprint.budget // 2

        widest, least = in_pages(min(max_keys(config), MAX_SPAN)), in_pages(min(max_keys(config), MIN_SPAN // 16))
        while widest > least and not fits(widest):
            widest //= 2
        if not fits(widest):
            raise self._budget.too_small(
                "the hpu back end at this geometry", 3 * footprint.least_bytes(TileShape(1, 1), least)
            )
        narrowest = min(widest, in_pages(max(MIN_SPAN, config.topk // 2)))
        return [narrowest << power for power in range((widest // narrowest).bit_length())]


def _table_shapes(requests: int, blocks: int) -> list[tuple[int, int]]:
    """Smallest first. Each is a set of graphs to warm, so a table shrinks only while it is large."""
    shapes, pending = set(), [(requests, blocks)]
    while pending:
        height, width = shape = pending.pop()
        if shape not in shapes and height * width > SMALL_TABLE:
            pending += [(ceil_div(height, TABLE_STEP), width), (height, ceil_div(width, TABLE_STEP))]
        shapes.add(shape)
    return sorted(shapes, key=lambda shape: (math.prod(shape), shape))
