"""Some of a step's rows, planned as a step of their own."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from dsa_indexer.backend import Backend, WarmupStep
from dsa_indexer.cache import Cache
from dsa_indexer.config import IndexerConfig, decode_tokens
from dsa_indexer.planning.host import upload_all
from dsa_indexer.planning.plan import HostStep, Plan, Rows, Schedule
from dsa_indexer.planning.rows import competing_tokens
from dsa_indexer.portable import Portable
from dsa_indexer.sharding.base import how_many_fit

HEIGHT_DIVISORS = (16, 4, 2, 1)


Outputs = tuple[torch.Tensor, ...]
"""What a call writes: the indices, the indices and their scores, or all the scores."""


class Piece(NamedTuple):
    """Consecutive tokens of one request."""

    request: int
    first_row: int  # in the caller's tensors
    rows: int
    seen: int  # by its last token
    decoding: bool  # of the whole request


class Portion(NamedTuple):
    plan: Plan
    source: torch.Tensor  # the caller's row for each of its own


class Destination(NamedTuple):
    """Row `places[i]` of a result goes to the caller's row `targets[i]`. A spare entry repeats a real one."""

    places: torch.Tensor
    targets: torch.Tensor


class Rehearsal(NamedTuple):
    """A warmup step's variant: a portion of padding."""

    height: int
    step: WarmupStep | None  # of the back end that serves the portion


class Portions:
    """Makes and runs portions of up to `room` rows."""

    def __init__(
        self, backend: Backend, config: IndexerConfig, portable: Portable, budget_share: float, row_bytes: int
    ) -> None:
        self._config = config
        self._portable = portable
        # Fewer rows than this would be taken for a decode, whose kernel may round differently.
        self._least_prefill = decode_tokens(config) + 1
        fit = how_many_fit(backend, config, budget_share, row_bytes, self._least_prefill)
        self.room = min(fit, config.max_num_batched_tokens)
        self._heights: list[int] = []
        self.pads = backend.name == "hpu" and config.pad
        if self.pads:
            self._heights = sorted({backend.padded_tokens(max(self.room // each, 1)) for each in HEIGHT_DIVISORS})

    def rows_of(self, pieces: Iterable[Piece]) -> int:
        return sum(map(self._length, pieces))

    def height(self, rows: int) -> int:
        return next((height for height in self._heights if height >= rows), max(rows, 1))

    def cut(self, pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
        """Lists of at most `room` rows."""
        taken: list[Piece] = []
        left = self.room
        for piece in pieces:
            while self._length(piece) > left:
                if left >= self._length(piece._replace(rows=1)):
                    taken.append(piece._replace(rows=left, seen=piece.seen - piece.rows + left))
                    piece = piece._replace(first_row=piece.first_row + left, rows=piece.rows - left)
                yield taken
                taken, left = [], self.room
            taken.append(piece)
            left -= self._length(piece)
        if taken:
            yield taken

    def make(
        self, backend: Backend, parent: Plan, pieces: Sequence[Piece], height: int, table: torch.Tensor | None = None
    ) -> Portion:
        """`table` has a row for each piece. Without it, each reads its request's row of the parent's."""
        config = self._config
        lengths = np.array([self._length(piece) for piece in pieces], dtype=np.int64)
        step = HostStep(
            lengths.cumsum() - lengths, lengths, np.maximum([piece.seen for piece in pieces], lengths).astype(np.int64)
        )
        request_ids, nowhere = np.full((2, height), -1, dtype=np.int32)
        seen, decoding, source = np.zeros((3, height), dtype=np.int32)
        requests = np.zeros(backend.table_shape(len(pieces), 1)[0], dtype=np.int32)
        for number, (piece, first, stop) in enumerate(zip(pieces, step.first_rows, lengths.cumsum(), strict=True)):
            requests[number], request_ids[first:stop], decoding[first:stop] = piece.request, number, piece.decoding
            seen[stop - piece.rows : stop] = np.arange(piece.seen - piece.rows, piece.seen) + 1
            source[stop - piece.rows : stop] = np.arange(piece.rows) + piece.first_row
        visible = backend.key_shard.count(competing_tokens(config, seen)) // config.compress_ratio
        *rows, seen_tokens, own_source, own_requests = upload_all(
            [request_ids, visible, nowhere, decoding, seen, source, requests], backend.device
        )
        if table is None:
            table = parent.block_table.index_select(0, own_requests)
        self._portable.end_graph(parent)
        plan = replace(
            parent,
            min_tokens=height,
            max_query_len=int(lengths.max(initial=0)),
            max_keys=int(seen.max()) // config.compress_ratio,
            rows=Rows(*rows),
            block_table=table,
            schedule=backend.schedule_host(step),
            seen_tokens=seen_tokens,
            exchange=None,
        )
        return Portion(plan, own_source)

    def destination(self, parent: Plan, results: Sequence[Sequence[Piece]], height: int) -> Destination:
        """For the results of several portions of one height, back to back."""
        targets = np.full((len(results), height), -1, dtype=np.int32)
        for own, pieces in zip(targets, results, strict=True):
            stop = 0
            for piece in pieces:
                stop += self._length(piece)
                own[stop - piece.rows : stop] = np.arange(piece.rows) + piece.first_row
        flat = targets.ravel()
        places = np.where(flat >= 0, np.arange(flat.size), flat.argmax()).astype(np.int32)
        own_places, own_targets = upload_all([places, flat[places].clip(0)], parent.visible.device)
        destination = Destination(own_places, own_targets.long())
        self._portable.end_graph(parent)
        return destination

    def run(
        self,
        backend: Backend,
        portion: Portion,
        q: torch.Tensor,
        weights: torch.Tensor,
        cache: Cache,
        like: Outputs,
    ) -> list[torch.Tensor]:
        """The portion's rows of each of the outputs."""
        plan, source = portion
        operands = []
        for tensor in (q, weights):  # in a graph each, or there would be one for each pair of dtypes
            operands.append(tensor.index_select(0, source))
            self._portable.end_graph(plan)
        results = [each.new_empty((plan.padded_tokens, each.shape[1])) for each in like]
        if like[0].is_floating_point():
            backend.scores(plan, operands[0], operands[1], cache, results[0].fill_(-torch.inf))
        else:
            backend.select(plan, operands[0], operands[1], cache, results[0], results[1] if like[1:] else None)
        return results

    def deliver(self, parent: Plan, destination: Destination, result: torch.Tensor, out: torch.Tensor) -> None:
        out.index_copy_(0, destination.targets, result.index_select(0, destination.places))
        self._portable.end_graph(parent)

    def rehearsals(self, steps: list[WarmupStep]) -> list[WarmupStep]:
        """Each of a back end's steps that a portion can make. One of a single row stands for a program's every use."""
        return [
            step._replace(variant=Rehearsal(step.tokens, step))
            for step in steps
            if step.tokens == 1 or step.tokens in self._heights
        ]

    def moves(self, steps: list[WarmupStep]) -> list[WarmupStep]:
        """Moves rows between each of those steps' totals and each height."""
        totals = sorted({step.tokens for step in steps})
        return [
            WarmupStep(total, Schedule(), True, variant=Rehearsal(height, None))
            for total in totals
            for height in self._heights or [1]
        ]

    def rehearse(
        self, backend: Backend, parent: Plan, rehearsal: Rehearsal, table: torch.Tensor | None = None
    ) -> Portion:
        portion = self.make(backend, parent, [], rehearsal.height, table)
        if rehearsal.step is None:
            return portion
        return portion._replace(plan=backend.warmup_plan(portion.plan, rehearsal.step))

    def _length(self, piece: Piece) -> int:
        """Rows that see nothing go before a short piece of a prefill."""
        return piece.rows if piece.decoding else max(piece.rows, self._least_prefill)
