"""Takes one layer's queries through a plan's tiles, moving data between the programs and the caller's tensors."""

from typing import Any, NamedTuple

import torch

from dsa_indexer.checks import FP8
from dsa_indexer.hpu.indexer import programs, selection
from dsa_indexer.hpu.indexer.buckets import Tile
from dsa_indexer.hpu.indexer.device_schedule import blocks_at_once
from dsa_indexer.hpu.indexer.footprint import Footprint, TileShape
from dsa_indexer.hpu.indexer.host_schedule import Tiles
from dsa_indexer.hpu.indexer.numerics import Numerics
from dsa_indexer.hpu.runner import Program, Runner, Tensors
from dsa_indexer.planning.plan import Schedule
from dsa_indexer.planning.rows import iota, joined, list_keys, take


class TileRows(NamedTuple):
    """Which of the step's rows a tile has. Without `tokens` it has them all, in order."""

    requests: torch.Tensor  # [lines, 1]
    tokens: torch.Tensor | None = None
    source: torch.Tensor | None = None  # the place whose result each place takes

    def read(self, values: torch.Tensor) -> torch.Tensor:
        return values if self.tokens is None else values.index_select(0, self.tokens)

    def write(self, out: torch.Tensor, results: torch.Tensor) -> None:
        if self.tokens is None or self.source is None:
            out.copy_(results)
        else:
            out.index_copy_(0, self.tokens.long(), results.index_select(0, self.source))


class Layer:
    """Each tile's temporaries live in one method call, so that none outlasts its tile."""

    def __init__(
        self,
        runner: Runner,
        numerics: Numerics,
        footprint: Footprint,
        schedule: Schedule,
        visible: torch.Tensor,
        block_table: torch.Tensor,
        q: torch.Tensor,
        weights: torch.Tensor,
        *pages: torch.Tensor,
        inline: bool = False,
    ) -> None:
        """`inline` tiles join the caller's graph. They need not keep to the warmed programs, and take short cuts."""
        self._inline = inline
        self._run = runner.run
        self._flush = runner.flush
        self._numerics = numerics
        self._footprint = footprint
        self._config = footprint.config
        self._forced = selection.Forced(self._config.first_keys, self._config.recent_keys)
        self._schedule = schedule
        self._visible = visible
        self._block_table = block_table
        self._q = q
        self._weights = weights
        self._pages = pages
        self._tiles: Tiles = schedule.launches
        self._tile_table = runner.lend(schedule.tensors[0])
        self._cursor = None if self._tiles.whole else torch.zeros(1, dtype=torch.int32, device=q.device)

    def select(self, out: torch.Tensor, scores_out: torch.Tensor | None = None) -> None:
        tiles = self._tiles.scored + (() if scores_out is None else self._tiles.unscored)
        if not (self._tiles.whole and tiles):
            list_keys(self._visible, out)
            if scores_out is not None:
                scores_out.fill_(-torch.inf)
        block_scores = self._block_scores() if tiles else None
        for tile in tiles:
            self._select_tile(tile, block_scores, out, scores_out)

    def scores(self, out: torch.Tensor) -> None:
        block_scores = self._block_scores()
        for tile in (*self._tiles.scored, *self._tiles.unscored):
            self._score_tile(tile, block_scores, out)

    def _select_tile(
        self, tile: Tile, block_scores: torch.Tensor | None, out: torch.Tensor, scores_out: torch.Tensor | None
    ) -> None:
        if self._inline and len(tile[1]) == 1 and scores_out is None:
            self._select_span(tile, block_scores, out)
        else:
            self._sweep_spans(tile, block_scores, out, scores_out)

    def _score_tile(self, tile: Tile, block_scores: torch.Tensor | None, out: torch.Tensor) -> None:
        shape, spans = tile
        rows, _, _, first_key = self._open(shape)
        operands = self._queries(rows, shape) if block_scores is None else ()
        parts = []
        for span in spans:
            parts.append(self._span_scores(operands, block_scores, shape, rows, first_key, span))
            first_key = first_key + span
        if parts:
            scores = torch.cat(parts, 1)[:, : out.shape[1]]
            scores = torch.nn.functional.pad(scores, (0, out.shape[1] - scores.shape[1]))
            hidden = iota(out.shape[1], out)[None, :] >= rows.read(self._visible)[:, None]
            rows.write(out, scores.masked_fill(hidden, -torch.inf))

    def _select_span(self, tile: Tile, block_scores: torch.Tensor | None, out: torch.Tensor) -> None:
        """A tile's only span needs no selection so far, and keeps no scores."""
        shape, (span,) = tile
        rows = TileRows(self._tile_table) if self._tiles.whole else self._open(shape)[0]
        operands = self._queries(rows, shape) if block_scores is None else ()
        scores = self._span_scores(operands, block_scores, shape, rows, None, span)
        visible = rows.read(self._visible)[:, None]
        rows.write(out, selection.best_positions(scores, visible, self._config.topk, self._forced))

    def _sweep_spans(
        self, tile: Tile, block_scores: torch.Tensor | None, out: torch.Tensor, scores_out: torch.Tensor | None
    ) -> None:
        shape, spans = tile
        rows, best, positions, first_key = self._open(shape)
        visible = rows.read(self._visible)
        operands = self._queries(rows, shape) if block_scores is None else ()
        for span in spans:
            state = best, positions, first_key, visible
            if block_scores is None:
                best, positions, first_key = self._score(
                    programs.sweep_span, (*state, *operands), shape, rows, first_key, span, forced=self._forced
                )
            else:
                best, positions, first_key = programs.select_span(
                    *state, self._span_scores((), block_scores, shape, rows, first_key, span), self._forced
                )
        self._close(rows, best, positions, out, scores_out)

    def _close(
        self,
        rows: TileRows,
        best: torch.Tensor,
        positions: torch.Tensor,
        out: torch.Tensor,
        scores_out: torch.Tensor | None,
    ) -> None:
        if scores_out is not None:
            rows.write(scores_out, best)
        rows.write(out, *self._run(programs.close_tile, positions))

    def _open(self, shape: TileShape) -> tuple[TileRows, torch.Tensor, torch.Tensor, torch.Tensor]:
        """The next tile's rows, and an empty selection."""
        topk = self._config.topk
        if self._tiles.whole:
            rows, state = TileRows(self._tile_table), programs.empty_selection(self._q, self._q.shape[0], topk)
        else:
            tokens, source, requests, self._cursor, *state = self._run(
                programs.open_tile, self._tile_table, self._cursor, requests=shape.requests, rows=shape.rows, topk=topk
            )
            rows = TileRows(requests, tokens, source)
        return rows, state[0], state[1], state[2]

    def _queries(self, rows: TileRows, shape: TileShape) -> Tensors:
        """The tile's quantised queries, [requests, rows, heads, dim], and their weights."""
        q, weights = rows.read(self._q), rows.read(self._weights).float()
        if q.dtype == FP8 and self._config.key_format.is_fp8:
            self._flush()  # joined to the first gather, these copies would make a graph for each total and span
        else:
            q = q.float()
            q, weights = self._run(programs.quantize_queries, q, weights, numerics=self._numerics)
        return q.contiguous().unflatten(0, shape), weights.contiguous().unflatten(0, shape)

    def _span_scores(
        self,
        operands: Tensors,
        block_scores: torch.Tensor | None,
        shape: TileShape,
        rows: TileRows,
        first_key: torch.Tensor | None,
        span: int,
    ) -> torch.Tensor:
        """FP32 [the tile's rows, span]. Without a `first_key`, the span is the first."""
        if block_scores is None:
            return self._score(programs.score_span, operands, shape, rows, first_key, span)[0]
        entries = self._columns(self._schedule.tensors[3], rows, first_key, span)
        return block_scores.index_select(0, entries.view(-1)).view(-1, span)

    def _score(
        self,
        program: Program,
        inputs: Tensors,
        shape: TileShape,
        rows: TileRows,
        first_key: torch.Tensor | None,
        span: int,
        **constants: Any,
    ) -> Tensors:
        pages = self._gather(self._columns(self._block_table, rows, first_key, span))
        piece = self._footprint.piece(shape, span)
        return self._run(program, *inputs, *pages, numerics=self._numerics, piece=piece, **constants)

    def _columns(self, table: torch.Tensor, rows: TileRows, first_key: torch.Tensor | None, span: int) -> torch.Tensor:
        """The span's entries in each request's row of `table`."""
        page_keys = self._config.page_keys
        if rows.tokens is None and first_key is None and span // page_keys == table.shape[1]:
            return table
        columns = iota(span // page_keys, table)
        if first_key is not None:
            columns = columns + first_key // page_keys
        return take(table, rows.requests * table.shape[1] + columns.clamp(max=table.shape[1] - 1))

    def _gather(self, blocks: torch.Tensor) -> Tensors:
        """Keys and scales, [requests, keys, ...]. An entry past a request's end may name anything; it is masked."""
        flat = blocks.clamp(0, self._pages[0].shape[0] - 1).view(-1)
        return tuple(pages.index_select(0, flat).view(blocks.shape[0], -1, *pages.shape[2:]) for pages in self._pages)

    def _block_scores(self) -> torch.Tensor | None:
        """FP32 [listed blocks, keys a block], if the list is scored first: each against its own request's query."""
        if not self._tiles.by_block:
            return None
        tile_table, blocks, owners, _ = self._schedule.tensors
        requests, page_keys = self._visible.shape[0], self._config.page_keys
        q, weights = self._queries(TileRows(tile_table), TileShape(requests, 1))
        owners = owners.clamp(0, requests - 1)
        at_once = blocks_at_once(self._footprint, requests, blocks.shape[0])
        scores = [
            self._numerics.score(
                q.index_select(0, some_owners),
                weights.index_select(0, some_owners),
                page_keys,
                *self._gather(some_blocks[:, None]),
            )
            for some_blocks, some_owners in zip(blocks.split(at_once), owners.split(at_once), strict=True)
        ]
        return joined(scores).view(-1, page_keys)
