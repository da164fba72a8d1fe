"""The layer that chooses candidate blocks, and the later layers that select among them. Both keep a plan's tiles."""

from typing import Any

import torch

from dsa_indexer.families.candidate_blocks import candidate_blocks, hide_unlisted
from dsa_indexer.hpu.indexer import candidate_programs, programs
from dsa_indexer.hpu.indexer.buckets import Tile
from dsa_indexer.hpu.indexer.footprint import TileShape
from dsa_indexer.hpu.indexer.layer import Layer, TileRows
from dsa_indexer.hpu.runner import Tensors
from dsa_indexer.intmath import ceil_div
from dsa_indexer.planning.rows import floor_div, iota, take


class SourceLayer(Layer):
    def __init__(self, candidates_out: torch.Tensor, *arguments: Any, inline: bool = False) -> None:
        super().__init__(*arguments, inline=inline)
        self._candidates_out, self._blocks = candidates_out, candidate_blocks(self._config)

    def select(self, out: torch.Tensor, scores_out: torch.Tensor | None = None) -> None:
        self._blocks.list_all(self._visible, self._candidates_out)
        super().select(out, scores_out)

    def _select_tile(
        self, tile: Tile, block_scores: torch.Tensor | None, out: torch.Tensor, scores_out: torch.Tensor | None
    ) -> None:
        (shape, spans), blocks = tile, self._blocks
        if sum(spans) <= blocks.keys and not self._tiles.warming:  # every block is listed already
            super()._select_tile(tile, block_scores, out, scores_out)
            return
        rows, best, positions, first_key = self._open(shape)
        visible = rows.read(self._visible)
        operands = self._queries(rows, shape) if block_scores is None else ()
        maxima, listed = self._run(candidate_programs.open_blocks, visible, blocks=blocks)
        for span in spans:
            state = maxima, listed, best, positions, first_key, visible
            if block_scores is None:
                program = candidate_programs.sweep_span_and_blocks
                merged = self._score(program, (*state, *operands), shape, rows, first_key, span, blocks=blocks)
            else:
                merged = candidate_programs.select_span_and_blocks(
                    *state, self._span_scores((), block_scores, shape, rows, first_key, span), blocks
                )
            maxima, listed, best, positions, first_key = merged
        self._close(rows, best, positions, out, scores_out)
        rows.write(self._candidates_out, *self._run(programs.close_tile, listed))


class LaterLayer(Layer):
    """In a long tile, each row gathers its own candidate keys. In a short one, scoring all keys together costs less."""

    def __init__(self, candidates: torch.Tensor, *arguments: Any, inline: bool = False) -> None:
        super().__init__(*arguments, inline=inline)
        self._candidates, self._blocks = candidates, candidate_blocks(self._config)

    def scores(self, out: torch.Tensor) -> None:
        super().scores(out)
        hide_unlisted(self._config, self._visible, self._candidates, out)

    def _block_scores(self) -> None:
        """A flat block list's cost would follow the context."""

    def _select_tile(
        self, tile: Tile, block_scores: torch.Tensor | None, out: torch.Tensor, scores_out: torch.Tensor | None
    ) -> None:
        (shape, spans), blocks = tile, self._blocks
        rows, best, numbers, first_key = self._open(shape)
        visible, lists, counts = self._open_lists(rows)
        if gathers := self._gathers(tile):
            shape, spans = self._gathering_tile(tile)
        operands = self._queries(rows, shape)
        for span in spans:
            state = best, numbers, first_key, counts
            if gathers:
                best, numbers, first_key = self._run(
                    programs.sweep_span,
                    *state,
                    *operands,
                    *self._gather_listed(rows, lists, first_key, span),
                    numerics=self._numerics,
                    piece=self._footprint.piece(shape, span),
                )
            else:
                program, inputs = candidate_programs.sweep_span_among, (*state, lists, *operands)
                best, numbers, first_key = self._score(program, inputs, shape, rows, first_key, span, blocks=blocks)
        if scores_out is not None:
            rows.write(scores_out, best)
        rows.write(out, *self._run(candidate_programs.close_among, numbers, lists, visible, blocks=blocks))

    def _score_tile(self, tile: Tile, block_scores: torch.Tensor | None, out: torch.Tensor) -> None:
        if not self._gathers(tile):
            super()._score_tile(tile, block_scores, out)
            return
        rows, _, _, first_key = self._open(tile[0])
        visible, lists, _ = self._open_lists(rows)
        shape, spans = self._gathering_tile(tile)
        operands, width = self._queries(rows, shape), out.shape[1]
        scores = out.new_full((shape.requests, width + 1), -torch.inf)  # the last column takes hidden keys
        for span in spans:
            pages, piece = self._gather_listed(rows, lists, first_key, span), self._footprint.piece(shape, span)
            (own,) = self._run(programs.score_span, *operands, *pages, numerics=self._numerics, piece=piece)
            numbers = (iota(span, lists) + first_key).expand(own.shape)
            (positions,) = candidate_programs.close_among(numbers, lists, visible, blocks=self._blocks)
            scores.scatter_(1, positions.masked_fill_((positions < 0) | (positions > width), width).long(), own)
            first_key = first_key + span
        rows.write(out, scores[:, :width])

    def _gathers(self, tile: Tile) -> bool:
        """Tiles over a scored block list have no room for whole spans of keys."""
        return self._tiles.by_block or sum(tile[1]) > self._footprint.most_shared_keys(tile[0])

    def _gathering_tile(self, tile: Tile) -> Tile:
        """The same rows, each as a request of its own, and spans of their candidate keys."""
        rows, keys = tile[0].requests * tile[0].rows, min(sum(tile[1]), self._blocks.keys)
        span = self._footprint.gathered_span(rows, keys)
        return TileShape(rows, 1), (span,) * ceil_div(keys, span)

    def _open_lists(self, rows: TileRows) -> Tensors:
        """The rows' visible keys, their lists and their counts of candidate keys."""
        visible, candidates = rows.read(self._visible), rows.read(self._candidates)
        topk = self._config.topk
        return visible, *self._run(candidate_programs.open_lists, candidates, visible, blocks=self._blocks, topk=topk)

    def _gather_listed(self, rows: TileRows, lists: torch.Tensor, first_key: torch.Tensor, span: int) -> Tensors:
        """Keys and scales, [rows, span, ...]. As in `_gather`, what lies past a row's end may be anything."""
        (size, most), table = self._blocks, self._block_table
        in_page = self._config.page_keys // size
        listed = lists.index_select(1, (iota(span // size, lists) + floor_div(first_key, size)).clamp(max=most - 1))
        columns = floor_div(listed, in_page)
        offsets = (listed - columns * in_page).view(-1)
        entries = columns.clamp_(max=table.shape[1] - 1).view(rows.requests.shape[0], -1)
        pages = take(table, entries + rows.requests * table.shape[1]).clamp_(0, self._pages[0].shape[0] - 1).view(-1)

        def gathered(tensor: torch.Tensor) -> torch.Tensor:
            blocks = tensor.unflatten(1, (in_page, size))
            if not tensor.is_contiguous():  # never on Gaudi; flattening would copy the cache
                return blocks[pages, offsets]
            return blocks.flatten(0, 1).index_select(0, pages * in_page + offsets)

        return tuple(gathered(tensor).view(lists.shape[0], span, *tensor.shape[2:]) for tensor in self._pages)
