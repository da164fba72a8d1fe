"""Takes one layer's queries through a plan's tiles, moving data between the programs and the caller's tensors."""

import torch

from dsa_indexer.checks import FP8
from dsa_indexer.hpu.indexer import programs
from dsa_indexer.hpu.indexer.buckets import Tile
from dsa_indexer.hpu.indexer.device_schedule import blocks_at_once
from dsa_indexer.hpu.indexer.footprint import Footprint, TileShape
from dsa_indexer.hpu.indexer.host_schedule import Tiles
from dsa_indexer.hpu.indexer.numerics import Numerics
from dsa_indexer.hpu.runner import Program, Runner, Tensors
from dsa_indexer.planning.plan import Schedule
from dsa_indexer.planning.rows import iota, list_keys, take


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
    ) -> None:
        self._run = runner.run
        self._flush = runner.flush
        self._numerics = numerics
        self._footprint = footprint
        self._config = footprint.config
        self._schedule = schedule
        self._visible = visible
        self._block_table = block_table
        self._q = q
        self._weights = weights
        self._pages = pages
        self._tiles: Tiles = schedule.launches
        self._tile_table = runner.lend(schedule.tensors[0])
        self._cursor = torch.zeros(1, dtype=torch.int32, device=q.device)

    def select(self, out: torch.Tensor, scores_out: torch.Tensor | None = None) -> None:
        list_keys(self._visible, out)
        tiles = self._tiles.scored
        if scores_out is not None:
            scores_out.fill_(-torch.inf)
            tiles += self._tiles.unscored
        block_scores = self._score_block_list() if self._tiles.by_block and tiles else None
        for tile in tiles:
            self._select_tile(tile, block_scores, out, scores_out)

    def scores(self, out: torch.Tensor) -> None:
        block_scores = self._score_block_list() if self._tiles.by_block else None
        for shape, spans in (*self._tiles.scored, *self._tiles.unscored):
            tokens, source, requests, *_, first_key = self._open(shape)
            operands = self._queries(tokens, shape) if block_scores is None else ()
            parts: list[torch.Tensor] = []
            for span in spans:
                if block_scores is None:
                    parts += self._score(programs.score_span, operands, shape, requests, first_key, span)
                else:
                    parts.append(self._look_up(block_scores, requests, first_key, span))
                first_key = first_key + span
            if parts:
                scores = torch.cat(parts, 1)[:, : out.shape[1]]
                scores = torch.nn.functional.pad(scores, (0, out.shape[1] - scores.shape[1]))
                hidden = iota(out.shape[1], out)[None, :] >= take(self._visible, tokens)[:, None]
                out.index_copy_(0, tokens.long(), scores.masked_fill(hidden, -torch.inf).index_select(0, source))

    def _select_tile(
        self, tile: Tile, block_scores: torch.Tensor | None, out: torch.Tensor, scores_out: torch.Tensor | None
    ) -> None:
        shape, spans = tile
        tokens, source, requests, best, positions, first_key = self._open(shape)
        visible = take(self._visible, tokens)
        operands = self._queries(tokens, shape) if block_scores is None else ()
        for span in spans:
            state = best, positions, first_key, visible
            if block_scores is None:
                best, positions, first_key = self._score(
                    programs.sweep_span, (*state, *operands), shape, requests, first_key, span
                )
            else:
                best, positions, first_key = programs.select_span(
                    *state, self._look_up(block_scores, requests, first_key, span)
                )
        if scores_out is not None:
            (scores,) = self._run(programs.close_scores, best, positions, visible, source)
            scores_out.index_copy_(0, tokens.long(), scores)
        (positions,) = self._run(programs.close_tile, best, positions, visible, source)
        out.index_copy_(0, tokens.long(), positions)

    def _open(self, shape: TileShape) -> Tensors:
        tokens, source, requests, self._cursor, *state = self._run(
            programs.open_tile,
            self._tile_table,
            self._cursor,
            requests=shape.requests,
            rows=shape.rows,
            topk=self._config.topk,
        )
        return tokens, source, requests, *state

    def _queries(self, tokens: torch.Tensor, shape: TileShape) -> Tensors:
        """The tile's quantised queries, [requests, rows, heads, dim], and their weights."""
        q = self._q.index_select(0, tokens)
        weights = self._weights.index_select(0, tokens).float()
        if q.dtype == FP8 and self._config.key_format.is_fp8:
            self._flush()  # joined to the first gather, these copies would make a graph for each total and span
        else:
            q = q.float()
            q, weights = self._run(programs.quantize_queries, q, weights, numerics=self._numerics)
        return q.unflatten(0, shape), weights.unflatten(0, shape)

    def _score(
        self,
        program: Program,
        inputs: Tensors,
        shape: TileShape,
        requests: torch.Tensor,
        first_key: torch.Tensor,
        span: int,
    ) -> Tensors:
        pages = self._gather(self._columns(self._block_table, requests, first_key, span))
        return self._run(program, *inputs, *pages, numerics=self._numerics, piece=self._footprint.piece(shape, span))

    def _columns(self, table: torch.Tensor, requests: torch.Tensor, first_key: torch.Tensor, span: int) -> torch.Tensor:
        """The span's entries in each request's row of `table`."""
        page_keys = self._config.page_keys
        columns = (first_key // page_keys + iota(span // page_keys, table)).clamp(max=table.shape[1] - 1)
        return take(table, requests * table.shape[1] + columns)

    def _gather(self, blocks: torch.Tensor) -> Tensors:
        """Keys and scales, [requests, keys, ...]. An entry past a request's end may name anything; it is masked."""
        flat = blocks.clamp(0, self._pages[0].shape[0] - 1).view(-1)
        return tuple(pages.index_select(0, flat).view(blocks.shape[0], -1, *pages.shape[2:]) for pages in self._pages)

    def _score_block_list(self) -> torch.Tensor:
        """FP32 [listed blocks, keys a block]: each block against the query of the request that owns it."""
        _, blocks, owners, _ = self._schedule.tensors
        requests = self._visible.shape[0]
        q, weights = self._queries(iota(requests, blocks), TileShape(requests, 1))
        owners = owners.clamp(0, requests - 1)
        at_once, page_keys = blocks_at_once(self._footprint), self._config.page_keys
        scores = [
            self._numerics.score(
                q.index_select(0, some_owners),
                weights.index_select(0, some_owners),
                page_keys,
                *self._gather(some_blocks[:, None]),
            )
            for some_blocks, some_owners in zip(blocks.split(at_once), owners.split(at_once), strict=True)
        ]
        return torch.cat(scores).view(-1, page_keys)

    def _look_up(
        self, block_scores: torch.Tensor, requests: torch.Tensor, first_key: torch.Tensor, span: int
    ) -> torch.Tensor:
        entries = self._columns(self._schedule.tensors[3], requests, first_key, span)
        return block_scores.index_select(0, entries.view(-1)).view(-1, span)
